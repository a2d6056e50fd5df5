"""Classification datasets, named `DIRECTORY[:SPLIT][:HALF]` relative to the dataset root."""

import logging
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode

from clipgap.config.defaults import SPLITS
from clipgap.data.catalog import (
    ROOT_VARIABLE,
    DatasetSpec,
    get_dataset_root,
    open_custom_dataset,
    parse_suffix,
    scan_once,
    validate_split,
)
from clipgap.data.class_names import ClassMatcher, ClassNames
from clipgap.data.formats.file_index import ALL_SPLITS
from clipgap.data.formats.image_folder import ClassTree, find_class_trees
from clipgap.data.formats.label_sets import require_distinct_classes
from clipgap.data.images import UnreadableImageError, read_sizes
from clipgap.data.paths import find_path
from clipgap.data.structures import Sample, Split
from clipgap.errors import UserError, format_names
from clipgap.utils.files import hash_json

logger = logging.getLogger(__name__)
HALVES = ("base", "new")
# Alternative directory names used by Dassl, DomainBed and the benchmarks' authors.
DIRECTORY_ALIASES = {
    "office_home": ("office_home_dg", "OfficeHome", "OfficeHomeDataset_10072016"),
    "domainnet": ("domain_net",),
}


@dataclass(frozen=True, slots=True)
class ClassSample(Sample):
    label: int
    classes: tuple[str, ...]  # The candidate classes, shared by all samples of a split.

    def serialize_labels(self) -> list:
        return [self.classes[self.label]]


@dataclass
class ClassSplit(Split):
    classes: tuple[str, ...] = field(default_factory=tuple)
    prompt_names: tuple[str, ...] = ()  # `classes` after DATA.NAMES, as spelled in prompts.

    def hash_file_stats(self) -> str:
        return hash_json([super().hash_file_stats(), self.domain, self.classes, self.prompt_names])


@dataclass
class Selection:
    """The subset of one domain that a dataset name selects."""

    tree: ClassTree
    split: str  # Empty if the name does not specify a split.
    half: str
    custom_name: str = ""  # The name of the DATA.SETS entry, if any.

    @property
    def name(self) -> str:
        return self.custom_name or ":".join(filter(None, (self.tree.domain, self.split, self.half)))

    def with_split(self, *preferred: str) -> Selection:
        """Return a copy whose split defaults to the first of `preferred` that the domain has.

        If the domain has none of them, the copy selects all of its images.
        """
        default_split = next((split for split in preferred if split in self.tree.splits), "")
        return replace(self, split=self.split or default_split)

    def list_files(self, names: ClassNames) -> dict[str, list[Path]]:
        """Return the image paths of each non-empty class, in the dataset's class order."""
        paths_by_name: dict[str, list[Path]] = defaultdict(list)
        paths_by_key: dict[str, list[Path]] = defaultdict(list)
        for split, entries in self.tree.splits.items():
            if self.split in ("", ALL_SPLITS, split):
                for path, name in entries:
                    paths_by_name[name].append(path)
        for name, paths in paths_by_name.items():
            paths_by_key[names.get_key(name)] += paths
        return {
            name: sorted(set(paths_by_key[names.get_key(name)]))
            for name in self.list_classes(names)
        }

    def list_classes(self, names: ClassNames) -> list[str]:
        classes = names.deduplicate(
            [name for name in self.tree.classes if name in self.tree.nonempty_classes]
        )
        base_count = -(-len(classes) // 2)
        return {"": classes, "base": classes[:base_count], "new": classes[base_count:]}[self.half]


def select_custom_domain(spec: DatasetSpec, names: ClassNames) -> Selection:
    """Return the selection of an entry of DATA.SETS."""
    index, records = open_custom_dataset(spec, "classification")
    require_distinct_classes(index, names)
    splits = {spec.split: [(record.image, record.category) for record in records]}
    tree = ClassTree(spec.domain, index.directory, splits, list(index.classes.values()))
    return Selection(tree, spec.split, "", spec.name)


def select_benchmark_domains(name: str) -> list[Selection]:
    """Return a selection for each domain in `DIRECTORY[:SPLIT][:HALF]`, in either suffix order."""
    directory, half = parse_suffix(name, HALVES)
    directory, split = parse_suffix(directory, SPLITS)
    if not half:
        directory, half = parse_suffix(directory, HALVES)
    trees = scan_once(find_class_trees, _locate_directory(directory))
    selections = [Selection(tree, split or tree.selected_split, half) for tree in trees]
    for selection in selections:
        tree = selection.tree
        if selection.split not in ("", ALL_SPLITS, *tree.splits):
            raise UserError(
                f"Dataset {name} requests the {selection.split} split, but {tree.directory} has "
                f"only: {', '.join(tree.splits)}."
            )
    return selections


def _locate_directory(directory: str) -> Path:
    path = Path(directory).expanduser()
    if path.is_absolute() and path.is_dir():
        return path
    root = get_dataset_root()
    first, *rest = path.parts or ("",)
    for alias in (first, *DIRECTORY_ALIASES.get(first, ())):
        for candidate in (Path(alias, *rest), Path(alias, "images", *rest)):
            if (match := find_path(root, str(candidate))) and match.is_dir():
                return match
    if (root / path).is_dir():  # The path contains `..`.
        return (root / path).resolve()
    raise UserError(
        f"There is no directory {root / path}. Specify a dataset by its absolute path, or by its "
        f"path relative to {ROOT_VARIABLE}; datasets/README.md shows the layouts."
    )


def collect_classes(cfg: CfgNode, selections: Sequence[Selection]) -> list[str]:
    """Return the union of the classes of `selections`, as spelled in prompts."""
    names = ClassNames(cfg)
    raw_names = [name for selection in selections for name in selection.list_classes(names)]
    return [names.to_prompt_name(name) for name in names.deduplicate(raw_names)]


def load_selection(
    cfg: CfgNode,
    selection: Selection,
    classes: Sequence[str],
    shots: int = 0,
    limit: int | None = None,
    excluded_paths: frozenset[Path] = frozenset(),
) -> ClassSplit:
    """Load the selection's images of `classes`: `shots` per class, sampled with SEED, or all if 0.

    The classes are interleaved, so that the first `limit` images cover them evenly.
    """
    names, class_names = ClassNames(cfg), tuple(classes)
    files = selection.list_files(names)
    labels = _match_classes(selection, files, class_names, names)
    skipped: list[str] = []
    samples_by_class = []
    for name, label in labels.items():
        paths = [path for path in files[name] if path not in excluded_paths]
        if shots:
            rng = np.random.default_rng([cfg.SEED, zlib.crc32(name.encode())])
            paths = [paths[index] for index in rng.permutation(len(paths))]
        class_samples: list[Sample] = []
        for path in paths:
            if len(class_samples) == (shots or limit):
                break
            try:
                image_id = path.relative_to(selection.tree.directory.parent).as_posix()
                size = read_sizes(path)[1]
                class_samples.append(ClassSample(image_id, path, *size, True, label, class_names))
            except (UnreadableImageError, ValueError) as error:
                skipped.append(str(error))
        if len(class_samples) < shots:
            logger.warning(
                f"{selection.name}: class {name} has {len(class_samples)} images, fewer than "
                f"DATA.SHOTS ({shots}). All are used."
            )
        samples_by_class.append(class_samples)
    interleaved = (sample for group in zip_longest(*samples_by_class) for sample in group)
    samples = [sample for sample in interleaved if sample][:limit]
    prompt_names = tuple(map(names.to_prompt_name, class_names))
    split = ClassSplit(
        selection.name, selection.tree.domain, samples, skipped, True, class_names, prompt_names
    )
    validate_split(split, limit)
    return split


def _match_classes(
    selection: Selection, files: dict[str, list[Path]], classes: Sequence[str], names: ClassNames
) -> dict[str, int]:
    """Map the selection's class names to indices into `classes`, and warn about mismatches."""
    indices = ClassMatcher(list(map(names.rename, classes)), names).match(list(files)).tolist()
    labels = {name: index for name, index in zip(files, indices, strict=True) if index >= 0}
    if not labels:
        raise UserError(
            f"{selection.tree.directory} has the classes {format_names(list(files))}, but the "
            f"model has {format_names(list(classes))}. Match them with DATA.NAMES."
        )
    unmatched = [f"{name} ({len(paths)})" for name, paths in files.items() if name not in labels]
    if unmatched:
        logger.warning(
            f"{selection.name}: skipping images of classes that the model does not have: "
            f"{format_names(unmatched, 20)}. Use DATA.NAMES to match a different spelling."
        )
    present_labels = {labels[name] for name in labels if files[name]}
    missing = [name for index, name in enumerate(classes) if index not in present_labels]
    missing += [
        name for name in selection.tree.classes if name not in selection.tree.nonempty_classes
    ]
    if missing:
        logger.warning(
            f"{selection.name} has no image of {format_names(names.deduplicate(missing), 20)}."
        )
    return labels
