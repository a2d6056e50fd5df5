"""Registers the detection task and its config keys."""

from typing import Any

from detectron2.config import CfgNode
from PIL import Image

from clipgap.config.schema import register_config
from clipgap.data.mappers import BoxMapper, Mapper
from clipgap.detection import config
from clipgap.detection.autoconfig import DetectionAutoConfig
from clipgap.detection.data.datasets import DetectionDatasets
from clipgap.detection.data.transforms import FixedOrderResize
from clipgap.detection.evaluator import DetectionEvaluator, to_columns
from clipgap.detection.export_wrapper import DetectorExportWrapper
from clipgap.detection.fine_tuning import DetectorFineTuning
from clipgap.detection.modeling import rcnn  # noqa: F401  Registers the meta-architecture.
from clipgap.detection.modeling.dense import detector  # noqa: F401  Likewise.
from clipgap.detection.prediction import DetectionPrediction
from clipgap.detection.pseudo_labeler import DetectionPseudoLabeler
from clipgap.detection.stages import build_detection_stages
from clipgap.detection.tiling import TileMapper, Tiling
from clipgap.detection.unused_keys import find_unused_detection_keys
from clipgap.engine.task import Task, register_task


def build_test_mapper(cfg: CfgNode) -> Mapper:
    resize = FixedOrderResize(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST, "choice")
    mapper = BoxMapper([resize], with_labels=False)
    nms_threshold = config.get_head_config(cfg).NMS_THRESH_TEST
    return TileMapper(mapper, Tiling.from_config(cfg), nms_threshold, cfg.TEST.DETECTIONS_PER_IMAGE)


def to_prediction(cfg: CfgNode, image: Image.Image, output: Any) -> DetectionPrediction:
    return DetectionPrediction(
        image, cfg.DATA.CLASSES, **to_columns(output), suggested_threshold=cfg.EVAL.THRESHOLD
    )


register_task(
    "detection",
    Task(
        datasets=DetectionDatasets(),
        evaluator=DetectionEvaluator(),
        autoconfig=DetectionAutoConfig(),
        export_wrapper=DetectorExportWrapper,
        build_stages=build_detection_stages,
        build_test_mapper=build_test_mapper,
        to_prediction=to_prediction,
        pseudo_labeler=DetectionPseudoLabeler(),
        fine_tuning=DetectorFineTuning(),
        flip_keys=("INPUT.RANDOM_FLIP",),
        batch_sizes={"cpu": 1, "cuda": 8},
    ),
)
register_config(
    config.add_detection_config,
    config.validate_detection_config,
    config.ROLES,
    task="detection",
    detectron2_keys=config.DETECTRON2_KEYS,
    find_unused_keys=find_unused_detection_keys,
)
