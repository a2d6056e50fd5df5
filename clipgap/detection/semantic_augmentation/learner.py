"""Stage 1 of CLIP the Gap: learn feature offsets that shift embeddings along text directions.

N: crops. M: target prompts. K: crops paired with each prompt. E: embedding dimension.
"""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.backbones.layers import freeze_norms
from clipgap.backbones.networks import ResNetModules, build_resnet
from clipgap.backbones.resnet import ResNetEncoder
from clipgap.clip.text import embed_prompts
from clipgap.clip.towers import get_architecture
from clipgap.utils.device import to_device

Projections = tuple[Tensor, Tensor]


class AugmentationLearner(nn.Module):
    """Learn `augmentations` [M, C, H, W] (A in the paper) with CLIP frozen."""

    directions: Tensor
    pixel_mean: Tensor
    pixel_std: Tensor

    @configurable
    def __init__(
        self,
        *,
        modules: ResNetModules,
        text: Tensor,
        crop_size: int,
        crops_per_prompt: int,
        batch_statistics: bool,
    ) -> None:
        """Initialize the augmentations to zero.

        `text` [1 + M, E] holds the L2-normalized embeddings of the source prompt, then the target
        prompts. Each iteration pairs each prompt with `crops_per_prompt` crops of the batch, or
        with all of them if it is 0.
        """
        super().__init__()
        assert modules.attention_pool is not None
        self.backbone = ResNetEncoder(modules=modules, freeze_at=0)
        self.last_stage, self.attention_pool = modules.last_stage, modules.attention_pool
        self.requires_grad_(False)
        if not batch_statistics:
            freeze_norms(self)
        self.batch_statistics = batch_statistics
        self.crops_per_prompt = crops_per_prompt
        self.register_buffer("directions", F.normalize(text[1:] - text[0], dim=1))
        self.register_buffer("pixel_mean", torch.tensor(modules.pixel_mean)[:, None, None])
        self.register_buffer("pixel_std", torch.tensor(modules.pixel_std)[:, None, None])
        channels, feature_size = self.backbone.output_shape()["res4"].channels, crop_size // 16
        zeros = torch.zeros(len(text) - 1, channels, feature_size, feature_size)
        self.augmentations = nn.Parameter(zeros.contiguous(memory_format=torch.channels_last))

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        aug_cfg = cfg.SEMANTIC_AUG
        encoder_cfg = cfg.clone()
        encoder_cfg.defrost()
        encoder_cfg.MODEL.ENCODER.BATCH_NORM = aug_cfg.BATCH_NORM
        prompts = [aug_cfg.SOURCE_PROMPT, *aug_cfg.TARGET_PROMPTS]
        return {
            "text": embed_prompts(cfg.MODEL.CLIP, prompts),
            "modules": build_resnet(encoder_cfg, pretrained=True),
            "crop_size": get_architecture(cfg.MODEL.CLIP)["vision_cfg"]["image_size"],
            "crops_per_prompt": aug_cfg.CROPS_PER_PROMPT,
            "batch_statistics": aug_cfg.BATCH_NORM == "batch",
        }

    def forward(self, batch: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """Return the losses. Each dict's "crops" is RGB [N, 3, H, W] in [0, 255]."""
        crops = torch.cat([sample["crops"] for sample in batch])
        num_prompts, num_crops = len(self.directions), len(crops)
        crops_per_prompt = min(self.crops_per_prompt or num_crops, num_crops)
        # Assigning shuffled crops cyclically gives an unbiased estimate of the all-pairs loss.
        num_used_crops = min(num_crops, num_prompts * crops_per_prompt)
        projections, source_embeddings = self.encode(
            crops[torch.randperm(num_crops)[:num_used_crops]]
        )
        indices = torch.arange(num_prompts * crops_per_prompt, device=source_embeddings.device)
        pairs = indices.view(num_prompts, crops_per_prompt) % num_used_crops
        augmented = self.embed_augmented(projections, self.augmentations, pairs)
        return compute_augmentation_losses(augmented, source_embeddings[pairs], self.directions)

    def encode(self, crops: Tensor) -> tuple[Projections, Tensor]:
        """Return last-stage projections and L2-normalized embeddings [N, E].

        `crops` is RGB [N, 3, H, W] in [0, 255].
        """
        images = (to_device(crops, self.pixel_mean.device) - self.pixel_mean) / self.pixel_std
        with torch.no_grad():
            projections = self._project(self.backbone(images)["res4"])
            return projections, self._embed(*projections)

    def embed_augmented(
        self, projections: Projections, augmentations: Tensor, pairs: Tensor
    ) -> Tensor:
        """Return L2-normalized embeddings [M, K, E] of crop `pairs[m, k]` + `augmentations[m]`."""
        sums = [  # Each is [M, K, H, W, C].
            _to_nhwc(crop)[pairs].add_(_to_nhwc(offset)[:, None])
            for crop, offset in zip(projections, self._project(augmentations), strict=True)
        ]
        main, shortcut = (x.permute(0, 1, 4, 2, 3) for x in sums)
        if self.batch_statistics and self.training:
            # Compute batch statistics separately for each prompt, as in the authors' code.
            return torch.stack([self._embed(*pair) for pair in zip(main, shortcut, strict=True)])
        return self._embed(main.flatten(0, 1), shortcut.flatten(0, 1)).unflatten(0, pairs.shape)

    def embed_each(self, projections: Projections, maps: Tensor, spatial_mean: bool) -> Tensor:
        """Return embeddings [M, N, E] of each crop plus each of `maps`, or its spatial mean."""
        maps = maps.mean(dim=(2, 3), keepdim=True).expand_as(maps) if spatial_mean else maps
        indices = torch.arange(len(projections[0]), device=maps.device)[None]
        return torch.cat([self.embed_augmented(projections, x[None], indices) for x in maps])

    def _project(self, features: Tensor) -> Projections:
        return self.last_stage.project(features, self.last_stage.first_block.downsample(features))

    def _embed(self, main: Tensor, shortcut: Tensor) -> Tensor:
        pooled = self.attention_pool(self.last_stage.complete(lambda: main, lambda: shortcut))
        return F.normalize(pooled.float(), dim=1)


def compute_target_embeddings(source_embeddings: Tensor, directions: Tensor) -> Tensor:
    """Return the target embeddings [M, K, E] (z* in the paper).

    `source_embeddings` [M or 1, K, E] are L2-normalized. `directions` [M, E] are text directions.
    """
    return F.normalize(source_embeddings + directions[:, None], dim=-1)


def compute_augmentation_losses(
    augmented: Tensor, source_embeddings: Tensor, directions: Tensor
) -> dict[str, Tensor]:
    """Return the cosine distance to the target and the L1 distance to the source embedding.

    `augmented` is [M, K, E]. See `compute_target_embeddings` for the other shapes.
    """
    cosine = (augmented * compute_target_embeddings(source_embeddings, directions)).sum(dim=-1)
    return {
        "loss_target": 1 - cosine.mean(),
        "loss_content": (augmented - source_embeddings).abs().mean(),
    }


def _to_nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)
