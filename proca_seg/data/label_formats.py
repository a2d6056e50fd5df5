"""Mapping the pixel values of a custom dataset to DATA.CLASSES, for every command alike."""

from collections.abc import Mapping
from pathlib import Path

from detectron2.config import CfgNode

from clipgap.data.catalog import scan_once
from clipgap.data.class_names import ClassMatcher
from clipgap.data.formats.class_tables import LabelMapIndex
from clipgap.data.formats.file_index import DatasetIndex
from clipgap.data.formats.label_maps import IGNORE_INDEX, LabelFormat
from clipgap.data.formats.label_values import LabelValues, match_names, scan_label_maps
from clipgap.errors import format_names


def to_label_map_index(dataset: DatasetIndex) -> LabelMapIndex:
    """Convert the index of a plug-in's reader. The result shares `dataset.issues`."""
    return dataset if isinstance(dataset, LabelMapIndex) else LabelMapIndex(**vars(dataset))


def scan_dataset(dataset: LabelMapIndex) -> LabelValues:
    """Scan all splits, so that a value has one meaning whichever images are selected."""
    paths = tuple(record.source for record in dataset.records)
    declared_ids = frozenset(dataset.classes) | dataset.ignored_ids
    return scan_once(scan_label_maps, paths, dataset.colors, declared_ids)


def get_declared_names(dataset: LabelMapIndex, ignore_id: int) -> dict[int, str]:
    """Return the dataset's own class names, by the id that its label maps use."""
    if dataset.is_standard or not dataset.classes:
        return dataset.classes
    return match_names(scan_dataset(dataset), dataset.classes, ignore_id, dataset.directory)


def build_custom_label_format(
    cfg: CfgNode, dataset: LabelMapIndex, matcher: ClassMatcher
) -> LabelFormat:
    """Return the format of `dataset`. Classes that are not in DATA.CLASSES map to IGNORE_INDEX.

    A dataset without class names uses those of DATA.LABEL_NAMES.
    """
    ignore_id, ignored_ids = cfg.DATA.VOID_ID, set(dataset.ignored_ids)
    if dataset.is_standard:
        indices = _match_classes(dataset.classes, matcher)
        description = f"{dataset.format} defines no such id"
        return LabelFormat(dict.fromkeys(ignored_ids, IGNORE_INDEX) | indices, description)
    values = scan_dataset(dataset)
    declared_names = dataset.classes or dict(cfg.DATA.LABEL_NAMES)
    if not declared_names:
        return build_sequential_label_format(cfg, values, dataset.directory)
    names = match_names(values, declared_names, ignore_id, dataset.directory)
    if dataset.classes and (IGNORE_INDEX in values.ids or IGNORE_INDEX in dataset.classes):
        ignored_ids.add(IGNORE_INDEX)  # DATA.VOID_ID may be that of another dataset.
    indices = dict.fromkeys({ignore_id, *ignored_ids}, IGNORE_INDEX)
    indices |= _match_classes(names, matcher)
    known_ids = format_names([f"{label_id} ({name})" for label_id, name in names.items()], 30)
    description = f"the class ids are {known_ids}. Pass --void for an id that should be ignored"
    return LabelFormat(values.expand(indices), description, colors=dataset.colors)


def build_sequential_label_format(cfg: CfgNode, values: LabelValues, source: Path) -> LabelFormat:
    """Assign consecutive ids from 0 to DATA.CLASSES, skipping DATA.VOID_ID."""
    classes, ignore_id = cfg.DATA.CLASSES, cfg.DATA.VOID_ID
    ids = list_consecutive_ids(len(classes), ignore_id)
    names = match_names(values, dict(zip(ids, classes, strict=True)), ignore_id, source)
    indices = {label_id: classes.index(name) for label_id, name in names.items()}
    return LabelFormat(
        values.expand({ignore_id: IGNORE_INDEX} | indices),
        f"the {len(classes)} names in DATA.CLASSES have the ids {ids[0]} to {ids[-1]}, and "
        f"DATA.VOID_ID is {ignore_id}. Correct those keys, or the file",
    )


def list_consecutive_ids(count: int, ignore_id: int) -> list[int]:
    return [label_id for label_id in range(count + 1) if label_id != ignore_id][:count]


def _match_classes(names: Mapping[int, str], matcher: ClassMatcher) -> dict[int, int]:
    indices = matcher.match(list(names.values())).tolist()
    return {
        label_id: IGNORE_INDEX if index < 0 else index
        for label_id, index in zip(names, indices, strict=True)
    }
