"""Style token learning (Cho et al., ICCV 2023).

K: styles. N: classes. W: token width. E: embedding width. Embeddings have unit norm.
"""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.clip.prompts import CLASS_PLACEHOLDER, Prompts, Tokens, create_learned_tokens, tokenize
from clipgap.clip.text import TOKEN_EMBEDDING_STD, TextEncoder, build_text_encoder
from clipgap.precision import disable_autocast
from clipgap.styles.config import STYLE_PLACEHOLDER, get_style_templates


def compute_diversity_loss(style: Tensor, previous_styles: Tensor) -> Tensor:
    """Return the mean absolute cosine of `style` [E] to `previous_styles` [i, E], or 0 if i = 0."""
    return (previous_styles @ style).abs().sum() / max(1, len(previous_styles))


def compute_content_loss(styled_embeddings: Tensor, class_embeddings: Tensor) -> Tensor:
    """Return the cross-entropy of matching styled classes [N, E] to unstyled classes [N, E]."""
    return F.cross_entropy(
        styled_embeddings @ class_embeddings.T,
        torch.arange(len(class_embeddings), device=class_embeddings.device),
    )


def build_style_prompt(template: str, name: str) -> Tokens:
    prefix, *segments = (
        tokenize(t.replace(CLASS_PLACEHOLDER, name)) for t in template.split(STYLE_PLACEHOLDER)
    )
    return prefix + [token for segment in segments for token in create_learned_tokens(1) + segment]


class StyleLearner(nn.Module):
    """Learn one style at a time in the parameter `word`. The input is that style's index."""

    styles: Tensor  # [K, W]: the finished styles, then the initial values of the rest.
    finished: Tensor  # [K, E]: the embeddings of the finished styles, without a class name.
    plain: Tensor  # [N, E]: the embeddings of the class names, without a style.

    @configurable
    def __init__(
        self,
        *,
        text: TextEncoder,
        classes: Sequence[str],
        templates: Sequence[str],
        count: int,
        diversity_weight: float = 1.0,
        content_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.text = text
        self.diversity_weight, self.content_weight = diversity_weight, content_weight
        self.prompts = nn.ModuleList(
            Prompts([build_style_prompt(template, name) for name in ("", *classes)])
            for template in templates[:count]
        )
        self.register_buffer("styles", TOKEN_EMBEDDING_STD * torch.randn(count, text.token_width))
        self.register_buffer("finished", torch.zeros(count, text.embedding_width))
        self.register_buffer("plain", text.embed(classes), persistent=False)
        self.word = nn.Parameter(self.styles[0].clone())

    @classmethod
    def from_config(cls, cfg: CfgNode, classes: Sequence[str]) -> dict[str, Any]:
        return {
            "text": build_text_encoder(cfg.MODEL.CLIP),
            "classes": classes,
            "templates": get_style_templates(cfg),
            "count": cfg.PROMPTSTYLER.STYLES,
            "diversity_weight": cfg.PROMPTSTYLER.DIVERSITY_WEIGHT,
            "content_weight": cfg.PROMPTSTYLER.CONTENT_WEIGHT,
        }

    def forward(self, style_index: int) -> dict[str, Tensor]:
        embeddings = self._encode(style_index, self.word)
        with disable_autocast(embeddings):
            diversity = compute_diversity_loss(embeddings[0], self.finished[:style_index])
            content = compute_content_loss(embeddings[1:], self.plain)
        return {
            "loss_diversity": self.diversity_weight * diversity,
            "loss_content": self.content_weight * content,
        }

    @torch.no_grad()
    def finish_style(self, style_index: int) -> None:
        """Store `word` as style `style_index`, and reinitialize it for the next style."""
        self.styles[style_index] = self.word
        self.finished[style_index] = self._encode(style_index, self.word)[0]
        self.word.copy_(self.styles[(style_index + 1) % len(self.styles)])

    @torch.no_grad()
    def compute_features(self) -> Tensor:
        """Return the embedding of each class in each style: [K, N, E]."""
        return torch.stack([self._encode(i, style)[1:] for i, style in enumerate(self.styles)])

    def _encode(self, style_index: int, style_token: Tensor) -> Tensor:
        """Return [1 + N, E]: the embedding of the style alone, then with each class."""
        return self.text(self.prompts[style_index % len(self.prompts)], style_token[None, None])[0]
