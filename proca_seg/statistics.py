"""The label statistics of `check-data`."""

import logging
from collections import Counter
from functools import partial

from PIL import Image

from clipgap.data.catalog import cache_scans
from clipgap.data.formats.class_tables import LabelMapIndex
from clipgap.data.formats.file_index import ImageRecord
from clipgap.data.formats.label_maps import IGNORE_INDEX, LabelFormat
from clipgap.data.formats.label_values import TOTAL, LabelValues, format_ids, is_white_ambiguous
from clipgap.data.formats.masks import MaskSample, match_image_size, read_pair
from clipgap.data.images import UnreadableImageError
from clipgap.engine.autoconfig import LabelStatistics
from clipgap.errors import UserError
from proca_seg.data.label_formats import get_declared_names, scan_dataset
from proca_seg.prediction import SegmentationPrediction

logger = logging.getLogger(f"clipgap.{__name__}")


def validate_label_maps(dataset: LabelMapIndex) -> list[int]:
    """Add the errors of each label map to `dataset.issues`, and return the images' short sides."""
    values, short_sides = scan_dataset(dataset), []
    failures = list(values.failures)
    for record in dataset.records:
        if summary := values.summaries.get(record.source):
            try:
                size, _ = match_image_size(record.image, record.source, summary.shape)
                short_sides.append(min(size))
            except (UserError, UnreadableImageError) as error:
                failures.append(error)
    dataset.issues.errors += sorted(str(f) for f in failures if isinstance(f, UserError))
    dataset.issues.skipped += [str(f) for f in failures if isinstance(f, UnreadableImageError)]
    return short_sides


def describe_ambiguous_white(dataset: LabelMapIndex, ids: list[int]) -> str:
    return (
        f"The label maps of {dataset.directory} have the gray levels {format_ids(ids)}, so 255 can "
        f"be a class or the ignore index. Train with {len(ids)} names for --classes, or with "
        "--void 255."
    )


def compute_label_statistics(dataset: LabelMapIndex) -> LabelStatistics:
    try:
        with cache_scans():
            validate_label_maps(dataset)
            values = scan_dataset(dataset)
            declared_names = get_declared_names(dataset, IGNORE_INDEX)
    except UserError as error:
        dataset.issues.errors.append(str(error))
        return LabelStatistics(Counter(), Counter(), lambda record: None)
    class_ids = set(values.get_class_ids(IGNORE_INDEX)) - dataset.ignored_ids
    if not declared_names and is_white_ambiguous(values.ids):
        dataset.issues.warnings.append(describe_ambiguous_white(dataset, values.ids))
    elif declared_names and not dataset.is_standard:
        class_ids = class_ids - {IGNORE_INDEX} | declared_names.keys()
    names = {i: f"{i} {declared_names.get(i, '')}".strip() for i in sorted(class_ids)}

    label_counts, image_counts = Counter(dict.fromkeys(names.values(), 0)), Counter[str]()
    ignored_counts = Counter[int]()
    for path, summary in values.summaries.items():
        counts = Counter[int]()
        for value, count in zip(summary.values, summary.counts[TOTAL].tolist(), strict=True):
            counts[values.get_id(int(value))] += count
        label_counts.update({names[i]: count for i, count in counts.items() if i in names})
        ignored_counts.update({i: count for i, count in counts.items() if i not in names})
        image_counts.update(names[i] for i in counts if i in names)
        if declared_names and (unknown_ids := counts.keys() & class_ids - declared_names.keys()):
            dataset.issues.warnings.append(
                f"{path} has the ids {format_ids(sorted(unknown_ids))}, which have no class name. "
                "Before training, name them or pass one as --void."
            )
    log_interpretation(dataset, values, sorted(ignored_counts))
    drawn_ids = list(names)[:IGNORE_INDEX]
    indices = dict.fromkeys(values.ids, IGNORE_INDEX) | {i: n for n, i in enumerate(drawn_ids)}
    label_format = LabelFormat(values.expand(indices), "", colors=dataset.colors)
    draw_labels = partial(_draw_labels, label_format, [names[i] for i in drawn_ids])
    return LabelStatistics(label_counts, image_counts, draw_labels)


def log_interpretation(dataset: LabelMapIndex, values: LabelValues, ignored_ids: list[int]) -> None:
    if values.is_thresholded:
        logger.info(f"{dataset.directory}: the masks have soft edges, and are thresholded at 128.")
    if ignored_ids:
        logger.info(f"{dataset.directory}: ignoring the pixels of ids {format_ids(ignored_ids)}.")


def _draw_labels(
    label_format: LabelFormat, class_names: list[str], record: ImageRecord
) -> Image.Image | None:
    if not class_names:
        return None
    sample = read_pair(label_format, "", record.image, record.source)
    if not isinstance(sample, MaskSample):
        return None
    image = Image.fromarray(sample.read())
    return SegmentationPrediction(image, class_names, sample.read_labels()).draw()
