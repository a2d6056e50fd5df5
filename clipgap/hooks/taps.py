"""APPLeNet's multi-scale content features."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from clipgap.hooks.attach import BackboneHook, get_position_axes


class FeatureTaps(BackboneHook):
    """Record the spatial mean of each hooked submodule's output, without modifying it."""

    def __init__(self, places: Sequence[str]) -> None:
        super().__init__(places)
        self._means: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(get_position_axes(x), dtype=torch.float32)
        self._means.append(F.layer_norm(mean, [int(mean.shape[1])]))
        return x

    def collect(self) -> Tensor:
        """Return the last forward pass's layer-normalized means, concatenated: [N, sum of C]."""
        means, self._means = self._means[-len(self.places) :], []
        return torch.cat(means, dim=1)
