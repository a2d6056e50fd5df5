"""Registers the re-identification task and its config keys."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from PIL import Image

import clipgap.classification.task  # noqa: F401  Registers the task that this one extends.
from clipgap.classification.autoconfig import ClassificationAutoConfig
from clipgap.classification.stages import ClassifierStage
from clipgap.config.rules import (
    POSITIVE,
    Rule,
    build_size_rule,
    check_rules_for_setting,
    require_one_of,
    require_subclass,
)
from clipgap.config.schema import register_config
from clipgap.config.unused_keys import UnusedKeys
from clipgap.data.catalog import resolve_dataset
from clipgap.data.mappers import Mapper
from clipgap.engine.autoconfig import AutoConfigOptions
from clipgap.engine.stages import Stage
from clipgap.engine.task import get_task, register_task
from clipgap.errors import UserError
from clipgap.reid.datasets import PersonSample, ReidDatasets
from clipgap.reid.evaluator import ReidEvaluator
from clipgap.reid.model import IdentityEmbedder, PersonMapper
from clipgap.reid.prediction import EmbeddingExportWrapper, EmbeddingPrediction

UNUSED_KEYS = """CLASSIFIER.IMAGE_SIZE CLASSIFIER.FULL_IMAGE CLASSIFIER.AUGMENTATION DATA.SHOTS
    CLASSIFIER.TEMPLATES CLASSIFIER.FEATURE_CACHE PROMPTSTYLER. ARCFACE. CONTEXT. APPLENET."""


def add_reid_config(cfg: CfgNode) -> None:
    cfg.REID = CfgNode()
    cfg.REID.INPUT_SIZE = [256, 128]  # Height and width.
    cfg.REID.EMBEDDING_DIM = 512


def validate_reid_config(cfg: CfgNode) -> None:
    is_size, size_description = build_size_rule(32)
    rules: dict[str, Rule] = {
        "MODEL.META_ARCHITECTURE": require_subclass(META_ARCH_REGISTRY, IdentityEmbedder),
        "MODEL.ENCODER.SOURCE": require_one_of("timm"),
        "REID.INPUT_SIZE": (lambda x: x and is_size(x), size_description.removeprefix("[], or ")),
        "REID.EMBEDDING_DIM": POSITIVE,
        "SOLVER.IMS_PER_BATCH": (lambda size: size > 1, "2 or more"),
        "DATA.VALIDATION": (lambda name: not name, "empty"),
    }
    check_rules_for_setting(cfg, rules, f"RUN.TASK {cfg.RUN.TASK}")


def find_unused_reid_keys(cfg: CfgNode) -> Iterator[UnusedKeys]:
    yield UnusedKeys(UNUSED_KEYS, "in re-identification")


class EmbedderStage(ClassifierStage):
    name = "embedder"

    def build_mapper(self) -> Mapper:
        height, width = self.cfg.REID.INPUT_SIZE
        return PersonMapper(height, width, self.cfg.CLASSIFIER.FLIP, jitter_color=True)


class ReidAutoConfig(ClassificationAutoConfig):
    base_config = "reid/market_to_duke"

    def update_config(self, cfg: CfgNode, options: AutoConfigOptions) -> None:
        raise UserError(
            "Re-identification does not support --data. List the dataset in DATA.SETS, as "
            "`- {name: NAME, path: DIRECTORY}`, and in DATASETS.TRAIN."
        )


def build_reid_stages(cfg: CfgNode) -> list[Stage]:
    """Give each identity of each training set a class."""
    provider, cfg = ReidDatasets(), cfg.clone()
    specs = (resolve_dataset(cfg, name, provider) for name in cfg.DATASETS.TRAIN)
    splits = [split for spec in specs for split in provider.load_training_splits(cfg, spec)]
    indices: dict[str, int] = {}
    for split in splits:
        split.samples = [
            replace(x, label=indices.setdefault(f"{split.name} {x.label}", len(indices)))
            for x in cast(list[PersonSample], split.samples)
        ]
    cfg.DATA.CLASSES = list(indices)
    return [EmbedderStage(cfg, splits)]


def build_test_mapper(cfg: CfgNode) -> Mapper:
    return PersonMapper(*cfg.REID.INPUT_SIZE)


def to_prediction(cfg: CfgNode, image: Image.Image, output: Any) -> EmbeddingPrediction:
    return EmbeddingPrediction(image, [], output["embedding"].cpu().numpy())


register_task(
    "reid",
    replace(
        get_task("classification"),
        datasets=ReidDatasets(),
        evaluator=ReidEvaluator(),
        autoconfig=ReidAutoConfig(),
        export_wrapper=EmbeddingExportWrapper,
        build_stages=build_reid_stages,
        build_test_mapper=build_test_mapper,
        to_prediction=to_prediction,
        pseudo_labeler=None,
    ),
    extends="classification",
)
register_config(
    add_reid_config, validate_reid_config, task="reid", find_unused_keys=find_unused_reid_keys
)
