"""Raising a detector's limits on detections, proposals and training samples for dense labels."""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np
from detectron2.config import CfgNode

from clipgap.config.keys import flatten
from clipgap.config.loading import merge_values
from clipgap.data.structures import BoxSample
from clipgap.detection.compatibility import is_dense
from clipgap.detection.tiling import Tiling
from clipgap.evaluation.coco import STANDARD_MAX_DETECTIONS

logger = logging.getLogger(__name__)
# Each key's multiple of the box count of the densest image. Duplicates and false positives compete
# for the same limit.
TEST_LIMIT_FACTORS = {"TEST.DETECTIONS_PER_IMAGE": 2}
TWO_STAGE_LIMIT_FACTORS = {"MODEL.RPN.POST_NMS_TOPK_TEST": 4, "MODEL.RPN.PRE_NMS_TOPK_TEST": 12}
ONE_STAGE_LIMIT_FACTORS = {"MODEL.DENSE.PRE_NMS_TOPK_TEST": 12}
TEST_COUNT_MULTIPLE = 50  # The box count is rounded up to a multiple of this.
TRAINING_PROPOSALS_PER_BOX = 4
MAX_TRAINING_SAMPLES = 1024  # Anchors or RoIs per crop. This bounds the memory of a training step.


def _get_candidate_factors(cfg: CfgNode) -> dict[str, int]:
    return ONE_STAGE_LIMIT_FACTORS if is_dense(cfg) else TWO_STAGE_LIMIT_FACTORS


def get_candidate_limit(cfg: CfgNode) -> tuple[str, int]:
    """Return the key and value that limit the boxes that enter the final NMS, per image or tile."""
    key = next(iter(_get_candidate_factors(cfg)))
    return key, dict(flatten(cfg))[key]


def raise_test_limits(cfg: CfgNode, box_count: int) -> None:
    """Raise the inference limits for images with up to `box_count` boxes."""
    if box_count > STANDARD_MAX_DETECTIONS:
        rounded_count = TEST_COUNT_MULTIPLE * math.ceil(box_count / TEST_COUNT_MULTIPLE)
        factors = TEST_LIMIT_FACTORS | _get_candidate_factors(cfg)
        limits = {key: factor * rounded_count for key, factor in factors.items()}
        _raise_limits(cfg, limits, f"An image has {box_count} boxes")


def raise_training_limits(cfg: CfgNode, samples: Sequence[BoxSample]) -> None:
    """Raise the training limits until every box of a typical crop can be a positive sample."""
    image_counts = [len(sample.boxes) for sample in samples]
    if max(image_counts, default=0) <= STANDARD_MAX_DETECTIONS:
        return
    tiling = Tiling.from_config(cfg)
    crop_counts = [_estimate_crop_box_count(cfg, tiling, sample) for sample in samples]
    # Weighted by boxes, so that a minority of images counts if it has most of the objects.
    box_count = math.ceil(np.median(np.repeat(crop_counts, image_counts)))
    limits = {
        f"MODEL.RPN.{stage}_NMS_TOPK_TRAIN": TRAINING_PROPOSALS_PER_BOX * box_count
        for stage in ("PRE", "POST")
    }
    for name in ("RPN", "ROI_HEADS"):
        sample_count = math.ceil(box_count / (cfg.MODEL[name].POSITIVE_FRACTION or 1))
        limits[f"MODEL.{name}.BATCH_SIZE_PER_IMAGE"] = min(sample_count, MAX_TRAINING_SAMPLES)
    _raise_limits(cfg, limits, f"A training input has about {box_count} boxes")


def _estimate_crop_box_count(cfg: CfgNode, tiling: Tiling, sample: BoxSample) -> float:
    """Return the mean number of box centers in the crop-sized grid cell of a box."""
    image_size, crop_size = (sample.width, sample.height), cfg.SAMPLING.CROP_SIZE
    if tiling.is_tiled(*image_size):
        scale, crop_size = tiling.scale, crop_size or (tiling.short_side, tiling.long_side)
    elif crop_size:
        scale = tiling.compute_full_scale(*image_size)
    else:
        return len(sample.boxes)
    centers = scale * (sample.boxes[:, :2] + sample.boxes[:, 2:]) / 2
    _, cell_counts = np.unique(centers // crop_size[::-1] @ (1, 1j), return_counts=True)
    return np.average(cell_counts, weights=cell_counts)


def _raise_limits(cfg: CfgNode, limits: Mapping[str, int], cause: str) -> None:
    values = dict(flatten(cfg))  # A negative TEST.DETECTIONS_PER_IMAGE means no limit.
    if raised := {key: limit for key, limit in limits.items() if 0 <= values[key] < limit}:
        merge_values(cfg, raised, "the label density")
        settings = ", ".join(f"{key} {limit}" for key, limit in raised.items())
        logger.info(f"{cause}, so the defaults are now {settings}.")
