"""MixStyle (Zhou et al., ICLR 2021)."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor

from clipgap.hooks.attach import BACKBONE_HOOK_REGISTRY, BackboneHook, get_position_axes
from clipgap.utils.device import to_device

EPSILON = 1e-6


def mix_styles(x: Tensor, permutation: Tensor, weights: Tensor) -> Tensor:
    """Interpolate each sample's mean and standard deviation with those of another sample.

    `x` is feature maps [N, C, H, W] or tokens [N, T, C]. `permutation` [N] holds the index of each
    sample's partner, and `weights` [N] the weight of the sample's own statistics. The statistics
    are detached, so no gradient flows through them.
    """
    axes = get_position_axes(x)
    mean = x.detach().mean(axes, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    centered = x - mean
    # At least 1, so that the variance of a 1×1 feature map is 0 instead of NaN.
    degrees_of_freedom = max(1, x.numel() // mean.numel() - 1)
    std = (centered.detach().square().sum(axes, keepdim=True) / degrees_of_freedom + EPSILON).sqrt()
    weights = weights.to(mean.dtype).view(-1, *[1] * (x.ndim - 1))
    scale = std[permutation].lerp(std, weights) / std
    return torch.addcmul(mean[permutation].lerp(mean, weights), centered, scale).to(x.dtype)


@BACKBONE_HOOK_REGISTRY.register()
class MixStyle(BackboneHook):
    """Mix feature statistics between the images of a batch during training.

    Works on any module: `MixStyle(["layer1", "layer2"]).attach(model)`.
    """

    @configurable
    def __init__(
        self,
        places: Sequence[str],
        *,
        probability: float = 0.5,
        alpha: float = 0.1,
        cross_domain: bool = False,
        replace: bool = False,
    ) -> None:
        """Mix with `probability` at each of `places`, with weights from Beta(`alpha`, `alpha`).

        `cross_domain` pairs each half of the batch with the other, so the halves should come from
        different domains. `replace` uses the partner's statistics without interpolation.
        """
        super().__init__(places)
        self.probability, self.cross_domain, self.replace = probability, cross_domain, replace
        self.beta = torch.distributions.Beta(alpha, alpha)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        mixstyle_cfg = cfg.MIXSTYLE
        return {
            "places": mixstyle_cfg.STAGES,
            "probability": mixstyle_cfg.PROBABILITY,
            "alpha": mixstyle_cfg.ALPHA,
            "cross_domain": mixstyle_cfg.CROSS_DOMAIN,
            "replace": mixstyle_cfg.REPLACE,
        }

    def forward(self, x: Tensor) -> Tensor:
        """Map feature maps [N, C, H, W] or tokens [N, T, C] to the same shape."""
        batch_size = x.shape[0]  # `len` would fix the batch axis of an exported graph.
        if not self.training or batch_size < 2 or torch.rand(()) >= self.probability:
            return x
        if self.cross_domain:
            half = batch_size // 2
            permutation = torch.cat(
                [half + torch.randperm(batch_size - half), torch.randperm(half)]
            )
        else:
            permutation = torch.randperm(batch_size)
        weights = torch.zeros(batch_size) if self.replace else self.beta.sample((batch_size,))
        return mix_styles(x, *(to_device(y, x.device) for y in (permutation, weights)))
