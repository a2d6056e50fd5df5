"""Attention within a window around each patch, as in HaloNet (Vaswani et al., CVPR 2021).

The cost is linear in the image area instead of quadratic. Each patch of a full image has the same
context size as in a training crop of the window's size.

N: images. T: tokens (the class token, then the patches in row-major order). H: heads.
D: head dimension.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from clipgap.clip.blocks import compute_attention
from clipgap.tracing import as_size

# Maximum ratio of tile side to window side. All patches of a tile attend to the same window.
MAX_TILE_RATIO = 2 / 3


class LocalAttention:
    """Patches attend to their window and the class token. The class token attends to all tokens."""

    def __init__(self, grid: Sequence[int], window: Sequence[int], device: torch.device) -> None:
        """`grid` and `window` are (rows, columns) in patches. An empty `window` means global."""
        is_tracing = torch.jit.is_tracing()  # A traced graph must also handle larger grids.
        fits_in_window = all(
            side <= window_side for side, window_side in zip(grid, window or grid, strict=True)
        )
        self.is_global = not window or (fits_in_window and not is_tracing)
        if not self.is_global:
            build_indices = _build_indices.__wrapped__ if is_tracing else _build_indices
            self.query_indices, self.key_indices, self.output_indices = build_indices(
                tuple(grid), tuple(window), device
            )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Map `query`, `key` and `value`, each [N, T, H, D], to [N, T, H, D]."""
        if self.is_global:
            return compute_attention(query, key, value)
        # In heads-first layout, each tile is gathered in the order that the matmuls read it.
        query, key, value = (x.transpose(1, 2).contiguous() for x in (query, key, value))
        patch_output = compute_attention(
            _gather_tiles(query, self.query_indices),
            _gather_tiles(key, self.key_indices),
            _gather_tiles(value, self.key_indices),
        )
        patch_output = patch_output.transpose(1, 2).reshape(*query.shape[:2], -1, query.shape[3])
        class_output = compute_attention(
            *(x.transpose(1, 2) for x in (query[:, :, :1], key, value))
        )
        output = torch.cat([class_output, patch_output.transpose(1, 2)], dim=1)
        return output.index_select(1, self.output_indices)


@lru_cache(16)
def _build_indices(
    grid: tuple[int, ...], window: tuple[int, ...], device: torch.device
) -> tuple[Tensor, ...]:
    """Return each tile's query and key token indices, and each token's index in the output."""
    (tile_rows, key_rows), (tile_columns, key_columns) = map(
        _compute_spans, grid, window, strict=True
    )
    query_indices = _compute_token_indices(tile_rows, tile_columns, grid[1])
    key_indices = F.pad(_compute_token_indices(key_rows, key_columns, grid[1]), (1, 0))
    # The last tiles overlap the preceding ones. Each patch takes its output from a single tile.
    flat_indices = query_indices.flatten()
    output_indices = torch.zeros(1 + grid[0] * grid[1], dtype=torch.long)
    output_indices = output_indices.scatter_reduce(
        0, flat_indices, 1 + torch.arange(flat_indices.shape[0]), "amax"
    )
    return tuple(x.to(device) for x in (query_indices, key_indices, output_indices))


def _compute_spans(patch_count: int, max_window_size: int) -> tuple[Tensor, Tensor]:
    """Return the indices of each tile [tiles, tile] and its window [tiles, window] on one axis."""
    length: Any = as_size(patch_count)
    window_size = length.clamp(max=max_window_size)
    max_tile_size = max(1, int(MAX_TILE_RATIO * max_window_size))
    tile_count: Any = torch.where(
        window_size == length, 1, (length + max_tile_size - 1) // max_tile_size
    )
    tile_size = (length + tile_count - 1) // tile_count
    starts = (tile_size * torch.arange(tile_count)[:, None]).minimum(length - tile_size)
    window_starts = (
        (starts - (window_size - tile_size) // 2).clamp(min=0).minimum(length - window_size)
    )
    return starts + torch.arange(tile_size), window_starts + torch.arange(window_size)


def _compute_token_indices(rows: Tensor, columns: Tensor, width: int) -> Tensor:
    """Return the token indices [spans, patches] of each (row span, column span) pair."""
    return (1 + width * rows[:, None, :, None] + columns[:, None, :]).flatten(2).flatten(0, 1)


def _gather_tiles(x: Tensor, indices: Tensor) -> Tensor:
    """Gather `indices` [tiles, P] from [N, H, T, D] as [N × H, P, tiles, D], one head per tile."""
    gathered = x.flatten(0, 1).index_select(1, indices.flatten())
    return gathered.unflatten(1, indices.shape).transpose(1, 2)
