"""A segmenter on the detectors' feature pyramid, whose trunk is a ViT by default.

N: images. C: classes. D: feature channels. h, w: feature map size.
"""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import META_ARCH_REGISTRY, SEM_SEG_HEADS_REGISTRY
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.backbones.pyramid import FeaturePyramid, build_network
from clipgap.engine.new_classes import extend_layer
from clipgap.precision import disable_autocast
from clipgap.tracing import round_to_multiple
from proca_seg.modeling.losses import compute_segmentation_losses
from proca_seg.modeling.segmenter import Segmenter

STRIDE = 4


@SEM_SEG_HEADS_REGISTRY.register()
class LightDecoder(nn.Module):
    """Upsample the pyramid's finest level to stride 4, and classify each position."""

    @configurable
    def __init__(self, *, in_channels: int, classes: int, lovasz_weight: float) -> None:
        super().__init__()
        self.lovasz_weight, channels = lovasz_weight, max(1, in_channels // 2)
        self.layers = nn.Sequential(
            nn.GELU(),
            # Without padding, n cells give 2n + 1 outputs: their centers and their edges.
            nn.ConvTranspose2d(in_channels, channels, 3, stride=2),
            *(LayerNorm2d(channels), nn.GELU()),
            *(nn.Conv2d(channels, channels, 3, padding=1), nn.GELU()),
        ).to(memory_format=torch.channels_last)
        self.classifier = nn.Conv2d(channels, classes, 1)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return {
            "in_channels": input_shape["p3"].channels,
            "classes": len(cfg.DATA.CLASSES),
            "lovasz_weight": cfg.PROCA.SOURCE.LOVASZ_WEIGHT,
        }

    def forward(self, levels: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return features [N, D, h, w] and full-precision logits [N, C, h, w]."""
        features = self.layers(levels["p3"])
        with disable_autocast(features):
            return features, self.classifier(features.to(self.classifier.weight.dtype))


@META_ARCH_REGISTRY.register()
class PyramidSegmenter(Segmenter):
    """Images are resized to the nearest size that the pyramid accepts, instead of padded."""

    backbone: FeaturePyramid
    sem_seg_head: LightDecoder

    @property
    def class_count(self) -> int:
        return self.sem_seg_head.classifier.out_channels

    @property
    def feature_channels(self) -> int:
        return self.sem_seg_head.classifier.in_channels

    def load_pretrained(self, cfg: CfgNode) -> None:
        self.backbone.load_pretrained(build_network(cfg, pretrained=True))

    def extend_weights(self, weights: dict[str, Tensor], cfg: CfgNode, count: int) -> None:
        """Add the last `count` of DATA.CLASSES to the state dict `weights`."""
        extend_layer(weights, "sem_seg_head.classifier", count)

    def compute_losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.encode(images)[1]
        return compute_segmentation_losses(logits, labels, self.sem_seg_head.lovasz_weight)

    def downsample_labels(self, labels: Tensor) -> Tensor:
        rows, columns = (
            torch.linspace(0, side - 1, self._round_side(side) // STRIDE + 1, device=labels.device)
            for side in labels.shape[1:]
        )
        return labels[:, rows.round().long()[:, None], columns.round().long()]

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        size = [self._round_side(side) for side in images.shape[2:]]
        if torch.jit.is_tracing() or size != list(images.shape[2:]):
            images = F.interpolate(images, size, mode="bilinear")
        return self.sem_seg_head(self.backbone(images))

    def _round_side(self, side: Any) -> Any:
        return round_to_multiple(side, self.backbone.size_divisibility)
