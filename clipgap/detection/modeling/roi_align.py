"""Aligned RoIAlign as a sparse weighted sum over a channels-last feature map.

Bilinear sampling and averaging within a bin are both separable into one set of weights per axis.
Further pooling of the bins therefore only changes those weights.

R: RoIs. P: output bins per axis. L: feature map length along an axis, in cells.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import roi_align

from clipgap.precision import disable_autocast
from clipgap.utils.device import to_device


def compute_axis_weights(
    start: Tensor, end: Tensor, output_size: int, length: int, sampling_ratio: int = 0
) -> Tensor:
    """Return the weight of each cell in each bin along one axis: [R, P, L].

    `start` and `end` [R] are in feature map coordinates, from 0 to L. `sampling_ratio` is the
    number of sampling points per bin, or 0 for about one per cell.
    """
    bin_size = ((end - 0.5) - (start - 0.5)) / output_size
    if sampling_ratio:
        num_points = torch.full_like(bin_size, sampling_ratio)
    else:
        num_points = bin_size.ceil().clamp(min=0)
    num_points, bin_size = num_points[:, None, None], bin_size[:, None, None]
    max_points = sampling_ratio or (int(num_points.max()) if len(start) else 0)
    point_indices = torch.arange(max_points, device=start.device)
    bin_indices = torch.arange(output_size, device=start.device)[:, None]
    bin_starts = (start - 0.5)[:, None, None] + bin_indices * bin_size
    # [R, P, max_points]
    points = bin_starts + (point_indices + 0.5) * bin_size / num_points.clamp(min=1)
    # As in torchvision, points up to one cell outside the map use the edge value; the rest use 0.
    valid = (point_indices < num_points) & (points >= -1) & (points <= length)
    point_weights = valid / num_points.clamp(min=1)
    points = points.clamp(0, length - 1)
    lower_indices = points.long()
    fraction = points - lower_indices
    weights = points.new_zeros(len(start), output_size, length)
    weights.scatter_add_(2, lower_indices, point_weights * (1 - fraction))
    upper_indices = (lower_indices + 1).clamp(max=length - 1)
    return weights.scatter_add_(2, upper_indices, point_weights * fraction)


def compute_box_weights(
    boxes: list[Tensor],
    stride: int,
    feature_size: Sequence[int],
    output_size: int,
    sampling_ratio: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the batch indices [R], row weights [R, P, H] and column weights [R, P, W].

    These are the arguments of `pool_rois` for a feature map with `feature_size` (H, W) and
    `stride`. `boxes` holds one [R, 4] tensor per image, as x0, y0, x1, y1 in pixels.
    """
    batch_indices = _get_batch_indices(boxes)
    x0, y0, x1, y1 = (torch.cat(boxes) / stride).unbind(dim=1)
    row_weights = compute_axis_weights(y0, y1, output_size, feature_size[0], sampling_ratio)
    column_weights = compute_axis_weights(x0, x1, output_size, feature_size[1], sampling_ratio)
    return batch_indices, row_weights, column_weights


def _get_batch_indices(boxes: list[Tensor]) -> Tensor:
    """Return the index of each box's image in the batch: [R]."""
    return to_device(torch.repeat_interleave(torch.tensor(list(map(len, boxes)))), boxes[0].device)


class SparseMatrix(NamedTuple):
    """A row-compressed sparse matrix: row i holds the next `row_lengths[i]` entries."""

    column_indices: Tensor
    values: Tensor
    row_lengths: Tensor

    def multiply(self, dense: Tensor) -> Tensor:
        offsets = self.row_lengths.cumsum(0) - self.row_lengths
        values = self.values.to(dense.dtype)
        return F.embedding_bag(
            self.column_indices, dense, offsets, mode="sum", per_sample_weights=values
        )

    def transpose(self, num_columns: int) -> SparseMatrix:
        order = self.column_indices.argsort(stable=True)
        row_indices = torch.repeat_interleave(self.row_lengths, output_size=len(order))
        row_lengths = row_indices.new_zeros(num_columns).index_add_(
            0, self.column_indices, torch.ones_like(row_indices)
        )
        return SparseMatrix(row_indices[order], self.values[order], row_lengths)


class _SparseMatmul(torch.autograd.Function):
    """Sparse-dense matrix product whose backward pass is also an `embedding_bag` forward pass.

    The built-in backward pass of `embedding_bag` accumulates serially in bf16; the forward pass
    does not.
    """

    @staticmethod
    def forward(ctx: Any, dense: Tensor, matrix: SparseMatrix) -> Tensor:
        ctx.matrix, ctx.num_cells = matrix, len(dense)
        return matrix.multiply(dense.detach())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return ctx.matrix.transpose(ctx.num_cells).multiply(grad_output.contiguous()), None


def pool_rois(
    features: Tensor, batch_indices: Tensor, row_weights: Tensor, column_weights: Tensor
) -> Tensor:
    """Pool `features` [N, C, H, W] into [R, C, P, P], channels-last, in the same dtype.

    `batch_indices` [R] holds each RoI's image index. `row_weights` [R, P, H] and `column_weights`
    [R, P, W] come from `compute_axis_weights`.
    """
    _, channels, height, width = features.shape
    num_rois, output_size, _ = row_weights.shape
    row_starts, row_spans = _find_nonzero_spans(row_weights)
    column_starts, column_spans = _find_nonzero_spans(column_weights)

    # Each bin's weights are the outer product of its row weights and its column weights.
    entries_per_bin = (
        row_spans.view(num_rois, output_size, 1) * column_spans.view(num_rois, 1, output_size)
    ).flatten()
    bin_index = torch.repeat_interleave(entries_per_bin, output_size=int(entries_per_bin.sum()))
    bin_offsets = entries_per_bin.cumsum(0) - entries_per_bin
    offset = torch.arange(len(bin_index), device=bin_index.device) - bin_offsets[bin_index]
    row_bin = bin_index // output_size
    roi_index = row_bin // output_size
    column_bin = roi_index * output_size + bin_index % output_size
    span = column_spans[column_bin]
    row, column = row_starts[row_bin] + offset // span, column_starts[column_bin] + offset % span
    weights = row_weights.take(row_bin * height + row) * column_weights.take(
        column_bin * width + column
    )
    matrix = SparseMatrix(
        (batch_indices[roi_index] * height + row) * width + column, weights, entries_per_bin
    )
    pooled = _SparseMatmul.apply(features.permute(0, 2, 3, 1).reshape(-1, channels), matrix)
    return pooled.view(num_rois, output_size, output_size, channels).permute(0, 3, 1, 2)


def _find_nonzero_spans(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the start and length [R × P] of each bin's nonzero span in `weights` [R, P, L]."""
    nonzero = weights.flatten(0, 1) != 0
    positions = torch.arange(1, nonzero.shape[1] + 1, device=nonzero.device, dtype=torch.int32)
    starts = nonzero.shape[1] - (nonzero * positions.flip(0)).amax(dim=1)
    return starts.long(), ((nonzero * positions).amax(dim=1) - starts).clamp(min=0).long()


def align_rois(
    features: Tensor, boxes: list[Tensor], stride: int, output_size: int, sampling_ratio: int
) -> Tensor:
    """Apply RoIAlign to `features` [N, C, H, W] and return [R, C, P, P]."""
    if torch.jit.is_tracing():  # The number of nonzeros depends on the boxes, so is not traceable.
        return roi_align(features, boxes, output_size, 1 / stride, sampling_ratio, aligned=True)
    if features.is_cuda:  # A single kernel, with no synchronization to count the nonzeros.
        rois = torch.cat([_get_batch_indices(boxes)[:, None], torch.cat(boxes)], dim=1)
        with disable_autocast(features):
            return roi_align(
                features.float(), rois, output_size, 1 / stride, sampling_ratio, aligned=True
            )
    return pool_rois(
        features,
        *compute_box_weights(boxes, stride, features.shape[2:], output_size, sampling_ratio),
    )
