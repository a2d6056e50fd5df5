"""A feature pyramid network (Lin et al., CVPR 2017) on a ResNet, ViT or MobileNet trunk."""

from dataclasses import replace
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.backbones.mobile import (
    MobileModules,
    MobileTrunk,
    build_mobile_network,
    uses_mobile_network,
)
from clipgap.backbones.networks import ResNetModules, build_resnet
from clipgap.backbones.trunks import LEVELS, SEMANTIC_FEATURES, ResNetTrunk, ViTTrunk
from clipgap.backbones.vit import ViTModules, build_vit, uses_vit

NORM_LAYERS = {"layer": LayerNorm2d, "batch": nn.BatchNorm2d}  # By MODEL.PYRAMID.NORM.


def build_network(
    cfg: CfgNode, pretrained: bool = False
) -> ResNetModules | ViTModules | MobileModules:
    """Build the configured network. Weights are read or downloaded only if `pretrained`."""
    if uses_mobile_network(cfg):
        return build_mobile_network(cfg, pretrained)
    return build_vit(cfg, pretrained) if uses_vit(cfg) else build_resnet(cfg, pretrained)


@BACKBONE_REGISTRY.register()
class FeaturePyramid(Backbone):
    """Map normalized RGB [N, 3, H, W] to each of LEVELS [N, channels, h, w].

    The trunk's SEMANTIC_FEATURES are passed through. Neither of NORM_LAYERS uses one image's
    spatial statistics, so a crop and the full image give the same features.
    """

    @configurable
    def __init__(
        self, *, trunk: ResNetTrunk | ViTTrunk | MobileTrunk, channels: int, norm: str = "layer"
    ) -> None:
        super().__init__()
        self.bottom_up, self.channels = trunk, channels
        self.pixel_mean, self.pixel_std = trunk.pixel_mean, trunk.pixel_std
        self.laterals = nn.ModuleList(
            _build_conv_norm(width, channels, 1, norm) for width in trunk.widths
        )
        self.outputs = nn.ModuleList(_build_conv_norm(channels, channels, 3, norm) for _ in LEVELS)
        self.to(memory_format=torch.channels_last)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        network, freeze_at = build_network(cfg), cfg.MODEL.BACKBONE.FREEZE_AT
        channels, vit_cfg = cfg.MODEL.PYRAMID.CHANNELS, cfg.MODEL.VIT
        arguments = {"channels": channels, "norm": cfg.MODEL.PYRAMID.NORM}
        if isinstance(network, ResNetModules):
            return arguments | {"trunk": ResNetTrunk(network, freeze_at)}
        if isinstance(network, MobileModules):
            freeze_norms = cfg.MODEL.ENCODER.BATCH_NORM == "frozen"
            return arguments | {"trunk": MobileTrunk(network, freeze_at, freeze_norms)}
        trunk = ViTTrunk(
            replace(network, blocks=network.blocks[: vit_cfg.DEPTH or None]),
            freeze_at=freeze_at,
            channels=channels,
            window=vit_cfg.WINDOW,
            canvas=vit_cfg.CANVAS,
            lora_rank=vit_cfg.LORA_RANK,
            detail=vit_cfg.DETAIL,
            dropout=vit_cfg.DROPOUT,
        )
        return arguments | {"trunk": trunk}

    @property
    def size_divisibility(self) -> int:
        return max(LEVELS.values())

    def output_shape(self) -> dict[str, ShapeSpec]:
        levels = {name: ShapeSpec(channels=self.channels, stride=s) for name, s in LEVELS.items()}
        return levels | {SEMANTIC_FEATURES: self.bottom_up.semantic_shape}

    def load_pretrained(self, network: Any) -> None:
        self.bottom_up.load_pretrained(network)

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        return self.bottom_up.get_pretrained_parameters()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features, top_down = self.bottom_up(images), None
        layers = zip(LEVELS, self.laterals, self.outputs, strict=True)
        for name, lateral, output in reversed(list(layers)):
            lateral_features = lateral(features[name])
            top_down = (
                lateral_features
                if top_down is None
                else lateral_features + F.interpolate(top_down, scale_factor=2)
            )
            features[name] = output(top_down)
        return features


def _build_conv_norm(in_channels: int, out_channels: int, kernel_size: int, norm: str) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(conv, NORM_LAYERS[norm](out_channels))
