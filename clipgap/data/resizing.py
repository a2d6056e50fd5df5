"""The sizes and regions of test-time resizes. A size is (width, height)."""

from collections.abc import Sequence
from pathlib import Path

from clipgap.data.images import Size, UnreadableImageError

MIN_IMAGE_SIDE = 16  # The stride of a detector's backbone, in pixels.
MAX_ASPECT_RATIO = 4  # For a segmenter: the maximum long side, in requested short sides.


def compute_detector_size(size: Size, min_size: int, max_size: int) -> Size:
    """Return the size that detectron2's `ResizeShortestEdge` gives, with the same rounding."""
    if not min_size:
        return size
    short_side = min(size)
    sides = [min_size if side == short_side else min_size / short_side * side for side in size]
    scale = min(1, max_size / max(sides))
    return int(sides[0] * scale + 0.5), int(sides[1] * scale + 0.5)


def check_detector_size(size: Sequence[int], path: Path) -> None:
    """Raise `UnreadableImageError` if the image `path` is too narrow at the resized `size`."""
    if min(size) < MIN_IMAGE_SIDE:
        raise UnreadableImageError(
            f"{path}: shorter side is under {MIN_IMAGE_SIDE} px after resizing"
        )


def compute_segmenter_size(size: Size, size_spec: Sequence[int]) -> Size:
    """`size_spec` is [width, height] or [short side]. A short side of 0 keeps `size`."""
    if len(size_spec) == 2:
        return size_spec[0], size_spec[1]
    return scale_size(size, size_spec[0] / max(min(size), max(size) / MAX_ASPECT_RATIO) or 1)


def scale_size(size: Size, scale: float) -> Size:
    return max(1, round(scale * size[0])), max(1, round(scale * size[1]))


def get_center_box(width: int, height: int) -> tuple[float, float, float, float]:
    """Return x0, y0, x1, y1 of the largest centered square."""
    side = min(width, height)
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
