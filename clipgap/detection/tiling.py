"""Tiled inference, for images whose objects would be too small after resizing to the test size.

An image is processed as a pyramid. The finest level has the scale TILING.SCALE, and the coarsest is
the full image at the test size. All other levels are split into overlapping tiles. Each level
detects one range of box sizes, so a box too large for the overlap comes from a coarser level.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.layers import batched_nms
from detectron2.structures import Boxes, Instances
from PIL import Image
from torch import Tensor

from clipgap.data.images import resize_image
from clipgap.data.mappers import Mapper
from clipgap.data.structures import Sample

MAX_OVERLAP = 128  # Between adjacent tiles, in pixels of their level.
MAX_LEVEL_RATIO = 3  # Between the scales of consecutive levels.
MIN_LEVEL_SIDE = 32  # The coarsest feature map's stride.
# A box closer than this fraction of the overlap to a seam may be truncated, and is discarded. A box
# of up to 3/4 of the overlap is therefore kept in at least one tile.
SEAM_MARGIN = 1 / 8


class Level(NamedTuple):
    """A pyramid level, and the range of box sizes (longer side, in image pixels) that it detects.

    Consecutive ranges overlap, because two levels predict slightly different sizes for one object.
    """

    scale: float
    min_box_size: float
    max_box_size: float


@dataclass(frozen=True)
class Tiling:
    short_side: int  # Of the network's input: a full image or a tile.
    long_side: int
    scale: float  # Of the finest level. 0 disables tiling.
    min_size: int = 0  # An image is tiled only if its longer side is at least this.

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Self:
        sides = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        return cls(*sides, cfg.TILING.SCALE, cfg.TILING.MIN_SIZE)

    @property
    def overlap(self) -> int:
        return min(MAX_OVERLAP, self.short_side // 3, self.long_side // 3)

    def compute_full_scale(self, width: int, height: int) -> float:
        """Return the factor that resizes a full image to the test size."""
        if not self.short_side:
            return 1
        return min(self.short_side / min(width, height), self.long_side / max(width, height))

    def is_tiled(self, width: int, height: int) -> bool:
        is_large = max(width, height) >= self.min_size
        return is_large and self.compute_full_scale(width, height) < self.scale

    def list_levels(self, width: int, height: int) -> list[Level]:
        """Return the levels of an image that `is_tiled`, from the finest to the coarsest."""
        coarsest = max(self.compute_full_scale(width, height), MIN_LEVEL_SIDE / min(width, height))
        step_count = max(0, math.ceil(math.log(self.scale / coarsest, MAX_LEVEL_RATIO)))
        scales = np.geomspace(coarsest, self.scale, step_count + 1)[::-1].tolist()
        max_sizes = [self.overlap / scale for scale in scales[:-1]]
        min_sizes = [size / 2 for size in max_sizes]
        return list(map(Level, scales, [0, *min_sizes], [*max_sizes, math.inf], strict=True))

    def generate_windows(self, width: int, height: int) -> Iterator[tuple[int, int, int, int]]:
        """Yield the x0, y0, x1, y1 of equal-sized tiles that cover a level."""
        max_width, max_height = sorted((self.short_side, self.long_side), reverse=width >= height)
        columns, rows = self._split_axis(width, max_width), self._split_axis(height, max_height)
        for (x0, x1), (y0, y1) in product(columns, rows):
            yield x0, y0, x1, y1

    def _split_axis(self, length: int, max_length: int) -> list[tuple[int, int]]:
        """Return the fewest and shortest intervals that cover `length` with `overlap`."""
        count = max(1, math.ceil((length - self.overlap) / (max_length - self.overlap)))
        tile_length = self.overlap + math.ceil((length - self.overlap) / count)
        starts = np.linspace(0, length - tile_length, count).round().astype(int).tolist()
        return [(start, start + tile_length) for start in starts]


@dataclass
class TiledImage:
    """The pyramid of one image, and the settings that merge the detections of its tiles."""

    tiling: Tiling
    size: tuple[int, int]  # The original (width, height).
    levels: dict[Level, Tensor]  # uint8 RGB [3, H, W], from the finest to the coarsest.
    nms_threshold: float
    max_detections: int  # Negative for no limit, as in detectron2.

    def detect_objects(self, detect: Callable[[Tensor], Instances]) -> Instances:
        """Return the detections in the original image's pixels, by descending score.

        `detect` maps one tile [3, H, W] to the detections in that tile's pixels.
        """
        instances = Instances.cat(
            [tile for level in self.levels for tile in self._detect_in_level(detect, level)]
        )
        instances.pred_boxes.clip(instances.image_size)
        boxes, scores = instances.pred_boxes.tensor, instances.scores
        keep = batched_nms(boxes, scores, instances.pred_classes, self.nms_threshold)
        return instances[keep if self.max_detections < 0 else keep[: self.max_detections]]

    def _detect_in_level(
        self, detect: Callable[[Tensor], Instances], level: Level
    ) -> Iterator[Instances]:
        pixels = self.levels[level]
        height, width = pixels.shape[1:]
        full_window, margin = (0, 0, width, height), SEAM_MARGIN * self.tiling.overlap
        is_coarsest = level.max_box_size == math.inf
        for window in [full_window] if is_coarsest else self.tiling.generate_windows(width, height):
            x0, y0, x1, y1 = window
            instances = detect(pixels[:, y0:y1, x0:x1]).to("cpu")
            boxes = instances.pred_boxes.tensor + torch.tensor([x0, y0] * 2)
            edge_distances = (boxes - torch.tensor(window)).abs()
            is_seam = torch.tensor(window) != torch.tensor(full_window)
            is_truncated = (is_seam & (edge_distances < margin)).any(dim=1)
            boxes *= torch.tensor(self.size * 2) / torch.tensor([width, height] * 2)
            sizes = (boxes[:, 2:] - boxes[:, :2]).amax(dim=1)
            keep = ~is_truncated & (sizes >= level.min_box_size) & (sizes <= level.max_box_size)
            fields = instances.get_fields() | {"pred_boxes": Boxes(boxes)}
            yield Instances(self.size[::-1], **fields)[keep]


@dataclass
class TileMapper:
    """Returns a large image's `TiledImage` as "tiles". `mapper` maps all other images."""

    mapper: Mapper
    tiling: Tiling
    nms_threshold: float
    max_detections: int

    def __call__(self, sample: Sample) -> dict[str, Any]:
        if not self.tiling.is_tiled(sample.width, sample.height):
            return self.mapper(sample)
        image, levels = Image.fromarray(sample.read()), {}
        for level in self.tiling.list_levels(*image.size):
            size = round(level.scale * image.width), round(level.scale * image.height)
            pixels = np.array(resize_image(image, size, Image.Resampling.BILINEAR))
            levels[level] = torch.from_numpy(pixels).permute(2, 0, 1)
        tiles = TiledImage(self.tiling, image.size, levels, self.nms_threshold, self.max_detections)
        return {"tiles": tiles, "height": image.height, "width": image.width}
