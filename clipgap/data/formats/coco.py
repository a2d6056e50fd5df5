"""Boxes in COCO's JSON format."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from clipgap.data.formats.annotation import (
    LabeledBox,
    build_annotation,
    compute_bounding_box,
    compute_rotated_bounding_box,
    convert_center_box,
    parse_number,
)
from clipgap.data.formats.file_index import DatasetIndex
from clipgap.data.formats.json_labels import (
    ImageAnnotations,
    JsonFormat,
    parse_class_name,
    parse_items,
)


def parse_coco(path: Path, content: Any, dataset: DatasetIndex) -> ImageAnnotations | None:
    if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
        return _iterate_annotations(path, content, dataset)
    return None


def _iterate_annotations(
    path: Path, content: dict[str, Any], dataset: DatasetIndex
) -> ImageAnnotations:
    class_names = {
        _normalize_id(category["id"]): parse_class_name(category["name"])
        for category in content["categories"]
    }
    images = {_normalize_id(image["id"]): image for image in content["images"]}
    if len(images) < len(content["images"]) or len(class_names) < len(content["categories"]):
        raise ValueError("two images or two categories have the same id")
    declared_names = dict.fromkeys([*dataset.classes.values(), *class_names.values()])
    dataset.classes = dict(enumerate(declared_names))
    boxes_by_image = defaultdict(list)
    angles: list[float] = []

    def add_box(item: dict[str, Any]) -> None:
        for key, known_ids in (("image_id", images), ("category_id", class_names)):
            if _normalize_id(item[key]) not in known_ids:
                raise ValueError(f"unknown {key} {item[key]!r}")
        crowd = bool(
            parse_number(item.get("iscrowd") or 0) or parse_number(item.get("ignore") or 0)
        )
        name = class_names[_normalize_id(item["category_id"])]
        box = LabeledBox(name, _parse_box(item, angles), crowd=crowd)
        boxes_by_image[_normalize_id(item["image_id"])].append(box)

    parse_items(content["annotations"], add_box, "annotation", path, dataset.issues.errors)
    if angles and max(map(abs, angles)) <= math.tau:
        raise ValueError(
            "a bbox with five numbers must be [center x, center y, width, height, degrees], but "
            "every fifth number is within ±2π, as radians or scores are. Convert the boxes, or add "
            "their corners as `segmentation`"
        )
    for image_id, image in images.items():
        size = parse_number(image.get("width") or 0), parse_number(image.get("height") or 0)
        annotation = build_annotation(boxes_by_image[image_id], size)
        if image.get("video_id") not in (None, -1):  # -1 marks a still image.
            annotation.sequence = _normalize_id(image["video_id"])
        yield str(image["file_name"]), annotation


def _normalize_id(value: Any) -> str:
    """Some exporters write 1 in one list, and "1" or 1.0 in another."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _parse_box(item: dict[str, Any], angles: list[float]) -> list[float]:
    """Return [x0, y0, x1, y1]. Append the angle of a five-number `bbox` to `angles`."""
    polygons = item.get("segmentation")
    # Tools disagree on the origin and the angle unit of five numbers, but not on polygons.
    if polygons and isinstance(polygons, list) and len(item.get("bbox") or ()) in (0, 5):
        return compute_bounding_box(
            *(parse_number(value) for polygon in polygons for value in polygon)
        )
    if len(item["bbox"]) == 5:  # detectron2's XYWHA_ABS.
        x, y, width, height, degrees = map(parse_number, item["bbox"])
        angles.append(degrees)
        return compute_rotated_bounding_box(convert_center_box(x, y, width, height), -degrees)
    if len(item["bbox"]) != 4:
        raise ValueError(f"bbox must be [x, y, width, height], got {item['bbox']!r}")
    x, y, width, height = map(parse_number, item["bbox"])
    box = compute_bounding_box(x, y, x + width, y + height)
    if isinstance(attributes := item.get("attributes"), dict) and attributes.get("rotation"):
        return compute_rotated_bounding_box(box, parse_number(attributes["rotation"]))  # CVAT's.
    return box


JSON_FORMAT = JsonFormat("COCO JSON", parse_coco)
