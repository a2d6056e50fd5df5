"""Building detection samples from a custom dataset in any supported box format."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from clipgap.data.class_names import ClassMatcher
from clipgap.data.formats.annotation import Annotation, build_box_sample
from clipgap.data.formats.discovery import get_image_id
from clipgap.data.formats.file_index import DatasetIndex, ImageRecord
from clipgap.data.images import UnreadableImageError, read_sizes
from clipgap.data.structures import BoxSample
from clipgap.detection.data.declared_sizes import BoxRescaler, SizeMismatchError
from clipgap.errors import UserError


def read_annotations(dataset: DatasetIndex, records: Sequence[ImageRecord]) -> None:
    """Set the annotation of each record. Failures are appended to `dataset.issues.errors`."""
    for record in records:
        if record.annotation is None and dataset.read_annotation is not None:
            try:
                record.annotation = dataset.read_annotation(record.source)
            except UserError as error:
                dataset.issues.errors.append(str(error))


def list_class_names(dataset: DatasetIndex, records: Sequence[ImageRecord]) -> list[str]:
    """Return the classes of the targets in `records`: declared ones by id, then the rest sorted."""
    annotations = (record.annotation for record in records if record.annotation)
    used_names = {name for a in annotations for name in compress(a.names, (~a.crowd).tolist())}
    declared_names = [name for _, name in sorted(dataset.classes.items()) if name in used_names]
    return declared_names + sorted(
        used_names - set(declared_names), key=lambda name: (name.casefold(), name)
    )


def build_box_samples(
    dataset: DatasetIndex, records: Sequence[ImageRecord], class_matcher: ClassMatcher
) -> list[BoxSample]:
    """Build a sample for each annotated record, and record any issues in `dataset.issues`."""
    samples, issues = [], dataset.issues
    rescaler = BoxRescaler(_iterate_annotations(dataset))
    for record in records:
        if record.annotation is None:
            continue
        image_id, image, source = get_image_id(dataset, record), record.image, record.source
        try:
            sizes = read_sizes(image)
            annotation = rescaler.rescale(record.annotation, image, source, sizes)
        except (UnreadableImageError, SizeMismatchError) as error:
            issues.skipped.append(str(error))
            continue
        sample = build_box_sample(
            image_id, image, source, annotation, class_matcher, issues.warnings, sizes
        )
        bottom_right = np.minimum(sample.boxes[:, 2:], (sample.width, sample.height))
        is_valid = (bottom_right > np.maximum(sample.boxes[:, :2], 0)).all(axis=1)
        if not is_valid.all():
            issues.warnings.append(
                f"{record.source}: ignoring {np.sum(~is_valid)} boxes that are empty or outside "
                f"{record.image.name}."
            )
            labels = {
                key: getattr(sample, key)[is_valid] for key in ("boxes", "classes", "difficult")
            }
            sample = replace(sample, **labels)
        samples.append(sample)
    issues.warnings += rescaler.list_warnings()
    return samples


def _iterate_annotations(dataset: DatasetIndex) -> Iterator[Annotation]:
    """Yield the annotations of every split. Nothing is read until the first one is requested."""
    read_annotations(dataset, dataset.records)
    yield from (record.annotation for record in dataset.records if record.annotation)
