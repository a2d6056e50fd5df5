"""Object-centered random crops for training."""

import logging
import math
from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T

from clipgap.data.mappers import BoxMapper
from clipgap.data.structures import BoxSample
from clipgap.detection.tiling import Tiling
from clipgap.utils.sizes import round_up

logger = logging.getLogger(__name__)
UNIFORM_CROP_PROBABILITY = 0.15  # These crops ignore the boxes, to include sky and road.
MIN_VISIBLE_FRACTION = 0.3  # A box is kept only if this fraction of its area is inside the crop.
MIN_TILED_BOX_SIDE = 3  # In pixels. A coarse level shrinks small objects until they are invisible.
BOX_SIZE_PERCENTILE = 80  # A crop must cover this percentile of each class's box sizes.


def add_object_crops(
    cfg: CfgNode, mapper: BoxMapper, samples: Sequence[BoxSample]
) -> tuple[int, int]:
    """Replace the resize of `mapper` with crops of SAMPLING.CROP_SIZE, or else of a tile's size.

    Return the maximum (height, width) of a crop.
    """
    tiling = Tiling.from_config(cfg)
    class_counts = np.bincount(np.concatenate([sample.classes for sample in samples])).clip(min=1)
    class_weights = 1 / class_counts if cfg.SAMPLING.BALANCED else np.ones(len(class_counts))
    requested_size = tuple(cfg.SAMPLING.CROP_SIZE or (tiling.short_side, tiling.long_side))
    size = fit_crop_size(requested_size, samples, np.mean(cfg.INPUT.MIN_SIZE_TRAIN))
    if size != requested_size:
        logger.info(f"Increasing SAMPLING.CROP_SIZE to {size[0]}×{size[1]} to fit large objects.")
    crop = ObjectCrop(mapper.augmentations[0], size, class_weights)
    mapper.augmentations[0] = TiledObjectCrop(crop, tiling) if tiling.scale else crop
    mapper.min_visible_fraction = MIN_VISIBLE_FRACTION
    mapper.min_box_side = MIN_TILED_BOX_SIDE if tiling.scale else 0
    return size


def fit_crop_size(
    size: Sequence[int], samples: Sequence[BoxSample], short_side: float
) -> tuple[int, int]:
    """Return a (height, width) of at least `size` that fits most objects at scale `short_side`.

    Smaller crops would contain only fragments of large objects, which count as background.
    """
    classes = np.concatenate([sample.classes for sample in samples])
    box_sizes = np.concatenate(
        [(s.boxes[:, 2:] - s.boxes[:, :2]) * short_side / min(s.width, s.height) for s in samples]
    )
    class_sizes = [
        np.percentile(box_sizes[classes == c], BOX_SIZE_PERCENTILE, axis=0)
        for c in np.unique(classes)
    ]
    required_size = np.max(class_sizes, axis=0)[::-1]
    rounded_size = [round_up(math.ceil(side)) for side in required_size]
    height, width = np.where(required_size > size, rounded_size, size).astype(int).tolist()
    return height, width


class ObjectCrop(T.Augmentation):
    """Scales an image as `resize` would, and crops a window that contains one of its boxes.

    Only the window is resampled. The box is sampled in proportion to `class_weights` [classes].
    """

    def __init__(
        self, resize: T.Augmentation, size: tuple[int, int], class_weights: np.ndarray
    ) -> None:
        """`size` is the window's (height, width) after scaling, clipped to the image size."""
        super().__init__()
        self.resize, self.size, self.class_weights = resize, size, class_weights

    def get_transform(self, image: np.ndarray, sample: BoxSample) -> T.Transform:
        scale = self.resize.get_transform(image).new_h / len(image)
        position = np.random.rand(2)
        return self._build_crop(image, scale, position, self._sample_box(sample))

    def _sample_box(self, sample: BoxSample) -> np.ndarray | None:
        if not len(sample.boxes) or np.random.rand() < UNIFORM_CROP_PROBABILITY:
            return None
        weights = self.class_weights[sample.classes]
        if sample.is_pseudo_labeled:
            weights = np.ones_like(weights)
        return sample.boxes[np.random.choice(len(weights), p=weights / weights.sum())]

    def _build_crop(
        self, image: np.ndarray, scale: float, position: np.ndarray, box: np.ndarray | None
    ) -> T.Transform:
        """Crop around `box`, or without one at `position` [2], from 0 to 1 within the image."""
        image_size = np.array(image.shape[1::-1])  # All pairs in this method are (x, y).
        size = np.minimum(self.size[::-1], (image_size * scale).round()).astype(int)
        window = (size / scale).round().clip(1, image_size).astype(int)
        corner = position * (image_size - window)
        if box is not None:
            # For a corner between these bounds, the window contains the box or lies inside it.
            bounds = np.clip([box[2:] - window, box[:2]], 0, image_size - window)
            corner = bounds[0] + np.random.rand(2) * (bounds[1] - bounds[0])
        crop = T.CropTransform(*corner.round().astype(int).tolist(), *window.tolist())
        return T.TransformList(
            [crop, T.ResizeTransform(*window[::-1].tolist(), *size[::-1].tolist())]
        )


class TiledObjectCrop(ObjectCrop):
    """Crops a tiled image at the scale of a pyramid level that detects the sampled box.

    That scale is varied by the ratio of the training size of `resize` to the test size.
    """

    def __init__(self, crop: ObjectCrop, tiling: Tiling) -> None:
        super().__init__(crop.resize, crop.size, crop.class_weights)
        self.tiling = tiling

    def get_transform(self, image: np.ndarray, sample: BoxSample) -> T.Transform:
        height, width = image.shape[:2]
        if not self.tiling.is_tiled(width, height):
            return super().get_transform(image, sample)
        levels = self.tiling.list_levels(width, height)
        if (box := self._sample_box(sample)) is not None:
            box_size = (box[2:] - box[:2]).max()
            levels = [x for x in levels if x.min_box_size <= box_size <= x.max_box_size]
        training_size = self.resize.get_transform(np.empty((1, 1))).new_h
        scale = (
            levels[np.random.randint(len(levels))].scale * training_size / self.tiling.short_side
        )
        return self._build_crop(image, scale, np.random.rand(2), box)
