"""Classification by cosine similarity to class prompt embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.clip.text import LOGIT_SCALE


class TextClassifier(nn.Module):
    """Logits are 100 × the cosine similarity to each class embedding, and 0 for the background."""

    embeddings: Tensor
    offsets: Tensor | None  # Added to the class logits.

    def __init__(self, num_classes: int, embed_dim: int, offsets: Sequence[float] = ()) -> None:
        super().__init__()
        self.register_buffer("embeddings", F.normalize(torch.randn(num_classes, embed_dim), dim=1))
        self.register_buffer("offsets", torch.tensor(offsets) if offsets else None, False)

    def forward(self, x: Tensor) -> Tensor:
        """Map embeddings [R, E] to logits [R, num_classes + 1], with the background last."""
        logits = LOGIT_SCALE * F.normalize(x, dim=1) @ self.embeddings.T
        return F.pad(logits if self.offsets is None else logits + self.offsets, (0, 1))
