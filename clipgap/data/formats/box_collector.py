"""The parsing and bookkeeping that the readers of box formats share."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from clipgap.data.formats.annotation import (
    LabeledBox,
    build_annotation,
    compute_bounding_box,
    parse_number,
)
from clipgap.data.formats.file_index import DatasetIndex, FileIndex, ImageRecord
from clipgap.data.paths import get_directory
from clipgap.errors import UserError, format_names

type Size = tuple[float, float]  # (width, height)


class BoxCollector:
    """Builds the `DatasetIndex` of one format from the boxes of each image."""

    def __init__(self, file_index: FileIndex, format_name: str) -> None:
        self.file_index = file_index
        self.dataset = DatasetIndex("detection", format_name)
        self.issues = self.dataset.issues
        self._entries: dict[Path, tuple[ImageRecord, list[LabeledBox], Size | None, bool]] = {}
        self._skipped_shapes: dict[str, list[Path]] = defaultdict(list)

    @cached_property
    def images_by_directory(self) -> dict[Path, list[Path]]:
        return group_by_directory(self.file_index.images)

    @contextmanager
    def catch_errors(self, path: Path, location: str = "") -> Iterator[None]:
        """Record a parse error in the block as an issue of `path`, and continue after the block."""
        try:
            yield
        except UserError as error:
            self.issues.errors.append(str(error))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            prefix = f"{path}, {location}" if location else path
            self.issues.errors.append(f"{prefix}: {cause}. Fix or remove it.")

    def find_record(self, reference: str, source: Path, split: str = "") -> ImageRecord | None:
        """Return a record for the image that `source` lists, or report that image as missing."""
        split = split or self.file_index.get_split(source)
        if image := self.file_index.find_image(reference, source, split):
            return ImageRecord(image, split or self.file_index.get_split(image), source)
        self.issues.add_skipped(self.file_index.describe_missing_image(reference, source), split)
        return None

    def add(
        self,
        record: ImageRecord,
        boxes: list[LabeledBox],
        size: Size | None = None,
        relative: bool = False,
    ) -> None:
        """Add an image. `size` and `relative` are as in `Annotation`."""
        first, first_boxes, *_ = self._entries.setdefault(
            record.image, (record, boxes, size, relative)
        )
        # A file of all labels often accompanies one file per split.
        if boxes == first_boxes and len({first.split, record.split} - {""}) < 2:
            first.split = first.split or record.split
        else:
            self.issues.errors.append(
                f"{record.image} is listed in {first.source} and again in {record.source}. Keep "
                "one entry, or pass one of these files as the dataset path."
            )

    def skip_shape(self, shape_type: str, source: Path) -> None:
        """Count a shape that has no bounding box, such as a keypoint."""
        self._skipped_shapes[shape_type].append(source)

    def build_datasets(self) -> list[DatasetIndex]:
        """Return the result for `Reader.read`. Files with only tags or keypoints do not match."""
        names = {box.name for _, boxes, *_ in self._entries.values() for box in boxes} - {""}
        if not (names or self.issues.errors or self.issues.skipped):
            return []
        for record, boxes, size, relative in self._entries.values():
            regions = [
                box._replace(name=name) for box in boxes if not box.name for name in sorted(names)
            ]
            objects = [box for box in boxes if box.name]
            record.annotation = build_annotation(objects + regions, size, relative)
            self.dataset.records.append(record)
        for shape_type, sources in self._skipped_shapes.items():
            self.issues.warnings.append(
                f"{format_names(sorted(set(map(str, sources))), 3)}: ignoring {len(sources)} "
                f"shapes of type {shape_type}, which are not read as boxes."
            )
        return [self.dataset]


def build_ignore_region(box: list[float]) -> LabeledBox:
    """Return a region that `BoxCollector` converts to a crowd region of every class."""
    return LabeledBox("", box, crowd=True)


def parse_corners(values: Iterable[object]) -> list[float]:
    """Return the bounding box of x, y, x, y, ..., given as numbers or numeric strings."""
    coordinates = list(map(parse_number, values))
    if len(coordinates) < 4 or len(coordinates) % 2:
        raise ValueError(f"expected at least 2 points, got {len(coordinates)} coordinates")
    return compute_bounding_box(*coordinates)


def parse_xywh(values: Iterable[object], origin: int = 0) -> list[float]:
    """Convert left, top, width and height to corners. `origin` is the first pixel's index."""
    x, y, width, height = map(parse_number, values)
    return compute_bounding_box(x - origin, y - origin, x - origin + width, y - origin + height)


def compute_ellipse_box(
    x: float, y: float, x_radius: float, y_radius: float, degrees: float = 0
) -> list[float]:
    """Return the bounding box of an ellipse that is rotated about its center (x, y)."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width = math.hypot(x_radius * cos, y_radius * sin)
    half_height = math.hypot(x_radius * sin, y_radius * cos)
    return [x - half_width, y - half_height, x + half_width, y + half_height]


def group_by_directory(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[get_directory(path)].append(path)
    return {group[0].parent: group for group in groups.values()}
