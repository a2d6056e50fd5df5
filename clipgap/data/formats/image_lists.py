"""Splits that are declared in freely named lists of images, or in a table column."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from clipgap.data.formats.file_index import DatasetIndex, FileIndex, read_lines
from clipgap.data.formats.image_lookup import ImageLookup, IndexedImage
from clipgap.data.formats.path_names import (
    SPLIT_WORDS,
    get_exact_split,
    parse_split,
    strip_image_suffix,
)
from clipgap.data.formats.probing import is_per_image_file, read_head, read_json
from clipgap.data.formats.split_lists import NON_DETECTION_DIRECTORIES, SplitList, assign_splits
from clipgap.errors import UserError
from clipgap.utils.strings import normalize_name

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".json")
_SPLIT_FIELD = re.compile(rf"(?i)\b({'|'.join(SPLIT_WORDS)})\b")


class ListEntry(NamedTuple):
    image: Path
    split: str  # Empty if the list has no split column.
    labels: tuple[str, ...]  # The other columns.


def build_lookup(file_index: FileIndex, images: Iterable[Path]) -> ImageLookup:
    entries = [
        IndexedImage(p, normalize_name(p.stem), file_index.get_components(p)) for p in images
    ]
    return ImageLookup(entries, file_index.root.name)


def read_image_list(file_index: FileIndex, path: Path, lookup: ImageLookup) -> list[ListEntry]:
    """Return an entry for each row that identifies exactly one image of `lookup`."""
    rows = []
    for fields in _read_rows(path):
        reference = next(filter(_is_image, fields), fields[0])
        with suppress(UserError):
            if image := lookup.find(reference, path, file_index.get_components(path), ""):
                fields.remove(reference)
                rows.append((image, fields))
    columns = enumerate(zip(*(fields for _, fields in rows), strict=False))
    column = next((i for i, values in columns if all(map(get_exact_split, set(values)))), None)
    return [
        ListEntry(image, "" if column is None else get_exact_split(row.pop(column)), tuple(row))
        for image, row in rows
    ]


def _is_image(name: str) -> bool:
    return strip_image_suffix(name) != name


def _read_rows(path: Path) -> Iterator[list[str]]:
    """Yield the fields of each line, or of each item of the lists in a JSON object."""
    if path.suffix.lower() != ".json":
        for line in read_lines(path):
            fields = [field.strip(' "') for field in re.split("[,;\t]", line)]
            # A space separates fields only after the image suffix, or before a numeric label.
            match = re.fullmatch(r"(.+?\.[A-Za-z]{3,4}) +(.+)|(.+\S) +(-?\d+)", line)
            if len(fields) == 1 and match and (not _is_image(line) or _is_image(match[1] or "")):
                fields = list(match.groups())
            yield list(filter(None, fields)) or [""]
    elif isinstance(content := read_json(path), dict):
        for key, items in content.items():
            for item in items if isinstance(items, list) else ():
                if isinstance(item, str | list):
                    yield [*map(str, item if isinstance(item, list) else [item]), key]


def apply_image_lists(file_index: FileIndex, dataset: DatasetIndex) -> None:
    """Assign the splits of lists such as ImageSets/val.txt, and of tables with a split column."""
    paths = [
        path
        for suffix in LIST_SUFFIXES
        for path in file_index.files[suffix]
        if not is_per_image_file(file_index, path)
        and path.parent.name.lower() not in NON_DETECTION_DIRECTORIES
        and (parse_split(path.stem) or _SPLIT_FIELD.search(read_head(path)))
    ]
    if not paths:
        return
    labeled_images = dict.fromkeys(record.image for record in dataset.records)
    lookup = build_lookup(file_index, labeled_images)
    split_lists: dict[tuple[str, Path], SplitList] = {}
    for path in paths:
        name = "trainval" if "trainval" in path.stem.lower() else parse_split(path.stem)
        try:
            entries = read_image_list(file_index, path, lookup)
        except UserError as error:
            dataset.issues.errors += [str(error)] if name else []
            continue
        if not entries and get_exact_split(path.stem) in ("train", "val"):
            dataset.issues.warnings.append(f"Ignoring {path}, which lists no labeled image.")
        for image, split, _ in entries:
            if key := split or name:
                split_lists.setdefault((key, path), SplitList(key, path)).images.add(image)
    # KITTI's test.txt refers to the unlabeled testing/ images, which reuse the training ids.
    unlabeled_images = (image for image in file_index.images if image not in labeled_images)
    if any(file_index.get_split(image) == "test" for image in unlabeled_images):
        split_lists = {key: item for key, item in split_lists.items() if item.split != "test"}
    assign_splits(dataset, list(split_lists.values()))
