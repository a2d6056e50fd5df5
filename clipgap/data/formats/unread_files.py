"""Finding the label files and media files that no reader has read."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from clipgap.data.formats.box_collector import group_by_directory
from clipgap.data.formats.file_index import DatasetIndex, FileIndex, strip_image_suffix
from clipgap.data.formats.image_lists import (
    LIST_SUFFIXES,
    build_lookup,
    read_image_list,
)
from clipgap.data.formats.image_lookup import ImageLookup
from clipgap.data.formats.probing import is_per_image_file, read_head
from clipgap.data.paths import get_directory
from clipgap.data.video import VIDEO_SUFFIXES
from clipgap.errors import UserError, format_names
from clipgap.utils.strings import normalize_name


def _to_suffixes(extensions: str) -> set[str]:
    return {f".{extension}" for extension in extensions.split()}


SEARCH_BYTES = 2**20  # Per file, for coordinates and image names.
MEDIA_SUFFIXES = set(VIDEO_SUFFIXES) | _to_suffixes(
    "arw cr2 cr3 dng nef orf pef raf raw rw2 dcm dicom eps exr hdr ico j2k jxl psd svg"
)
# Binary formats that hold labels.
TABLE_SUFFIXES = _to_suffixes(
    "arrow avro dbf feather gpkg h5 hdf5 mat mdb nii npy npz nrrd ods parquet pickle pkl rec "
    "record shp sqlite sqlite3 tfrec tfrecord tfrecords vbb xls xlsx"
)
CONTAINER_SUFFIXES = _to_suffixes("7z bz2 gz pt pth rar tar tgz xz zip")  # Judged by their names.
# Documents, programs, weights, checksums, and the sidecar files of photo editors.
UNRELATED_SUFFIXES = CONTAINER_SUFFIXES | _to_suffixes(
    "bib doc docx htm html log md pdf rst bat ipynb m py pyc sh cache ckpt onnx safetensors md5 "
    "sha1 sha256 aae lnk url xmp"
)
METADATA_SUFFIXES = {*LIST_SUFFIXES, *_to_suffixes("cfg data ini jsonl labels names xml yaml yml")}
_UNRELATED_NAME = re.compile(
    r"(?i)(read_?me|licen[cs]e|copying|copyright|citation|changelog|authors|credits|attribution"
    r"|md5sums?|sha\d+sums?|checksums?)(?![a-z])|(eh)?thumbs\.db|desktop\.ini|.*:zone\.identifier"
)
_LABEL_NAME = re.compile(r"label|annot|ground.?truth|(?<![a-z])(gt|anno?|b?box(es)?)(?![a-z])")
# Four consecutive numbers, or the key of a shape in JSON or XML.
_GEOMETRY = re.compile(
    r"(?<![\w.])(?:\d[\d.]*+(?:\s*+[,;\]][\s,;\[\]]*+|[ \t]++)-?){3}\d"
    r'|(?i:["<](?:b?box(?:es)?|bndbox|x_?min|x1|points|polygons?|coordinates|rect)\b)'
)


def find_label_files(file_index: FileIndex, class_names: Collection[str]) -> list[Path]:
    """Return the files that hold labels other than those of the directories `class_names`."""
    class_names = set(map(normalize_name, class_names))
    get_lookup = cache(lambda: build_lookup(file_index, file_index.images + file_index.masks))

    def is_label_file(path: Path) -> bool:
        directories = set(file_index.get_components(path)) - class_names
        has_label_name = any(map(_LABEL_NAME.search, [*directories, path.name.lower()]))
        suffixes = set(re.findall(r"\.[a-z0-9]+", path.name.lower()))  # As in a.tfrecord-00001.
        if suffixes & TABLE_SUFFIXES:
            return True
        if path.suffix.lower() in CONTAINER_SUFFIXES:
            return has_label_name or bool(suffixes & METADATA_SUFFIXES)
        if _is_unrelated(path):
            return False
        if is_per_image_file(file_index, path):
            return True
        text = read_head(path, SEARCH_BYTES).replace(
            "\0", ""
        )  # UTF-16 text has a NUL next to each ASCII byte.
        if _GEOMETRY.search(text):
            return True
        if set(_find_image_stems(file_index, text)) - class_names:
            return not _is_split_list(file_index, path, get_lookup())
        normalized_text = normalize_name(text)
        is_class_list = class_names and (
            2 * sum(name in normalized_text for name in class_names) > len(class_names)
            or len(list(filter(str.strip, text.splitlines()))) == len(class_names)
        )
        return has_label_name and not is_class_list

    return list(filter(is_label_file, _list_files(file_index)))


def find_missed_label_files(file_index: FileIndex, dataset: DatasetIndex) -> list[Path]:
    """Return the unread files that label only images for which `dataset` has no labels.

    Other files, such as KITTI's calib/, also accompany the labeled images. A test split often has
    no labels, so its images do not count.
    """
    paths = [
        path
        for path in _list_files(file_index)
        if path not in dataset.split_paths and not _is_unrelated(path)
    ]
    if not paths:
        return []
    labeled_images = {record.image for record in dataset.records if record.source != record.image}
    unlabeled_stems = {
        normalize_name(image.stem)
        for image in file_index.images
        if image not in labeled_images and file_index.get_split(image) != "test"
    }
    if not unlabeled_stems:
        return []
    labeled_stems = {normalize_name(image.stem) for image in labeled_images}
    paths_by_kind, stems_by_kind = defaultdict(list), defaultdict(set)
    for path in paths:
        kind = str(path), ""  # The per-image files of one kind are judged together.
        if is_per_image_file(file_index, path):
            kind = path.parent.name, path.suffix.lower()
            stems_by_kind[kind].add(normalize_name(strip_image_suffix(path.stem)))
        elif has_coordinates(path):
            stems_by_kind[kind].update(_find_image_stems(file_index, read_head(path, SEARCH_BYTES)))
        paths_by_kind[kind].append(path)
    return [
        path
        for kind, stems in stems_by_kind.items()
        if stems & unlabeled_stems and not stems & labeled_stems
        for path in paths_by_kind[kind]
        if not _can_parse(dataset, path)  # Otherwise, a split list has excluded its image.
    ]


def has_coordinates(path: Path) -> bool:
    return bool(_GEOMETRY.search(read_head(path, SEARCH_BYTES)))


def describe_skipped_files(file_index: FileIndex) -> list[str]:
    """Return a warning for each directory with videos or unsupported files among the images."""
    image_directories = set(map(get_directory, file_index.images))
    known_suffixes = METADATA_SUFFIXES | TABLE_SUFFIXES | UNRELATED_SUFFIXES - {".pdf"}
    paths = sorted(
        path
        for suffix, paths in file_index.files.items()
        if suffix not in known_suffixes
        for path in paths
        if not _UNRELATED_NAME.match(path.name)
        and (suffix in MEDIA_SUFFIXES or get_directory(path) in image_directories)
    )
    return [
        f"{directory}: skipping {len(group)} files that are not supported images: "
        f"{format_names([path.name for path in group], 20)}."
        for directory, group in group_by_directory(paths).items()
    ]


def _list_files(file_index: FileIndex) -> list[Path]:
    return sorted(path for paths in file_index.files.values() for path in paths)


def _is_unrelated(path: Path) -> bool:
    suffix = path.suffix.lower()
    is_other_type = suffix in MEDIA_SUFFIXES or suffix in UNRELATED_SUFFIXES
    return is_other_type or bool(_UNRELATED_NAME.match(path.name))


def _find_image_stems(file_index: FileIndex, text: str) -> Iterator[str]:
    """Yield the normalized stems of the images that `text` names."""
    fields = set(map(str.strip, re.split(r"""[\r\n\t,;|"'<>/\\]""", text)))
    for name in fields | {word for field in fields for word in field.split()}:
        stem = strip_image_suffix(name)
        # Without a suffix, a short word or number is more likely an id than a file name.
        if (stem != name or len(name) > 4) and file_index.has_image(stem):
            yield normalize_name(stem)


def _is_split_list(file_index: FileIndex, path: Path, lookup: ImageLookup) -> bool:
    """Return True if the rows of `path` add only a split, or a label for each image directory."""
    try:
        entries = read_image_list(file_index, path, lookup)
    except UserError:
        return False
    rows = [tuple(map(normalize_name, entry.labels)) for entry in entries]
    if len(rows) > 2 and all(row[:1] == (str(index),) for index, row in enumerate(rows)):
        rows = [row[1:] for row in rows]  # The index column of pandas.
    pairs = {(entry.image.parent.name, row) for entry, row in zip(entries, rows, strict=True)}
    directories, labels = {name for name, _ in pairs}, {label for _, label in pairs}
    return labels == {()} or 0 < len(pairs) == len(directories) == len(labels)


def _can_parse(dataset: DatasetIndex, path: Path) -> bool:
    try:
        return bool(dataset.read_annotation and dataset.read_annotation(path))
    except UserError:
        return False
