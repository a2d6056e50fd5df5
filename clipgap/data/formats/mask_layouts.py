"""Indexing label maps: the street-scene datasets, and any layout that pairs files by name."""

import re
from pathlib import Path

from clipgap.data.formats.class_tables import COLOR_TABLE_FILES, LabelMapIndex, read_class_table
from clipgap.data.formats.file_index import DatasetIndex, FileIndex, strip_mask_suffix
from clipgap.data.formats.split_lists import apply_split_lists, find_split_lists
from clipgap.data.formats.street_scenes import LAYOUTS, index_street_scenes, pair_by_name
from clipgap.errors import UserError
from clipgap.utils.strings import normalize_name

# Ground truth that `FileIndex` takes for photographs.
_GROUND_TRUTH = re.compile(
    "|".join([r"/segmentationobject/[^/]+$", *(layout.ground_truth for layout in LAYOUTS)])
)
# These hold a second rendering of the masks.
_RENDERING_DIRECTORIES = {"colormaps", "color_labels", "instance", "instances"}


def is_ground_truth(path: Path) -> bool:
    return str(path)[-4:].lower() == ".png" and bool(_GROUND_TRUTH.search(path.as_posix().lower()))


def index_masks(file_index: FileIndex, label_file: Path | None) -> list[DatasetIndex]:
    """Index the label maps, if any of them matches an image."""
    ground_truth = list(filter(is_ground_truth, file_index.images + file_index.masks))
    dataset = index_street_scenes(file_index, ground_truth) or _index_by_name(file_index)
    if dataset is None:
        return []
    # Without this, they would be reported as images that lack a label.
    label_maps = {*ground_truth, *(record.source for record in dataset.records)}
    file_index.images[:] = [path for path in file_index.images if path not in label_maps]
    return [dataset]


def _index_by_name(file_index: FileIndex) -> LabelMapIndex | None:
    masks = [
        path
        for path in file_index.masks
        if _RENDERING_DIRECTORIES.isdisjoint(file_index.get_components(path))
    ]
    stems = {
        path: path.stem if file_index.has_image(path.stem) else strip_mask_suffix(path)
        for path in masks or file_index.masks
    }
    dataset = LabelMapIndex("segmentation", "label maps")
    if any(map(file_index.has_image, stems.values())):
        dataset.records = file_index.pair_labels(stems.items(), dataset.issues)
    elif not _index_camvid(file_index, dataset):
        return None
    read_class_table(file_index, dataset)
    try:
        split_lists = find_split_lists(file_index, "segmentation") or find_split_lists(file_index)
        apply_split_lists(dataset, split_lists)
    except UserError as error:
        dataset.issues.errors.append(str(error))
    return dataset


def _index_camvid(file_index: FileIndex, dataset: DatasetIndex) -> bool:
    """Pair IMAGE with IMAGE_L. Without a color table, that suffix more often means "left"."""
    if file_index.find_files(*COLOR_TABLE_FILES):
        stems = {path: normalize_name(path.stem) for path in file_index.images}
        label_names = {path: stem[:-2] for path, stem in stems.items() if stem.endswith("_l")}
        dataset.records = pair_by_name(file_index, label_names, stems, dataset.issues)
    return bool(dataset.records)
