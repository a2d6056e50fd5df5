"""An embedding model, trained by classifying identities. N: images. E: embedding dimension."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.backbones.image_encoders import ImageEncoder
from clipgap.classification.modeling.classifiers import Classifier, Inputs
from clipgap.data.images import resize_image
from clipgap.data.structures import Sample
from clipgap.data.transforms.photometric import ColorAugmentation
from clipgap.hooks.attach import build_hooked_backbone
from clipgap.precision import disable_autocast

RESAMPLING = Image.Resampling.BILINEAR
COLOR_JITTER = ColorAugmentation(0.2, 0.15, saturation=0, hue=0, greyscale=0, blur=0)


@META_ARCH_REGISTRY.register()
class IdentityEmbedder(Classifier):
    """In eval mode, each output dict has "embedding" [E], with unit norm."""

    @configurable
    def __init__(self, *, backbone: ImageEncoder, embedding_dim: int, identity_count: int) -> None:
        super().__init__(backbone)
        self.neck = nn.Sequential(
            nn.Linear(backbone.width, embedding_dim), nn.BatchNorm1d(embedding_dim), nn.ReLU()
        )
        self.head = nn.Linear(embedding_dim, identity_count)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "backbone": build_hooked_backbone(cfg),
            "embedding_dim": cfg.REID.EMBEDDING_DIM,
            "identity_count": len(cfg.DATA.CLASSES),
        }

    def forward(self, inputs: Inputs) -> dict[str, Tensor] | list[dict[str, Tensor]]:
        if self.training:
            return super().forward(inputs)
        return [{"embedding": row} for row in F.normalize(self.encode(inputs), dim=1)]

    def encode_images(self, images: Tensor) -> Tensor:
        features = super().encode_images(images)
        with disable_autocast(features):
            return self.neck(features)

    def compute_logits(self, features: Tensor) -> Tensor:
        with disable_autocast(features):
            return self.head(features)


@dataclass(frozen=True)
class PersonMapper:
    """Return "image", RGB [3, height, width] in uint8."""

    height: int
    width: int
    flip: bool = False
    jitter_color: bool = False

    def __call__(self, sample: Sample) -> dict[str, Any]:
        image = resize_image(Image.fromarray(sample.read()), (self.width, self.height), RESAMPLING)
        if self.flip and np.random.rand() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        image = COLOR_JITTER(image) if self.jitter_color else image
        return {"image": torch.from_numpy(np.array(image)).permute(2, 0, 1)}
