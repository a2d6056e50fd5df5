"""Finding the class names of a YOLO dataset, whose label files have only ids."""

import json
from pathlib import Path

from clipgap.data.formats.file_index import (
    CLASS_LIST_FILES,
    FileIndex,
    read_class_files,
    read_text,
)
from clipgap.data.formats.json_labels import parse_class_name
from clipgap.data.formats.yolo_config import DatasetConfig, list_ancestor_files
from clipgap.errors import UserError

NOTES_FILE = "notes.json"  # Label Studio's.
# Used only if there is no other source. So is any file with the suffix `.names`.
OTHER_LIST_FILES = ("_darknet.labels", "labels.txt", "label_list.txt", "predefined_classes.txt")


def read_class_names(file_index: FileIndex, configs: list[DatasetConfig]) -> dict[int, str]:
    """Return the names by id from `configs` or else from the nearest class file, or {}."""
    local_files = [
        path
        for suffix in (".txt", ".names", ".labels", ".json")
        for path in file_index.files[suffix]
        if _is_class_file(path) and not file_index.has_image(path.stem)
    ]
    # A list inside the dataset takes precedence over a config that was found outside it.
    outer_configs = [c for c in configs if c.path.parent in file_index.root.parents]
    if names := _read_configs(file_index.root, [c for c in configs if c not in outer_configs]):
        return names
    if names := _read_class_files(local_files) or _read_configs(file_index.root, outer_configs):
        return names
    return next(filter(None, map(_read_class_files, list_ancestor_files(file_index.root))), {})


def _read_configs(root: Path, configs: list[DatasetConfig]) -> dict[int, str]:
    names_by_file = {c.path: names for c in configs if (names := _read_config_names(root, c))}
    first_path, first_names = next(iter(names_by_file.items()), (None, {}))
    for path, names in names_by_file.items():
        if names != first_names:
            raise UserError(
                f"{first_path} and {path} list different classes. Pass one of them as the dataset "
                "path."
            )
    return first_names


def _read_config_names(root: Path, config: DatasetConfig) -> dict[int, str]:
    if (names := config.values.get("names")) is None:
        return {}
    if isinstance(names, str):  # Darknet refers to a list, which may have been moved or renamed.
        directory = config.path.parent
        path = config.resolve_path(names, root if directory.is_relative_to(root) else directory)
        if path and path.is_file():
            return read_class_files([path])
        if config.path.suffix.lower() == ".data":
            return {}
    names = dict(enumerate(names)) if isinstance(names, list) else names
    pairs = names.items() if isinstance(names, dict) else ()
    if pairs and all(str(k).isdecimal() and type(v) is str and v.strip() for k, v in pairs):
        return {int(key): name.strip() for key, name in pairs}
    raise UserError(
        f"{config.path}: `names` must be a list of class names or a mapping from id to name."
    )


def _is_class_file(path: Path) -> bool:
    name = path.name.lower()
    return name in (*CLASS_LIST_FILES, NOTES_FILE, *OTHER_LIST_FILES) or name.endswith(".names")


def _read_class_files(paths: list[Path]) -> dict[int, str]:
    paths = list(filter(_is_class_file, paths))
    notes = [path for path in paths if path.name.lower() == NOTES_FILE]
    return (
        read_class_files(path for path in paths if path.name.lower() in CLASS_LIST_FILES)
        or next(filter(None, map(_read_notes, notes)), {})
        or read_class_files(path for path in paths if path not in notes)
    )


def _read_notes(path: Path) -> dict[int, str]:
    """Read the categories of Label Studio's `notes.json`. Return {} if it has other content."""
    try:
        content = json.loads(read_text(path))
        if not isinstance(content, dict) or "categories" not in content:
            return {}
        return {
            int(category["id"]): parse_class_name(category["name"])
            for category in content["categories"]
        }
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise UserError(
            f"Cannot read the `id` and `name` of each category in {path}: {error!r}. Fix or "
            "remove it."
        ) from error
