"""Conversion of open_clip and DINOv2 ViTs to clipgap blocks that share their parameters.

N: images. T: tokens (the class token, then the patches in row-major order). W: width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import Backbone
from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from clipgap.backbones.networks import build_timm, to_pixel_units
from clipgap.clip.blocks import Block
from clipgap.clip.towers import build_image_tower, is_vit
from clipgap.tracing import is_building_graph, resample

DINOV2_VITS = tuple(f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large"))


@dataclass
class ViTModules:
    """A ViT's modules, from which backbones are assembled. Inputs are RGB in [0, 255]."""

    patches: nn.Conv2d
    class_token: nn.Parameter  # [W]
    positions: nn.Parameter  # [T, W], for a square image.
    ln_pre: nn.Module
    blocks: list[Block]
    ln_post: nn.LayerNorm
    projection: nn.Parameter | None  # [W, E], to CLIP's text embedding space.
    pixel_mean: list[float]
    pixel_std: list[float]


def uses_vit(cfg: CfgNode) -> bool:
    if cfg.MODEL.ENCODER.SOURCE == "clip":
        return is_vit(cfg.MODEL.CLIP)
    return cfg.MODEL.TIMM.NAME.partition(".")[0] in DINOV2_VITS


def build_vit(cfg: CfgNode, pretrained: bool = False) -> ViTModules:
    """Build the configured ViT. Weights are read or downloaded only if `pretrained`."""
    if cfg.MODEL.ENCODER.SOURCE == "clip":
        return convert_clip_vit(build_image_tower(cfg.MODEL.CLIP, pretrained))
    return convert_dinov2(build_timm(cfg.MODEL.TIMM, DINOV2_VITS, pretrained))


def convert_clip_vit(tower: Any) -> ViTModules:
    """Convert an open_clip `VisionTransformer`, sharing its parameters."""
    return ViTModules(
        tower.conv1,
        tower.class_embedding,
        tower.positional_embedding,
        tower.ln_pre,
        [Block.from_open_clip(block) for block in tower.transformer.resblocks],
        tower.ln_post,
        tower.proj,
        *to_pixel_units(OPENAI_DATASET_MEAN, OPENAI_DATASET_STD),
    )


def convert_dinov2(network: Any) -> ViTModules:
    """Convert a timm DINOv2 model, sharing its parameters."""
    return ViTModules(
        network.patch_embed.proj,
        nn.Parameter(network.cls_token[0, 0]),
        nn.Parameter(network.pos_embed[0]),
        nn.Identity(),
        [Block.from_timm(block) for block in network.blocks],
        network.norm,
        None,
        *to_pixel_units(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]),
    )


class ViTStages(Backbone):
    """A ViT's embedding layers and its stages, `block1` onward, which output [N, T, W]."""

    def __init__(self, vit: ViTModules, freeze_at: int) -> None:
        """`freeze_at` counts from the patch embedding: 3 freezes it and two blocks."""
        super().__init__()
        self.patches, self.ln_pre = vit.patches, vit.ln_pre
        self.class_token, self.positions = vit.class_token, vit.positions
        self.requires_grad_(freeze_at < 1)
        self.stage_channels: dict[str, int] = {}
        for block_number, block in enumerate(vit.blocks, 1):
            self.add_module(f"block{block_number}", block.requires_grad_(block_number >= freeze_at))
            self.stage_channels[f"block{block_number}"] = len(self.class_token)
        self.pixel_mean, self.pixel_std = vit.pixel_mean, vit.pixel_std

    def embed(self, patches: Tensor) -> Tensor:
        """Map the output of `self.patches`, [N, W, h, w] of any size, to tokens [N, T, W]."""
        tokens = self.class_token.expand(patches.shape[0], 1, -1), patches.flatten(2).mT.float()
        return self.ln_pre(torch.cat(tokens, dim=1) + self.get_positions(patches.shape[2:]))

    def get_positions(self, grid: Sequence[int]) -> Tensor:
        """Return the position embeddings [T, W] for a `grid` of (rows, columns) patches."""
        if not is_building_graph():
            return resample_abs_pos_embed(self.positions[None], list(grid))[0]
        patch_positions = self.positions[1:].unflatten(0, (math.isqrt(len(self.positions)), -1))
        for side in grid:  # PyTorch's antialiased interpolation has no ONNX export.
            patch_positions = resample(patch_positions, side, cubic=True)
        return torch.cat([self.positions[:1], patch_positions.flatten(0, 1)])
