"""Reading YAML configs and overrides. Unlike detectron2, this never runs code or fetches URLs."""

import ast
import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from clipgap.config.keys import flatten, get_changed_values
from clipgap.config.linked_keys import update_linked_keys
from clipgap.config.migrations import RENAMED_KEYS, is_config_dump, migrate_config
from clipgap.config.origin import get_origin
from clipgap.config.schema import find_unused_keys
from clipgap.errors import UserError
from clipgap.utils.files import read_yaml

OVERRIDES = "the overrides"
_PACKAGE_ROOT = Path(__file__).parents[1]
# Inside the package when installed; a sibling of the package in a source checkout.
SHIPPED_CONFIG_DIRECTORY = (
    _PACKAGE_ROOT / "configs"
    if (_PACKAGE_ROOT / "configs").is_dir()
    else _PACKAGE_ROOT.parent / "configs"
)


def get_shipped_path(name: str | Path) -> Path:
    stem = str(name).removeprefix("configs/").removesuffix(".yaml")
    return SHIPPED_CONFIG_DIRECTORY / f"{stem}.yaml"


def find_config(name: str | Path, directory: Path = Path()) -> Path:
    """Resolve `name` as a path relative to `directory`, or else as the name of a shipped config."""
    for path in (directory / Path(name).expanduser(), get_shipped_path(name)):
        if path.is_file():
            return path
    names = sorted(
        str(path.relative_to(SHIPPED_CONFIG_DIRECTORY))
        for path in SHIPPED_CONFIG_DIRECTORY.rglob("*.yaml")
    )
    raise UserError(
        f"Config file {directory / name} does not exist. Shipped configs: {', '.join(names)}."
    )


def merge_file(cfg: CfgNode, path: Path, visited_paths: tuple[Path, ...] = ()) -> None:
    """Merge a YAML file, after recursively merging its `_BASE_` file."""
    if path.resolve() in visited_paths:
        raise UserError(f"{path} inherits from itself through _BASE_.")
    base, values = _read_file(path)
    if base:
        merge_file(cfg, find_config(base, path.parent), (*visited_paths, path.resolve()))
    inherited = cfg.clone()
    merge_values(cfg, migrate_config(values) if is_config_dump(values) else values, path)
    if not visited_paths:  # A base may have keys for the other files that extend it.
        origin = get_origin(cfg)
        origin.file = path
        if is_config_dump(values):
            origin.dumped_weights = cfg.MODEL.WEIGHTS
        else:
            changed_keys = get_changed_values(cfg, inherited).keys() & values.keys()
            changed_values = {key: value for key, value in values.items() if key in changed_keys}
            stated_keys = _select_stated_keys(cfg, base, changed_values)
            origin.stated_keys |= dict.fromkeys(stated_keys, str(path))


def read_mapping(path: Path, kind: str) -> dict[Any, Any]:
    """Read a YAML file that holds a mapping. `kind` names it in error messages."""
    try:
        with path.open("rb") as file:
            content = read_yaml(file)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the {kind} {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a {kind}: expected a YAML mapping of KEY: VALUE entries.")
    return content


def _read_file(path: Path) -> tuple[str, dict[str, Any]]:
    """Return the `_BASE_` of a YAML file, or "", and its other values by dotted key."""
    content = read_mapping(path, "config")
    return str(content.pop("_BASE_", None) or ""), dict(flatten(content))


def _select_stated_keys(cfg: CfgNode, base: str, values: dict[str, Any]) -> list[str]:
    """Return the keys among a file's `values` that the file itself leaves without effect.

    An override may disable the others, as in an ablation. Values that were copied from a shipped
    config with the same `base` are not the user's.
    """
    unused_keys = find_unused_keys(cfg)
    keys = [key for key in values if key in unused_keys]
    for path in SHIPPED_CONFIG_DIRECTORY.rglob("*.yaml") if keys else ():
        shipped_base, shipped_values = _read_file(path)
        if Path(shipped_base).stem == Path(base).stem:
            keys = [key for key in keys if shipped_values.get(key) != values[key]]
    return keys


def merge_overrides(cfg: CfgNode, overrides: Sequence[Any]) -> None:
    """Merge KEY VALUE pairs, and record that the user stated their keys."""
    if len(overrides) % 2:
        args = " ".join(map(str, overrides))
        raise UserError(f"Overrides must be KEY VALUE pairs, but a value is missing: {args}")
    merge_values(cfg, dict(zip(overrides[::2], overrides[1::2], strict=True)), OVERRIDES)
    get_origin(cfg).stated_keys |= dict.fromkeys(overrides[::2], OVERRIDES)


def merge_values(cfg: CfgNode, values: Mapping[str, Any], source: str | Path) -> None:
    """Set dotted keys. `source` identifies their origin in error messages."""
    current_values = dict(flatten(cfg))
    for key, value in values.items():
        if key not in current_values:
            matches = difflib.get_close_matches(
                RENAMED_KEYS.get(key, key.upper()), current_values, n=1
            )
            hint = f"Did you mean {matches[0]}?" if matches else "See docs/configuration.md."
            raise UserError(f"Unknown config key {key} in {source}. {hint}")
        *parents, leaf = key.split(".")
        node = cfg
        for parent in parents:
            node = node[parent]
        try:
            node[leaf] = _coerce_value(value, node[leaf])
        except (TypeError, yaml.YAMLError) as error:
            raise UserError(
                f"{key} is {value!r} in {source}, "
                f"but must have the same type as {current_values[key]!r}."
            ) from error
    update_linked_keys(cfg, values)


def _coerce_value(value: Any, reference: Any) -> Any:
    """Convert `value` to the type of `reference`, or raise `TypeError`."""
    if isinstance(reference, str):
        if value is None or isinstance(value, list | tuple):
            raise TypeError
        return str(value)
    if isinstance(value, str):
        try:
            value = ast.literal_eval(value)  # Tuples, and numbers such as 1e-3.
        except ValueError, SyntaxError, RecursionError, MemoryError:
            value = read_yaml(value)  # Unquoted YAML scalars, as in [car, bus] or true.
    if isinstance(reference, list | tuple):
        return type(reference)(value if isinstance(value, list | tuple) else [value])
    if type(reference) is float and type(value) is int:
        return float(value)
    if reference is not None and type(value) is not type(reference):
        raise TypeError
    return value
