"""An exponential moving average (EMA) of a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.engine import HookBase
from torch import Tensor

WARMUP_STEPS = 10  # Limits the average's horizon to about a tenth of the steps taken.


@dataclass(frozen=True)
class ModelEMA:
    """The update rule. With warm-up, the decay is at most `step / (step + warmup_steps)`."""

    decay: float
    warmup_steps: int = 0

    @torch.no_grad()
    def update(self, averages: list[Tensor], weights: list[Tensor], step: int = 0) -> None:
        """Move each of `averages` toward its counterpart in `weights`, in place."""
        max_decay = step / (step + self.warmup_steps) if self.warmup_steps else 1
        torch._foreach_lerp_(averages, weights, 1 - min(self.decay, max_decay))


class EMAHook(HookBase):
    """Averages trainable parameters and buffers, and loads the average after the last step."""

    def __init__(self, decay: float) -> None:
        self.ema = ModelEMA(decay, WARMUP_STEPS)
        self.averages: list[Tensor] = []

    def before_train(self) -> None:
        model = self.trainer.model
        tensors = [p for p in model.parameters() if p.requires_grad] + list(model.buffers())
        self._weights = [x.detach() for x in tensors if x.is_floating_point()]
        initial = self.averages or self._weights
        self.averages = [x.to(self.trainer.device, copy=True) for x in initial]

    def after_step(self) -> None:
        self.ema.update(self.averages, self._weights, self.trainer.iter)
        if self.trainer.iter + 1 == self.trainer.max_iter:
            torch._foreach_copy_(self._weights, self.averages)

    @contextmanager
    def swap_in(self) -> Iterator[None]:
        """Replace the model's weights with their averages for the duration of the block."""
        backup = [x.clone() for x in self._weights]
        torch._foreach_copy_(self._weights, self.averages)
        try:
            yield
        finally:
            torch._foreach_copy_(self._weights, backup)

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self.averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.averages = state["averages"]
