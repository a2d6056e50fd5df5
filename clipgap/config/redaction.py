"""Keeping absolute paths out of model files, which get shared. The run's config.yaml has them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from clipgap.config.keys import is_key_in
from clipgap.utils.files import hash_json, read_yaml

_PREFIX = "<redacted path "


def is_redacted(text: str) -> bool:
    return text.startswith(_PREFIX)


def redact_paths(values: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Return dotted `values` with a placeholder for each absolute path in `keys`."""
    return {k: _map_strings(v, _redact) if is_key_in(k, keys) else v for k, v in values.items()}


def restore_paths(values: dict[str, Any], config_path: Path) -> dict[str, Any]:
    """Replace each placeholder whose path occurs in the YAML file `config_path`, if that exists."""
    if _PREFIX not in str(values):
        return values
    try:
        content = read_yaml(config_path.read_bytes(), yaml.CSafeLoader)
    except OSError, yaml.YAMLError:
        return values
    paths: dict[str, str] = {}
    _map_strings(content, lambda text: paths.setdefault(_redact(text), text))
    return _map_strings(values, lambda text: paths.get(text, text))


def _redact(text: str) -> str:
    return f"{_PREFIX}{hash_json(text)}>" if Path(text).is_absolute() else text


def _map_strings(value: Any, function: Callable[[str], str]) -> Any:
    match value:
        case str():
            return function(value)
        case list() | tuple():
            return [_map_strings(item, function) for item in value]
        case dict():
            return {key: _map_strings(item, function) for key, item in value.items()}
    return value
