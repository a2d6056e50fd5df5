"""Boxes of images whose size differs from the size that their labels declare."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clipgap.data.formats.annotation import Annotation
from clipgap.data.images import Size

ASPECT_RATIO_TOLERANCE = 0.01  # Relative, in addition to one pixel of rounding.
CENTER_PERCENTILE = 95  # A few boxes can be outside even a correct declared size.
# This many distinct boxes do not all fit in this fraction of their image's sides by chance.
MIN_BOX_COUNT, MAX_SIDE_FRACTION = 30, 0.8

type DeclaredSize = tuple[float, float]


class SizeMismatchError(Exception):
    """An image's boxes cannot be mapped to its pixels. The message names the file and the cause."""


class _BoxExtent(NamedTuple):
    """How far the boxes of all images with one declared size reach."""

    center: np.ndarray  # (x, y): CENTER_PERCENTILE of the box centers.
    corner: np.ndarray  # (x, y): the maximum of the bottom right corners.
    box_count: int


class BoxRescaler:
    """Rescales the boxes of images that were resized after labeling.

    A declared size can also be a placeholder, or be outdated although the boxes were updated. One
    image cannot show that, so the decision uses all boxes with the same declared size.
    """

    def __init__(self, annotations: Iterable[Annotation]) -> None:
        """`annotations` are those of the entire dataset. They are read at the first mismatch."""
        self._annotations = annotations
        self._mismatches: dict[str, list[str]] = defaultdict(list)  # By the action taken.

    def rescale(
        self, annotation: Annotation, image: Path, source: Path | str, sizes: tuple[Size, Size]
    ) -> Annotation:
        """Return `annotation`, read from `source`, for the `read_sizes` of `image`.

        Raises `SizeMismatchError` if the image was cropped, padded, rotated or stretched.
        """
        declared_size, (stored_size, display_size) = annotation.size, sizes
        if declared_size is None or declared_size in sizes:
            return annotation
        if not annotation.names:
            return replace(annotation, size=None)
        mismatch = (
            f"{image} is {display_size[0]}×{display_size[1]}, but {source} declares "
            f"{declared_size[0]:g}×{declared_size[1]:g}"
        )
        if not annotation.relative and self._is_size_wrong(declared_size, display_size):
            action = "The box positions contradict the declared size, so the boxes are unchanged"
            self._mismatches[action].append(mismatch)
            return replace(annotation, size=None)
        for size in (display_size, stored_size):
            if _has_same_aspect_ratio(size, declared_size):
                self._mismatches["The boxes are rescaled to the actual size"].append(mismatch)
                scale = 1 if annotation.relative else np.tile(np.divide(size, declared_size), 2)
                return replace(annotation, boxes=annotation.boxes * scale, size=size)
        raise SizeMismatchError(
            f"{mismatch}. The aspect ratios differ, so the image may have been cropped, padded, "
            "rotated or stretched after labeling. Restore it, or correct its size and boxes"
        )

    def list_warnings(self) -> list[str]:
        """Return one warning for each action that `rescale` has taken."""
        return [
            f"{mismatches[0]}. {action} ({len(mismatches)} images)."
            for action, mismatches in self._mismatches.items()
        ]

    def _is_size_wrong(self, declared_size: DeclaredSize, actual_size: Size) -> bool:
        """Return True if the boxes exceed `declared_size`, or all fit a smaller `actual_size`."""
        extent = self._extents[declared_size]
        return bool((extent.center > declared_size).any()) or bool(
            extent.box_count >= MIN_BOX_COUNT
            and np.divide(actual_size, declared_size).min() <= MAX_SIDE_FRACTION
            and (extent.corner <= np.add(actual_size, 1)).all()
        )

    @cached_property
    def _extents(self) -> dict[DeclaredSize, _BoxExtent]:
        boxes_by_size = defaultdict(list)
        for annotation in self._annotations:
            if annotation.size and annotation.names and not annotation.relative:
                boxes_by_size[annotation.size].append(annotation.boxes)
        return {size: _compute_extent(np.vstack(boxes)) for size, boxes in boxes_by_size.items()}


def _compute_extent(boxes: np.ndarray) -> _BoxExtent:
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    center = np.percentile(centers, CENTER_PERCENTILE, axis=0, method="lower")
    return _BoxExtent(center, boxes[:, 2:].max(axis=0), len(np.unique(boxes, axis=0)))


def _has_same_aspect_ratio(first: DeclaredSize, second: DeclaredSize) -> bool:
    ratio = (first[0] * second[1]) / (first[1] * second[0])
    return abs(ratio - 1) <= ASPECT_RATIO_TOLERANCE + 1 / max(min(*first, *second), 16)
