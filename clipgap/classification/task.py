"""Registers the classification task and its config keys."""

from typing import Any

from detectron2.config import CfgNode
from PIL import Image

from clipgap.classification import config
from clipgap.classification.autoconfig import ClassificationAutoConfig
from clipgap.classification.data.feature_cache import BATCH_SIZES
from clipgap.classification.data.provider import ClassificationDatasets
from clipgap.classification.evaluator import ClassificationEvaluator
from clipgap.classification.export_wrapper import ClassifierExportWrapper
from clipgap.classification.fine_tuning import ClassifierFineTuning
from clipgap.classification.leave_one_out import build_leave_one_out_stages
from clipgap.classification.modeling.prompted import ZeroShotClip
from clipgap.classification.modeling.promptstyler import PromptStyler
from clipgap.classification.prediction import ClassificationPrediction
from clipgap.classification.pseudo_labeler import ClassificationPseudoLabeler
from clipgap.classification.stages import (
    ClassifierStage,
    StyleHeadStage,
    ZeroShotStage,
    load_training_splits,
)
from clipgap.classification.unused_keys import find_unused_classification_keys
from clipgap.config.schema import register_config
from clipgap.data.class_names import get_class_prompt_names
from clipgap.data.mappers import Mapper
from clipgap.engine.stages import Stage
from clipgap.engine.task import Task, register_task
from clipgap.styles.stage import StyleStage


def build_classification_stages(cfg: CfgNode) -> list[Stage]:
    cfg, splits = load_training_splits(cfg)
    if config.is_method(cfg, PromptStyler):
        styles = StyleStage(cfg, get_class_prompt_names(cfg), config.CLASSIFIER_STAGE_KEYS)
        return [styles, StyleHeadStage(cfg, styles)]
    if config.is_method(cfg, ZeroShotClip):
        return [ZeroShotStage(cfg, splits)]
    if cfg.CLASSIFIER.LEAVE_ONE_OUT:
        return build_leave_one_out_stages(cfg, splits)
    return [ClassifierStage(cfg, splits)]


def build_test_mapper(cfg: CfgNode) -> Mapper:
    return config.build_square_mapper(cfg, training=False)


def to_prediction(cfg: CfgNode, image: Image.Image, output: Any) -> ClassificationPrediction:
    return ClassificationPrediction(image, cfg.DATA.CLASSES, output["probabilities"].cpu().numpy())


register_task(
    "classification",
    Task(
        datasets=ClassificationDatasets(),
        evaluator=ClassificationEvaluator(),
        autoconfig=ClassificationAutoConfig(),
        export_wrapper=ClassifierExportWrapper,
        build_stages=build_classification_stages,
        build_test_mapper=build_test_mapper,
        to_prediction=to_prediction,
        batch_sizes=BATCH_SIZES,
        pseudo_labeler=ClassificationPseudoLabeler(),
        fine_tuning=ClassifierFineTuning(),
        cache_keys=("CLASSIFIER.FEATURE_CACHE",),
        flip_keys=("CLASSIFIER.FLIP",),
    ),
)
register_config(
    config.add_classification_config,
    config.validate_classification_config,
    config.ROLES,
    task="classification",
    find_unused_keys=find_unused_classification_keys,
)
