"""Sweep files, and the variants of a config that they define."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from clipgap.config.keys import flatten
from clipgap.config.loading import (
    SHIPPED_CONFIG_DIRECTORY,
    find_config,
    get_shipped_path,
    read_mapping,
)
from clipgap.errors import UserError
from clipgap.utils.files import hash_json

SHIPPED_DIRECTORY = "sweeps"
DEFAULT_SEEDS = (0, 1, 2)
DEFAULT_ROW = "default"
MAX_RUNS = 10_000
MAX_NAME_LENGTH = 100  # Of a directory.
FIELD_TYPES = {"config": str, "seeds": list, "score": str, "overrides": dict, "rows": dict}
FIELD_TYPES |= {"grid": dict}
RESERVED_KEYS = {"SEED": "--seeds", "OUTPUT_DIR": "--output"}  # With the option that sets each.
Values = dict[str, Any]  # By dotted config key.


@dataclass
class Row:
    values: Values = field(default_factory=dict)
    base: str = ""  # An earlier row, which this one inherits from and is compared with.
    config: str = ""


@dataclass(frozen=True)
class Variant:
    """A row of the table: a row of the sweep, at one point of its grid."""

    name: str
    baseline: str  # The name of the variant to compare with.
    config: str
    values: Values
    stated_keys: frozenset[str]  # Those that the row itself sets, and that must have an effect.

    @property
    def directory_name(self) -> str:
        if re.fullmatch(rf"[a-z0-9][a-z0-9_-]{{,{MAX_NAME_LENGTH}}}", self.name):
            return self.name
        readable = re.sub(r"[^\w.=+-]+", "_", self.name, flags=re.ASCII)[:MAX_NAME_LENGTH]
        return f"{readable.strip('._')}-{hash_json(self.name)[:6]}"


@dataclass
class Sweep:
    name: str
    config: str = ""
    seeds: Sequence[int] = DEFAULT_SEEDS
    score: str = ""  # The column whose change the table shows.
    overrides: Values = field(default_factory=dict)
    rows: dict[str, Row] = field(default_factory=lambda: {DEFAULT_ROW: Row()})
    grid: Values = field(default_factory=dict)  # A list of values for each key.

    def list_variants(self, row_names: Sequence[str] = ()) -> list[Variant]:
        """Return the variants of `row_names`, or of all rows. The first row is the baseline."""
        self._validate(row_names)
        names = [name for name in self.rows if name in row_names or not row_names]
        points = [dict(zip(self.grid, x, strict=True)) for x in product(*self.grid.values())]
        variants = []
        for name, point in product(names, points):
            row, (config, values) = self.rows[name], self._resolve_row(name)
            baseline = self._format_name(row.base or names[0], point)
            if name == names[0]:
                baseline = self._format_name(name, points[0])
            values, stated_keys = self.overrides | values | point, frozenset(row.values)
            name = self._format_name(name, point)
            variants.append(Variant(name, baseline, config, values, stated_keys))
        return variants

    def _resolve_row(self, name: str) -> tuple[str, Values]:
        row = self.rows[name]
        config, values = self._resolve_row(row.base) if row.base else (self.config, {})
        if not (config := row.config or config):
            raise UserError(f"The sweep {self.name} has no config. Pass --config-file.")
        return config, values | row.values

    def _format_name(self, row_name: str, point: Values) -> str:
        settings = [f"{key}={value}" for key, value in point.items()]
        return " ".join(settings if settings and len(self.rows) == 1 else [row_name, *settings])

    def _validate(self, row_names: Sequence[str]) -> None:
        source = f"The sweep {self.name}"
        if unknown := [name for name in row_names if name not in self.rows]:
            raise UserError(f"{source} has no row {unknown[0]}. Its rows: {', '.join(self.rows)}.")
        for key, values in {"seeds": self.seeds, **self.grid}.items():
            is_list = isinstance(values, list | tuple) and len(values) > 0
            if not is_list or len(set(map(str, values))) < len(values):
                raise UserError(f"{source} has {key}={values!r}. Expected a list of unique values.")
        row_keys = {key for row in self.rows.values() for key in row.values}
        for key in RESERVED_KEYS.keys() & {*row_keys, *self.overrides, *self.grid}:
            raise UserError(f"{source} sets {key} for each run. Use {RESERVED_KEYS[key]}.")
        for key in self.grid.keys() & row_keys:
            raise UserError(f"{source} has {key} in both its grid and a row. Remove one.")
        run_count = len(self.rows) * len(self.seeds) * math.prod(map(len, self.grid.values()))
        if run_count > MAX_RUNS:
            raise UserError(f"{source} has {run_count:,} runs, but the limit is {MAX_RUNS:,}.")


def list_shipped_sweeps() -> list[str]:
    paths = (SHIPPED_CONFIG_DIRECTORY / SHIPPED_DIRECTORY).glob("*.yaml")
    return sorted(path.stem for path in paths)


def read_sweep(name: str | Path) -> Sweep:
    """Read a sweep file, given its path or the name of a shipped one."""
    candidates = Path(name).expanduser(), get_shipped_path(f"{SHIPPED_DIRECTORY}/{name}")
    if not (path := next(filter(Path.is_file, candidates), None)):
        names = ", ".join(list_shipped_sweeps())
        raise UserError(f"The sweep file {name} does not exist. Shipped sweeps: {names}.")
    content = read_mapping(path, "sweep")
    fields = {str(key).lower(): value for key, value in content.items() if value is not None}
    for key, value in fields.items():
        if key not in FIELD_TYPES:
            raise UserError(
                f"{path} has the field {key}, but a sweep has only {', '.join(FIELD_TYPES)}. "
                "To sweep a config, pass it as --config-file."
            )
        if not isinstance(value, FIELD_TYPES[key]):
            raise UserError(
                f"{path}: {key} is {value!r}, but must be a {FIELD_TYPES[key].__name__}."
            )
    fields |= {key: dict(flatten(fields.get(key, {}))) for key in ("overrides", "grid")}
    fields["rows"] = _parse_rows(fields.get("rows") or {DEFAULT_ROW: {}}, path)
    fields["config"] = _locate_config(fields.get("config"), path)
    return Sweep(path.stem, **fields)


def _parse_rows(entries: Mapping[Any, Any], path: Path) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    for name, entry in entries.items():
        if not isinstance(entry, dict | None):
            raise UserError(f"{path}: the row {name} is {entry!r}, but must map keys to values.")
        values = dict(flatten(entry or {}))
        base, config = str(values.pop("base", "")), values.pop("config", None)
        if base and base not in rows:
            raise UserError(f"{path}: the base of {name} is {base}, which is not an earlier row.")
        rows[str(name)] = Row(values, base, _locate_config(config, path))
    return rows


def _locate_config(name: object, sweep_path: Path) -> str:
    return str(find_config(str(name), sweep_path.parent)) if name else ""
