"""The YOLO format: one text file per image, with one object per line."""

import math
import re
from functools import partial
from itertools import islice
from pathlib import Path

from clipgap.data.formats.annotation import (
    Annotation,
    LabeledBox,
    build_annotation,
    compute_bounding_box,
    parse_number,
)
from clipgap.data.formats.discovery import Reader
from clipgap.data.formats.file_index import (
    CLASS_LIST_FILES,
    DatasetIndex,
    FileIndex,
    ImageRecord,
    read_text,
)
from clipgap.data.formats.split_lists import apply_split_lists, find_split_lists
from clipgap.data.formats.yolo_classes import read_class_names
from clipgap.data.formats.yolo_config import (
    CONFIG_SUFFIXES,
    apply_configs,
    find_configs,
    find_root,
    find_split_paths,
)
from clipgap.data.paths import get_directory
from clipgap.errors import UserError

MAX_COORDINATE = 2.0  # Relative to the image size. A larger value must be in pixels.
PROBE_FILE_COUNT = 20  # One of this many non-empty text files must look like labels.
_NUMBER = re.compile(r"[-+.\d][-+.\deE]*")


def index_yolo(file_index: FileIndex, config_file: Path | None) -> list[DatasetIndex]:
    """Index the YOLO labels, if any. `config_file` is set if it was passed as the dataset path."""
    matched: list[Path] = []
    unmatched: list[Path] = []
    for path in file_index.files[".txt"]:
        if path.name.lower() not in CLASS_LIST_FILES:
            (matched if file_index.has_image(path.stem) else unmatched).append(path)
    first_lines = list(islice(filter(None, map(_read_first_line, matched)), PROBE_FILE_COUNT))
    if not matched or (first_lines and not any(map(_is_label_line, first_lines))):
        return []
    dataset, configs = DatasetIndex("detection", "YOLO"), []
    try:
        configs = find_configs(file_index, config_file)
        dataset.classes = read_class_names(file_index, configs)
        # A split list can have the stem of an image, as in `train: 1.txt`.
        split_paths = find_split_paths(configs, file_index.root)
        matched = [path for path in matched if path not in split_paths]
    except UserError as error:
        dataset.issues.errors.append(str(error))
    if not dataset.classes and not first_lines:
        return []
    if not dataset.classes and not dataset.issues.errors:
        dataset.issues.warnings.append(
            f"{file_index.root} has no data.yaml or classes.txt, so class ids are used as class "
            "names. Set the names with --rename."
        )
    has_keypoints = any("kpt_shape" in config.values for config in configs)
    dataset.read_annotation = partial(
        read_annotation, class_names=dataset.classes, has_keypoints=has_keypoints
    )
    label_directories = set(map(get_directory, matched))
    orphans = [
        path
        for path in unmatched
        if get_directory(path) in label_directories and _is_label_line(_read_first_line(path))
    ]
    sources = ((path, path.stem) for path in matched + orphans)
    dataset.records = file_index.pair_labels(sources, dataset.issues)
    _add_background_images(file_index, dataset)
    try:
        if not apply_configs(file_index, dataset, configs):
            apply_split_lists(dataset, find_split_lists(file_index))
    except UserError as error:
        dataset.issues.errors.append(str(error))
    return [dataset]


def _add_background_images(file_index: FileIndex, dataset: DatasetIndex) -> None:
    """In a directory of labeled images, an image without a label file has no objects."""
    labeled_images = {record.image for record in dataset.records}
    splits = {get_directory(record.image): record.split for record in dataset.records}
    dataset.records += [
        ImageRecord(image, splits[directory], image, build_annotation([]))
        for image in file_index.images
        if image not in labeled_images and (directory := get_directory(image)) in splits
    ]


def read_annotation(
    path: Path, class_names: dict[int, str], has_keypoints: bool = False
) -> Annotation:
    boxes = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            if tokens := line.partition("#")[0].split():
                boxes.append(_parse_line(tokens[:5] if has_keypoints else tokens, class_names))
        except ValueError as error:
            raise UserError(f"{path}, line {line_number}: {error}. Fix or remove it.") from error
    return build_annotation(boxes, relative=True)


def _parse_line(tokens: list[str], class_names: dict[int, str]) -> LabeledBox:
    class_id, *values = _parse_numbers(tokens)
    if len(values) in (4, 5):  # A fifth value is a score or a track id.
        x, y, width, height = values = values[:4]
        half_width, half_height = abs(width) / 2, abs(height) / 2
        box = [x - half_width, y - half_height, x + half_width, y + half_height]
    elif len(values) >= 6 and len(values) % 2 == 0:
        box = compute_bounding_box(*values)
    else:
        raise ValueError(f"{len(values)} values after the class id are neither a box nor a polygon")
    if max(map(abs, values)) > MAX_COORDINATE:
        raise ValueError("coordinates must be fractions of the image size, from 0 to 1")
    if class_id % 1 or class_id < 0 or (class_names and int(class_id) not in class_names):
        raise ValueError(f"class id {tokens[0]} is not among the {len(class_names)} class names")
    return LabeledBox(class_names.get(int(class_id)) or str(int(class_id)), box)


def _parse_numbers(tokens: list[str]) -> list[float]:
    try:  # Once per object, so only a failure pays for the checks that name its cause.
        if math.isfinite(sum(numbers := list(map(float, tokens)))):
            return numbers
    except ValueError:
        pass
    return list(map(parse_number, tokens))


def _read_first_line(path: Path) -> str:
    """Return the first line that has more than a comment, or "" if there is none."""
    try:
        lines = read_text(path).splitlines()
    except UserError:
        return ""
    return next(filter(None, (line.partition("#")[0].strip() for line in lines)), "")


def _is_label_line(line: str) -> bool:
    """Return True for a YOLO label, even a malformed one, but not for KITTI, DOTA or a caption."""
    fields = re.split(r"[\s,;]+", line.strip(",;"))
    numbers = fields[1:] if len(fields) == 5 else fields  # A class name may replace the id.
    return len(numbers) > 2 and all(map(_NUMBER.fullmatch, numbers))


READER = Reader(
    name="yolo",
    task="detection",
    description="YOLO boxes",
    read=index_yolo,
    path_suffixes=CONFIG_SUFFIXES,
    find_root=find_root,
)
