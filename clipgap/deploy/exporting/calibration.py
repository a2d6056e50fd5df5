"""The data of an int8 export: images to calibrate on, and labels to measure its accuracy."""

import logging
import random
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from torch import nn

from clipgap.api.dataset_entries import add_training_sets, open_dataset
from clipgap.config.defaults import VALIDATION_SEPARATOR
from clipgap.data.catalog import resolve_dataset
from clipgap.data.images import UnreadableImageError
from clipgap.data.structures import Split
from clipgap.engine.inference import predict_split, score_predictions
from clipgap.engine.task import get_domain, get_task
from clipgap.errors import UserError
from clipgap.runtimes.exported_model import ExportedModel
from clipgap.runtimes.pipelines import Pipeline
from clipgap.utils.console import log_warnings

logger = logging.getLogger(__name__)
CALIBRATION_IMAGE_COUNT = 128
MAX_VALIDATION_IMAGES = 500  # Per dataset.
MAX_EXPECTED_LOSS = 1.0  # In points of the task's metric.


def build_data_config(cfg: CfgNode, data: Mapping[str, str | Path], path: Path) -> CfgNode:
    """Return a copy of `cfg` for an export to `path`. `data`, if any, replaces its datasets."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.OUTPUT_DIR, cfg.EVAL.RESAMPLES = str(path.parent), 0
    if data:
        cfg.DATA.SETS, cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = [], (), ()
        datasets = [open_dataset(*item, cfg.RUN.TASK) for item in data.items()]
        add_training_sets(cfg, datasets, select_weights=False)
    return cfg


def load_calibration_batches(cfg: CfgNode, pipeline: Pipeline) -> list[np.ndarray]:
    """Return a seeded sample of DATASETS.TRAIN as the graph's inputs, each [1, H, W, 3]."""
    provider, batches = get_task(cfg).datasets, []
    try:
        specs = [resolve_dataset(cfg, name, provider) for name in cfg.DATASETS.TRAIN]
        splits = [split for spec in specs for split in provider.load_training_splits(cfg, spec)]
    except UserError as error:
        raise UserError(
            f"--precision int8 needs the training images, which cannot be loaded. {error}"
            + ("" if "--data" in str(error) else " Or name a dataset with --data NAME=PATH.")
        ) from error
    samples = [sample for split in splits for sample in split.samples]
    for sample in random.Random(0).sample(samples, len(samples)):
        try:
            batches.append(pipeline.preprocess(sample.read(), sample.path).pixels)
        except UnreadableImageError as error:
            log_warnings([f"Skipping {error}."])
        if len(batches) == CALIBRATION_IMAGE_COUNT:
            break
    if not batches:
        raise UserError(
            "--precision int8 is calibrated on training images, but the model's DATASETS.TRAIN "
            "has no readable one. Name a dataset with --data NAME=PATH."
        )
    return batches


def load_validation_splits(cfg: CfgNode) -> list[Split]:
    """Load DATA.VALIDATION, else the test sets of the training domains, else all test sets."""
    cfg = cfg.clone()
    try:
        names = list(filter(None, cfg.DATA.VALIDATION.split(VALIDATION_SEPARATOR)))
        domains = {get_domain(cfg, name) for name in cfg.DATASETS.TRAIN}
        names = names or [name for name in cfg.DATASETS.TEST if get_domain(cfg, name) in domains]
        cfg.DATASETS.TEST = tuple(names or cfg.DATASETS.TEST)
        if not cfg.DATASETS.TEST:
            raise UserError("The model has no validation or test set. Pass --data NAME=PATH.")
        return get_task(cfg).datasets.load_test_splits(cfg, MAX_VALIDATION_IMAGES)
    except UserError as error:
        logger.warning(f"The accuracy in int8 cannot be measured. {error}")
        return []


def report_accuracy(cfg: CfgNode, model: nn.Module, exported: ExportedModel, split: Split) -> None:
    """Log the scores of the PyTorch `model` and of its `exported` file on `split`."""
    fp32_score, int8_score = (
        score_predictions(cfg, split, predict_split(cfg, x, split)).value for x in (model, exported)
    )
    message = (
        f"{get_task(cfg).evaluator.metric} on {split.name} ({len(split.samples)} images): "
        f"{fp32_score:.1f} in PyTorch, {int8_score:.1f} in int8 ({int8_score - fp32_score:+.1f})."
    )
    if fp32_score - int8_score > MAX_EXPECTED_LOSS:
        logger.warning(f"{message} If that loss is too large, use --precision fp16.")
    else:
        logger.info(message)
