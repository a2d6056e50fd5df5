"""Datasets in the layout of Market-1501, whose file names hold the identity and the camera."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode

from clipgap.classification.data.datasets import ClassSample
from clipgap.data.catalog import DatasetProvider, DatasetSpec, locate_benchmark, validate_split
from clipgap.data.images import IMAGE_SUFFIXES, UnreadableImageError, read_sizes
from clipgap.data.paths import find_path, list_files
from clipgap.data.structures import Split
from clipgap.errors import UserError

TRAIN, QUERY, GALLERY = "bounding_box_train", "query", "bounding_box_test"
BENCHMARKS = {
    "market1501": ("market1501/Market-1501-v15.09.15", "Market-1501-v15.09.15", "market1501"),
    "dukemtmc": ("dukemtmc-reid/DukeMTMC-reID", "DukeMTMC-reID", "dukemtmc"),
}
FILE_NAME_PATTERN = re.compile(r"(-1|\d+)_c(\d+)", re.IGNORECASE | re.ASCII)
JUNK_IDENTITY = -1  # A bad detection, which the protocol ignores.


@dataclass(frozen=True, slots=True)
class PersonSample(ClassSample):
    """`label` is the identity. Each is a class in training, and none is in testing."""

    camera: int
    is_query: bool

    def serialize_labels(self) -> list:
        return [self.label, self.camera, self.is_query]


class ReidDatasets(DatasetProvider):
    label_type = "classification"
    benchmark_help = f"The benchmarks are {' and '.join(BENCHMARKS)}."

    def find_dataset(self, cfg: CfgNode, name: str) -> DatasetSpec | None:
        return DatasetSpec(name, name, benchmark=BENCHMARKS[name]) if name in BENCHMARKS else None

    def load_splits(self, cfg: CfgNode, spec: DatasetSpec, limit: int | None) -> list[Split]:
        """Return the queries and the gallery, as one split."""
        return [_load_split(spec, (QUERY, GALLERY), limit)]

    def load_training_splits(self, cfg: CfgNode, spec: DatasetSpec) -> list[Split]:
        return [_load_split(spec, (TRAIN,), None)]


def _load_split(spec: DatasetSpec, directory_names: Sequence[str], limit: int | None) -> Split:
    root = spec.path or spec.images or locate_benchmark(spec.benchmark, QUERY)
    records = []
    for name in directory_names:
        if not (directory := find_path(root, name)):
            raise UserError(f"{root} has no {name} directory, which the Market-1501 layout has.")
        paths = list_files(directory, IMAGE_SUFFIXES)
        records += [(*_parse_file_name(x), name == QUERY, x, x.relative_to(root)) for x in paths]
    # In order of identity, so that `limit` keeps matches. Market's distractors have identity 0.
    records = sorted((x for x in records if x[0] != JUNK_IDENTITY), key=lambda x: (not x[0], x[0]))
    split = Split(spec.name, spec.domain, [], is_custom=not spec.benchmark)
    for identity, camera, is_query, path, image_id in records[:limit]:
        try:
            width, height = read_sizes(path)[1]
        except UnreadableImageError as error:
            split.skipped.append(str(error))
            continue
        labels = identity, (), camera, is_query
        split.samples.append(PersonSample(image_id.as_posix(), path, width, height, True, *labels))
    return validate_split(split, limit)


def _parse_file_name(path: Path) -> tuple[int, int]:
    if not (match := FILE_NAME_PATTERN.match(path.name)):
        raise UserError(f"{path}: the name must start with IDENTITY_cCAMERA, as in 0002_c1s1_0451.")
    return int(match[1]), int(match[2])
