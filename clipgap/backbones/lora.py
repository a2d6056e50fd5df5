"""LoRA (Hu et al., ICLR 2022)."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.clip.blocks import Block, CastOnceLinear
from clipgap.precision import DerivedWeights, get_compute_dtype


class LowRankLinear(CastOnceLinear):
    """A frozen linear layer plus a trainable low-rank update that is initialized to zero."""

    def __init__(self, source: CastOnceLinear, rank: int) -> None:
        super().__init__(source.weight, source.bias)
        out_features, in_features = self.weight.shape
        self.down = nn.Linear(in_features, rank, bias=False)
        self.up = nn.Linear(rank, out_features, bias=False)
        nn.init.zeros_(self.up.weight)
        self._merged_cache = DerivedWeights()

    def train(self, mode: bool = True) -> Self:
        self._merged_cache = DerivedWeights()  # An optimizer may have updated the source weights.
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        """Map [..., in_features] to [..., out_features]."""
        dtype = get_compute_dtype(x)
        if not (self.training or torch.is_grad_enabled()):
            return F.linear(
                x.to(dtype), *self._merged_cache.get(self._merge_weights, self.parameters(), dtype)
            )
        rows = x.flatten(0, -2).to(dtype)
        result = super().forward(rows).addmm_(self.down(rows), self.up.weight.T.to(dtype))
        return result.unflatten(0, x.shape[:-1])

    def _merge_weights(self) -> tuple[Tensor, Tensor]:
        return self.weight + self.up.weight @ self.down.weight, self.bias


def add_lora(block: Block, rank: int) -> None:
    """Freeze `block` and add trainable updates of rank `rank` to its four linear layers."""
    block.requires_grad_(False)
    for name, layer in list(block.named_children()):
        if isinstance(layer, CastOnceLinear):
            block.add_module(name, LowRankLinear(layer, rank))
