"""Segmentation datasets: benchmarks in their original directory layout, and custom datasets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode

from clipgap.data.catalog import (
    ROOT_VARIABLE,
    DatasetProvider,
    DatasetSpec,
    locate_benchmark,
    open_custom_dataset,
    resolve_dataset,
    validate_split,
)
from clipgap.data.class_names import ClassMatcher, ClassNames
from clipgap.data.formats.discovery import get_image_id
from clipgap.data.formats.file_index import FileIndex
from clipgap.data.formats.label_maps import IGNORE_INDEX, LabelFormat
from clipgap.data.formats.label_values import scan_label_maps
from clipgap.data.formats.mask_layouts import is_ground_truth
from clipgap.data.formats.masks import MaskDirectories, MaskSample, read_images, read_pairs
from clipgap.data.formats.street_scenes import MAX_CITYSCAPES_ID, STREET_IDS
from clipgap.data.paths import find_path
from clipgap.data.structures import Split
from clipgap.engine.model_file import read_config
from clipgap.engine.model_stage import require_training_data
from clipgap.engine.task import load_split
from clipgap.errors import UserError, format_names
from clipgap.utils.strings import normalize_name
from proca_seg.data.label_formats import (
    build_custom_label_format,
    build_sequential_label_format,
    to_label_map_index,
)

logger = logging.getLogger(f"clipgap.{__name__}")

SYNTHIA_16 = STREET_IDS.keys() - {"terrain", "truck", "train"}
SYNTHIA_13 = SYNTHIA_16 - {"wall", "fence", "pole"}


@dataclass(frozen=True)
class Benchmark:
    domain: str
    candidate_directories: tuple[str, ...]  # Relative to the dataset root, default first.
    images: str
    labels: str
    max_id: int
    suffixes: tuple[str, str] = ("", "")  # File name suffixes of images and of label maps.

    def locate_directories(self) -> MaskDirectories:
        root = locate_benchmark(self.candidate_directories, Path(self.images).parts[0])
        images, labels = (find_path(root, p) or root / p for p in (self.images, self.labels))
        return MaskDirectories(images, labels, *self.suffixes)

    def build_label_format(self, classes: Sequence[str]) -> LabelFormat:
        """Match `classes` by name, and map the benchmark's other ids to IGNORE_INDEX."""
        is_synthia = self.domain == "synthia"
        ids = dict.fromkeys(range(self.max_id + 1), IGNORE_INDEX)
        for index, name in enumerate(classes):
            if normalize_name(name) in STREET_IDS:
                ids[STREET_IDS[normalize_name(name)][is_synthia]] = index
        description = f"the ids of {self.domain} range from 0 to {self.max_id}"
        return LabelFormat(ids, description, is_synthia)


def _build_cityscapes(split: str) -> Benchmark:
    directories = f"leftImg8bit/{split}", f"gtFine/{split}"
    suffixes = "_leftImg8bit", "_gtFine_labelIds"
    return Benchmark("cityscapes", ("cityscapes",), *directories, MAX_CITYSCAPES_ID, suffixes)


BENCHMARKS = {
    "gta5_train": Benchmark("gta5", ("gta5", "gtav"), "images", "labels", 34),
    "synthia_train": Benchmark(
        "synthia", ("synthia/RAND_CITYSCAPES", "RAND_CITYSCAPES", "synthia"), "RGB", "GT/LABELS", 22
    ),
    "cityscapes_train": _build_cityscapes("train"),
    "cityscapes_val": _build_cityscapes("val"),
}


class SegmentationDatasets(DatasetProvider):
    label_type = "segmentation"
    benchmark_help = f"Or use one of {', '.join(BENCHMARKS)}."

    def find_dataset(self, cfg: CfgNode, name: str) -> DatasetSpec | None:
        benchmark = BENCHMARKS.get(name)
        return DatasetSpec(name, benchmark.domain, benchmark=benchmark) if benchmark else None

    def load_splits(self, cfg: CfgNode, spec: DatasetSpec, limit: int | None) -> list[Split]:
        """Load the dataset, decoding and validating the mask of every returned sample."""
        classes = cfg.DATA.CLASSES
        if spec.path is not None:
            index, records = open_custom_dataset(spec, self.label_type)
            pairs = [(get_image_id(index, r), r.image, r.source) for r in records[:limit]]
            ClassNames(cfg).require_distinct(index.classes.values(), index.directory)
            matcher = ClassMatcher(classes, ClassNames(cfg))
            label_format = build_custom_label_format(cfg, to_label_map_index(index), matcher)
            samples, skipped = read_pairs(pairs, label_format)
            matcher.warn_unmatched(spec.name)
            skipped += index.issues.skipped
        else:
            directories = _locate_labeled(spec)
            pairs = directories.list_pairs(limit)
            if spec.benchmark:
                label_format = spec.benchmark.build_label_format(classes)
                if unknown := [name for name in classes if normalize_name(name) not in STREET_IDS]:
                    logger.warning(
                        f"{spec.name} has no class named {format_names(unknown)}. Its classes are "
                        f"{', '.join(STREET_IDS)}."
                    )
            else:
                label_paths = [path for *_, path in directories.list_pairs()]
                values = scan_label_maps(label_paths, declared_ids=range(len(classes) + 1))
                label_format = build_sequential_label_format(cfg, values, directories.images)
            samples, skipped = read_pairs(pairs, label_format)
        split = Split(spec.name, spec.domain, samples, skipped, is_custom=not spec.benchmark)
        return [validate_split(split, limit)]

    def load_test_splits(self, cfg: CfgNode, limit: int | None) -> list[Split]:
        """Also raise if DATA.VOID_ID differs from the model file's, but no dataset ignores it."""
        splits, ignore_id = super().load_test_splits(cfg, limit), cfg.DATA.VOID_ID
        indices = [get_label_format(split).classes.get(ignore_id) for split in splits]
        if IGNORE_INDEX not in indices and ignore_id != _read_stored_void_id(cfg):
            raise UserError(
                f"--void {ignore_id} (DATA.VOID_ID) has no effect: the test sets define what that "
                "id means. To exclude one of the model's classes, pass --rename CLASS=ignored."
            )
        return splits

    def check_dataset(self, cfg: CfgNode, spec: DatasetSpec) -> None:
        """Check the dataset without opening masks, so training never reads target labels."""
        if spec.path is not None:
            open_custom_dataset(spec, self.label_type)
        else:
            _locate_labeled(spec).list_pairs()


def _read_stored_void_id(cfg: CfgNode) -> int:
    return (read_config(Path(cfg.MODEL.WEIGHTS)) if cfg.MODEL.WEIGHTS else cfg).DATA.VOID_ID


def get_label_format(split: Split) -> LabelFormat:
    sample = split.samples[0]
    assert isinstance(sample, MaskSample)
    return sample.label_format


def load_sources(cfg: CfgNode) -> list[Split]:
    """Load DATASETS.TRAIN, and warn or raise if a class has no labeled pixels."""
    names, classes, ignore_id = cfg.DATASETS.TRAIN, cfg.DATA.CLASSES, cfg.DATA.VOID_ID
    require_training_data(cfg)
    splits = [load_split(cfg, name) for name in names]
    samples = [s for split in splits for s in split.samples if isinstance(s, MaskSample)]
    present_indices = {index for sample in samples for index in sample.classes}
    missing = [name for index, name in enumerate(classes) if index not in present_indices]
    message = f"No pixel of {', '.join(names)} is labeled {format_names(missing)}"
    if len(present_indices) < 2:
        raise UserError(
            f"{message}, which leaves fewer than two classes. Check DATA.CLASSES, and that the "
            f"label maps contain class ids: {ignore_id} is DATA.VOID_ID, and not a class."
        )
    has_sequential_ids = splits[0].is_custom and not cfg.DATA.LABEL_NAMES
    if ignore_id < len(classes) and classes[-1] in missing and has_sequential_ids:
        raise UserError(
            f"{message}. Class ids skip DATA.VOID_ID, which is {ignore_id}: if DATA.CLASSES has a "
            "name for that id, every later name is off by one. Remove the unused name."
        )
    if missing:
        logger.warning(f"{message}, so the model cannot learn these classes.")
    return splits


def load_unlabeled(cfg: CfgNode, name: str) -> Split:
    """Load the images of the dataset `name`, which does not need labels."""
    spec = resolve_dataset(cfg, name, SegmentationDatasets())
    if spec.path is not None:
        samples, skipped = read_images(list_custom_images(spec.path))
    else:
        samples, skipped = _locate_directories(spec).read_images()
    return validate_split(Split(name, spec.domain, samples, skipped), None)


def list_custom_images(directory: Path) -> list[tuple[str, Path]]:
    """Return the (image id, path) of each image in `directory`, excluding label maps."""
    images = (path for path in FileIndex(directory).images if not is_ground_truth(path))
    return [(path.relative_to(directory).as_posix(), path) for path in images]


def _locate_directories(spec: DatasetSpec) -> MaskDirectories:
    if spec.images is None:
        return spec.benchmark.locate_directories()
    if not spec.images.is_dir():
        raise UserError(
            f"The dataset {spec.name} has no directory {spec.images}. Correct DATA.SETS, whose "
            f"relative paths start at {ROOT_VARIABLE}."
        )
    return MaskDirectories(spec.images, spec.labels, label_suffix=spec.label_suffix)


def _locate_labeled(spec: DatasetSpec) -> MaskDirectories:
    directories = _locate_directories(spec)
    if directories.labels is None:
        raise UserError(f"The dataset {spec.name} needs a `labels` directory in DATA.SETS.")
    return directories
