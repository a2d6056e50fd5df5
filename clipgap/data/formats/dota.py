"""DOTA's labels: labelTxt/ID.txt, with the four corners of each oriented box in pixels."""

import re

from clipgap.data.formats.annotation import LabeledBox
from clipgap.data.formats.box_collector import parse_corners
from clipgap.data.formats.text_labels import NAME, NUMBER, TextFormat


def _build_box(match: re.Match[str]) -> LabeledBox:
    # The devkit sets the flag to 2 for objects that tiling truncated.
    is_difficult = bool(float(match["difficult"] or 0))
    return LabeledBox(match["name"], parse_corners(match["values"].split()), is_difficult)


TEXT_FORMAT = TextFormat(
    name="DOTA",
    header=re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE),
    row=re.compile(
        rf"(?P<values>(?:{NUMBER}\s+){{8}})(?!#)(?P<name>{NAME})(?:\s+(?P<difficult>{NUMBER}))?"
    ),
    row_description="8 coordinates and a class name, with an optional difficult flag",
    build_box=_build_box,
)
