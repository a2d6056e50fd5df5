"""APPLeNet (Singha et al., CVPR Workshops 2023), following the architecture in the paper.

N: images. M: context tokens. W: token dimension. F: image feature dimension.
"""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.backbones.image_encoders import ImageEncoder
from clipgap.classification.modeling.prompted import ConditionalCoOp, build_bottleneck
from clipgap.precision import disable_autocast


def compute_redundancy_penalty(contexts: Tensor) -> Tensor:
    """Return the mean deviation from orthogonality of each image's context tokens [N, M, W]."""
    with disable_autocast(contexts):
        tokens = F.normalize(contexts, dim=2)
        return (tokens @ tokens.mT - torch.eye(tokens.shape[1], device=tokens.device)).abs().mean()


class InjectionBlock(nn.Module):
    """Residual channel gating, x + x × sigmoid(gate(x)): [N, F] -> [N, F]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = build_bottleneck(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(x, x, self.gate(x).sigmoid())


class StyleStatistics(nn.Module):
    """The mean embedding: the batch mean in training, the running mean in eval mode."""

    mean: Tensor
    seen: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map embeddings [N, E] to their mean [E]."""
        if not self.training:
            return self.mean
        batch_mean = embeddings.mean(dim=0)
        # The encoder is frozen, so use a cumulative average that weights all samples equally.
        self.seen += len(embeddings)
        self.mean += (batch_mean - self.mean) * (len(embeddings) / self.seen)
        return batch_mean


@META_ARCH_REGISTRY.register()
class APPLeNet(ConditionalCoOp):
    """Offset each context token by a separate function of image content and domain style."""

    @configurable
    def __init__(
        self,
        *,
        backbone: ImageEncoder,
        feature_stages: Sequence[str] = (),
        num_blocks: int = 2,
        penalty_weight: float = 0.1,
        **kwargs: Any,
    ) -> None:
        """An empty `feature_stages` selects all backbone stages."""
        super().__init__(
            backbone=backbone, feature_stages=feature_stages or [*backbone.stage_channels], **kwargs
        )
        self.penalty_weight = penalty_weight
        width = backbone.width + sum(backbone.stage_channels[name] for name in self.feature_stages)
        self.style = StyleStatistics(backbone.width)
        self.injection = nn.Sequential(*(InjectionBlock(width) for _ in range(num_blocks)))
        projectors = [build_bottleneck(width, self.text.token_width) for _ in self.context]
        for parameter in (p for projector in projectors for p in projector[-1].parameters()):
            nn.init.zeros_(parameter)  # Start training from the unperturbed initial context.
        self.projectors = nn.ModuleList(projectors)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        applenet_cfg = cfg.APPLENET
        return super().from_config(cfg) | {
            "feature_stages": applenet_cfg.STAGES,
            "num_blocks": applenet_cfg.BLOCKS,
            "penalty_weight": applenet_cfg.PENALTY_WEIGHT,
        }

    def compute_contexts(self, features: Tensor) -> Tensor:
        embeddings, content = features.tensor_split([self.backbone.width], dim=1)
        with disable_autocast(features):
            style = self.style(embeddings).expand_as(embeddings)
            x = self.injection(torch.cat([content, style], dim=1))
            offsets = [projector(x) for projector in self.projectors]
            return self.context + torch.stack(offsets, dim=1)

    def losses(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        contexts = self.compute_contexts(features)
        logits = self.compute_similarity_logits(features, self.text(self.prompts, contexts))
        return {
            "loss_cls": F.cross_entropy(logits, labels),
            "loss_redundancy": self.penalty_weight * compute_redundancy_penalty(contexts),
        }
