"""Keeping the images that a model was trained on out of its test sets."""

import logging
from collections.abc import Set
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from detectron2.config import CfgNode

from clipgap.data.catalog import get_dataset_entry
from clipgap.data.identity import find_copies, identify_images
from clipgap.data.structures import Split
from clipgap.engine.history import DataHistory
from clipgap.errors import format_names
from clipgap.utils.strings import normalize_name

logger = logging.getLogger(__name__)
# A test set with this fraction of training images is from a source domain, whatever its name.
MIN_SOURCE_FRACTION = 0.1


@dataclass
class ScreenedSplit:
    split: Split  # The images to score.
    unseen: bool
    excluded: list[str]  # The ids of the training images that were removed from `split`.
    training_ids: set[str]  # The ids of those that remain in it.
    adapted: bool = False  # The model trained on unlabeled images of this set or its domain.


def screen_split(cfg: CfgNode, split: Split, history: DataHistory) -> ScreenedSplit:
    """Decide which images of a test set to score, and whether it is unseen or adapted to."""
    screened = _remove_training_images(cfg, split, history.domains, history.images)
    unlabeled_domains = set(map(normalize_name, history.unlabeled_domains))
    screened.adapted = screened.unseen and normalize_name(split.domain) in unlabeled_domains
    if len(history.unlabeled_images):
        samples = screened.split.samples
        identities = identify_images(sample.path for sample in samples)
        is_copy = find_copies(identities, history.unlabeled_images)
        if copy_ids := [sample.image_id for sample in compress(samples, is_copy)]:
            logger.warning(
                f"{split.name}: {len(copy_ids)} of {len(samples)} images were among the unlabeled "
                f"training images, so this set is not unseen: {format_names(copy_ids)}."
            )
            screened.adapted, screened.unseen = screened.unseen, False
    return screened


def _remove_training_images(
    cfg: CfgNode, split: Split, source_domains: Set[str], training_images: np.ndarray
) -> ScreenedSplit:
    """Remove the copies of `training_images`, which are `IDENTITY` values, from a test set.

    They are kept if nothing else would remain, or if the set is a requested `train` or `all` split.
    """
    unseen = split.domain not in source_domains
    requested_split = get_dataset_entry(cfg, split.name).get("part", "")
    if not len(training_images):
        if not unseen and split.is_custom and requested_split in ("", "train", "all"):
            logger.warning(
                f"The model was trained on {split.domain}, and its file does not record on which "
                f"images. If {split.name} has the same ones, evaluate on PATH:val."
            )
        return ScreenedSplit(split, unseen, [], set())
    is_copy = find_copies(identify_images(sample.path for sample in split.samples), training_images)
    copy_ids = [sample.image_id for sample in compress(split.samples, is_copy)]
    if not copy_ids:
        return ScreenedSplit(split, unseen, [], set())
    message = (
        f"{split.name}: {len(copy_ids)} of {len(is_copy)} images were used in training, or are "
        f"copies of such images: {format_names(copy_ids)}."
    )
    unseen = unseen and len(copy_ids) < MIN_SOURCE_FRACTION * len(is_copy)
    if is_copy.all() or (requested_split in ("train", "all") and not unseen):
        logger.warning(f"{message} Its score does not measure generalization.")
        return ScreenedSplit(split, False, [], set(copy_ids))
    logger.warning(f"{message} They are not scored.")
    held_out = replace(split, samples=list(compress(split.samples, ~is_copy)))
    return ScreenedSplit(held_out, unseen, copy_ids, set())
