"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image size."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from clipgap.data.formats.annotation import LabeledBox, compute_rotated_bounding_box, parse_number
from clipgap.data.formats.box_collector import (
    BoxCollector,
    compute_ellipse_box,
    parse_corners,
    parse_xywh,
)
from clipgap.data.formats.discovery import Reader
from clipgap.data.formats.file_index import DatasetIndex, FileIndex, strip_image_suffix
from clipgap.data.formats.image_lists import parse_split
from clipgap.data.formats.json_labels import parse_class_name
from clipgap.data.formats.probing import find_multi_image_files, read_json
from clipgap.utils.strings import normalize_name

type Task = dict[str, Any]
type Region = dict[str, Any]  # A result and its `value`, merged as in JSON-MIN.
_SIGNATURE = re.compile(
    r'"(from_name|annotation_id|file_upload|total_annotations|(rectangle|polygon|ellipse)labels)"\s*:'
)
_GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "points", "rle")


def index_label_studio(file_index: FileIndex, label_file: Path | None) -> list[DatasetIndex]:
    collector = BoxCollector(file_index, "Label Studio JSON")
    paths = find_multi_image_files(file_index, label_file, ".json", _SIGNATURE)
    names = {_sanitize_name(image.name): image.name for image in file_index.images if paths}
    for path in paths:
        with collector.catch_errors(path):
            content = read_json(path)
            if not isinstance(content, list) and "data" not in content:  # Another tool's file.
                continue
            # JSON-MIN has a row for each annotation of a task. The last one is used.
            tasks = enumerate(content if isinstance(content, list) else [content], 1)
            for task_id, task in {task.get("id", i): task for i, task in tasks}.items():
                with collector.catch_errors(path, f"task {task_id}"):
                    if (regions := _select_regions(task)) is not None:
                        boxes = list(_parse_regions(collector, path, regions))
                        reference = _get_reference(file_index, task.get("data", task), names)
                        if record := collector.find_record(reference, path, parse_split(path.stem)):
                            collector.add(record, boxes, relative=True)
    return collector.build_datasets()


def _select_regions(task: Task) -> list[Region] | None:
    """Return the regions of the ground truth or else the latest annotation, if there is one."""
    if "data" not in task:
        regions = [
            {"from_name": key} | region
            for key, values in task.items()
            if isinstance(values, list)
            for region in values
            if isinstance(region, dict)
        ]
        return regions if regions or task.get("annotation_id") else None
    annotations = task.get("annotations") or task.get("completions") or ()
    annotations = [item for item in annotations if not item.get("was_cancelled")]
    if not annotations:
        return None
    selected = max(
        reversed(annotations),
        key=lambda item: (bool(item.get("ground_truth")), item.get("updated_at") or ""),
    )
    return [result | result["value"] for result in selected["result"] if "value" in result]


def _parse_regions(
    collector: BoxCollector, path: Path, regions: list[Region]
) -> Iterator[LabeledBox]:
    # With separate Rectangle and Labels or Choices tags, each tag repeats the region's geometry.
    regions_by_geometry: dict[str, list[Region]] = {}
    for region in regions:
        if any(geometry := [region.get(key) for key in _GEOMETRY_KEYS]):
            regions_by_geometry.setdefault(str(geometry), []).append(region)
    for copies in regions_by_geometry.values():
        if (box := _parse_geometry(copies[0])) is None:
            collector.skip_shape("brush" if "rle" in copies[0] else "keypoint", path)
            continue
        labels = (r[key] for r in copies for key in r if key.endswith("labels"))
        names = [name for values in labels for name in values] or [copies[0]["from_name"]]
        yield from (LabeledBox(parse_class_name(name), box) for name in names)


def _parse_geometry(region: Region) -> list[float] | None:
    """Return the bounding box in fractions of the image size, or None for other shapes."""
    if "points" in region:
        return [value / 100 for value in parse_corners(v for p in region["points"] for v in p)]
    if not region.keys() & {"height", "radiusX"}:
        return None
    # Rotation is in pixel space, so it needs the aspect ratio.
    degrees = parse_number(region.get("rotation") or 0)
    size = [
        parse_number(region[f"original_{key}"]) if degrees else 1 for key in ("width", "height")
    ]
    if min(size) <= 0:
        raise ValueError(f"original_width and original_height must be positive, got {size}")
    keys = ("x", "y", "width", "height") if "height" in region else ("x", "y", "radiusX", "radiusY")
    x, y, width, height = (
        parse_number(region[key]) / 100 * length for key, length in zip(keys, size * 2, strict=True)
    )
    if "height" in region:
        box = compute_rotated_bounding_box(parse_xywh((x, y, width, height)), degrees, (x, y))
    else:
        box = compute_ellipse_box(x, y, width, height, degrees)
    return [value / length for value, length in zip(box, size * 2, strict=True)]


def _get_reference(file_index: FileIndex, data: dict[str, Any], names: dict[str, str]) -> str:
    """Return the path of a task's image. `names` maps sanitized to local file names."""
    for value in (data.get("image"), *data.values()):
        if not isinstance(value, str):
            continue
        url = urlsplit(value)
        path = parse_qs(url.query).get("d", [unquote(url.path)])[0]  # /data/local-files/?d=PATH
        if strip_image_suffix(path) == path:
            continue
        if "/upload/" not in path:
            return path
        name = path.rpartition("/")[2]
        if file_index.has_image(strip_image_suffix(name)):
            return name
        name = re.sub("^[0-9a-f]{8}-", "", name)  # The upload's random prefix.
        is_local = file_index.has_image(strip_image_suffix(name))
        return name if is_local else names.get(_sanitize_name(name), name)
    raise ValueError("its data has no image path")


def _sanitize_name(name: str) -> str:
    """Return the normalized file name as an upload stores it."""
    return re.sub(r"[^-\w.]", "", normalize_name(name).replace(" ", "_"))


READER = Reader(
    name="label_studio",
    task="detection",
    description="Label Studio boxes",
    read=index_label_studio,
    path_suffixes=(".json",),
)
