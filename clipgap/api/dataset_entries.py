"""Converting the NAME=PATH arguments of a command to entries of DATA.SETS."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode

from clipgap.config.defaults import SPLITS, VALIDATION_SEPARATOR
from clipgap.data.catalog import DatasetSpec, find_custom_dataset, index_dataset, parse_suffix
from clipgap.data.formats.file_index import ALL_SPLITS, DatasetIndex, ImageRecord
from clipgap.data.holdout import count_splits, get_dev_parent, select_records
from clipgap.data.structures import hash_pixels
from clipgap.engine.task import get_task
from clipgap.errors import UserError
from clipgap.utils.console import log_warnings
from clipgap.utils.output_directory import check_outside_inputs

logger = logging.getLogger(__name__)


@dataclass
class DatasetArgument:
    """A dataset that was given as NAME=PATH[:KEY=VALUE,...][:SPLIT]."""

    name: str
    path: Path  # Absolute.
    where: str
    split: str  # Empty if none was given.
    index: DatasetIndex

    def select(self, cfg: CfgNode, split: str) -> list[ImageRecord]:
        return select_records(self.index, split, cfg.DATA.HOLDOUT_BY_CONTENT)

    def hash_pixels(self, cfg: CfgNode, split: str) -> str:
        return hash_pixels(filter(Path.is_file, (r.image for r in self.select(cfg, split))))

    def add_entry(self, cfg: CfgNode, name: str, domain: str, split: str) -> str:
        return add_entry(cfg, name, self.path, domain=domain, part=split, where=self.where)


def parse_location(location: str | Path) -> tuple[Path, str, str]:
    """Return the absolute path, the attribute filter and the split of PATH[:KEY=VALUE][:SPLIT]."""
    text, where, split = str(location), "", ""
    if not Path(text).expanduser().exists():
        text, split = parse_suffix(text, SPLITS)
    match = re.fullmatch(r"(.+):(\w[\w ]*=[^:]*)", text)
    if match and not Path(text).expanduser().exists():
        text, where = match.groups()
    return Path(text).expanduser().absolute(), where, split


def open_dataset(name: str, location: str | Path, task: str | None) -> DatasetArgument:
    path, where, split = parse_location(location)
    index = index_dataset(path, get_task(task).datasets.label_type if task else None, where)
    logger.info(f"{name}: {describe_dataset(index)}.")
    log_warnings(index.issues.warnings)
    return DatasetArgument(name, path, where, split, index)


def describe_dataset(dataset: DatasetIndex) -> str:
    split_counts = count_splits(dataset)
    size = f"{len(dataset.records)} images"
    if len(split_counts) > 1:
        split_sizes = [f"{split_counts[split]} {split}" for split in SPLITS if split_counts[split]]
        size += f" ({', '.join(split_sizes)})"
    return f"found {dataset.format}, for {dataset.task}, with {size}"


def add_entry(cfg: CfgNode, name: str, path: Path, **fields: str) -> str:
    """Append an entry with the non-empty `fields` to DATA.SETS, and return its name."""
    if find_custom_dataset(cfg, name):
        raise UserError(f"Two datasets are named {name}. Give each a unique name: NAME=PATH.")
    check_outside_inputs(Path(cfg.OUTPUT_DIR), [path], "dataset")
    cfg.DATA.SETS.append({"name": name, "path": str(path)} | {k: v for k, v in fields.items() if v})
    return name


def add_training_sets(
    cfg: CfgNode, datasets: Sequence[DatasetArgument], select_weights: bool
) -> None:
    """Fill DATASETS.TRAIN, DATASETS.TEST and, if `select_weights`, DATA.VALIDATION."""
    # A selection that leaves out one of the datasets would trade its accuracy for the others'.
    has_dev = select_weights and all(
        dataset.split in ("", "train") and dataset.select(cfg, "dev") for dataset in datasets
    )
    dev_names = []
    for dataset in datasets:
        name, split = dataset.name, dataset.split or "train"
        train_name = dataset.add_entry(cfg, f"{name}:{split}", name, "fit" if has_dev else split)
        cfg.DATASETS.TRAIN = (*cfg.DATASETS.TRAIN, train_name)
        used_splits = [split]
        if has_dev:
            dev_name = f"{name.replace(VALIDATION_SEPARATOR, '+')}:dev"
            dev_names.append(dataset.add_entry(cfg, dev_name, name, "dev"))
            used_splits.append(get_dev_parent(dataset.index))
            dev_count = len(dataset.select(cfg, "dev"))
            logger.info(f"{name}: {dev_count} {used_splits[1]} images select the best weights.")
        if split != ALL_SPLITS:
            _add_held_out_sets(cfg, dataset, [s for s in ("val", "test") if s not in used_splits])
    cfg.DATA.VALIDATION = VALIDATION_SEPARATOR.join(dev_names)


def _add_held_out_sets(cfg: CfgNode, dataset: DatasetArgument, splits: Sequence[str]) -> None:
    name, split_counts = dataset.name, count_splits(dataset.index)
    sizes = {split: size for split in splits if (size := len(dataset.select(cfg, split)))}
    for split in sizes:
        is_ambiguous = "test" in split_counts and dataset.split not in ("val", "test")
        test_name = f"{name}:{split}" if is_ambiguous else name
        cfg.DATASETS.TEST = (*cfg.DATASETS.TEST, dataset.add_entry(cfg, test_name, name, split))
    if "val" in sizes and "val" not in split_counts:
        logger.info(f"{name} has no val split, so {sizes['val']} images are held out as one.")


def add_test_set(
    cfg: CfgNode, dataset: DatasetArgument, source_domains: set[str], digests: Sequence[str]
) -> str:
    """Add an entry for the split of `dataset` that should be scored, and return its name.

    `digests` are the pixel digests of DATASETS.TRAIN, which identify a copy of a training set.
    """
    training_set = _find_training_set(cfg, dataset, digests)
    name, split, split_counts = dataset.name, dataset.split, count_splits(dataset.index)
    domain = training_set.domain if training_set else name
    has_held_out_split = (training_set and training_set.split != ALL_SPLITS) or (
        domain in source_domains and "val" in split_counts
    )
    if not split and ("test" in split_counts or has_held_out_split):
        split = "test" if "test" in split_counts else "val"
    if split not in ("", ALL_SPLITS):
        logger.info(f"{name} is evaluated on its {split} split. PATH:all uses every image.")
    records = dataset.select(cfg, split or ALL_SPLITS)
    get_task(cfg).autoconfig.update_test_config(cfg, dataset.index, records)
    return dataset.add_entry(cfg, name, domain, split)


def check_nested_test_set(test_set: DatasetArgument, datasets: Sequence[DatasetArgument]) -> None:
    """Raise `UserError` if `test_set` is a part of one of `datasets` that would be trained on."""
    test_images = {record.image.resolve() for record in test_set.index.records}
    for dataset in datasets:
        splits = {record.image.resolve(): record.split for record in dataset.index.records}
        is_trained = any(splits.get(image) == (dataset.split or "train") for image in test_images)
        if test_images < splits.keys() and (is_trained or dataset.split == ALL_SPLITS):
            raise UserError(
                f"The test set {test_set.name} is part of the training set {dataset.name}, "
                f"{dataset.path}, so it would be trained on. Pass --data a subdirectory or an "
                "attribute filter that excludes it."
            )


def _find_training_set(
    cfg: CfgNode, dataset: DatasetArgument, digests: Sequence[str]
) -> DatasetSpec | None:
    """Return the training set with the same path as `dataset`, or else the same pixel digest."""
    specs = [spec for name in cfg.DATASETS.TRAIN if (spec := find_custom_dataset(cfg, name))]
    for spec in specs:
        is_same_path = spec.path and spec.path.resolve() == dataset.path.resolve()
        if is_same_path and spec.where in ("", dataset.where):
            return spec
    for spec, digest in zip(specs, digests, strict=False):
        if dataset.hash_pixels(cfg, spec.split) == digest:
            return spec
    return None
