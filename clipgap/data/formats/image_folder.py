"""Finding the domains, splits and classes in trees of class directories. No image is opened."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from clipgap.data.formats.discovery import Reader
from clipgap.data.formats.file_index import (
    ALL_SPLITS,
    IMAGE_TOKENS,
    LABEL_TOKENS,
    DatasetIndex,
    FileIndex,
    ImageRecord,
    read_lines,
    read_text,
)
from clipgap.data.formats.mask_search import IMAGE_DIRECTORY_NAME
from clipgap.data.formats.path_names import get_exact_split, parse_split
from clipgap.data.images import IMAGE_SUFFIXES
from clipgap.data.paths import find_path, list_directory, list_files
from clipgap.errors import UserError
from clipgap.utils.strings import normalize_name

# Directory name -> split. Dassl's `full` duplicates the other splits, so it maps to none.
SPLIT_DIRECTORY_NAMES = {
    **{"train": "train", "test": "test", "full": ""},
    **dict.fromkeys(("val", "valid", "validation", "crossval"), "val"),
}
MAX_NESTING = 3  # Additional directory levels around the domains, or inside a split.
type LabeledImage = tuple[Path, str]  # An image, and its class name as the dataset spells it.


class ClassDirectory(NamedTuple):
    split: str
    name: str
    path: Path


@dataclass
class ClassTree:
    """One domain. If it has no splits, the only key of `splits` is ALL_SPLITS."""

    domain: str
    directory: Path
    splits: dict[str, list[LabeledImage]]
    classes: list[str]  # In the dataset's order, including classes without images.
    selected_split: str = ""  # Set if the dataset path is a split directory.

    @cached_property
    def nonempty_classes(self) -> set[str]:
        """The classes that have an image in any split."""
        return {name for images in self.splits.values() for _, name in images}


def find_class_trees(directory: Path) -> list[ClassTree]:
    """Return `directory` as a single domain, or else the domains that it contains."""
    if split := SPLIT_DIRECTORY_NAMES.get(normalize_name(directory.name)):
        trees = _read_domain(directory.parent, has_exact_names=True)
        trees = [tree for tree in trees if split in tree.splits]
        for tree in trees:
            tree.selected_split = split
        if trees:
            return trees
    if trees := _read_domain(directory):
        return trees
    children = _list_subdirectories(_find_image_root(directory))
    trees = [tree for child in children for tree in _read_domain(child)]
    for _ in range(MAX_NESTING):  # Extracting an archive adds a directory around its contents.
        if not trees and len(children) == 1:
            children = _list_subdirectories(children[0])
            trees = [tree for child in children for tree in _read_domain(child)]
    if not trees:
        raise UserError(
            f"{directory} contains no class directories. Arrange the images as CLASS/IMAGE or "
            f"DOMAIN/CLASS/IMAGE, with one of the extensions {', '.join(IMAGE_SUFFIXES)}."
        )
    return trees


def index_class_directories(file_index: FileIndex, label_file: Path | None) -> list[DatasetIndex]:
    """Index the class directories of all domains under the root, if any."""
    try:
        trees = find_class_trees(file_index.root)
    except UserError:
        return []
    dataset = DatasetIndex("classification", "class directories")
    for tree in trees:
        for split, images in tree.splits.items():
            if tree.selected_split in ("", split):
                record_split = "" if split == ALL_SPLITS else split
                dataset.records += [
                    ImageRecord(path, record_split, path.parent, category=name)
                    for path, name in images
                ]
    class_names = dict.fromkeys(name for tree in trees for name in tree.classes)
    dataset.classes = dict(enumerate(class_names))
    # Directories such as train/ and images/ describe a layout, not classes.
    names = {record.category for record in dataset.records}
    return [] if all(map(_is_layout_name, names)) else [dataset]


def _is_layout_name(name: str) -> bool:
    is_generic = normalize_name(name) in IMAGE_TOKENS | LABEL_TOKENS
    return is_generic or bool(parse_split(name) or IMAGE_DIRECTORY_NAME.fullmatch(name))


def _read_domain(directory: Path, has_exact_names: bool = False) -> list[ClassTree]:
    """Return a list with the tree of `directory`, or [] if it is not a domain.

    With `has_exact_names`, only the SPLIT_DIRECTORY_NAMES are splits.
    """
    is_image_root = normalize_name(directory.name) == "images"
    domain = directory.parent.name if is_image_root else directory.name
    image_root = _find_image_root(directory)
    if image_root != directory and (split_file := find_path(directory, f"{directory.name}.json")):
        return [ClassTree(domain, image_root, *_read_json_splits(split_file, image_root))]
    children = _list_subdirectories(image_root)
    exact = [child for child in children if SPLIT_DIRECTORY_NAMES.get(normalize_name(child.name))]
    if has_exact_names:
        class_directories = _find_splits(exact)
    else:
        class_directories = _find_splits_inside_classes(children) or _find_splits(children)
    if len({entry.split for entry in class_directories}) < 2:  # train_station alone is no split.
        class_directories = _find_splits(exact)
    if not class_directories and _has_class_directories(image_root):
        class_directories = [ClassDirectory(ALL_SPLITS, child.name, child) for child in children]
    if not class_directories:
        return []
    splits = _read_text_splits(directory)
    if not splits:
        for split, name, path in class_directories:
            images = list_files(path, IMAGE_SUFFIXES)
            splits.setdefault(split, []).extend((image, name) for image in images)
    class_names = {entry.name for entry in class_directories}
    class_names |= {name for images in splits.values() for _, name in images}
    classes = sorted(class_names, key=lambda name: (normalize_name(name), name))
    return [ClassTree(domain, image_root, splits, classes)]


def _find_splits(children: list[Path]) -> list[ClassDirectory]:
    """Return the class directories in SPLIT/CLASS, where `children` include the splits."""
    entries, others = [], []
    for child in children:
        if (split := parse_split(child.name)) and (nested := _find_classes(child, split)):
            entries += nested
        elif normalize_name(child.name) not in SPLIT_DIRECTORY_NAMES:
            others.append(child)
    if entries and all(entry.split != "train" for entry in entries):
        # Next to a held-out split, the other directories with its classes are the training split.
        names = {normalize_name(entry.name) for entry in entries}
        groups = [[ClassDirectory("train", child.name, child) for child in others]]
        groups += [_find_classes(child, "train") for child in others]
        groups = [group for group in groups if any(normalize_name(e.name) in names for e in group)]
        entries += [entry for group in groups for entry in group]
    return entries


def _find_classes(directory: Path, split: str, depth: int = 0) -> list[ClassDirectory]:
    """Return the class directories at any nesting in a split, as in seg_train/seg_train/CLASS."""
    children = _list_subdirectories(directory)
    if _has_class_directories(directory):
        # A split without labels has one placeholder directory, as in test/test or test/images.
        placeholders = {normalize_name(directory.name), *IMAGE_TOKENS}
        if len(children) == 1 and normalize_name(children[0].name) in placeholders:
            return []
        return [ClassDirectory(split, child.name, child) for child in children]
    return [
        entry
        for child in children
        if depth < MAX_NESTING
        for entry in _find_classes(child, parse_split(child.name) or split, depth + 1)
    ]


def _find_splits_inside_classes(children: list[Path]) -> list[ClassDirectory]:
    """Return the directories of the layout CLASS/SPLIT/IMAGE, or [] for another layout."""
    entries = []
    for child in children:
        for path in _list_subdirectories(child):
            if not (split := get_exact_split(path.name)) or _list_subdirectories(path):
                return []
            entries.append(ClassDirectory(split, child.name, path))
    return entries if len({entry.name for entry in entries}) > 1 else []


def _list_subdirectories(directory: Path) -> list[Path]:
    children = (path for path in list_directory(directory) if path.is_dir())
    return sorted(path for path in children if not path.name.startswith((".", "__MACOSX")))


def _find_image_root(directory: Path) -> Path:
    """Return `images/` if the tree is nested there, next to a benchmark's split lists."""
    children = {normalize_name(path.name): path for path in _list_subdirectories(directory)}
    if "images" in children and _list_subdirectories(image_root := children.pop("images")):
        others = (child for name, child in children.items() if name != "splits")
        if not any(list_files(child, IMAGE_SUFFIXES) for child in others):
            return image_root
    return directory


def _has_class_directories(directory: Path) -> bool:
    """Return True if most subdirectories contain images rather than further directories.

    The majority vote tolerates a few unrelated directories.
    """
    votes = []
    for child in _list_subdirectories(directory):
        visible = [path for path in list_directory(child) if not path.name.startswith(".")]
        non_images = [path for path in visible if path.suffix.lower() not in IMAGE_SUFFIXES]
        image_count = len(visible) - len(non_images)
        directory_count = sum(path.is_dir() for path in non_images)
        if image_count or directory_count:
            votes.append(image_count >= directory_count)
    return any(votes) and 2 * sum(votes) >= len(votes)


def _read_text_splits(directory: Path) -> dict[str, list[LabeledImage]]:
    """Read Dassl's split lists for PACS and DomainNet.

    An image's class is the name of its directory. The numeric labels are ignored.
    """
    parent = directory.parent
    root = parent.parent if normalize_name(parent.name) == "images" else parent
    # PACS's `test_kfold` is omitted because it lists the entire domain.
    suffixes = {"train": "train", "test": "test", "train_kfold": "train", "crossval_kfold": "val"}
    splits = {}
    for suffix, split in suffixes.items():
        if split_file := find_path(root, f"splits/{directory.name}_{suffix}.txt"):
            paths = _resolve_paths(parent, map(_strip_label, read_lines(split_file)))
            splits[split] = [(path, path.parent.name) for path in dict.fromkeys(paths)]
    return splits


def _strip_label(line: str) -> str:
    return line.rsplit(maxsplit=1)[0] if line.split()[-1].isdigit() else line


def _read_json_splits(
    split_file: Path, image_root: Path
) -> tuple[dict[str, list[LabeledImage]], list[str]]:
    """Read CoOp's split file. Return the splits, and the class names ordered by numeric label."""
    try:
        content = json.loads(read_text(split_file))
        split_rows = {key: content[key] for key in ("train", "val", "test") if key in content}
        class_ids = {
            str(name): int(label) for rows in split_rows.values() for _, label, name in rows
        }
        splits = {}
        for split, rows in split_rows.items():
            paths = _resolve_paths(image_root, (row[0] for row in rows))
            splits[split] = list(zip(paths, (str(row[2]) for row in rows), strict=True))
        if not class_ids:
            raise ValueError("it lists no images")
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"{split_file} must contain train, val and test lists of [path, label, class name]: "
            f"{error}"
        ) from error
    return splits, sorted(class_ids, key=class_ids.__getitem__)


def _resolve_paths(root: Path, names: Iterable[str]) -> list[Path]:
    """Resolve listed paths case-insensitively. Paths of missing files are returned as written."""
    paths = [root / name.replace("\\", "/") for name in names]
    if all(path.exists() for path in paths):
        return paths
    existing = {normalize_name(str(path)): path for path in list_files(root, IMAGE_SUFFIXES)}
    return [
        path if path.exists() else existing.get(normalize_name(str(path)), path) for path in paths
    ]


# A fallback, because the directories of almost any dataset can be mistaken for classes.
READER = Reader(
    name="image_folder",
    task="classification",
    description="class directories",
    read=index_class_directories,
    is_fallback=True,
)
