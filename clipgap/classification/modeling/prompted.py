"""Classifiers that compare images with text prompts, and therefore accept new class names.

N: images. C: classes. M: context tokens. W: token dimension. E: embedding dimension.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, build_backbone
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.backbones.image_encoders import ImageEncoder
from clipgap.classification.modeling.classifiers import FrozenClip
from clipgap.clip.prompts import (
    CLASS_PLACEHOLDER,
    Prompts,
    check_prompt_length,
    create_learned_tokens,
    expand_templates,
    tokenize,
)
from clipgap.clip.text import LOGIT_SCALE, TOKEN_EMBEDDING_STD, TextEncoder, build_text_encoder
from clipgap.data.class_names import get_class_prompt_names
from clipgap.precision import disable_autocast

BOTTLENECK_DIM = 32


class PromptedClip(FrozenClip):
    takes_new_classes = True

    def __init__(
        self, backbone: ImageEncoder, text: TextEncoder, feature_stages: Sequence[str] = ()
    ) -> None:
        super().__init__(backbone, feature_stages)
        self.text = text
        self.classes: list[str] = []
        # Cleared whenever the classes, the weights or the training mode change.
        self._cached_embeddings: Tensor | None = None

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        text = build_text_encoder(cfg.MODEL.CLIP, pretrained=False)
        return {
            "backbone": build_backbone(cfg),
            "text": text,
            "classes": get_class_prompt_names(cfg),
        }

    def load_pretrained(self, cfg: CfgNode) -> None:
        super().load_pretrained(cfg)
        self.text.load_state_dict(build_text_encoder(cfg.MODEL.CLIP).state_dict())
        self._cached_embeddings = None

    def set_classes(self, names: Sequence[str]) -> None:
        """Replace the classes that the model predicts with `names`."""
        if list(names) != self.classes:
            self.classes, self._cached_embeddings = list(names), None

    def train(self, mode: bool = True) -> Self:
        self._cached_embeddings = None
        return super().train(mode)

    def compute_logits(self, features: Tensor) -> Tensor:
        return self.compute_similarity_logits(features, self.compute_class_embeddings(features))

    def compute_similarity_logits(self, features: Tensor, class_embeddings: Tensor) -> Tensor:
        """Return logits [N, C] for `features` [N, F] and L2-normalized classes [N or 1, C, E]."""
        with disable_autocast(features):
            image_embeddings = features[:, None, : class_embeddings.shape[2]]
            return LOGIT_SCALE * (image_embeddings @ class_embeddings.mT)[:, 0]

    def compute_class_embeddings(self, features: Tensor) -> Tensor:
        """Return L2-normalized embeddings [N, C, E], or [1, C, E] if shared by all images."""
        if self.training:
            return self.embed_classes()
        if self._cached_embeddings is None or self._cached_embeddings.device != self.device:
            with torch.no_grad():
                self._cached_embeddings = self.embed_classes()
        return self._cached_embeddings

    def embed_classes(self) -> Tensor:
        raise NotImplementedError

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._cached_embeddings = None
        super()._load_from_state_dict(*args, **kwargs)


@META_ARCH_REGISTRY.register()
class ZeroShotClip(PromptedClip):
    """Embed each class as the mean of its prompt embeddings (Radford et al., ICML 2021)."""

    @configurable
    def __init__(
        self,
        *,
        backbone: ImageEncoder,
        text: TextEncoder,
        classes: Sequence[str],
        templates: Sequence[str],
    ) -> None:
        super().__init__(backbone, text)
        self.templates = templates
        self.set_classes(classes)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | {"templates": expand_templates(cfg.CLASSIFIER.TEMPLATES)}

    def set_classes(self, names: Sequence[str]) -> None:
        self._prompts_per_template = [
            [template.replace(CLASS_PLACEHOLDER, name) for name in names]
            for template in self.templates
        ]
        for prompts in self._prompts_per_template:
            check_prompt_length(max(map(tokenize, prompts), key=len))
        super().set_classes(names)

    def embed_classes(self) -> Tensor:
        embeddings = [self.text.embed(prompts) for prompts in self._prompts_per_template]
        return F.normalize(torch.stack(embeddings).sum(dim=0), dim=1)[None]


@META_ARCH_REGISTRY.register()
class CoOp(PromptedClip):
    """Learn context tokens that surround every class name (Zhou et al., IJCV 2022)."""

    @configurable
    def __init__(
        self,
        *,
        backbone: ImageEncoder,
        text: TextEncoder,
        classes: Sequence[str],
        length: int,
        class_position: str = "end",
        feature_stages: Sequence[str] = (),
    ) -> None:
        super().__init__(backbone, text, feature_stages)
        self.context = nn.Parameter(TOKEN_EMBEDDING_STD * torch.randn(length, text.token_width))
        self.class_token_index = {"front": 0, "middle": length // 2, "end": length}[class_position]
        self.set_classes(classes)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        context_kwargs = {
            "length": cfg.CONTEXT.LENGTH,
            "class_position": cfg.CONTEXT.CLASS_POSITION,
        }
        return super().from_config(cfg) | context_kwargs

    @torch.no_grad()
    def load_pretrained(self, cfg: CfgNode) -> None:
        super().load_pretrained(cfg)
        if tokens := tokenize(cfg.CONTEXT.WORDS)[-len(self.context) :]:
            self.context[-len(tokens) :] = self.text.words[tokens]

    def set_classes(self, names: Sequence[str]) -> None:
        context = create_learned_tokens(len(self.context))
        index, period = self.class_token_index, tokenize(".")
        prompts = [context[:index] + tokenize(name) + context[index:] + period for name in names]
        self.prompts = Prompts(prompts).to(self.device)
        super().set_classes(names)

    def embed_classes(self) -> Tensor:
        return self.text(self.prompts, self.context[None])


class ConditionalCoOp(CoOp):
    """CoOp with context tokens conditioned on each image."""

    def compute_contexts(self, features: Tensor) -> Tensor:
        """Map features [N, F] to context tokens [N, M, W] in fp32."""
        raise NotImplementedError

    def compute_class_embeddings(self, features: Tensor) -> Tensor:
        return self.text(self.prompts, self.compute_contexts(features))


@META_ARCH_REGISTRY.register()
class CoCoOp(ConditionalCoOp):
    """Offset all context tokens by the same function of the image (Zhou et al., CVPR 2022)."""

    @configurable
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shift = build_bottleneck(self.backbone.width, self.text.token_width)

    def compute_contexts(self, features: Tensor) -> Tensor:
        with disable_autocast(features):
            return self.context + self.shift(features)[:, None]


def build_bottleneck(in_features: int, out_features: int, bias: bool = True) -> nn.Sequential:
    down_projection = nn.Linear(in_features, BOTTLENECK_DIM, bias)
    up_projection = nn.Linear(BOTTLENECK_DIM, out_features, bias)
    return nn.Sequential(down_projection, nn.ReLU(inplace=True), up_projection)
