"""The reader that all JSON box formats share, so that each file is parsed only once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clipgap.data.formats.annotation import Annotation
from clipgap.data.formats.discovery import Reader, register_reader
from clipgap.data.formats.file_index import DatasetIndex, FileIndex, ImageRecord
from clipgap.data.formats.path_names import parse_split
from clipgap.data.formats.probing import read_json
from clipgap.errors import UserError

type ImageAnnotations = Iterator[
    tuple[str, Annotation]
]  # The image name as written, and its boxes.
_PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError)


@dataclass(frozen=True)
class JsonFormat:
    """A box format that is stored as JSON.

    `parse` takes a file's path, its decoded content, and the index that receives its classes and
    errors. It returns None if the content is in another format. Otherwise it returns a lazy
    iterator, which may raise `LookupError`, `TypeError`, `ValueError` or `AttributeError` to
    report an invalid file.
    """

    name: str
    parse: Callable[[Path, Any, DatasetIndex], ImageAnnotations | None]


_JSON_FORMATS: dict[str, JsonFormat] = {}


def register_json_format(json_format: JsonFormat) -> None:
    """Add a format to the JSON reader. A file belongs to the first format that accepts it."""
    _JSON_FORMATS[json_format.name] = json_format
    register_reader(
        Reader(
            name="json",
            task="detection",
            description=f"{' or '.join(_JSON_FORMATS)} boxes",
            read=index_json_labels,
            path_suffixes=(".json",),
        )
    )


def index_json_labels(file_index: FileIndex, label_file: Path | None) -> list[DatasetIndex]:
    """Return an index for each JSON format present, from `label_file` or from all JSON files."""
    files = [label_file] if label_file else file_index.files[".json"]
    # The other JSON files of the BDD100K download are for lanes, segmentation and tracking.
    if detection_files := [path for path in files if "det_20" in file_index.get_components(path)]:
        files = file_index.files[".json"] = detection_files
    # The COCO download annotates each image again for captions and for keypoints.
    files = [path for path in files if path.name.lower().startswith("instances")] or files
    by_format = {name: DatasetIndex("detection", name) for name in _JSON_FORMATS}
    read_errors = []
    for path in files:
        try:
            content = read_json(path)
        except UserError as error:
            read_errors.append(str(error))
            continue
        for name, dataset in by_format.items():
            if (annotations := _JSON_FORMATS[name].parse(path, content, dataset)) is not None:
                _add_records(file_index, path, dataset, annotations)
                break
    datasets = [d for d in by_format.values() if d.records or any(vars(d.issues).values())]
    if read_errors and not datasets:
        datasets = [DatasetIndex("detection", "JSON")]
    for dataset in datasets:
        dataset.issues.errors += read_errors
        _reject_duplicate_images(dataset)
    return datasets


def parse_items(
    items: Any, parse_item: Callable[[Any], None], item_kind: str, path: Path, errors: list[str]
) -> None:
    """Call `parse_item` on each item, and append a message to `errors` for each invalid one."""
    for position, item in enumerate(items or (), 1):
        try:
            parse_item(item)
        except _PARSE_ERRORS as error:
            errors.append(
                f"{path}: {item_kind} {position}: {_format_error(error)}. Fix or remove it."
            )


def parse_class_name(value: Any) -> str:
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"{value!r} is not a class name")
    return str(value).strip()


def _add_records(
    file_index: FileIndex, path: Path, dataset: DatasetIndex, annotations: ImageAnnotations
) -> None:
    # The name of a per-image label file does not identify a split.
    split = "" if file_index.has_image(path.stem) else parse_split(path.stem)
    split = split or file_index.get_split(path)
    try:
        for name, annotation in annotations:
            try:
                image = file_index.find_image(name, path, split)
            except UserError as error:
                dataset.issues.errors.append(str(error))
                continue
            if image is None:
                dataset.issues.add_skipped(file_index.describe_missing_image(name, path), split)
            else:
                record = ImageRecord(image, split or file_index.get_split(image), path, annotation)
                record.attributes, record.sequence = annotation.attributes, annotation.sequence
                dataset.records.append(record)
    except _PARSE_ERRORS as error:
        dataset.issues.errors.append(
            f"{path} is not valid {dataset.format}: {_format_error(error)}."
        )


def _reject_duplicate_images(dataset: DatasetIndex) -> None:
    """Keep the first record of each image, and report an error for each further one."""
    first_records: dict[Path, ImageRecord] = {}
    for record in dataset.records:
        if (first := first_records.setdefault(record.image, record)) is not record:
            dataset.issues.errors.append(
                f"{record.image} is listed in {first.source} and again in {record.source}. Keep "
                "one entry, or pass one of these files as the dataset path."
            )
    dataset.records = list(first_records.values())


def _format_error(error: Exception) -> str:
    return f"missing key {error}" if isinstance(error, KeyError) else str(error)
