"""Non-blocking transfer of batches to the GPU, and image normalization."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.structures import ImageList
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.utils.sizes import compute_padding


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Copy `x` to `device` without blocking. A default host copy waits for all queued GPU work."""
    if x.is_cpu and device.type == "cuda":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


def normalize_images(
    images: Sequence[Tensor], mean: Tensor, std: Tensor, divisor: int = 0
) -> ImageList:
    """Normalize RGB images [3, H, W] and batch them as [N, 3, H, W].

    The batch is on the device of `mean` and `std` [3, 1, 1]. It is zero-padded on the right and
    bottom to a multiple of `divisor`.
    """
    if torch.jit.is_tracing() and len(images) == 1:
        # `from_tensors` computes the padding from a reduction, which `sort_sides` warns against.
        height, width = images[0].shape[1:]
        batch = (images[0][None] - mean) / std
        if divisor > 1:
            right, bottom = (compute_padding(side, divisor) for side in (width, height))
            batch = F.pad(batch, (0, right, 0, bottom))
        return ImageList(batch, [(height, width)])
    if torch.jit.is_tracing() or len({image.shape for image in images}) > 1:
        normalized = [(to_device(image, mean.device) - mean) / std for image in images]
        return ImageList.from_tensors(normalized, divisor)
    # Stack in channels-last format, which the mappers produce and the backbones expect.
    batch = to_device(torch.stack([image.permute(1, 2, 0) for image in images]), mean.device)
    batch, (height, width) = (batch.permute(0, 3, 1, 2) - mean).div_(std), images[0].shape[1:]
    if divisor > 1 and (height % divisor or width % divisor):
        batch = F.pad(
            batch, (0, compute_padding(width, divisor), 0, compute_padding(height, divisor))
        )
    return ImageList(batch, [(height, width)] * len(images))


def register_pixel_statistics(model: nn.Module, source: Any) -> None:
    """Register `pixel_mean` and `pixel_std` of `source` as [3, 1, 1] buffers of `model`."""
    for name in ("pixel_mean", "pixel_std"):
        values = torch.tensor(getattr(source, name))[:, None, None]
        model.register_buffer(name, values, persistent=False)
