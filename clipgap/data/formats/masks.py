"""Segmentation datasets: images that are paired by name with label maps."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from detectron2.utils import comm
from PIL import Image

from clipgap.data.formats.discovery import Reader
from clipgap.data.formats.label_maps import IGNORE_INDEX, LABEL_SUFFIXES, LabelFormat, resize_labels
from clipgap.data.formats.mask_layouts import index_masks
from clipgap.data.images import IMAGE_SUFFIXES, UnreadableImageError, read_sizes
from clipgap.data.paths import NameIndex, list_files, select_match
from clipgap.data.structures import Sample
from clipgap.errors import UserError, format_names
from clipgap.utils.files import hash_file

ASPECT_RATIO_TOLERANCE = 0.03  # Relative. Some GTA5 images differ from their label maps by 2%.


@dataclass(frozen=True, slots=True)
class MaskSample(Sample):
    label_path: Path
    label_format: LabelFormat
    label_digest: str = ""
    classes: tuple[int, ...] = ()  # The class indices that occur in the label map.

    def serialize_labels(self) -> list:
        return [self.label_digest, list(self.classes)]

    def strip_labels(self) -> Sample:
        size = self.width, self.height
        return Sample(self.image_id, self.path, *size, self.apply_exif, weather=self.weather)

    def read_labels(self, size: tuple[int, int] | None = None) -> np.ndarray:
        """Return uint8 class indices [H, W] at `size` (width, height), by default the image's."""
        labels = self.label_format.read(self.label_path)
        return resize_labels(labels, size or (self.width, self.height))


@dataclass(frozen=True)
class MaskDirectories:
    """Pairs `a/b{image_suffix}.jpg` in `images` with `a/b{label_suffix}.png` in `labels`."""

    images: Path
    labels: Path | None
    image_suffix: str = ""
    label_suffix: str = ""

    def read_images(self) -> tuple[list[Sample], list[str]]:
        return read_images(self._list_images(None))

    def list_pairs(self, limit: int | None = None) -> list[tuple[str, Path, Path]]:
        """Return (image id, image path, label path) for each image. No file is opened."""
        assert self.labels is not None
        images = self._list_images(limit)
        label_files = list_files(self.labels, LABEL_SUFFIXES)
        label_index = NameIndex(_assign_ids(self.labels, label_files, self.label_suffix))
        if missing := {
            image_id: str(path) for image_id, path in images if image_id not in label_index
        }:
            raise UserError(
                f"{len(missing)} of {len(images)} images have no label file: "
                f"{format_names(list(missing.values()), 3)}. The first one needs "
                f"{self.labels / next(iter(missing))}{self.label_suffix}.png (or BMP or TIFF; "
                "JPEG would corrupt the class ids)."
            )
        return [
            (image_id, path, select_match(image_id, label_index.get_matches(image_id), self.labels))
            for image_id, path in images
        ]

    def _list_images(self, limit: int | None) -> list[tuple[str, Path]]:
        """Return the first `limit` (image id, path) pairs, sorted by normalized id."""
        files = list_files(self.images, IMAGE_SUFFIXES)
        files = [path for path in files if not self._is_label_map(path)]
        images = _assign_ids(self.images, files, self.image_suffix)
        image_ids = {path: image_id for image_id, path in images}
        groups = NameIndex(images).list_groups()[:limit]
        paths = (select_match(image_ids[group[0]], group, self.images) for group in groups)
        return [(image_ids[path], path) for path in paths]

    def _is_label_map(self, path: Path) -> bool:
        """Return True for a label map stored in the image directory or in a subdirectory of it."""
        if self.labels is None or not self.labels.is_relative_to(self.images):
            return False
        suffixes = tuple(self.label_suffix.lower() + extension for extension in LABEL_SUFFIXES)
        return path.is_relative_to(self.labels) and path.name.lower().endswith(suffixes)


def read_images(images: Sequence[tuple[str, Path]]) -> tuple[list[Sample], list[str]]:
    """Return the samples for (image id, path) pairs, and a message per unreadable image."""
    return _partition_results([_read_image(image_id, path) for image_id, path in images])


def read_pairs(
    pairs: Sequence[tuple[str, Path, Path]], label_format: LabelFormat
) -> tuple[list[Sample], list[str]]:
    """Return the samples for (image id, image path, label path), and a message per unreadable one.

    Decodes and validates every label map. All processes must call it: each reads one shard.
    """
    return _partition_results(map_sharded(lambda pair: read_pair(label_format, *pair), pairs))


def map_sharded[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `function(item)` for all `items`. Each process computes one shard, in threads."""
    world_size = comm.get_world_size()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # Decoding releases the GIL.
        shards = comm.all_gather(list(pool.map(function, items[comm.get_rank() :: world_size])))
    return [shards[index % world_size][index // world_size] for index in range(len(items))]


def _assign_ids(directory: Path, files: list[Path], suffix: str) -> list[tuple[str, Path]]:
    """Return (id, path) for each file whose stem ends with `suffix`.

    The id is the path relative to `directory`, without `suffix` and the extension.
    """
    named_paths = []
    for path in files:
        name = path.relative_to(directory).with_suffix("").as_posix()
        if name.lower().endswith(suffix.lower()):
            named_paths.append((name[: len(name) - len(suffix)], path))
    return named_paths


def _read_image(image_id: str, path: Path) -> Sample | str:
    try:
        return Sample(image_id, path, *read_sizes(path)[1], apply_exif=True)
    except UnreadableImageError as error:
        return str(error)


def read_pair(
    label_format: LabelFormat, image_id: str, path: Path, label_path: Path
) -> Sample | str:
    """Return the sample, or an error message if either file is unreadable."""
    try:
        labels = label_format.read(label_path)
        size, apply_exif = match_image_size(path, label_path, labels.shape)
    except UnreadableImageError as error:
        return str(error)
    classes = tuple(np.flatnonzero(Image.fromarray(labels).histogram()[:IGNORE_INDEX]).tolist())
    label_fields = label_path, label_format, hash_file(label_path), classes
    return MaskSample(image_id, path, size[0], size[1], apply_exif, *label_fields)


def match_image_size(
    path: Path, label_path: Path, label_shape: tuple[int, ...]
) -> tuple[tuple[int, int], bool]:
    """Return the image size with the aspect ratio of `label_shape` (H, W), and `apply_exif`."""
    stored_size, display_size = read_sizes(path)
    height, width = label_shape
    for size in (display_size, stored_size):
        if abs(size[0] / size[1] * height / width - 1) < ASPECT_RATIO_TOLERANCE:
            return size, size == display_size
    raise UserError(
        f"{label_path} is {width}×{height}, which does not match the aspect ratio of its image "
        f"({display_size[0]}×{display_size[1]}). Check that the files are paired correctly."
    )


def _partition_results(results: list[Sample | str]) -> tuple[list[Sample], list[str]]:
    """Separate the samples from the error messages."""
    samples = [result for result in results if isinstance(result, Sample)]
    return samples, [result for result in results if isinstance(result, str)]


READER = Reader(
    name="masks",
    task="segmentation",
    description="label maps in a directory such as masks/, or Cityscapes, ACDC or BDD100K's masks",
    read=index_masks,
)
