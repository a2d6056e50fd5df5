"""Semantic augmentation (Vidit et al., CVPR 2023), as applied during detector training."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor

from clipgap.hooks.attach import BACKBONE_HOOK_REGISTRY, BackboneHook


@BACKBONE_HOOK_REGISTRY.register()
class SemanticAugmentation(BackboneHook):
    """Shift each image's features toward a random domain, with `probability` per training batch."""

    shifts: Tensor | None

    @configurable
    def __init__(self, *, module_name: str, probability: float) -> None:
        super().__init__([module_name])
        self.probability = probability
        # Not persistent: unused at inference, so excluded from the model file.
        self.register_buffer("shifts", None, persistent=False)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {"module_name": "res4", "probability": cfg.SEMANTIC_AUG.PROBABILITY}

    def set_augmentations(self, augmentations: Tensor) -> None:
        """Store the spatial means of stage 1's result [prompts, C, H, W], on the model's device."""
        self.shifts = augmentations.mean(dim=(2, 3))

    def forward(self, features: Tensor) -> Tensor:
        """Map [N, C, H, W] to the same shape."""
        if not self.training:
            return features
        if self.shifts is None:
            raise RuntimeError("Call set_augmentations before training with SemanticAugmentation.")
        if torch.rand(()) >= self.probability:
            return features
        indices = torch.randint(len(self.shifts), (len(features),), device=features.device)
        return features + self.shifts[indices, :, None, None].to(features.dtype)
