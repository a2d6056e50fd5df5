"""The label sets of a dataset: groups of class names within which letter case is significant."""

from collections import defaultdict
from pathlib import Path

from clipgap.data.class_names import ClassNames
from clipgap.data.formats.file_index import DatasetIndex


def require_distinct_classes(dataset: DatasetIndex, class_names: ClassNames) -> None:
    """Raise `UserError` if a label set has names that differ only in case and are not renamed.

    A label set is the boxes of one split, the class directories with one parent, or the class
    list that per-image label files refer to by id.
    """
    label_sets: dict[Path | str, set[str]] = defaultdict(set)
    for record in dataset.records:
        if record.annotation:
            label_sets[record.split].update(record.annotation.names)
        elif record.category:
            label_sets[record.source.parent].add(record.category)
    if dataset.read_annotation or not label_sets:
        label_sets[dataset.directory].update(dataset.classes.values())
    for names in label_sets.values():
        class_names.require_distinct(names, dataset.directory)
