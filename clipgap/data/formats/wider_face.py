"""WIDER FACE's lists: for each image its path, its face count, and one row per face.

A row has left, top, width, height, blur, expression, illumination, invalid, occlusion and pose.
CVAT appends the class name.
"""

import re
from itertools import pairwise
from pathlib import Path

from clipgap.data.formats.annotation import LabeledBox
from clipgap.data.formats.box_collector import BoxCollector, build_ignore_region, parse_xywh
from clipgap.data.formats.discovery import Reader
from clipgap.data.formats.file_index import (
    DatasetIndex,
    FileIndex,
    read_lines,
    strip_image_suffix,
)
from clipgap.data.formats.path_names import parse_split
from clipgap.data.formats.probing import find_multi_image_files
from clipgap.data.formats.text_labels import NAME, NUMBER

_SIGNATURE = re.compile(r"^[^\r\n]+\.[A-Za-z]{3,4}[ \t]*[\r\n]\s*\d+[ \t]*[\r\n]")
_ROW = re.compile(
    rf"(?P<values>{NUMBER}(?:\s+{NUMBER}){{3}}(?:(?:\s+{NUMBER}){{6}})?)(?:\s+(?P<name>{NAME}))?"
)


def index_wider_face(file_index: FileIndex, label_file: Path | None) -> list[DatasetIndex]:
    collector = BoxCollector(file_index, "WIDER FACE")
    for path in find_multi_image_files(file_index, label_file, ".txt", _SIGNATURE):
        with collector.catch_errors(path):
            lines = read_lines(path)
            starts = [i for i, line in enumerate(lines) if strip_image_suffix(line) != line]
            for start, stop in pairwise([*starts, len(lines)]):
                with collector.catch_errors(path, lines[start]):
                    boxes = _parse_faces(lines[start + 1 : stop])
                    if record := collector.find_record(lines[start], path, parse_split(path.stem)):
                        collector.add(record, boxes)
    return collector.build_datasets()


def _parse_faces(lines: list[str]) -> list[LabeledBox]:
    count, *rows = lines or [""]
    if count == "0" and len(rows) == 1 and set(rows[0].split()) == {"0"}:  # A placeholder row.
        return []
    if count != str(len(rows)):
        raise ValueError(f"the face count is {count!r}, but {len(rows)} rows follow")
    boxes = []
    for row in rows:
        if not (match := _ROW.fullmatch(row)):
            raise ValueError(f"{row!r} must have 4 or 10 numbers")
        values = match["values"].split()
        box, is_invalid = parse_xywh(values[:4]), len(values) > 4 and float(values[7])
        name = match["name"] or "face"
        boxes.append(build_ignore_region(box) if is_invalid else LabeledBox(name, box))
    return boxes


READER = Reader(
    name="wider_face",
    task="detection",
    description="WIDER FACE boxes",
    read=index_wider_face,
    path_suffixes=(".txt",),
)
