"""Boxes in BDD100K's JSON format."""

from pathlib import Path
from typing import Any

from clipgap.data.formats.annotation import (
    LabeledBox,
    build_annotation,
    compute_bounding_box,
    parse_number,
)
from clipgap.data.formats.file_index import DatasetIndex
from clipgap.data.formats.json_labels import (
    ImageAnnotations,
    JsonFormat,
    parse_class_name,
    parse_items,
)
from clipgap.utils.strings import normalize_name


def parse_bdd100k(path: Path, content: Any, dataset: DatasetIndex) -> ImageAnnotations | None:
    frames = _extract_frames(content)
    return _iterate_annotations(path, frames, dataset) if frames else None


def _extract_frames(content: Any) -> list[Any]:
    """Return the frames, from the top level or from "frames", or [] for another format.

    A per-image file has the image name and attributes at the top level.
    """
    if isinstance(content, dict):
        frames, config = content.get("frames", [content]), content.get("config")
        defaults = {key: content.get(key) for key in ("name", "attributes", "videoName")}
        defaults["size"] = config.get("imageSize") if isinstance(config, dict) else None
    else:
        frames, defaults = content, {}
    if not isinstance(frames, list) or not all(isinstance(frame, dict) for frame in frames):
        return []
    frames = [
        defaults | {k: v for k, v in frame.items() if v or k not in defaults} for frame in frames
    ]
    has_labels = any(frame.get("name") and frame.keys() & {"labels", "objects"} for frame in frames)
    return frames if has_labels else []


def _iterate_annotations(path: Path, frames: list[Any], dataset: DatasetIndex) -> ImageAnnotations:
    boxes: list[LabeledBox] = []

    def add_box(item: dict[str, Any]) -> None:
        if box := item.get("box2d"):  # Lanes and drivable areas have no box.
            flags = item.get("attributes") or {}
            crowd = flags.get("crowd") is True or flags.get("ignored") is True
            corners = compute_bounding_box(
                *(parse_number(box[key]) for key in ("x1", "y1", "x2", "y2"))
            )
            boxes.append(LabeledBox(parse_class_name(item["category"]), corners, crowd=crowd))

    for frame in frames:
        name, items = frame["name"], frame.get("labels") or frame.get("objects")
        boxes.clear()
        parse_items(items, add_box, f"{name}, label", path, dataset.issues.errors)
        size = frame.get("size") or {}
        width, height = (parse_number(size.get(key) or 0) for key in ("width", "height"))
        annotation = build_annotation(boxes, (width, height))
        annotation.attributes = _parse_attributes(frame.get("attributes") or {})
        annotation.sequence = str(frame.get("videoName") or "")
        yield "/".join(filter(None, (annotation.sequence, name))), annotation


def _parse_attributes(attributes: dict[str, Any]) -> dict[str, str] | None:
    """Return the scalar attributes of a frame, with normalized keys and values."""
    return {
        normalize_name(key): normalize_name(str(value))
        for key, value in attributes.items()
        if isinstance(value, str | int | float) and value != ""
    } or None


JSON_FORMAT = JsonFormat("BDD100K JSON", parse_bdd100k)
