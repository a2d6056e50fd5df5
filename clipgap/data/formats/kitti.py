"""KITTI's object labels: label_2/ID.txt, with the 2D box in 0-based pixels."""

import re
from pathlib import Path

from clipgap.data.formats.annotation import LabeledBox
from clipgap.data.formats.box_collector import build_ignore_region, parse_corners
from clipgap.data.formats.text_labels import NAME, NUMBER, TextFormat


def _build_box(match: re.Match[str]) -> LabeledBox:
    box = parse_corners(match["values"].split()[3:7])  # After truncated, occluded and alpha.
    is_ignored = match["name"].lower() == "dontcare"
    return build_ignore_region(box) if is_ignored else LabeledBox(match["name"], box)


def _get_reference(path: Path) -> str:
    """Pair label_2/ with image_2/: the right camera's image_3/ has the same file names."""
    image_directory = path.parent.with_name("image_2")
    is_left_camera = path.parent.name == "label_2" and image_directory.is_dir()
    return f"{image_directory.name}/{path.stem}" if is_left_camera else path.stem


TEXT_FORMAT = TextFormat(
    name="KITTI",
    row=re.compile(rf"(?P<name>{NAME})(?P<values>(?:\s+{NUMBER}){{14,15}})"),
    row_description="a class name and 14 numbers, with an optional score",
    build_box=_build_box,
    get_reference=_get_reference,
)
