"""Traceable size arithmetic and resampling, for export with dynamic image sizes.

During tracing, a tensor's dimensions are themselves tensors. Python's `max`, `int` and `if` would
freeze them at the example input's values.
"""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

CUBIC_A = -0.5  # Keys' cubic coefficient, as in Pillow and PyTorch's antialiased mode.
FIXED_POINT_SCALE = 2**22  # Pillow's fixed-point scale for 8-bit images.
BYTE_SCALE = 2**8


def is_building_graph() -> bool:
    """Return True while `export` traces a dynamic graph or captures a static one."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


def as_size(side: Any) -> Tensor:
    return torch.zeros((), dtype=torch.long) + side


def as_real(side: Any) -> Tensor:
    """Return `side` as fp64 [1]. The exporter would cast arithmetic on 0-d tensors to fp32."""
    return torch.zeros(1, dtype=torch.float64) + (
        side.double() if isinstance(side, Tensor) else side
    )


def sort_sides(width: Any, height: Any) -> tuple[Tensor, Tensor]:
    """Return the short and the long side, as `as_real` does.

    Avoid `amin` and `amax` on sizes. OpenVINO fuses the arithmetic that follows into the reduction,
    where it swaps the operands of a division, and omits the rounding of an integer division.
    """
    return as_real(width).minimum(as_real(height)), as_real(width).maximum(as_real(height))


def at_least(side: Any, least: int) -> Any:
    return side.clamp(min=least) if isinstance(side, Tensor) else max(side, least)


def at_most(side: Any, limit: int) -> Any:
    return side.clamp(max=limit) if isinstance(side, Tensor) else min(side, limit)


def round_to_multiple(side: Any, divisor: int) -> Any:
    """Return the positive multiple of `divisor` that is nearest to `side`."""
    return at_least((side + divisor // 2) // divisor, 1) * divisor


def scaled(side: Any, factor: float) -> Any:
    """Return `side * factor` rounded down, with a minimum of 1."""
    return at_least(
        (factor * as_real(side)).long()[0] if isinstance(side, Tensor) else int(factor * side), 1
    )


def lower_threshold(threshold: Any, scores: Tensor) -> Any:
    """During tracing, return a threshold that the best of `scores` exceeds. Otherwise `threshold`.

    OpenVINO can return a spurious box from NMS on no boxes. `DetectorExportWrapper` applies the
    original threshold afterwards.
    """
    if not (torch.jit.is_tracing() and isinstance(threshold, Tensor)):
        return threshold
    return threshold.minimum(scores.max() - 1e-6)


def resample(x: Tensor, length: Any, cubic: bool) -> Tensor:
    """Resample floating-point [L, A, B] to [A, `length`, B] with Pillow's filter.

    A second call therefore resamples A and restores the axis order.
    """
    indices, weights = _compute_taps(x.shape[0], length, cubic)
    weights = weights / weights.sum(dim=1, keepdim=True)
    sums = weights.to(x.dtype)[:, None] @ x.flatten(1)[indices]
    return sums.reshape(length, x.shape[1], x.shape[2]).transpose(0, 1)


def resize_pixels(
    image: Tensor, size: tuple[Any, Any], resampling: Image.Resampling, box: Any = None
) -> Tensor:
    """Resize uint8 [H, W, 3] to `size` (width, height) as `resize_image` does: fp32 [3, h, w]."""
    cubic, (width, height) = resampling == Image.Resampling.BICUBIC, size
    # Every transpose is of a matrix, which both runtimes do several times as fast.
    columns = image.flatten(1).t().reshape(image.shape[1], -1)  # [W, 3 × H]
    columns = _resample_pixels(columns.float(), width, cubic, box and box[0::2])
    rows = columns.reshape(-1, image.shape[0]).t()  # [H, w × 3]
    rows = _resample_pixels(rows, height, cubic, box and box[1::2])
    return rows.reshape(-1, 3).t().reshape(3, height, width)


def _resample_pixels(x: Tensor, length: Any, cubic: bool, span: Any) -> Tensor:
    """Resample 8-bit values [L, M] in fp32 to [`length`, M], with Pillow's fixed-point arithmetic.

    One gray level can change a detection. A sum has 30 bits and fp32 holds 24, so the high and low
    bits of the weights are applied separately.
    """
    indices, weights = _compute_taps(x.shape[0], length, cubic, span)
    weights, taps = _round_weights(weights).float()[:, None], x[indices]  # [length, taps, M]
    high_weights = (weights / BYTE_SCALE).round()
    sums = high_weights @ taps + ((weights / BYTE_SCALE - high_weights) @ taps).floor()
    return (sums.flatten(1) * (BYTE_SCALE / FIXED_POINT_SCALE) + 0.5).floor().clamp(0, 255)


def _round_weights(weights: Tensor) -> Tensor:
    """Return the integers nearest to each row of `weights`, scaled to sum to FIXED_POINT_SCALE.

    OpenVINO computes fp64 in fp32, where only a long division in two steps is precise enough.
    """
    totals, dividends = weights.sum(dim=1, keepdim=True), BYTE_SCALE * weights.abs()
    high_digits = (dividends / totals).floor()
    low_scale = FIXED_POINT_SCALE // BYTE_SCALE
    low_digits = ((dividends - high_digits * totals) / totals * low_scale + 0.5).floor()
    return weights.sign() * (high_digits * low_scale + low_digits)


def _compute_taps(size: Any, length: Any, cubic: bool, span: Any = None) -> tuple[Tensor, Tensor]:
    """Return the indices and unnormalized weights [`length`, taps] that resample `span` or `size`.

    Distances are in units of 1 / (2 × `length`) input pixels, so bilinear weights are integers.
    """
    size = as_size(size)
    start, end = map(as_real, span or (0, size))
    half_pixel = as_real(length)
    filter_unit = 2 * (end - start).maximum(half_pixel)
    support = filter_unit * (2 if cubic else 1)
    offsets = (2 * torch.arange(length) + 1).double() * (end - start)
    centers = (2 * half_pixel * start + offsets)[:, None]
    tap_count: Any = (support / half_pixel).ceil().long()[0]
    first_indices = ((centers - support + half_pixel) / (2 * half_pixel)).clamp(min=0).floor()
    indices = first_indices.long() + torch.arange(tap_count)
    distance = ((2 * indices + 1).double() * half_pixel - centers).abs()
    if cubic:
        distance = distance / filter_unit
        near = ((CUBIC_A + 2) * distance - (CUBIC_A + 3)) * distance * distance + 1
        far = CUBIC_A * (((distance - 5) * distance + 8) * distance - 4) * (distance < 2)
        weights = torch.where(distance < 1, near, far)
    else:
        weights = (filter_unit - distance).clamp(min=0)
    return indices.minimum(size - 1), weights * (indices < size)
