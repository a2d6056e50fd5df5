"""The samples and splits that dataset readers return."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from clipgap.data.images import read_rgb
from clipgap.data.transforms.weather import simulate_weather
from clipgap.utils.files import hash_json

CHECKSUM_TAIL_BYTES = 4096  # A change anywhere in a JPEG or PNG file shifts or changes its tail.
IGNORED_CLASS = -2  # In "gt_classes": what matches this box is neither an object nor background.
NO_BOXES = np.empty((0, 4), np.float32)


@dataclass(frozen=True, slots=True)
class Sample:
    """An existing image file and its display size."""

    image_id: str
    path: Path
    width: int
    height: int
    apply_exif: bool  # False if the labels refer to the stored pixels, without EXIF rotation.
    weather: str = field(default="", kw_only=True)  # A STRESS_WEATHERS key, applied by `read`.

    def read(self) -> np.ndarray:
        """Return the image as uint8 RGB [H, W, 3]."""
        pixels = read_rgb(self.path, self.apply_exif)
        return simulate_weather(pixels, self.weather, self.image_id) if self.weather else pixels

    def serialize_labels(self) -> list:
        """Return the labels as JSON-serializable values, for change detection."""
        return []

    def strip_labels(self) -> Sample:
        """Return the sample without the labels that require reading a file."""
        return self

    def add_labels[Labeled: Sample](self, sample_class: type[Labeled], **labels: Any) -> Labeled:
        """Return this image as a `sample_class` with the fields `labels`."""
        size = self.width, self.height
        return sample_class(self.image_id, self.path, *size, self.apply_exif, **labels)


@dataclass(frozen=True, slots=True)
class BoxSample(Sample):
    boxes: np.ndarray  # [G, 4] as x0, y0, x1, y1, in pixels from 0 to the image size.
    classes: np.ndarray  # [G] indices into DATA.CLASSES.
    difficult: np.ndarray  # [G] flags. These boxes are trained on, but ignored in evaluation.
    # Crowd boxes [K, 4] and their classes [K]. Evaluation ignores detections inside them.
    crowds: tuple[np.ndarray, np.ndarray] | None = field(default=None, kw_only=True)
    # Boxes [I, 4] that may be objects. Training gives them IGNORED_CLASS.
    ignored_boxes: np.ndarray = field(default_factory=lambda: NO_BOXES, kw_only=True)
    # Class balancing skips such an image: a teacher's boxes of rare classes are the least reliable.
    is_pseudo_labeled: bool = field(default=False, kw_only=True)

    def serialize_labels(self) -> list:
        return [self.boxes.tolist(), self.classes.tolist(), self.difficult.tolist()]


@dataclass
class Split:
    """One split of a dataset."""

    name: str
    domain: str
    samples: list[Sample]
    skipped: list[str] = field(default_factory=list)  # "FILE: CAUSE" for each skipped image.
    is_custom: bool = False  # If True, tables show `name` instead of `domain`.

    def hash_images(self) -> str:
        """Hash the image ids and file sizes. The digest is independent of the dataset location."""
        return hash_json([(s.image_id, s.path.stat().st_size) for s in self.samples])

    def hash_labels(self) -> str:
        """Hash the labels together with `hash_images()`."""
        return hash_json(
            [self.hash_images(), [sample.serialize_labels() for sample in self.samples]]
        )

    @cached_property
    def pixels_digest(self) -> str:
        """A content digest, which detects an image replaced by another of the same file size."""
        return hash_pixels(sample.path for sample in self.samples)

    def hash_file_stats(self) -> str:
        """Hash the image paths, sizes and modification times, but not the labels."""
        stats = ((sample, sample.path.stat()) for sample in self.samples)
        return hash_json(
            [
                (
                    sample.image_id,
                    str(sample.path),
                    sample.apply_exif,
                    stat.st_size,
                    stat.st_mtime_ns,
                )
                for sample, stat in stats
            ]
        )


def hash_pixels(images: Iterable[Path]) -> str:
    """Hash the contents of the image files, independently of their names and order."""
    return hash_json(sorted(map(compute_checksum, images)))


def compute_checksum(path: Path) -> int:
    """Return a quick checksum of an image file's content."""
    with path.open("rb", buffering=0) as file:
        if path.suffix.lower() in (".jpg", ".jpeg", ".png"):
            file.seek(max(0, file.seek(0, 2) - CHECKSUM_TAIL_BYTES))
        return zlib.crc32(file.read())
