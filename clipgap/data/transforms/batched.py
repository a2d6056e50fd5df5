"""Augmentation of a whole batch on its device, with static shapes and no host read."""

import torch
from torch import Tensor
from torch.nn import functional as F

from clipgap.precision import disable_autocast

# The fraction of images that each operation applies to, at a rate of 1.
PROBABILITIES = {
    "color": 0.8,
    "haze": 0.2,
    "low_light": 0.4,
    "blur": 0.25,
    "filter": 0.2,
    "noise": 0.3,
}
MIN_DARKENED_LEVEL = 0.15  # Low light would turn a darker image, such as a night frame, black.
ILLUMINATION_GRID = (3, 4)  # The rows and columns of independent light levels in an image.


def augment_batch(images: Tensor, rate: float = 1.0) -> Tensor:
    """Map RGB [N, 3, H, W] in [0, 255] to the same in fp32. `rate` scales all PROBABILITIES.

    Every operation runs on every image. An image that skips one gets its identity parameters.
    """
    count, device = len(images), images.device
    is_applied = {
        name: torch.rand(count, 1, 1, 1, device=device) < rate * probability
        for name, probability in PROBABILITIES.items()
    }

    def sample(
        name: str, identity: float, low: float, high: float, shape: tuple[int, ...] = (1, 1, 1)
    ) -> Tensor:
        values = low + (high - low) * torch.rand(count, *shape, device=device)
        return values.where(is_applied[name], identity)

    with disable_autocast(images):
        x = images.contiguous() / 255
        is_applied["low_light"] &= x.mean(dim=(1, 2, 3), keepdim=True) > MIN_DARKENED_LEVEL
        x = x.mean(dim=1, keepdim=True).lerp(x, sample("color", 1, 0.4, 1.4))  # Saturation.
        x = x.mean(dim=(1, 2, 3), keepdim=True).lerp(x, sample("color", 1, 0.7, 1.3))  # Contrast.
        x = x.lerp_(sample("haze", 0, 0.5, 0.9), sample("haze", 0, 0.2, 0.7))  # Toward an airlight.

        illumination = sample("low_light", 1, 0.3, 1.2, (1, *ILLUMINATION_GRID))
        illumination = F.interpolate(illumination, x.shape[2:], mode="bilinear")
        gain = sample("color", 1, 0.7, 1.3) * sample("color", 1, 0.92, 1.08, (3, 1, 1))
        gain = gain * sample("low_light", 1, 0.4, 1) * sample("low_light", 1, 0.75, 1.25, (3, 1, 1))
        x = x.clamp_(1e-4, 1).log_().mul_(sample("low_light", 1, 1, 2.5)).exp_()  # Gamma.
        x = x.mul_(gain).mul_(illumination)

        x = _convolve(
            x, sample("blur", 0, 0, 0.4, (1, 1, 2)), sample("filter", 0, -1, 1, (3, 3, 3))
        )
        x = x.addcmul_(torch.randn_like(x[:, :1]), sample("noise", 0, 0, 0.04))
        return x.clamp_(0, 1).mul_(255).round_().contiguous(memory_format=torch.channels_last)


def build_mosaics(images: Tensor, boxes: Tensor, classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Join `images` [N, 3, H, W] in 2×2 grids, with their `boxes` [N, M, 4] and `classes` [N, M].

    If N is not a multiple of 4, a grid has one row, and if it is odd, one column too.
    """
    count, _, height, width = images.shape
    rows, columns = 1 + (count % 4 == 0), 1 + (count % 2 == 0)
    indices = torch.arange(count, device=images.device)
    offsets = torch.stack([indices % columns * width, indices // columns % rows * height] * 2, 1)
    grids = images.unflatten(0, (-1, rows, columns)).permute(0, 1, 4, 2, 5, 3)
    mosaics = grids.reshape(-1, rows * height, columns * width, 3).permute(0, 3, 1, 2)
    boxes = boxes + offsets[:, None]
    return mosaics, boxes.view(len(mosaics), -1, 4), classes.view(len(mosaics), -1)


def _convolve(x: Tensor, blur_taps: Tensor, perturbations: Tensor) -> Tensor:
    """Filter each channel of `x` [N, 3, H, W] with a 3×3 kernel that preserves its mean.

    The kernel is a blur with the outer taps `blur_taps` [N, 1, 1, 2] for the two axes, plus
    `perturbations` [N, 3, 3, 3], as in PhysAug (Xu et al., AAAI 2025).
    """
    columns, rows = torch.cat([blur_taps, 1 - 2 * blur_taps, blur_taps], dim=2).chunk(2, dim=3)
    kernels = columns * rows.mT + (perturbations - perturbations.mean((2, 3), keepdim=True)) / 2
    padded = F.pad(x, (1, 1, 1, 1), mode="replicate").flatten(0, 1)[None]
    return F.conv2d(padded, kernels.view(-1, 1, 3, 3), groups=padded.shape[1]).view_as(x)
