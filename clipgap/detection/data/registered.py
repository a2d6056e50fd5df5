"""Detection datasets that are registered in detectron2's `DatasetCatalog`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from clipgap.data.class_names import ClassMatcher
from clipgap.data.formats.annotation import (
    Annotation,
    LabeledBox,
    build_annotation,
    build_box_sample,
)
from clipgap.data.images import UnreadableImageError, read_sizes
from clipgap.data.structures import Sample
from clipgap.detection.data.declared_sizes import BoxRescaler, SizeMismatchError
from clipgap.errors import UserError
from clipgap.utils.console import log_warnings


def read_registered_dataset(
    name: str, class_matcher: ClassMatcher, limit: int | None = None
) -> tuple[list[Sample], list[str]]:
    """Return the first `limit` samples, and a message per missing or unreadable image."""
    try:
        records = DatasetCatalog.get(name)
    except OSError as error:
        raise UserError(f"Cannot load the dataset {name}: {error}") from error
    thing_classes = MetadataCatalog.get(name).get("thing_classes")
    if thing_classes is None:
        raise UserError(
            f"Dataset {name} has no thing_classes. Set them in its MetadataCatalog entry."
        )
    rescaler = BoxRescaler(_build_annotation(record, thing_classes) for record in records)
    samples: list[Sample] = []
    skipped = []
    seen_ids: set[str] = set()
    for record in records:
        if len(samples) == limit:
            break
        path, annotation = Path(record["file_name"]), _build_annotation(record, thing_classes)
        try:
            sizes = read_sizes(path)
            annotation = rescaler.rescale(annotation, path, f"the dataset {name}", sizes)
        except (UnreadableImageError, SizeMismatchError) as error:
            skipped.append(str(error))
            continue
        image_id = str(record.get("image_id", path))
        if image_id in seen_ids:
            raise UserError(
                f"Dataset {name} has the duplicate image_id {image_id}. Keep one record."
            )
        seen_ids.add(image_id)
        samples.append(build_box_sample(image_id, path, path, annotation, class_matcher, [], sizes))
    log_warnings(rescaler.list_warnings())
    return samples, skipped


def _build_annotation(record: dict[str, Any], thing_classes: Sequence[str]) -> Annotation:
    boxes = (
        LabeledBox(
            thing_classes[obj["category_id"]],
            BoxMode.convert(obj["bbox"], obj["bbox_mode"], BoxMode.XYXY_ABS),
            difficult=obj.get("difficult", False),
            crowd=bool(obj.get("iscrowd") or obj.get("ignore")),
        )
        for obj in record.get("annotations", [])
    )
    return build_annotation(boxes, (record.get("width") or 0, record.get("height") or 0))
