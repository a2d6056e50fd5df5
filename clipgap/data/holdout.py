"""Split selection for custom datasets, and the splits that are held out automatically."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass

from clipgap.data.formats.file_index import ALL_SPLITS, DatasetIndex, ImageRecord
from clipgap.data.grouping import (
    get_original_stem,
    group_related_images,
    list_indices_by_key,
    parse_frame_name,
)

VALIDATION_FRACTION = 0.1
# `dev` selects a run's best weights. Fewer images would select at random; more would take long.
MIN_DEV_COUNT, MAX_DEV_COUNT = 10, 200
MAX_OVERSHOOT = 2.5  # Whole groups can make a held-out split this many times its target size.


@dataclass
class _Group:
    records: list[ImageRecord]
    hash_value: float  # From 0 to 1. The groups with the lowest values are held out.
    is_video: bool  # False for a single image and its copies.


def count_splits(dataset: DatasetIndex) -> Counter[str]:
    """Return the number of records in each of the dataset's own splits."""
    return Counter(record.split for record in dataset.records)


def select_records(dataset: DatasetIndex, split: str, by_content: bool = True) -> list[ImageRecord]:
    """Return the records of `split`.

    If there is no `val` split, one is held out from `train`. `dev` is part of `val` if the dataset
    has both `val` and `test`, and otherwise of `train`. `fit` is `train` without `dev`.
    If `by_content` is False, images are held out by name alone.
    """
    if split == ALL_SPLITS:
        return dataset.records
    if split in ("fit", "dev") and get_dev_parent(dataset) == "val":
        if split == "fit":
            return select_records(dataset, "train")
        records = select_records(dataset, "val")
        return records[:: -(-len(records) // MAX_DEV_COUNT)]
    if split in ("fit", "dev"):
        records = select_records(dataset, "train", by_content)
        held_out = _select_dev(records, by_content)
    elif split == "test" or "val" in count_splits(dataset):
        return [record for record in dataset.records if record.split == split]
    else:
        records = [record for record in dataset.records if record.split == "train"]
        held_out = _select_val(records, by_content)
    held_out_ids = set(map(id, held_out))
    return [r for r in records if (id(r) in held_out_ids) == (split in ("val", "dev"))]


def get_dev_parent(dataset: DatasetIndex) -> str:
    """Return the split that `dev` is a subset of."""
    counts = count_splits(dataset)
    return "val" if counts["test"] and counts["val"] >= MIN_DEV_COUNT else "train"


def _select_val(records: list[ImageRecord], by_content: bool) -> list[ImageRecord]:
    selected = []
    for groups in _group_by_class(records, by_content, salt=""):
        count = sum(len(group.records) for group in groups)
        # Hold out a few images even from a small class.
        min_count = max(min(3, 1 + count // 7), by_content * int(count * VALIDATION_FRACTION / 2))
        selected += _hold_out(groups, VALIDATION_FRACTION, min_count, fallback_fraction=0.5)
    return selected


def _select_dev(records: list[ImageRecord], by_content: bool) -> list[ImageRecord]:
    if len(records) * VALIDATION_FRACTION < MIN_DEV_COUNT:
        return []
    fraction, selected = min(VALIDATION_FRACTION, MAX_DEV_COUNT / len(records)), []
    for groups in _group_by_class(records, by_content, salt="dev"):
        min_count = int(fraction * sum(len(group.records) for group in groups))
        selected += _hold_out(groups, fraction, min_count, fallback_fraction=0)
    return selected


def _group_by_class(records: list[ImageRecord], by_content: bool, salt: str) -> list[list[_Group]]:
    """Return the groups of each class, and as one more list the groups that span classes.

    A dataset without class directories has one class. A group with most of a class's images, as
    from a fixed camera, is divided by class, so that the class is in both splits.
    """
    class_sizes = Counter(record.category for record in records)
    groups_by_class: dict[str | None, list[_Group]] = defaultdict(list)
    keys = group_related_images(records) if by_content else map(get_original_stem, records)
    for indices in list_indices_by_key(keys):
        members = [records[index] for index in indices]
        parts = [
            [members[index] for index in part]
            for part in list_indices_by_key(record.category for record in members)
        ]
        is_minority = all(2 * len(part) <= class_sizes[part[0].category] for part in parts)
        if by_content and len(parts) > 1 and is_minority:
            groups_by_class[None].append(_build_group(members, salt))
        else:
            for part in parts:
                groups_by_class[part[0].category].append(_build_group(part, salt))
    return list(groups_by_class.values())


def _build_group(records: list[ImageRecord], salt: str) -> _Group:
    """Hash a name, so that a group keeps its split if the dataset moves or grows."""
    name = get_original_stem(records[0])
    is_video = any(get_original_stem(record) != name for record in records[1:])
    if is_video:  # The frames of different videos often have the same names.
        name += records[0].image.parent.name
    digest = hashlib.sha256((salt + name).encode(errors="replace")).digest()
    return _Group(records, int.from_bytes(digest[:6]) / 2**48, is_video)


def _hold_out(
    groups: list[_Group], fraction: float, min_count: int, fallback_fraction: float
) -> list[ImageRecord]:
    """Select about `fraction` of the images and at least `min_count`, but never all of them.

    If the groups are too large for that, select up to `fallback_fraction`. If they are too large
    for that too, as with a single video, select the last frames of the largest group.
    """
    total = sum(len(group.records) for group in groups)
    selected: list[ImageRecord] = []
    remaining = []
    for group in sorted(groups, key=lambda group: group.hash_value):
        new_count = len(selected) + len(group.records)
        fits = new_count <= MAX_OVERSHOOT * fraction * total or not group.is_video
        if (
            (group.hash_value <= fraction or len(selected) < min_count)
            and fits
            and new_count < total
        ):
            selected += group.records
        else:
            remaining.append(group)
    videos = sorted((g.records for g in remaining if g.is_video), key=len)
    if len(selected) >= min_count or not videos:
        return selected
    if len(selected) + len(videos[0]) <= fallback_fraction * total:
        return selected + videos[0]
    if len({record.category for record in videos[-1]}) > 1:
        return selected  # Its classes have other images to hold out.
    tail_count = max(min_count, int(fraction * total)) - len(selected)
    return selected + _select_last_frames(videos[-1], tail_count)


def _select_last_frames(frames: list[ImageRecord], count: int) -> list[ImageRecord]:
    """Select the last `count` of `frames` with their augmented copies, but never the first."""
    names = list(map(parse_frame_name, frames))
    last_names = set(sorted(names)[-count:]) - {min(names)}
    return [frame for frame, name in zip(frames, names, strict=True) if name in last_names]
