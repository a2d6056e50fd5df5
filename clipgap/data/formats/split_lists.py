"""Applying the splits that a dataset declares, as lists of images or as directories."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from clipgap.data.formats.file_index import DatasetIndex, FileIndex, read_lines
from clipgap.data.formats.path_names import SPLIT_TOKENS, split_reference, strip_image_suffix
from clipgap.data.images import IMAGE_SUFFIXES
from clipgap.data.paths import get_directory, list_files
from clipgap.errors import UserError, format_names
from clipgap.utils.strings import normalize_name

SPLITS = ("train", "val", "test")
NON_DETECTION_DIRECTORIES = ("segmentation", "layout", "action")  # In VOC's ImageSets/.
_SUFFIX_PATTERN = "|".join(map(re.escape, IMAGE_SUFFIXES))
# A path, optionally quoted or followed by other columns, as in `a.jpg a.xml`.
_FIRST_COLUMN = re.compile(rf"""["']?(.+?(?:{_SUFFIX_PATTERN}))(?:["'\s,;]|$)""", re.IGNORECASE)
_ID_COLUMN = re.compile(r"(\S+)(?:\s+-?\d+)+$")  # An id, followed by numeric labels.


@dataclass
class SplitList:
    """The images that one list file or directory assigns to a split."""

    name: str  # A key of SPLIT_TOKENS.
    path: Path
    images: set[Path] = field(default_factory=set)
    missing: dict[str, str] = field(default_factory=dict)  # Entry without an image -> message.

    @property
    def split(self) -> str:
        return SPLIT_TOKENS[self.name]


def read_split_list(file_index: FileIndex, name: str, path: Path) -> SplitList:
    """Read a directory, or a text file with one image id or path per line."""
    split_list = SplitList(name, path)
    if path.is_dir():
        split_list.images = set(list_files(path, IMAGE_SUFFIXES))
        return split_list
    split = "" if name == "trainval" else split_list.split
    for line in read_lines(path):
        image = file_index.find_image(line, path, split)
        if image is None and (match := _FIRST_COLUMN.match(line) or _ID_COLUMN.match(line)):
            image = file_index.find_image(line := match[1], path, split)
        if image:
            split_list.images.add(image)
        elif not line.startswith("#"):
            split_list.missing[line] = file_index.describe_missing_image(line, path)
    return split_list


def find_split_lists(file_index: FileIndex, directory_name: str = "") -> list[SplitList]:
    """Read the files that are named after a split, such as `train.txt`.

    They must be in a directory with the lowercase `directory_name`. By default they can be in any
    directory except those of VOC's other tasks.
    """
    split_lists = []
    for path in file_index.find_files(*(f"{name}.txt" for name in SPLIT_TOKENS)):
        parent_name = "".join(file_index.get_components(path)[-1:])
        is_other_task = parent_name in NON_DETECTION_DIRECTORIES
        is_selected = parent_name == directory_name if directory_name else not is_other_task
        if is_selected and not file_index.has_image(path.stem):  # Not the label of `train.jpg`.
            split_lists.append(read_split_list(file_index, path.stem.lower(), path))
    return split_lists


def apply_split_lists(dataset: DatasetIndex, split_lists: list[SplitList]) -> None:
    """Set the split of each record. If a list declares `train`, drop the unlisted records.

    Raises `UserError`, after that, if none of the entries of a list is an image of the dataset.
    """
    labeled_images = {record.image for record in dataset.records}
    for split_list in split_lists:
        if not split_list.images and not split_list.missing:
            dataset.issues.warnings.append(f"Ignoring {split_list.path}, which is empty.")
    split_lists = [item for item in split_lists if item.images or item.missing]
    assign_splits(dataset, split_lists)
    for split_list in split_lists:
        validate_split_list(split_list, labeled_images)


def validate_split_list(split_list: SplitList, labeled_images: set[Path]) -> None:
    """Raise `UserError` unless the list has labeled images. Test images need no labels."""
    prefix = f"{split_list.path} defines the {split_list.split} split, but"
    if not split_list.images:
        cause = "".join(f" {message}." for message in [*split_list.missing.values()][:1])
        raise UserError(f"{prefix} has no image of this dataset.{cause} Fix or remove it.")
    if split_list.split != "test" and labeled_images.isdisjoint(split_list.images):
        raise UserError(f"{prefix} none of its images has labels. Add them, or remove the split.")


def assign_splits(dataset: DatasetIndex, split_lists: list[SplitList]) -> None:
    """Like `apply_split_lists`, without validation."""
    if not split_lists:
        return
    dataset.split_paths |= {split_list.path for split_list in split_lists}
    image_splits = _resolve_overlaps(split_lists, dataset.issues.warnings)
    declared_splits = {split_list.split for split_list in split_lists}
    for record in dataset.records:
        # An unlisted image keeps the split that its directory names, unless a list defines it.
        default = record.split or "train"
        if default in declared_splits:
            default = "" if "train" in declared_splits else "train"
        record.split = image_splits.get(record.image, default)
    _update_skipped_messages(dataset, split_lists)
    dataset.records = [record for record in dataset.records if record.split]


def _resolve_overlaps(split_lists: list[SplitList], warnings: list[str]) -> dict[Path, str]:
    """Return the split of each image. An image in several splits belongs to the smallest one."""

    def collect_images(items: Iterable[SplitList]) -> set[Path]:
        return set().union(*(item.images for item in items))

    images = {
        split: collect_images(s for s in split_lists if s.split == split and s.name != "trainval")
        for split in SPLITS
    }
    trainval_images = collect_images(item for item in split_lists if item.name == "trainval")
    images["train"] |= trainval_images - images["val"]
    image_splits: dict[Path, str] = {}
    for split in sorted(SPLITS, key=lambda split: len(images[split])):
        overlaps = defaultdict(list)
        for image in images[split]:
            if (first_split := image_splits.setdefault(image, split)) != split:
                overlaps[first_split].append(image.name)
        for first_split, names in sorted(overlaps.items()):
            paths = {str(s.path): None for s in split_lists if s.split in (first_split, split)}
            warnings.append(
                f"{format_names([*paths])}: {len(names)} images are in both {first_split} and "
                f"{split}, and are used only in {first_split}: {format_names(sorted(names))}."
            )
    if images["val"] and "val" not in image_splits.values():
        warnings.append("No val image remains, so the val split is held out from the train split.")
    return image_splits


def _update_skipped_messages(dataset: DatasetIndex, split_lists: list[SplitList]) -> None:
    """Report each missing image once, and count each skipped label under its declared split."""
    issues, missing = dataset.issues, {}
    for split_list in sorted(split_lists, key=lambda item: item.name != "trainval"):
        for entry, message in split_list.missing.items():
            missing[entry] = message, split_list.split
    if issues.unpaired_labels:
        image_splits = {record.image: record.split for record in dataset.records}
        directory_splits = defaultdict(set)
        for record in dataset.records:
            directory_splits[get_directory(record.source)].add(record.split)
        names = ("".join(split_reference(entry)[-1:]) for entry in missing)
        missing_stems = {normalize_name(strip_image_suffix(name)) for name in names}
        obsolete = set()
        for message, (source, image) in issues.unpaired_labels.items():
            splits = {image_splits[image]} if image else directory_splits[get_directory(source)]
            if splits == {""} or (not image and normalize_name(source.stem) in missing_stems):
                obsolete.add(message)
            elif len(splits) == 1:
                (issues.skipped_splits[message],) = splits
        issues.skipped = [message for message in issues.skipped if message not in obsolete]
    for message, split in missing.values():
        issues.add_skipped(message, split)
