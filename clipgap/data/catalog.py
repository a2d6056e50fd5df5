"""Dataset lookup for every task: entries of DATA.SETS first, then the task's benchmarks."""

import copy
import logging
import os
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from detectron2.config import CfgNode

from clipgap.config.redaction import is_redacted
from clipgap.data.attributes import filter_records
from clipgap.data.formats.discovery import detect_format, raise_first_error
from clipgap.data.formats.file_index import ALL_SPLITS, DatasetIndex, ImageRecord
from clipgap.data.holdout import count_splits, select_records
from clipgap.data.paths import find_path
from clipgap.data.scan_cache import SCAN_CACHE
from clipgap.data.scan_cache import cache_scans as cache_scans
from clipgap.data.scan_cache import scan_once as scan_once
from clipgap.data.structures import Split
from clipgap.errors import UserError
from clipgap.utils.console import log_warnings

logger = logging.getLogger(__name__)
ROOT_VARIABLE = "DETECTRON2_DATASETS"


@dataclass(frozen=True)
class DatasetSpec:
    """Where a dataset is. Exactly one of `path`, `images` and `benchmark` is set."""

    name: str
    domain: str
    split: str = ALL_SPLITS
    path: Path | None = None  # A directory or label file whose format is detected.
    images: Path | None = None  # A directory of images, whose masks are in `labels`.
    labels: Path | None = None
    label_suffix: str = ""
    where: str = ""  # With `path`: selects images by attribute, as in "weather=rainy".
    holdout_by_content: bool = True  # DATA.HOLDOUT_BY_CONTENT.
    benchmark: Any = None  # Set by `DatasetProvider.find_dataset`, for `load_splits`.


class DatasetProvider(Protocol):
    """Loads a task's datasets. Subclass it to inherit the default methods."""

    label_type: str  # Selects the format readers: "detection", "segmentation" or "classification".
    benchmark_help: str = ""  # Describes the valid benchmark names, for error messages.

    def find_dataset(self, cfg: CfgNode, name: str) -> DatasetSpec | None:
        """Return the benchmark called `name`, if there is one, without opening its files."""
        return None

    @abstractmethod
    def load_splits(self, cfg: CfgNode, spec: DatasetSpec, limit: int | None) -> list[Split]:
        """Return the first `limit` labeled images of each domain in `spec`."""

    def check_dataset(self, cfg: CfgNode, spec: DatasetSpec) -> None:
        """Raise `UserError` if the dataset is missing, without loading all of it."""
        self.load_splits(cfg, spec, 1)

    def load_training_splits(self, cfg: CfgNode, spec: DatasetSpec) -> list[Split]:
        """Return the images that `spec` selects as an entry of DATASETS.TRAIN."""
        return self.load_splits(cfg, spec, None)

    def load_test_splits(self, cfg: CfgNode, limit: int | None) -> list[Split]:
        """Return the splits of DATASETS.TEST, one for each row of the results table."""
        specs = (resolve_dataset(cfg, name, self) for name in dict.fromkeys(cfg.DATASETS.TEST))
        return [split for spec in specs for split in self.load_splits(cfg, spec, limit)]


def resolve_dataset(cfg: CfgNode, name: str, provider: DatasetProvider) -> DatasetSpec:
    """Return the entry of DATA.SETS called `name`, or else the benchmark of that name."""
    entry = get_dataset_entry(cfg, name)
    if any(map(is_redacted, [name, *entry.values()])):
        raise UserError(
            f"The location of the dataset {name} is unknown: a model file stores no absolute path, "
            "and its run's config.yaml is not in the same directory. Pass --data NAME=PATH."
        )
    if spec := find_custom_dataset(cfg, name) or provider.find_dataset(cfg, name):
        return spec
    names = ", ".join(entry["name"] for entry in cfg.DATA.SETS) or "none"
    raise UserError(
        f"Unknown dataset {name!r}. Use an entry of DATA.SETS (defined: {names}). "
        f"{provider.benchmark_help}".strip()
    )


def get_dataset_entry(cfg: CfgNode, name: str) -> dict[str, str]:
    """Return the entry of DATA.SETS called `name`, or {} if there is none."""
    return next((entry for entry in cfg.DATA.SETS if entry["name"] == name), {})


def find_custom_dataset(cfg: CfgNode, name: str) -> DatasetSpec | None:
    """Return the entry of DATA.SETS called `name`, with absolute paths."""
    if not (entry := get_dataset_entry(cfg, name)):
        return None
    spec = DatasetSpec(name, entry.get("domain", name), entry.get("part", ALL_SPLITS))
    if "path" in entry:
        path, under_root = Path(entry["path"]).expanduser(), _resolve_under_root(entry["path"])
        is_under_root = not path.exists() and under_root.exists()
        return replace(
            spec,
            path=under_root if is_under_root else path.absolute(),
            where=entry.get("where", ""),
            holdout_by_content=cfg.DATA.HOLDOUT_BY_CONTENT,
        )
    return replace(
        spec,
        images=_resolve_under_root(entry["images"]),
        labels=_resolve_under_root(entry["labels"]) if entry.get("labels") else None,
        label_suffix=entry.get("label_suffix", ""),
    )


def _resolve_under_root(relative: str) -> Path:
    path = get_dataset_root() / Path(relative).expanduser()
    return path if path.exists() else find_path(get_dataset_root(), relative) or path


def get_dataset_root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE, "datasets")).expanduser().absolute()


def locate_benchmark(candidates: Sequence[str], marker: str) -> Path:
    """Return the first of `candidates` under the dataset root that contains `marker`."""
    for candidate in candidates:
        if path := find_path(get_dataset_root(), f"{candidate}/{marker}"):
            return path.parent
    raise UserError(
        f"There is no dataset at {get_dataset_root() / candidates[0]}. Extract it there, as "
        f"datasets/README.md shows, or set {ROOT_VARIABLE} to the directory that contains "
        f"{Path(candidates[0]).parts[0]}/. `clipgap demo` needs no data."
    )


def parse_suffix(text: str, choices: Collection[str]) -> tuple[str, str]:
    """Split `PATH:SUFFIX` if the suffix is one of `choices`. Otherwise the suffix is empty."""
    path, _, suffix = text.rpartition(":")
    return (path, suffix) if path and suffix in choices else (text, "")


def index_dataset(path: Path, label_type: str | None, where: str = "") -> DatasetIndex:
    """Detect the format at `path` and raise its first error. The caller may modify `issues`."""
    index = scan_once(detect_format, path, label_type)
    if (cache := SCAN_CACHE.get()) is not None:
        cache[detect_format, (path, index.task)] = index  # In case `label_type` was detected.
    raise_first_error(index)
    records = filter_records(index, where)
    return replace(index, records=records, issues=copy.deepcopy(index.issues))


def open_custom_dataset(
    spec: DatasetSpec, label_type: str
) -> tuple[DatasetIndex, list[ImageRecord]]:
    """Return the index of `spec.path`, with the issues of `spec.split`, and the split's records."""
    if spec.path is None:
        raise UserError(
            f"The entry {spec.name} of DATA.SETS needs `path`: `images` and `labels` are only "
            "supported for segmentation."
        )
    index = index_dataset(spec.path, label_type, spec.where)
    issues, records = index.issues, select_records(index, spec.split, spec.holdout_by_content)
    if not records:
        cause = "".join(f" {message}." for message in issues.skipped[:1])
        raise UserError(f"{spec.path} has no labeled image for {spec.name}.{cause}")
    splits = count_splits(index)

    def get_split(message: str) -> str:
        split = issues.skipped_splits.get(message, "")
        return split if split in splits else "train"

    issues.warnings = []  # They concern the entire directory.
    split = "train" if spec.split == "fit" else spec.split
    issues.skipped = [m for m in issues.skipped if split in (ALL_SPLITS, get_split(m))]
    return index, records


def validate_split(split: Split, limit: int | None) -> Split:
    """Log the size and the skipped images of `split`, and return it. Raise if it is empty."""
    name, skipped = split.name, split.skipped
    if not split.samples:
        cause = f"The first of {len(skipped)}: {skipped[0]}." if skipped else "Its list is empty."
        raise UserError(f"The dataset {name} has no readable image. {cause}")
    log_warnings([f"Skipping {message}." for message in skipped])
    if limit is None:
        skipped_count = f", {len(skipped)} skipped" if skipped else ""
        logger.info(f"{name}: {len(split.samples)} images{skipped_count}")
    return split
