"""Training on background images, which have no object of any class."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from clipgap.data.mappers import Mapper
from clipgap.data.structures import BoxSample, Sample

logger = logging.getLogger(__name__)


def is_background(sample: BoxSample) -> bool:
    """An image with a crowd region is no background: it has objects without individual boxes."""
    return not len(sample.boxes) and sample.crowds is None


@dataclass
class BackgroundMapper:
    """With `probability`, maps a random one of `backgrounds` instead of the given sample.

    Their fraction is therefore the same for every way of sampling the images with boxes.
    """

    mapper: Mapper
    backgrounds: Sequence[Sample]
    probability: float

    def __call__(self, sample: Sample) -> dict[str, Any]:
        if np.random.rand() < self.probability:
            sample = self.backgrounds[np.random.randint(len(self.backgrounds))]
        return self.mapper(sample)


def select_training_images(
    cfg: CfgNode, samples: Sequence[BoxSample]
) -> tuple[list[BoxSample], list[BoxSample]]:
    """Return the images for the sampler, and the backgrounds for `add_backgrounds`."""
    selected, backgrounds = [sample for sample in samples if len(sample.boxes)], []
    labeled_count = len(selected)
    if not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        if cfg.SAMPLING.MAX_BACKGROUND_FRACTION:
            backgrounds = list(filter(is_background, samples))
        else:
            selected = list(samples)
    image_count = len(selected) + len(backgrounds)
    logger.info(f"Training on {image_count} images, {image_count - labeled_count} without boxes.")
    if image_count < len(samples):
        logger.info(f"Excluding {len(samples) - image_count} images without boxes from training.")
    return selected, backgrounds


def add_backgrounds(
    cfg: CfgNode, mapper: Mapper, labeled_count: int, backgrounds: Sequence[Sample]
) -> Mapper:
    """Sample `backgrounds` at their fraction of all images, up to MAX_BACKGROUND_FRACTION."""
    if not backgrounds:
        return mapper
    fraction = len(backgrounds) / (len(backgrounds) + labeled_count)
    probability = min(fraction, cfg.SAMPLING.MAX_BACKGROUND_FRACTION)
    logger.info(f"Images without boxes are {100 * probability:.2g}% of the training samples.")
    return BackgroundMapper(mapper, backgrounds, probability)
