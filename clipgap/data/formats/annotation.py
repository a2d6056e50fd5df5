"""The format-independent box annotation of one image, and its conversion to a sample."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clipgap.data.class_names import ClassMatcher
from clipgap.data.images import Size, read_sizes
from clipgap.data.structures import BoxSample


class LabeledBox(NamedTuple):
    name: str
    box: list[float]  # x0, y0, x1, y1, as in `BoxSample`.
    difficult: bool = False
    crowd: bool = False  # A region that is not a target, and in which detections are ignored.


@dataclass(slots=True)
class Annotation:
    names: list[str]
    boxes: np.ndarray  # [G, 4], as in `BoxSample`.
    difficult: np.ndarray  # [G]
    crowd: np.ndarray  # [G]
    size: tuple[float, float] | None  # (width, height), if the label file declares it.
    relative: bool  # If True, `boxes` are fractions of the image size.
    # Image-level metadata, for the `ImageRecord` fields of the same names.
    attributes: Mapping[str, str] | None = None
    sequence: str = ""


def build_annotation(
    objects: Iterable[LabeledBox], size: tuple[float, float] | None = None, relative: bool = False
) -> Annotation:
    names, boxes, difficult, crowd = list(zip(*objects, strict=True)) or [()] * 4
    return Annotation(
        list(names),
        np.array(boxes, np.float64).reshape(-1, 4),
        np.array(difficult, bool),
        np.array(crowd, bool),
        size if size and min(size) > 0 else None,
        relative,
    )


def parse_number(value: Any) -> float:
    """Convert a number or a numeric string to a finite float, or raise `ValueError`."""
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{value.strip() if isinstance(value, str) else value!r} is not a number")
    return number


def compute_bounding_box(*coordinates: float) -> list[float]:
    """Return the bounding box of the points x, y, x, y, ...: two opposite corners or a polygon."""
    xs, ys = coordinates[::2], coordinates[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def compute_rotated_bounding_box(
    box: Sequence[float], degrees: float, pivot: tuple[float, float] | None = None
) -> list[float]:
    """Return the bounding box of `box` (x0, y0, x1, y1) after a clockwise rotation by `degrees`.

    The y axis points down. The rotation is about `pivot` (x, y), by default the center of `box`.
    """
    if not degrees:
        return list(box)
    x0, y0, x1, y1 = box
    center = complex(*pivot or ((x0 + x1) / 2, (y0 + y1) / 2))
    rotation = 1j ** (degrees % 360 / 90)  # Exact for right angles.
    corners = (center + (complex(x, y) - center) * rotation for x in (x0, x1) for y in (y0, y1))
    return compute_bounding_box(*(value for point in corners for value in (point.real, point.imag)))


def convert_center_box(x: float, y: float, width: float, height: float) -> list[float]:
    """Return x0, y0, x1, y1 of the box whose center is (x, y)."""
    return compute_bounding_box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def build_box_sample(
    image_id: str,
    image: Path,
    source: Path,
    annotation: Annotation,
    class_matcher: ClassMatcher,
    warnings: list[str],
    sizes: tuple[Size, Size] | None = None,
) -> BoxSample:
    """Build a sample from the header of `image` and the annotation read from `source`.

    `sizes` is `read_sizes(image)`, if the caller has it. Appends to `warnings` if the declared
    size does not match the image.
    """
    stored_size, display_size = sizes or read_sizes(image)
    ignore_exif = annotation.size == stored_size != display_size
    width, height = stored_size if ignore_exif else display_size
    if annotation.size not in (None, stored_size, display_size):
        warnings.append(
            f"{source} declares a size for {image.name} that differs from the actual "
            f"{display_size[0]}×{display_size[1]}. Its boxes are read in actual pixels."
        )
    boxes = annotation.boxes
    if annotation.relative:
        boxes = boxes * (width, height, width, height)
    indices = class_matcher.match(annotation.names, annotation.crowd)
    is_instance, is_crowd = (indices >= 0) & ~annotation.crowd, (indices >= 0) & annotation.crowd
    labels = boxes[is_instance], indices[is_instance], annotation.difficult[is_instance]
    crowds = (boxes[is_crowd], indices[is_crowd]) if is_crowd.any() else None
    return BoxSample(image_id, image, width, height, not ignore_exif, *labels, crowds=crowds)
