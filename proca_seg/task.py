"""Registers the segmentation task and its config keys."""

from typing import Any

from detectron2.config import CfgNode
from PIL import Image

from clipgap.config.linked_keys import KEY_LINKS
from clipgap.config.schema import register_config
from clipgap.data.mappers import Mapper
from clipgap.engine.task import Task, register_task
from proca_seg import config
from proca_seg.autoconfig import SegmentationAutoConfig
from proca_seg.data.datasets import SegmentationDatasets
from proca_seg.data.mappers import FullImageMapper
from proca_seg.evaluator import SegmentationEvaluator
from proca_seg.export_wrapper import SegmenterExportWrapper
from proca_seg.fine_tuning import SegmenterFineTuning
from proca_seg.prediction import SegmentationPrediction
from proca_seg.pseudo_labeler import SegmentationPseudoLabeler
from proca_seg.schedule import link_max_iter
from proca_seg.stages import build_proca_stages
from proca_seg.unused_keys import find_unused_segmentation_keys


def build_test_mapper(cfg: CfgNode) -> Mapper:
    return FullImageMapper(config.get_inference_size(cfg))


def to_prediction(cfg: CfgNode, image: Image.Image, output: Any) -> SegmentationPrediction:
    return SegmentationPrediction(image, cfg.DATA.CLASSES, output["labels"].cpu().numpy())


KEY_LINKS.append(link_max_iter)
register_task(
    "segmentation",
    Task(
        datasets=SegmentationDatasets(),
        evaluator=SegmentationEvaluator(),
        autoconfig=SegmentationAutoConfig(),
        export_wrapper=SegmenterExportWrapper,
        build_stages=build_proca_stages,
        build_test_mapper=build_test_mapper,
        to_prediction=to_prediction,
        pseudo_labeler=SegmentationPseudoLabeler(),
        fine_tuning=SegmenterFineTuning(),
        flip_keys=(*(f"PROCA.{s}.FLIP" for s in config.TRAINED_STAGES), "SEGMENTER.TEST_MIRROR"),
    ),
)
register_config(
    config.add_segmentation_config,
    config.validate_segmentation_config,
    config.ROLES,
    task="segmentation",
    detectron2_keys=("MODEL.SEM_SEG_HEAD.NAME",),
    find_unused_keys=find_unused_segmentation_keys,
)
