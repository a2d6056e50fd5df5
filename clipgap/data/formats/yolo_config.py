"""The files that describe a YOLO dataset: Ultralytics' `data.yaml` and Darknet's `obj.data`."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from clipgap.data.formats.file_index import (
    DatasetIndex,
    DatasetIssues,
    FileIndex,
    read_lines,
    read_text,
)
from clipgap.data.formats.path_names import SPLIT_TOKENS, infer_split, split_reference
from clipgap.data.formats.split_lists import assign_splits, read_split_list, validate_split_list
from clipgap.data.paths import find_path, list_directory
from clipgap.errors import UserError
from clipgap.utils.files import read_yaml

ANCESTOR_COUNT = 2  # Searched for configs and class lists. An `images` directory adds one.
CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
DEFAULT_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml", "obj.data")
_NAMES_KEY = re.compile(rb"""(?im)(^|\xbf|[{,]\s*)["']?names["' ]*[:=]""")
_NULL_VALUES = ("", "~", "null", "none")
_ROBOFLOW_TEST_PATH = "../test/images"  # Written even if the export has no test images.


@dataclass(frozen=True)
class DatasetConfig:
    path: Path
    values: dict[str, Any]  # By lowercase key. Scalars are strings, to keep names like `no`.

    def list_splits(self) -> list[tuple[str, str]]:
        """Return (key, path as written) for each directory or list file that defines a split."""
        entries = []
        for key, value in self.values.items():
            if key not in SPLIT_TOKENS:
                continue
            for reference in value if type(value) is list else [value]:
                if type(reference) is not str:
                    raise UserError(f"{self.path}: `{key}` must be a path or a list of paths.")
                if reference.lower() not in _NULL_VALUES:
                    entries.append((key, reference))
        return entries

    def get_literal_path(self, reference: str) -> Path:
        """Return `reference` relative to the `path` key, which is relative to this file."""
        base = str(self.values.get("path", ""))
        names = (name.replace("\\", "/") for name in (base, reference))
        return _normalize_path(self.path.parent.joinpath(*names))

    def resolve_path(self, reference: str, root: Path) -> Path | None:
        """Return the path under `root` that `reference` refers to, or None.

        Its prefix is often specific to the machine that wrote this file, so this falls back to
        its longest suffix that exists.
        """
        literal_path, normalized_root = self.get_literal_path(reference), _normalize_path(root)
        if literal_path.is_relative_to(normalized_root) and literal_path.exists():
            return root / literal_path.relative_to(normalized_root)
        names = split_reference(f"{self.values.get('path', '')}/{reference}")
        bases = [self.path.parent, root] if self.path.is_relative_to(root) else [root]
        # In `/home/dev/images`, `dev` is a user name.
        split = infer_split(name for name in split_reference(reference)[:-3:-1] if name != "dev")
        for start in range(len(names)):
            if split and not infer_split(names[start:]):
                break  # `valid/images` never refers to `images`.
            for base in bases:
                if path := find_path(base, "/".join(names[start:])):
                    return path
        # An archive is often extracted into a subdirectory next to this file.
        subdirectories = filter(Path.is_dir, list_directory(bases[0]))
        relative_path = "/".join(split_reference(reference))
        paths = [path for child in subdirectories if (path := find_path(child, relative_path))]
        return paths[0] if len(paths) == 1 else None


def read_config(path: Path) -> DatasetConfig:
    if path.suffix.lower() == ".data":
        pairs = (line.partition("=") for line in read_lines(path))
        return DatasetConfig(path, {key.strip().lower(): value.strip() for key, _, value in pairs})
    try:
        content = read_yaml(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"Cannot read {path} as YAML: {error}") from error
    if type(content) is not dict:
        raise UserError(f"{path} must have keys such as `names` and `train`. Fix or remove it.")
    return DatasetConfig(path, {key.lower(): value for key, value in content.items()})


def find_configs(file_index: FileIndex, config_file: Path | None = None) -> list[DatasetConfig]:
    """Read `config_file`, or else the configs under the root, or else those of an ancestor."""
    if config_file:
        return [read_config(config_file)]
    paths = [path for suffix in CONFIG_SUFFIXES for path in file_index.files[suffix]]
    if configs := _read_configs(paths):
        return configs
    for files in list_ancestor_files(file_index.root):
        if configs := _read_configs([path for path in files if path.name.lower() in DEFAULT_NAMES]):
            return configs
    return []


def list_ancestor_files(root: Path) -> Iterator[list[Path]]:
    """Yield the content of each near ancestor of `root`, nearest first."""
    count = ANCESTOR_COUNT + ("images" in (root.name.lower(), root.parent.name.lower()))
    for child in [root, *root.parents][:count]:
        if child.name == "..":
            return
        with suppress(UserError):
            yield sorted(list_directory(child.parent))


def _read_configs(paths: list[Path]) -> list[DatasetConfig]:
    """Read those of `paths` that describe a dataset. Prefer `data.yaml` to other names."""
    paths = [path for path in paths if path.stem.lower() == "data"] or paths
    return [read_config(p) for p in paths if p.name.lower() in DEFAULT_NAMES or _has_names_key(p)]


def _has_names_key(path: Path) -> bool:
    """Return False for an unrelated file, such as a camera calibration, without parsing it."""
    with suppress(OSError), path.open("rb") as file:
        return bool(_NAMES_KEY.search(file.read(2**20)))
    return False


def find_root(config_file: Path) -> Path | None:
    """Return the directory that contains the splits of a config, if they exist as written."""
    try:
        config = read_config(config_file)
    except UserError:
        if config_file.suffix.lower() in CONFIG_SUFFIXES:
            raise
        return None  # It is a label file in an unknown format.
    references = [reference for _, reference in config.list_splits()]
    references += [""] if config.values.get("path") else []
    directories = []
    for path in map(config.get_literal_path, references):
        if path.is_dir():  # The labels of `a/images/b` are in `a/labels/b`.
            ancestors = (p.parent for p in (path, path.parent) if p.name.lower() == "images")
            directories.append(next(ancestors, path))
    root = Path(os.path.commonpath(directories)) if directories else None
    return root if root and root.name else None


def find_split_paths(configs: list[DatasetConfig], root: Path) -> set[Path]:
    """Return the list files and directories under `root` that `configs` declare as splits."""
    return {
        path for config in configs for _, path in _resolve_splits(config, root, DatasetIssues())
    }


def apply_configs(
    file_index: FileIndex, dataset: DatasetIndex, configs: list[DatasetConfig]
) -> bool:
    """Apply the splits that `configs` declare, and return False if none applies to the root."""
    if not (configs := [config for config in configs if config.list_splits()]):
        return False
    root, issues = file_index.root, DatasetIssues()
    if is_subdirectory := configs[0].path.parent in root.parents:
        root = configs[0].path.parent
        if infer_split(file_index.root.relative_to(root).parts):
            return False  # The user selected one split.
    entries = _merge_splits(configs, root, issues)
    if is_subdirectory and any(path.is_file() for _, path in entries):
        file_index = FileIndex(root)  # A list can name images outside the subdirectory.
    split_lists = [read_split_list(file_index, split, path) for split, path in entries]
    labeled_images = {record.image for record in dataset.records}
    if is_subdirectory:
        splits = {item.split for item in split_lists if item.images & labeled_images}
        if "train" not in splits and not (splits and issues.errors):
            return False  # The user selected images that are not trained on.
        split_lists = [s for s in split_lists if not s.images or s.images & labeled_images]
    dataset.issues.errors += issues.errors
    dataset.issues.warnings += issues.warnings
    assign_splits(dataset, split_lists)
    for split_list in split_lists:
        validate_split_list(split_list, labeled_images)
    return True


def _merge_splits(
    configs: list[DatasetConfig], root: Path, issues: DatasetIssues
) -> list[tuple[str, Path]]:
    """Return the (split, path) pairs of all configs. Those in one directory must agree."""
    by_directory: dict[Path, tuple[Path, set[tuple[str, Path]]]] = {}
    for config in configs:
        entries = set(_resolve_splits(config, root, issues))
        first, first_entries = by_directory.setdefault(config.path.parent, (config.path, entries))
        if entries != first_entries and config.path.suffix == first.suffix:
            issues.errors.append(
                f"{first} and {config.path} define different splits. Pass one of them as the "
                "dataset path."
            )
    return sorted({entry for _, entries in by_directory.values() for entry in entries})


def _resolve_splits(
    config: DatasetConfig, root: Path, issues: DatasetIssues
) -> Iterator[tuple[str, Path]]:
    """Yield the (split, path) pairs of `config`, and report each path that cannot be resolved."""
    names_by_path: dict[Path | None, list[str]] = {}
    for key, reference in config.list_splits():
        path, names = config.resolve_path(reference, root), split_reference(reference)[::-1]
        # Dropping the prefixes of two different paths must not merge them.
        first_names = names_by_path.setdefault(path, names)
        is_merged = names[: len(first_names)] != first_names[: len(names)]
        base = f" under {config.values['path']}" if config.values.get("path") else ""
        prefix = f"{config.path}: `{key}` is {reference}{base}, which"
        if path and not is_merged:
            yield SPLIT_TOKENS[key], path
        elif config.get_literal_path(reference).exists():
            issues.errors.append(
                f"{prefix} is outside the dataset directory {root}. Move it there, or remove the "
                "entry and pass it as a separate dataset."
            )
        elif (key, reference) == ("test", _ROBOFLOW_TEST_PATH):
            issues.warnings.append(f"{prefix} does not exist, so there is no test split.")
        else:
            issues.errors.append(f"{prefix} does not exist in {root}. Fix or remove the entry.")


def _normalize_path(path: Path) -> Path:
    """Collapse `..` without following symlinks, as the paths of a `FileIndex` do not."""
    return Path(os.path.normpath(path))
