"""labelme's JSON files, one per image, with coordinates in pixels."""

import math
import re
from pathlib import Path
from typing import Any

from clipgap.data.formats.annotation import LabeledBox, compute_bounding_box, parse_number
from clipgap.data.formats.box_collector import (
    BoxCollector,
    build_ignore_region,
    compute_ellipse_box,
    group_by_directory,
    parse_corners,
)
from clipgap.data.formats.discovery import Reader
from clipgap.data.formats.file_index import DatasetIndex, FileIndex
from clipgap.data.formats.json_labels import parse_class_name
from clipgap.data.formats.probing import PROBE_FILE_COUNT, is_per_image_file, read_head, read_json

# `rotation` is X-AnyLabeling's name for an oriented rectangle.
_AREA_TYPES = ("rectangle", "polygon", "circle", "mask", "oriented_rectangle", "rotation")
_OTHER_TYPES = ("point", "points", "line", "linestrip", "cuboid")
_SIGNATURE = re.compile(r'"(shapes|imagePath|imageData)"\s*:')


def index_labelme(file_index: FileIndex, label_file: Path | None) -> list[DatasetIndex]:
    collector = BoxCollector(file_index, "labelme JSON")
    files = [label_file] if label_file else file_index.files[".json"]
    for paths in group_by_directory(files).values():
        probed_paths = paths[:: 1 + len(paths) // PROBE_FILE_COUNT]
        if any(_SIGNATURE.search(read_head(path)) for path in probed_paths):
            for path in paths:
                with collector.catch_errors(path):
                    content = read_json(path)
                    if isinstance(content, dict) and {"shapes", "imagePath"} <= content.keys():
                        _add_image(collector, path, content)
    return collector.build_datasets()


def _add_image(collector: BoxCollector, path: Path, content: dict[str, Any]) -> None:
    instances: dict[object, LabeledBox] = {}
    for position, shape in enumerate(content["shapes"], 1):
        with collector.catch_errors(path, f"shape {position}"):
            name = parse_class_name(shape["label"])
            shape_type = (shape.get("shape_type") or "polygon").strip().lower()
            if shape_type in _OTHER_TYPES:
                collector.skip_shape(shape_type, path)
            elif shape_type not in _AREA_TYPES:
                raise ValueError(f"unknown shape_type {shape_type!r}")
            elif name != "_background_":
                box = _parse_points(shape_type, shape["points"])
                # The parts of an occluded object have the same label and group.
                is_part = shape_type != "rectangle" and shape.get("group_id") is not None
                key = (name, shape["group_id"]) if is_part else position
                if key in instances:
                    box = compute_bounding_box(*box, *instances[key].box)
                instance = LabeledBox(name, box, bool(shape.get("difficult")))
                instances[key] = build_ignore_region(box) if name == "__ignore__" else instance
    # labelme pairs files by name, so imagePath is outdated after both are renamed.
    is_paired = is_per_image_file(collector.file_index, path)
    reference = path.stem if is_paired else re.split(r"[/\\]", content["imagePath"])[-1]
    width, height = (parse_number(content.get(key) or 0) for key in ("imageWidth", "imageHeight"))
    for record in collector.file_index.pair_labels([(path, reference)], collector.issues):
        collector.add(record, list(instances.values()), (width, height))


def _parse_points(shape_type: str, points: list[Any]) -> list[float]:
    if shape_type == "circle":
        (x, y), edge = (list(map(parse_number, point)) for point in points)
        radius = math.dist((x, y), edge)
        return compute_ellipse_box(x, y, radius, radius)
    left, top, right, bottom = parse_corners(value for x, y in points for value in (x, y))
    margin = shape_type == "mask"  # Its second point is the last pixel, inclusive.
    return [left, top, right + margin, bottom + margin]


READER = Reader(
    name="labelme",
    task="detection",
    description="labelme boxes",
    read=index_labelme,
    path_suffixes=(".json",),
)
