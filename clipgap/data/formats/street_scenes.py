"""The layouts and class ids of Cityscapes, ACDC and BDD100K's semantic segmentation.

Quirks: Cityscapes' `gtFine/test` holds placeholder labels. ACDC's `*_ref` directories show the
same places in normal weather. Some BDD100K images are in both `10k/` and `100k/`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from clipgap.data.formats.class_tables import LabelMapIndex
from clipgap.data.formats.file_index import DatasetIssues, FileIndex, ImageRecord
from clipgap.data.formats.label_maps import IGNORE_INDEX
from clipgap.data.paths import find_path, list_files

# Class name -> (label id in Cityscapes and GTA5, label id in SYNTHIA), in the order of train ids.
STREET_IDS = {
    "road": (7, 3),
    "sidewalk": (8, 4),
    "building": (11, 2),
    "wall": (12, 21),
    "fence": (13, 5),
    "pole": (17, 7),
    "traffic light": (19, 15),
    "traffic sign": (20, 9),
    "vegetation": (21, 6),
    "terrain": (22, 16),
    "sky": (23, 1),
    "person": (24, 10),
    "rider": (25, 17),
    "car": (26, 8),
    "truck": (27, 18),
    "bus": (28, 19),
    "train": (31, 20),
    "motorcycle": (32, 12),
    "bicycle": (33, 11),
}
MAX_CITYSCAPES_ID = 33
ACDC_CONDITIONS = ("fog", "night", "rain", "snow")
_BDD_NAME = r"(?P<name>[0-9a-f]{8}-[0-9a-f]{8})"

# The class names by id, and the ignored ids.
type IdTable = tuple[Mapping[int, str], frozenset[int]]
_CITYSCAPES_NAMES = {ids[0]: name for name, ids in STREET_IDS.items()}
LABEL_IDS: IdTable = (
    _CITYSCAPES_NAMES,
    frozenset({*range(MAX_CITYSCAPES_ID + 1), IGNORE_INDEX} - _CITYSCAPES_NAMES.keys()),
)
TRAIN_IDS: IdTable = dict(enumerate(STREET_IDS)), frozenset({IGNORE_INDEX})


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The file names of a dataset, as regular expressions over lowercase absolute paths.

    Attributes:
        name: The display name.
        labels: For each encoding, the pattern of its label maps. The group `name` identifies the
            image. The encoding with the most files is read, and the first one on a tie.
        ground_truth: Matches every ground-truth image, including color and instance maps.
        image_marker: In an image's stem, the text that follows its `name`.
        directories: The start of the name of the image tree, and the parallel label tree.
        describe: Sets the metadata of a record.
    """

    name: str
    labels: Mapping[str, IdTable]
    ground_truth: str
    image_marker: str = ""
    directories: tuple[str, str] | None = None
    describe: Callable[[ImageRecord], None] = lambda record: None


def _describe_cityscapes(record: ImageRecord) -> None:
    record.sequence = "_".join(record.image.stem.split("_")[:2])  # CITY_SEQUENCE_FRAME_...


def _describe_acdc(record: ImageRecord) -> None:
    record.sequence = record.image.stem.partition("_frame_")[0]
    directories = (name.lower() for name in reversed(record.image.parts[-4:-1]))
    if weather := next((name for name in directories if name in ACDC_CONDITIONS), ""):
        time_of_day = "night" if weather == "night" else "daytime"
        record.attributes = {"weather": weather, "timeofday": time_of_day}


LAYOUTS = (
    Layout(
        name="Cityscapes",
        labels={
            r"(?<!/gtfine/test)/[^/]+/(?P<name>[^/]+)_gtfine_labelids\.png$": LABEL_IDS,
            r"(?<!/gtfine/test)/[^/]+/(?P<name>[^/]+)_gtfine_labeltrainids\.png$": TRAIN_IDS,
        },
        ground_truth=r"_gt(fine|coarse)_\w+\.png$",
        image_marker="_leftimg8bit",
        directories=("leftimg8bit", "gtFine"),
        describe=_describe_cityscapes,
    ),
    Layout(
        name="ACDC",
        labels={
            r"(?<!_ref)/[^/]+/(?P<name>[^/]+)_gt_labelids\.png$": LABEL_IDS,
            r"(?<!_ref)/[^/]+/(?P<name>[^/]+)_gt_labeltrainids\.png$": TRAIN_IDS,
        },
        ground_truth=r"_gt_(ref_)?(label|inv)\w+\.png$",
        image_marker="_rgb_anon",
        directories=("rgb_anon", "gt"),
        describe=_describe_acdc,
    ),
    Layout(
        name="BDD100K masks",
        labels={
            rf"/sem_seg/masks/([^/]+/)?{_BDD_NAME}\.png$": TRAIN_IDS,
            rf"/{_BDD_NAME}_train_id\.png$": TRAIN_IDS,  # The release of 2018.
        },
        ground_truth=rf"/(sem_seg/([^/]+/)+[0-9a-f-]{{17}}|{_BDD_NAME}_train_(id|color))\.png$",
    ),
)


def index_street_scenes(file_index: FileIndex, ground_truth: list[Path]) -> LabelMapIndex | None:
    """Index the first of LAYOUTS that has label maps in `ground_truth` or in its parallel tree."""
    excluded = set(ground_truth)
    for layout in LAYOUTS:
        files = ground_truth or _list_parallel_files(file_index.root, layout)
        encodings = (
            (_match_names(pattern, files), table) for pattern, table in layout.labels.items()
        )
        label_names, (classes, ignored_ids) = max(encodings, key=lambda item: len(item[0]))
        if not label_names:
            continue
        dataset = LabelMapIndex(
            "segmentation",
            layout.name,
            classes=dict(classes),
            ignored_ids=ignored_ids,
            is_standard=True,
        )
        images = [path for path in file_index.images if path not in excluded]
        dataset.records = pair_by_name(
            file_index, label_names, _name_images(images, layout.image_marker), dataset.issues
        )
        if dataset.records:
            for record in dataset.records:
                layout.describe(record)
            return dataset
    return None


def _match_names(pattern: str, files: list[Path]) -> dict[Path, str]:
    matches = ((path, re.search(pattern, path.as_posix().lower())) for path in files)
    return {path: match["name"] for path, match in matches if match}


def _name_images(images: list[Path], marker: str) -> dict[Path, str]:
    """Return the `name` of each image that the label maps apply to."""
    if not marker:
        images = [path for path in images if "10k" in path.parts[-3:]] or images
        return {path: path.stem.lower() for path in images}
    # Foggy Cityscapes appends `_foggy_beta_0.02`. Such variants are read if they are alone.
    images = [path for path in images if path.stem.lower().endswith(marker)] or images
    return {path: path.stem.lower().partition(marker)[0] for path in images}


def pair_by_name(
    file_index: FileIndex,
    label_names: Mapping[Path, str],
    image_names: Mapping[Path, str],
    issues: DatasetIssues,
) -> list[ImageRecord]:
    """Pair the files that have the same name, where a name is unique within its split."""
    labels: dict[str, dict[str, Path]] = defaultdict(dict)
    for path, name in label_names.items():
        first = labels[name].setdefault(file_index.get_split(path), path)
        if first != path:
            issues.errors.append(f"{first} and {path} label images of the same name. Keep one.")
    records = []
    for image, name in image_names.items():
        image_split = file_index.get_split(image)
        for split, source in labels.get(name, {}).items():
            if split == image_split or not (split and image_split):
                records.append(ImageRecord(image, image_split or split, source))
                break
    used_labels = {record.source for record in records}
    for by_split in labels.values():
        for split, path in by_split.items():
            if path not in used_labels:
                issues.add_skipped(f"{path}: no image with this name", split)
    return records


def _list_parallel_files(root: Path, layout: Layout) -> list[Path]:
    """If `root` is in the image tree, as in `rgb_anon/fog`, return the files of `gt/fog`."""
    for directory in (root, *root.parents[:3]):
        if layout.directories and directory.name.lower().startswith(layout.directories[0]):
            relative_path = layout.directories[1] / root.relative_to(directory)
            if labels := find_path(directory.parent, str(relative_path)):
                return list_files(labels)
    return []
