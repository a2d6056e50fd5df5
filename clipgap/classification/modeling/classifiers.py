"""Classifier base classes, and the classifiers that train their backbone.

N: images. C: classes. F: image feature dimension.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.backbones.image_encoders import ImageEncoder, build_image_encoder
from clipgap.engine.new_classes import extend_layer
from clipgap.errors import UserError
from clipgap.hooks.attach import build_hooked_backbone
from clipgap.hooks.taps import FeatureTaps
from clipgap.precision import disable_autocast
from clipgap.utils.device import normalize_images, register_pixel_statistics, to_device

Inputs = list[dict[str, Any]]


class Classifier(nn.Module):
    """Base class of image classifiers.

    Each input dict has "image", RGB [3, S, S] in [0, 255], and "label" in training. In eval mode,
    each output dict has "probabilities" [C].
    """

    task = "classification"
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, backbone: ImageEncoder) -> None:
        super().__init__()
        self.backbone = backbone
        register_pixel_statistics(self, backbone)

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def load_pretrained(self, cfg: CfgNode) -> None:
        pretrained = build_image_encoder(cfg, pretrained=True).state_dict()
        # The parameters of backbone hooks are not pre-trained, and keep their initial values.
        self.backbone.load_state_dict(self.backbone.state_dict() | pretrained)

    def forward(self, inputs: Inputs) -> dict[str, Tensor] | list[dict[str, Tensor]]:
        features = self.encode(inputs)
        if not self.training:
            return [{"probabilities": row} for row in self.compute_logits(features).softmax(dim=1)]
        labels = torch.tensor([sample["label"] for sample in inputs])
        return self.losses(features, to_device(labels, self.device))

    def encode(self, inputs: Inputs) -> Tensor:
        """Return image features [N, F] in fp32."""
        images = normalize_images(
            [sample["image"] for sample in inputs], self.pixel_mean, self.pixel_std
        )
        return self.encode_images(images.tensor)

    def encode_images(self, images: Tensor) -> Tensor:
        """Like `encode`, for normalized images [N, 3, S, S]."""
        return self.backbone(images)["embedding"].float()

    def predict_probabilities(self, images: Tensor) -> Tensor:
        """Map RGB [N, 3, S, S] in [0, 255] to probabilities [N, C], with no loop over N."""
        features = self.encode_images((images - self.pixel_mean) / self.pixel_std)
        return self.compute_logits(features).softmax(dim=1)

    def compute_logits(self, features: Tensor) -> Tensor:
        """Map features [N, F] to logits [N, C] in fp32."""
        raise NotImplementedError

    def losses(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss_cls": F.cross_entropy(self.compute_logits(features), labels)}


@META_ARCH_REGISTRY.register()
class LinearClassifier(Classifier):
    """A backbone with hooks, followed by a linear layer. Both are trained."""

    @configurable
    def __init__(self, *, backbone: ImageEncoder, num_classes: int) -> None:
        super().__init__(backbone)
        self.head = nn.Linear(backbone.width, num_classes)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {"backbone": build_hooked_backbone(cfg), "num_classes": len(cfg.DATA.CLASSES)}

    def extend_weights(self, weights: dict[str, Tensor], cfg: CfgNode, count: int) -> None:
        """Add the last `count` of DATA.CLASSES to the state dict `weights`."""
        extend_layer(weights, "head", count)

    def compute_logits(self, features: Tensor) -> Tensor:
        with disable_autocast(features):
            return self.head(features)


@META_ARCH_REGISTRY.register()
class LeaveOneOut(nn.Module):
    """An inference-only ensemble of classifiers, each trained with one domain held out.

    An input whose "domain" was held out is routed to the member trained without that domain. Any
    other input gets the mean of all members' probabilities.
    """

    @configurable
    def __init__(self, *, members: dict[str, LinearClassifier]) -> None:
        super().__init__()
        self.held_out, self.members = list(members), nn.ModuleList(members.values())

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {"members": {domain: LinearClassifier(cfg) for domain in cfg.CLASSIFIER.HELD_OUT}}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, inputs: Inputs) -> list[dict[str, Tensor]]:
        probabilities: list[list[Tensor]] = [[] for _ in inputs]
        domains = [sample.get("domain") for sample in inputs]
        for held_out, member in zip(self.held_out, self.members, strict=True):
            indices = [i for i, d in enumerate(domains) if d == held_out or d not in self.held_out]
            outputs = member([inputs[index] for index in indices]) if indices else []
            for index, output in zip(indices, outputs, strict=True):
                probabilities[index].append(output["probabilities"])
        return [{"probabilities": torch.stack(rows).mean(dim=0)} for rows in probabilities]

    def predict_probabilities(self, images: Tensor) -> Tensor:
        """Return the mean of the members' `predict_probabilities`."""
        members: Any = self.members
        return torch.stack([x.predict_probabilities(images) for x in members]).mean(dim=0)


class FrozenClip(Classifier):
    """A classifier with a frozen CLIP image encoder.

    An input may hold precomputed "features" [F] instead of "image": the L2-normalized embedding,
    followed by the content features of `feature_stages`.
    """

    def __init__(self, backbone: ImageEncoder, feature_stages: Sequence[str] = ()) -> None:
        super().__init__(backbone.requires_grad_(False).eval())
        if unknown := [name for name in feature_stages if name not in backbone.stage_channels]:
            stages = ", ".join(backbone.stage_channels)
            raise UserError(
                f"Unknown backbone stage {unknown[0]!r} in APPLENET.STAGES. Choose from: {stages}."
            )
        self.feature_stages = [name for name in backbone.stage_channels if name in feature_stages]
        self.taps = FeatureTaps(self.feature_stages)
        self.taps.attach(backbone)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self

    def encode(self, inputs: Inputs) -> Tensor:
        if "features" in inputs[0]:
            return to_device(torch.stack([sample["features"] for sample in inputs]), self.device)
        return super().encode(inputs)

    def encode_images(self, images: Tensor) -> Tensor:
        embeddings = F.normalize(super().encode_images(images), dim=1)
        if not self.feature_stages:
            return embeddings
        return torch.cat([embeddings, self.taps.collect()], dim=1)
