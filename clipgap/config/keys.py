"""Dotted config keys."""

from collections.abc import Iterator, Mapping
from typing import Any

from detectron2.config import CfgNode


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each leaf. Tuples become lists, to round-trip through JSON."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _convert_tuples(value)


def _convert_tuples(value: Any) -> Any:
    return list(map(_convert_tuples, value)) if isinstance(value, list | tuple) else value


def get_changed_values(cfg: CfgNode, base: CfgNode) -> dict[str, Any]:
    """Return the values of `cfg`, by dotted key, that are missing or different in `base`."""
    base_values = dict(flatten(base))
    return {
        key: value
        for key, value in flatten(cfg)
        if key not in base_values or base_values[key] != value
    }


def is_key_in(key: str, patterns: tuple[str, ...]) -> bool:
    """Return True if `key` is in `patterns`, or starts with a pattern that ends in a dot."""
    return any(
        key.startswith(pattern) if pattern.endswith(".") else key == pattern for pattern in patterns
    )
