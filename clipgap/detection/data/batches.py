"""The detector's training batches: image sampling, cropping and corruption."""

from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data.detection_utils import build_augmentation

from clipgap.data.loader import TrainingBatches
from clipgap.data.mappers import BoxMapper
from clipgap.data.samplers import BalancedBatches, mix_datasets
from clipgap.data.structures import BoxSample, Split
from clipgap.data.transforms.corruptions import Diversify
from clipgap.detection.data.backgrounds import add_backgrounds, select_training_images
from clipgap.detection.data.object_crops import add_object_crops
from clipgap.errors import UserError

NO_CLASS = -1  # Images without boxes, and pseudo-labeled ones, are sampled as a separate class.


def build_detector_batches(
    cfg: CfgNode, splits: list[Split], pseudo_labeled: Split | None = None
) -> TrainingBatches:
    samples, backgrounds = _select_training_samples(cfg, [*splits, *filter(None, [pseudo_labeled])])
    common_args: dict[str, Any] = {
        "samples": samples,
        "mapper": add_backgrounds(cfg, _build_mapper(cfg, samples), len(samples), backgrounds),
        "batch_size": cfg.SOLVER.IMS_PER_BATCH,
        "seed": cfg.SEED,
        "workers": cfg.DATALOADER.NUM_WORKERS,
    }
    batches = TrainingBatches(**common_args, group_by_shape=cfg.DATALOADER.ASPECT_RATIO_GROUPING)
    if cfg.SAMPLING.BALANCED:
        classes = [
            [NO_CLASS] if x.is_pseudo_labeled else np.unique(x.classes).tolist() or [NO_CLASS]
            for x in samples
        ]
        batches = BalancedBatches(**common_args, classes=classes, steps=cfg.SOLVER.MAX_ITER)
    return mix_datasets(batches, splits, cfg.DATALOADER.BALANCE_DATASETS, pseudo_labeled)


def _build_mapper(cfg: CfgNode, samples: list[BoxSample]) -> BoxMapper:
    mapper = BoxMapper(build_augmentation(cfg, is_train=True), with_labels=True)
    diversify_cfg = cfg.DIVERSIFY
    if diversify_cfg.PROBABILITY:
        mapper.pixel_transform = Diversify(
            diversify_cfg.FAMILIES, diversify_cfg.PROBABILITY, diversify_cfg.STRENGTH
        )
        mapper.two_views = diversify_cfg.ALIGN_WEIGHT > 0
    if cfg.SAMPLING.CROP_SIZE or cfg.TILING.SCALE:
        crop_size = add_object_crops(cfg, mapper, samples)
        box_count = max(len(sample.boxes) + len(sample.ignored_boxes) for sample in samples)
        mapper.padded_shape = (*crop_size, box_count)
    return mapper


def _select_training_samples(
    cfg: CfgNode, splits: list[Split]
) -> tuple[list[BoxSample], list[BoxSample]]:
    samples = [s for split in splits for s in split.samples if isinstance(s, BoxSample)]
    labeled = [sample for sample in samples if len(sample.boxes)]
    if not labeled:
        raise UserError(
            f"{', '.join(cfg.DATASETS.TRAIN)} has no box of any class in DATA.CLASSES "
            f"({', '.join(cfg.DATA.CLASSES)}). Set DATA.CLASSES to the names in the labels."
        )
    return select_training_images(cfg, samples)
