"""Backbones that return one embedding per image.

Each maps normalized RGB [N, 3, H, W] to {"embedding": [N, E]}. Its `stage_widths` holds the channel
count, by name, of each stage that hooks can attach to.
"""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch import Tensor

from clipgap.backbones.layers import get_out_channels
from clipgap.backbones.networks import ResNetModules, build_resnet
from clipgap.backbones.resnet import FullResNet
from clipgap.backbones.vit import ViTStages, convert_clip_vit
from clipgap.clip.attention_pool import compute_spatial_mean
from clipgap.clip.towers import build_image_tower, is_vit
from clipgap.precision import disable_autocast


class PooledResNet(FullResNet):
    """A ResNet followed by CLIP's attention pooling if present, else global average pooling."""

    def __init__(self, resnet: ResNetModules, freeze_at: int) -> None:
        super().__init__(resnet, freeze_at)
        self.pool = resnet.attention_pool
        stages = (*resnet.stages, resnet.last_stage)
        self.stage_channels = {
            f"res{i}": get_out_channels(stage) for i, stage in enumerate(stages, 2)
        }
        self.width = self.pool.c_proj.out_features if self.pool else self.stage_channels["res5"]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        pool = self.pool or compute_spatial_mean
        return {"embedding": pool(super().forward(images)["res5"])}


class ClipViT(ViTStages):
    """open_clip's ViT, sharing its parameters."""

    def __init__(self, tower: Any, freeze_at: int) -> None:
        super().__init__(convert_clip_vit(tower), freeze_at)
        self.ln_post, self.projection = tower.ln_post, tower.proj
        self.width = self.projection.shape[1]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x = self.embed(self.patches(images))
        for name in self.stage_channels:
            x = self.get_submodule(name)(x)
        with disable_autocast(x):
            return {"embedding": self.ln_post(x[:, 0]) @ self.projection}


ImageEncoder = PooledResNet | ClipViT


@BACKBONE_REGISTRY.register()
def build_image_encoder(
    cfg: CfgNode, input_shape: ShapeSpec | None = None, pretrained: bool = False
) -> ImageEncoder:
    """Build the configured ResNet or ViT. Weights are read or downloaded only if `pretrained`."""
    freeze_at = cfg.MODEL.BACKBONE.FREEZE_AT
    if cfg.MODEL.ENCODER.SOURCE == "clip" and is_vit(cfg.MODEL.CLIP):
        return ClipViT(build_image_tower(cfg.MODEL.CLIP, pretrained), freeze_at)
    return PooledResNet(build_resnet(cfg, pretrained), freeze_at)
