"""Inference in overlapping tiles, for images that are larger than those in training."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor

from proca_seg.modeling.losses import upsample

MIN_OVERLAP = 0.25  # Of a tile's side.
STRIDE = 4  # Of the merged logits.


def predict_tiles(
    predict: Callable[[Tensor], Tensor], images: Tensor, tile_size: Sequence[int]
) -> Tensor:
    """Map `images` [N, 3, H, W] to logits [N, C, h, w], with one call of `predict` per tile.

    `tile_size` is (width, height). Overlaps are blended, in favor of each tile's center.
    """
    size = images.shape[2:]
    if size[1] <= tile_size[0] and size[0] <= tile_size[1]:
        return predict(images)
    grid = [max(1, round(side / STRIDE)) for side in size]
    spans = [_list_spans(*axis) for axis in zip(size, grid, tile_size[::-1], strict=True)]
    totals, weight_totals = None, images.new_zeros([count + 1 for count in grid])
    for (rows, cell_rows), (columns, cell_columns) in product(*spans):
        shape = cell_rows.stop - cell_rows.start, cell_columns.stop - cell_columns.start
        logits = upsample(predict(images[:, :, rows, columns]), shape)
        weights = torch.outer(*(_build_window(length, images.device) for length in shape))
        if totals is None:
            totals = logits.new_zeros(*logits.shape[:2], *weight_totals.shape)
        totals[:, :, cell_rows, cell_columns] += weights * logits
        weight_totals[cell_rows, cell_columns] += weights
    assert totals is not None
    return totals / weight_totals


def _list_spans(side: int, cell_count: int, tile_side: int) -> list[tuple[slice, slice]]:
    """Return each tile's pixels on one axis, and its range of the `cell_count` + 1 grid points."""
    length = min(cell_count, math.ceil(cell_count * tile_side / side))
    step_count = math.ceil((cell_count - length) / ((1 - MIN_OVERLAP) * length))
    spans = []
    for index in range(step_count + 1):
        start = (cell_count - length) * index // max(step_count, 1)
        pixels = (round(point * side / cell_count) for point in (start, start + length))
        spans.append((slice(*pixels), slice(start, start + length + 1)))
    return spans


def _build_window(length: int, device: torch.device) -> Tensor:
    ramp = torch.arange(1, length + 1, device=device)
    return ramp.minimum(ramp.flip(0)).float()
