"""Dataset lookup for classifiers, and the images and classes of their evaluation splits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from detectron2.config import CfgNode

from clipgap.classification.data.datasets import (
    ClassSplit,
    Selection,
    collect_classes,
    load_selection,
    select_benchmark_domains,
    select_custom_domain,
)
from clipgap.data.catalog import DatasetProvider, DatasetSpec, resolve_dataset
from clipgap.data.class_names import ClassNames
from clipgap.data.formats.file_index import ALL_SPLITS
from clipgap.data.structures import Split
from clipgap.engine import model_file, serialization
from clipgap.errors import UserError
from clipgap.utils.files import hash_file

# Digests of a few-shot model's training images, by file name. They stay valid if the dataset moves.
Shots = Mapping[str, list[str]]


def read_shots(weights: str) -> Shots:
    return serialization.read_field(Path(weights), model_file.KIND, "shots") if weights else {}


def record_shots(cfg: CfgNode, splits: Sequence[Split]) -> Shots:
    """Return the shots of MODEL.WEIGHTS, plus the images of `splits` if DATA.SHOTS is set."""
    shots = {name: list(digests) for name, digests in read_shots(cfg.MODEL.WEIGHTS).items()}
    if cfg.DATA.SHOTS:
        for sample in (sample for split in splits for sample in split.samples):
            shots.setdefault(sample.path.name, []).append(hash_file(sample.path))
    return shots


def load_without_shots(
    cfg: CfgNode, selection: Selection, shots: Shots, limit: int | None = None
) -> ClassSplit:
    """Load the selection, excluding the few-shot training images in `shots`."""
    paths = (path for entries in selection.tree.splits.values() for path, _ in entries)
    shot_paths = frozenset(
        p for p in paths if p.name in shots and p.is_file() and hash_file(p) in shots[p.name]
    )
    uses_dataset_classes = cfg.CLASSIFIER.TEST_CLASSES == "own"
    classes = collect_classes(cfg, [selection]) if uses_dataset_classes else cfg.DATA.CLASSES
    return load_selection(cfg, selection, classes, limit=limit, excluded_paths=shot_paths)


class ClassificationDatasets(DatasetProvider):
    label_type = "classification"

    def find_dataset(self, cfg: CfgNode, name: str) -> DatasetSpec:
        """Treat `name` as a directory: list its files, or raise if it does not exist."""
        selections = select_benchmark_domains(name)
        domain = selections[0].tree.domain if len(selections) == 1 else name
        return DatasetSpec(name, domain, benchmark=selections)

    def load_splits(self, cfg: CfgNode, spec: DatasetSpec, limit: int | None) -> list[Split]:
        selections = (selection.with_split("test") for selection in _get_selections(cfg, spec))
        return [load_without_shots(cfg, selection, {}, limit) for selection in selections]

    def load_training_splits(self, cfg: CfgNode, spec: DatasetSpec) -> list[Split]:
        selections = (selection.with_split("train") for selection in _get_selections(cfg, spec))
        return [load_selection(cfg, x, cfg.DATA.CLASSES, cfg.DATA.SHOTS) for x in selections]

    def check_dataset(self, cfg: CfgNode, spec: DatasetSpec) -> None:
        _get_selections(cfg, spec)

    def load_test_splits(self, cfg: CfgNode, limit: int | None) -> list[Split]:
        """Load each domain of DATASETS.TEST, for evaluating the model in MODEL.WEIGHTS."""
        source_domains = model_file.read_source_domains(Path(cfg.MODEL.WEIGHTS))
        shots = read_shots(cfg.MODEL.WEIGHTS)
        selections = {}
        for selection in (s for name in cfg.DATASETS.TEST for s in select_domains(cfg, name)):
            is_source = selection.tree.domain in source_domains
            preferred_splits = ("test", "val") if is_source else ("test",)
            selection = selection.with_split(*preferred_splits)
            selections[selection.tree.directory, selection.name] = selection
        splits = [
            load_without_shots(cfg, selection, shots, limit) for selection in selections.values()
        ]
        unique_names = _choose_unique_names(list(selections.values()))
        for split, name in zip(splits, unique_names, strict=True):
            split.name = name
        return list(splits)


def select_domains(cfg: CfgNode, name: str) -> list[Selection]:
    """Return a selection for each domain of the dataset `name`."""
    return _get_selections(cfg, resolve_dataset(cfg, name, ClassificationDatasets()))


def _get_selections(cfg: CfgNode, spec: DatasetSpec) -> list[Selection]:
    names = ClassNames(cfg)
    for tree in (selection.tree for selection in spec.benchmark or ()):
        for images in tree.splits.values():
            names.require_distinct({name for _, name in images}, tree.directory)
    return spec.benchmark or [select_custom_domain(spec, names)]


def load_validation(cfg: CfgNode, name: str, shots: Shots) -> ClassSplit:
    first, *others = select_domains(cfg, name)
    if others:
        raise UserError(
            f"DATA.VALIDATION is {name}, which has several domains. Specify one, such as "
            f"{first.tree.directory}."
        )
    selection = first.with_split("val")
    if not shots and selection.split in ("", ALL_SPLITS, "train"):
        raise UserError(
            f"DATA.VALIDATION is {name}, which has no images held out from training. Add train/ "
            "and val/ splits to the directory."
        )
    return load_without_shots(cfg, selection, shots)


def _choose_unique_names(selections: Sequence[Selection]) -> list[str]:
    """Return the shortest unambiguous name of each selection."""
    candidate_lists = [
        (
            selection.custom_name or selection.half or selection.tree.domain,
            ":".join(filter(None, (selection.tree.domain, selection.half))),
            selection.name,
            ":".join(
                filter(None, (str(selection.tree.directory), selection.split, selection.half))
            ),
        )
        for selection in selections
    ]
    name_counts = Counter(name for candidates in candidate_lists for name in set(candidates))
    return [
        next((name for name in candidates if name_counts[name] == 1), candidates[-1])
        for candidates in candidate_lists
    ]
