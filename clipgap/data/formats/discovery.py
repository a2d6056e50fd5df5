"""The reader registry, and format detection for custom datasets."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from clipgap.data.formats.file_index import DatasetIndex, FileIndex, ImageRecord
from clipgap.data.formats.image_lists import apply_image_lists
from clipgap.data.formats.mask_search import find_label_maps
from clipgap.data.formats.probing import is_per_image_file
from clipgap.data.formats.unread_files import (
    describe_skipped_files,
    find_label_files,
    find_missed_label_files,
    has_coordinates,
)
from clipgap.data.paths import find_path
from clipgap.errors import UserError, format_names
from clipgap.utils.garbage import defer_full_collections
from clipgap.utils.strings import normalize_name


@dataclass(frozen=True, kw_only=True)
class Reader:
    """A label format that `detect_format` can recognize.

    Attributes:
        name: The registry key.
        task: The task of the datasets that `read` returns.
        description: The expected layout, for the error raised when no reader matches.
        read: Called with the file index and the label file that was passed as the dataset path
            (None for a directory). Returns an index for each format that it recognizes: usually
            one, or none. It opens no image, and records invalid labels in `DatasetIndex.issues`.
            The file index omits the label files of the readers that were registered before it.
        path_suffixes: Lowercase suffixes of the label files that it accepts as the dataset path.
        find_root: Returns the dataset root that such a label file declares, if any. Called only
            if the file's own directory has no images.
        is_fallback: If True, it runs only when no other reader matches.
    """

    name: str
    task: str
    description: str
    read: Callable[[FileIndex, Path | None], list[DatasetIndex]]
    path_suffixes: tuple[str, ...] = ()
    find_root: Callable[[Path], Path | None] | None = None
    is_fallback: bool = False


_READERS: dict[str, Reader] = {}


def register_reader(reader: Reader) -> None:
    """Register `reader`. If its name is taken, it replaces that reader at the same position."""
    _READERS[reader.name] = reader


@defer_full_collections()
def detect_format(path: Path, task: str | None = None) -> DatasetIndex:
    """Index the dataset at `path`: a directory, or a label file in one."""
    path = path.expanduser().absolute()
    if not path.exists():
        raise UserError(f"The dataset path {path} does not exist.")
    readers = _select_readers(None if path.is_dir() else path)
    file_index = _build_file_index(path, readers)
    if not file_index.images:
        raise UserError(
            f"{file_index.root} contains no images. Pass the directory that contains all of them."
            + "".join(f" {message}" for message in describe_skipped_files(file_index)[:1])
        )
    candidates, unread = _find_candidates(path, readers, file_index, task)
    datasets = [
        _select_largest([d for d in candidates if d.task == name], file_index.root)
        for name in dict.fromkeys(dataset.task for dataset in candidates)
    ]
    dataset, *others = datasets
    if others:
        raise UserError(
            f"{path} contains both {dataset.format} and {others[0].format}. Select one with --task "
            f"{dataset.task} or --task {others[0].task}."
        )
    if dataset.task == "detection" and path.is_dir() and not dataset.issues.errors:
        _report_missed_labels(dataset, candidates, unread)
    # The readers of label maps, VOC and YOLO apply the split lists that their formats define.
    is_parsed = all(record.annotation or record.category for record in dataset.records)
    splits = {record.split for record in dataset.records}
    if splits == {""} or (is_parsed and "val" not in splits):
        apply_image_lists(unread, dataset)
    dataset.issues.warnings += describe_skipped_files(unread)
    return _finalize_index(dataset, file_index)


def _find_candidates(
    path: Path, readers: list[Reader], file_index: FileIndex, task: str | None
) -> tuple[list[DatasetIndex], FileIndex]:
    """Return at least one dataset, and an index of the files that no reader has read."""

    def select(options: Iterable[Reader], is_fallback: bool = False) -> list[Reader]:
        return [r for r in options if task in (None, r.task) and r.is_fallback == is_fallback]

    label_file = None if path.is_dir() else path
    if label_file and is_per_image_file(file_index, label_file):
        # The label file of one image selects its format, for all images.
        datasets, unread = _run_readers(select(_READERS.values()), file_index, None)
        if datasets := [d for d in datasets if any(r.source == path for r in d.records)]:
            return datasets, unread
    datasets, unread = _run_readers(select(readers), file_index, label_file)
    if not datasets:
        datasets, unread = _run_readers(select(readers, is_fallback=True), file_index, label_file)
        _check_unread_labels(path, unread, datasets, task)
    return datasets, unread


def _select_readers(label_file: Path | None) -> list[Reader]:
    """Return the readers that accept `label_file`, or all readers for a directory."""
    readers = list(_READERS.values())
    if label_file is None:
        return readers
    return [reader for reader in readers if label_file.suffix.lower() in reader.path_suffixes]


def _build_file_index(path: Path, readers: list[Reader]) -> FileIndex:
    file_index = FileIndex(path if path.is_dir() else path.parent)
    if not file_index.images and path.is_file():  # Labels are often in a sibling directory.
        declared_roots = (reader.find_root(path) for reader in readers if reader.find_root)
        root = next(filter(None, declared_roots), None)
        for directory in [root] if root else path.parents[1:3]:
            if (file_index := FileIndex(directory)).images:
                break
    if path.is_dir() and not file_index.files[".txt"] and not file_index.masks:
        # `path` may be one split's images (images/val or val/images), with a parallel label tree.
        for image_root, subdirectory in ((path, ""), (path.parent, path.name)):
            if normalize_name(image_root.name) == "images":
                label_directory = find_path(image_root.parent, f"labels/{subdirectory}")
                if label_directory and label_directory.is_dir():
                    file_index.add_directory(label_directory, labels_only=True)
    return file_index


def _run_readers(
    readers: list[Reader], file_index: FileIndex, label_file: Path | None
) -> tuple[list[DatasetIndex], FileIndex]:
    """Return the datasets of all matching readers, and an index of the files that none has read."""
    datasets, unread = [], copy.copy(file_index)
    unread.files = copy.copy(file_index.files)
    for reader in readers:
        for dataset in filter(_has_labels, reader.read(unread, label_file)):
            datasets.append(dataset)
            sources = {record.source for record in dataset.records}
            for suffix, paths in unread.files.items():
                unread.files[suffix] = [path for path in paths if path not in sources]
            if label_file in sources:
                return datasets, unread
    return datasets, unread


def _has_labels(dataset: DatasetIndex) -> bool:
    """Return False if the files have coordinates, but of shapes that were not read as boxes."""
    annotations = (record.annotation for record in dataset.records)
    if dataset.issues.errors or not all(item and not item.names for item in annotations):
        return True
    return not any(map(has_coordinates, {record.source for record in dataset.records}))


def _check_unread_labels(
    path: Path, unread: FileIndex, fallbacks: list[DatasetIndex], task: str | None
) -> None:
    """Raise unless a fallback reader has matched, and `task` or a lack of labels confirms it."""
    records = [record for dataset in fallbacks for record in dataset.records]
    label_files = [path]
    if path.is_dir():
        label_files = find_label_files(unread, {record.category for record in records})
        label_files += find_label_maps(unread, records)
    file_names = format_names(list(map(str, label_files)), 3)
    if fallbacks and (task or not label_files):
        if label_files:
            fallbacks[0].issues.warnings.append(f"Ignoring the label files {file_names}.")
        return
    expected = [r for r in _READERS.values() if r.task == task] or _READERS.values()
    purpose = f" for {task}" if task else ""
    cause = f"Cannot read {file_names} in any label format{purpose}, so " if label_files else ""
    hint = "".join(
        f" To ignore these files and read the {dataset.format}, pass --task {dataset.task}."
        for dataset in fallbacks
    )
    raise UserError(
        f"{cause}{path} has {len(unread.images)} images, but no labels. Expected one of: "
        f"{'; '.join(reader.description for reader in expected)}. See docs/formats.md for the "
        f"layouts.{hint}"
    )


def _report_missed_labels(
    dataset: DatasetIndex, candidates: list[DatasetIndex], unread: FileIndex
) -> None:
    """Report an error for labels that `dataset` lacks because they are in another format."""
    label_files = find_missed_label_files(unread, dataset)
    # YOLO reads an image without a label file as a background image.
    backgrounds = {record.image for record in dataset.records if record.source == record.image}
    label_files += dict.fromkeys(
        record.source
        for other in candidates
        for record in other.records
        if record.image in backgrounds and _has_boxes(other, record)
    )
    if label_files:
        dataset.issues.errors.append(
            f"{format_names(list(map(str, label_files)), 3)}: these labels are not in "
            f"{dataset.format}, the format of the other images. Convert or remove them."
        )


def _has_boxes(dataset: DatasetIndex, record: ImageRecord) -> bool:
    try:
        read = dataset.read_annotation
        annotation = record.annotation or (read and read(record.source))
    except UserError:
        return True
    return bool(annotation and annotation.names)


def _select_largest(datasets: list[DatasetIndex], root: Path) -> DatasetIndex:
    """Return the dataset with the most labeled images, then splits. Exports often have several."""

    def rank(dataset: DatasetIndex) -> tuple[int, int]:
        labeled_count = sum(record.source != record.image for record in dataset.records)
        return labeled_count, len({record.split or "train" for record in dataset.records})

    selected, *others = sorted(datasets, key=rank, reverse=True)
    selected.issues.warnings += [
        f"{root} also has {other.format} labels, such as {other.records[0].source}, which are "
        "ignored."
        for other in others
        if other.records
    ]
    return selected


def _finalize_index(dataset: DatasetIndex, file_index: FileIndex) -> DatasetIndex:
    """Sort the records, fill in missing splits, and warn about unlabeled images."""
    dataset.directory = file_index.root
    # Sort by name, so that the same images have the same order in every layout.
    dataset.records.sort(
        key=lambda record: (normalize_name(record.image.stem), normalize_name(str(record.image)))
    )
    splits = {record.split for record in dataset.records}
    for record in dataset.records:
        record.split = "train" if len(splits) == 1 else record.split or "train"
    labeled_images = {record.image for record in dataset.records}
    unlabeled_names = defaultdict(list)
    for image in file_index.images:
        if image not in labeled_images:
            unlabeled_names[image.parent].append(image.name)
    dataset.issues.warnings += [
        f"{directory}: ignoring images that are in no label file or split list: "
        f"{format_names(names, 20)}."
        for directory, names in unlabeled_names.items()
    ]
    return dataset


def raise_first_error(dataset: DatasetIndex) -> None:
    if errors := dataset.issues.errors:
        hint = f" `clipgap check-data` lists all {len(errors)} errors." if len(errors) > 1 else ""
        raise UserError(errors[0] + hint)


def get_image_id(dataset: DatasetIndex, record: ImageRecord) -> str:
    """Return the image's path relative to the dataset root."""
    return record.image.as_posix().removeprefix(f"{dataset.directory.as_posix()}/")
