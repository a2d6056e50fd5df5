"""PromptStyler's classifier (Cho et al., ICCV 2023).

N: samples. C: classes. E: embedding dimension.
"""

import math
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, build_backbone
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.backbones.image_encoders import ImageEncoder
from clipgap.classification.modeling.classifiers import FrozenClip
from clipgap.clip.text import LOGIT_SCALE
from clipgap.precision import disable_autocast
from clipgap.utils.device import to_device

# Keeps the gradient of the square root finite when a feature equals its class weights.
MIN_SINE = 1e-4


def compute_arcface_loss(cosines: Tensor, labels: Tensor, scale: float, margin: float) -> Tensor:
    """Return the cross-entropy of `scale` × `cosines` [N, C] with an additive angular margin.

    `margin` is added to the angle of each ground-truth class in `labels` [N].
    """
    gt_cosine = cosines.gather(1, labels[:, None])
    sine = (1 - gt_cosine.square()).clamp(min=MIN_SINE**2).sqrt()
    margin_cosine = gt_cosine * math.cos(margin) - sine * math.sin(margin)
    return F.cross_entropy(scale * cosines.scatter(1, labels[:, None], margin_cosine), labels)


class StyleHead(nn.Module):
    """A linear layer without bias. With `arcface`, its weights are L2-normalized."""

    def __init__(self, num_classes: int, width: int, arcface: bool) -> None:
        super().__init__()
        self.weight, self.arcface = nn.Parameter(torch.randn(num_classes, width)), arcface

    def forward(self, features: Tensor) -> Tensor:
        """Map L2-normalized features [N, E] to scores [N, C]."""
        with disable_autocast(features):
            return features @ (F.normalize(self.weight, dim=1) if self.arcface else self.weight).T


class HeadTrainer(nn.Module):
    """Train a head on the features of every (style, class) pair, given their indices [N]."""

    features: Tensor

    def __init__(self, head: StyleHead, scale: float, margin: float) -> None:
        super().__init__()
        self.head, self.scale, self.margin = head, scale, margin

    @torch.no_grad()
    def initialize(self, features: Tensor) -> None:
        """Store `features` [styles, C, E] and set each class's weights to its normalized mean."""
        self.register_buffer("features", features.flatten(0, 1), persistent=False)
        self.head.weight.copy_(F.normalize(features.mean(dim=0), dim=1))

    def forward(self, indices: Tensor) -> dict[str, Tensor]:
        indices = to_device(indices, self.features.device)
        scores, labels = self.head(self.features[indices]), indices % len(self.head.weight)
        if self.head.arcface:
            return {"loss_cls": compute_arcface_loss(scores, labels, self.scale, self.margin)}
        return {"loss_cls": F.cross_entropy(scores, labels)}


@META_ARCH_REGISTRY.register()
class PromptStyler(FrozenClip):
    """CLIP's image encoder with a classification head trained on text features."""

    @configurable
    def __init__(self, *, backbone: ImageEncoder, num_classes: int, arcface: bool) -> None:
        super().__init__(backbone)
        self.head = StyleHead(num_classes, backbone.width, arcface)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        num_classes, arcface = len(cfg.DATA.CLASSES), cfg.ARCFACE.ENABLED
        return {"backbone": build_backbone(cfg), "num_classes": num_classes, "arcface": arcface}

    def compute_logits(self, features: Tensor) -> Tensor:
        return LOGIT_SCALE * self.head(features)
