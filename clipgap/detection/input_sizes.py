"""Deriving a detector's input size, tiling and anchors from the boxes of a custom dataset.

A box's size is the square root of its area.
"""

import logging
import math
import statistics
from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode

from clipgap.backbones.trunks import PATCH_SIZE
from clipgap.data.structures import BoxSample
from clipgap.detection.tiling import Tiling

logger = logging.getLogger(__name__)
MIN_BOX_SIZE = 7  # In pixels at test size. Images are enlarged or tiled until small boxes reach it.
MIN_TILED_MEDIAN_SIZE = 14  # Boxes of MIN_BOX_SIZE are too hard to localize to be the typical ones.
SMALL_BOX_PERCENTILE, SMALL_IMAGE_PERCENTILE = 10, 1
MIN_CLASS_BOX_COUNT = 5  # A class with fewer boxes does not determine the sizes on its own.
MAX_ASPECT_RATIO = 4  # Of the network's input.
HD_FRAME = Tiling(short_side=720, long_side=1280, scale=0)  # The largest automatic input size.
# Tiling multiplies the inference time. An image that is not `_is_large` is therefore tiled only if
# that enlarges its boxes by this factor.
MIN_TILING_GAIN = 1.4


def compute_box_sizes(sample: BoxSample) -> np.ndarray:
    """Return the size of each box, in pixels of the original image."""
    return np.sqrt((sample.boxes[:, 2:] - sample.boxes[:, :2]).prod(axis=1))


def scale_input_sizes(cfg: CfgNode, short_side: int) -> None:
    """Scale all INPUT sizes by the same factor, so that MIN_SIZE_TEST becomes `short_side`."""
    input_cfg = cfg.INPUT
    factor = short_side / (input_cfg.MIN_SIZE_TEST or max(input_cfg.MIN_SIZE_TRAIN))
    if short_side:
        input_cfg.MIN_SIZE_TRAIN = tuple(round(factor * size) for size in input_cfg.MIN_SIZE_TRAIN)
        for key in ("MAX_SIZE_TRAIN", "MAX_SIZE_TEST"):
            input_cfg[key] = round(factor * input_cfg[key])
        input_cfg.MIN_SIZE_TEST = short_side


def set_input_sizes(cfg: CfgNode, samples: Sequence[BoxSample], requested_size: int) -> None:
    """Set `requested_size`, or if it is 0 a size that resolves the small boxes of `samples`."""
    # A minority of large images is tiled, rather than increasing the size of all others.
    ordinary_samples = [sample for sample in samples if not _is_large(sample)]
    samples = ordinary_samples if 2 * len(ordinary_samples) > len(samples) else samples
    short_sides, long_sides = np.sort([(sample.width, sample.height) for sample in samples]).T
    required_size = MIN_BOX_SIZE / _estimate_resolved_size(samples, 1 / short_sides)
    capped_size = round(min(required_size, HD_FRAME.short_side))
    scale_input_sizes(cfg, requested_size or max(cfg.INPUT.MIN_SIZE_TEST, capped_size))

    input_cfg = cfg.INPUT
    test_size, train_size = input_cfg.MIN_SIZE_TEST, max(input_cfg.MIN_SIZE_TRAIN)
    aspect_ratio = min(np.median(long_sides / short_sides), MAX_ASPECT_RATIO)
    input_cfg.MAX_SIZE_TEST = max(input_cfg.MAX_SIZE_TEST, round(aspect_ratio * test_size))
    input_cfg.MAX_SIZE_TRAIN = max(input_cfg.MAX_SIZE_TRAIN, round(aspect_ratio * train_size))
    canvas = [round(ratio * test_size / PATCH_SIZE) for ratio in (1, aspect_ratio)]
    is_portrait = np.mean([sample.height > sample.width for sample in samples]) > 0.5
    cfg.MODEL.VIT.CANVAS = canvas[::-1] if is_portrait else canvas


def set_tiling(cfg: CfgNode, samples: Sequence[BoxSample], requested_size: int) -> None:
    """Tile the images whose small boxes are under MIN_BOX_SIZE at test size.

    `requested_size` (--image-size) is the size of the full image, so it only produces a warning.
    """
    tiling = Tiling.from_config(cfg)
    candidates = [sample for sample in samples if _compute_tiling_threshold(tiling, sample) < 1]
    thresholds = [_compute_tiling_threshold(tiling, sample) for sample in candidates]
    if not candidates or _estimate_resolved_size(candidates, thresholds) >= MIN_BOX_SIZE:
        return
    unresolved = [
        sample
        for sample, threshold in zip(candidates, thresholds, strict=True)
        if compute_box_sizes(sample).min() * threshold < MIN_BOX_SIZE
    ]
    small_size = _estimate_resolved_size(candidates, np.ones(len(candidates)))
    median_size = np.median(np.concatenate(list(map(compute_box_sizes, unresolved))))
    short_side = np.median([min(sample.width, sample.height) for sample in unresolved])
    required_scale = max(
        MIN_BOX_SIZE / small_size,
        MIN_TILED_MEDIAN_SIZE / median_size,
        tiling.short_side / short_side,  # A panorama keeps the short side of an ordinary image.
        tiling.scale,
    )
    scale = math.ceil(round(100 * min(required_scale, 1), 6)) / 100
    image_count = f"{len(unresolved)} of {len(samples)} images"
    cause = f"{image_count} have a box under {MIN_BOX_SIZE} px at test size"
    if requested_size and not tiling.scale:
        logger.warning(
            f"With --image-size {requested_size}, {cause}. Omit the flag to tile them, or add "
            f"TILING.SCALE {scale}."
        )
        return
    min_side = min(max(sample.width, sample.height) for sample in unresolved)
    long_sides = (max(sample.width, sample.height) for sample in samples)
    min_size = max((side + 1 for side in long_sides if side < min_side), default=0)
    cfg.TILING.MIN_SIZE = min(min_size, tiling.min_size) if tiling.scale else min_size
    cfg.TILING.SCALE = scale
    logger.info(f"{cause}, so large images are tiled: TILING.SCALE {scale}.")


def set_anchor_sizes(cfg: CfgNode, samples: Sequence[BoxSample]) -> None:
    """Set anchors from the small boxes in a tile to the large boxes in a full image."""
    tiling, finest_sizes, coarsest_sizes = Tiling.from_config(cfg), [], []
    for sample in samples:
        sizes, image_size = compute_box_sizes(sample), (sample.width, sample.height)
        full_scale = tiling.compute_full_scale(*image_size)
        finest_sizes.append(sizes * (tiling.scale if tiling.is_tiled(*image_size) else full_scale))
        coarsest_sizes.append(sizes * full_scale)
    small_size = _estimate_small_size(samples, finest_sizes)
    large_size = np.percentile(np.concatenate(coarsest_sizes), 100 - SMALL_BOX_PERCENTILE)
    default_anchors = np.ravel(cfg.MODEL.ANCHOR_GENERATOR.SIZES)
    min_anchor = np.clip(small_size, default_anchors[0], default_anchors[2])
    max_anchor = max(large_size, default_anchors[-1])
    anchors = np.geomspace(min_anchor, max_anchor, len(default_anchors)).round().astype(int)
    cfg.MODEL.ANCHOR_GENERATOR.SIZES = anchors.reshape(len(cfg.MODEL.RPN.IN_FEATURES), -1).tolist()


def _is_large(sample: BoxSample) -> bool:
    """Return True for a panorama, and for an image of at least twice HD_FRAME's size."""
    size = sample.width, sample.height
    return max(size) > MAX_ASPECT_RATIO * min(size) or HD_FRAME.compute_full_scale(*size) <= 1 / 2


def _compute_tiling_threshold(tiling: Tiling, sample: BoxSample) -> float:
    """Return the scale that the boxes of `sample` must require to justify (finer) tiling."""
    image_size = sample.width, sample.height
    scale = tiling.scale if tiling.is_tiled(*image_size) else tiling.compute_full_scale(*image_size)
    if _is_large(sample):
        return scale
    return MIN_TILING_GAIN * max(scale, HD_FRAME.compute_full_scale(*image_size))


def _estimate_resolved_size(
    samples: Sequence[BoxSample], scales: Sequence[float] | np.ndarray
) -> float:
    """Return the size of a small box after each image is resized by its entry of `scales`.

    A box under MIN_BOX_SIZE in the original counts as MIN_BOX_SIZE, as upscaling adds no detail.
    """
    sizes_per_image = [
        scale * compute_box_sizes(sample).clip(min=MIN_BOX_SIZE)
        for sample, scale in zip(samples, scales, strict=True)
    ]
    return _estimate_small_size(samples, sizes_per_image)


def _estimate_small_size(samples: Sequence[BoxSample], sizes_per_image: list[np.ndarray]) -> float:
    """Return a low percentile of the sizes, or less if some images or a class need it."""
    sizes, classes = np.concatenate(sizes_per_image), np.concatenate([s.classes for s in samples])
    image_medians = [statistics.median(image_sizes.tolist()) for image_sizes in sizes_per_image]
    frequent_classes = np.flatnonzero(np.bincount(classes) >= MIN_CLASS_BOX_COUNT)
    return min(
        np.percentile(sizes, SMALL_BOX_PERCENTILE),
        # "higher" disregards a single image, which may be mislabeled.
        np.percentile(image_medians, SMALL_IMAGE_PERCENTILE, method="higher"),
        *(np.median(sizes[classes == class_index]) for class_index in frequent_classes),
    ).item()
