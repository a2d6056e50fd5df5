"""DeepLabv2's classifier."""

from functools import reduce
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.data.formats.label_maps import IGNORE_INDEX
from clipgap.tracing import is_building_graph
from proca_seg.modeling.losses import compute_segmentation_losses, upsample

DILATIONS = (6, 12, 18, 24)  # At stride 8.


@SEM_SEG_HEADS_REGISTRY.register()
class DeepLabV2Head(nn.Module):
    """The sum of four dilated 3×3 convolutions of `res5` (Chen et al., TPAMI 2018)."""

    ignore_value = IGNORE_INDEX

    @configurable
    def __init__(self, *, channels: int, stride: int, classes: int, lovasz_weight: float) -> None:
        super().__init__()
        self.stride, self.lovasz_weight = stride, lovasz_weight
        # Keep the receptive field the same at every stride.
        self.dilations = [dilation * 8 // stride for dilation in DILATIONS]
        self.weight = nn.Parameter(0.01 * torch.randn(len(DILATIONS), classes, channels, 3, 3))
        self.bias = nn.Parameter(torch.zeros(len(DILATIONS), classes))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return {
            "channels": input_shape["res5"].channels,
            "stride": input_shape["res5"].stride,
            "classes": len(cfg.DATA.CLASSES),
            "lovasz_weight": cfg.PROCA.SOURCE.LOVASZ_WEIGHT,
        }

    def forward(
        self, features: dict[str, Tensor], targets: Tensor | None = None
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """Return (None, losses) in training and (logits [N, C, H, W], {}) in eval mode.

        This is the interface of detectron2's heads. `targets` holds labels [N, H, W].
        """
        logits = self.layers(features["res5"])
        if self.training:
            assert targets is not None
            return None, compute_segmentation_losses(logits, targets, self.lovasz_weight)
        return upsample(logits, tuple(self.stride * side for side in logits.shape[2:])), {}

    def layers(self, features: Tensor) -> Tensor:
        """Map features [N, D, h, w] to full-precision logits [N, C, h, w].

        Convolutions with so few output channels run far below peak throughput. Instead, one matrix
        product applies all 36 kernel positions to every cell, and `F.fold` sums the results at
        their spatial offsets.
        """
        if is_building_graph():  # TensorRT has no Col2Im, which `F.fold` exports to.
            layers = zip(self.weight, self.bias, self.dilations, strict=True)
            return reduce(torch.add, (F.conv2d(features, w, b, 1, d, d) for w, b, d in layers))
        weight = self.weight.flip(3, 4).permute(0, 1, 3, 4, 2).flatten(0, 3)
        columns = F.linear(features.flatten(2).transpose(1, 2), weight)  # [N, h × w, 4 × C × 9]
        chunks = columns.to(self.bias.dtype).transpose(1, 2).chunk(len(self.dilations), dim=1)
        logits = self.bias.sum(dim=0)[:, None, None]
        for chunk, dilation in zip(chunks, self.dilations, strict=True):
            logits = logits + F.fold(chunk, features.shape[2:], 3, dilation, padding=dilation)
        return logits
