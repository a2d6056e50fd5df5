"""Muon (Jordan et al., 2024) for hidden weight matrices, and AdamW for all other parameters."""

import math
from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = [(3.4445, -4.7750, 2.0315)]
UPDATE_RMS = 0.2  # AdamW's typical value, so that both share a learning rate (Liu et al., 2025).
MIN_MATRIX_SIDE = 16
# The cost is quadratic in a matrix's shorter side, so a larger one is split into blocks of rows.
MAX_BLOCK_SIDE = 128


def is_hidden_matrix(parameter: Tensor) -> bool:
    """Return False for vectors, depthwise kernels, output layers and projections to embeddings."""
    if parameter.ndim not in (2, 4) or parameter.shape[1] == 1:
        return False
    row_count, column_count = parameter.flatten(1).shape
    is_embedding = parameter.ndim == 2 and row_count > column_count
    return min(row_count, column_count) >= MIN_MATRIX_SIDE and not is_embedding


class Muon(torch.optim.AdamW):
    """Updates a hidden matrix by its orthogonalized Nesterov momentum, with no host read.

    timm's and PyTorch's optimizers orthogonalize in bf16, which many CPUs can only emulate.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in filter(is_hidden_matrix, group["params"]):
                if parameter.grad is not None:
                    update = self._compute_update(parameter, parameter.grad)
                    parameter.sub_(
                        group["lr"] * update.add_(parameter, alpha=group["weight_decay"])
                    )
                    parameter.grad = None  # AdamW then skips it.
        return super().step(closure)

    def _compute_update(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        # `GradScaler` leaves unscaling and overflows to a fused optimizer.
        if (scale := getattr(self, "grad_scale", None)) is not None:
            gradient = gradient / scale
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            gradient = gradient.where(found_inf == 0, 0)
        state = self.state[parameter]
        if not state:  # AdamW requires a step count when it loads a state.
            state |= {"momentum": torch.zeros_like(parameter), "step": torch.zeros(())}
        matrix = gradient.lerp(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM).flatten(1)
        blocks = matrix.chunk(math.ceil(min(matrix.shape) / MAX_BLOCK_SIDE))
        return torch.cat(list(map(_orthogonalize, blocks))).reshape(parameter.shape)


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Return `matrix` with nearly equal singular values, and an RMS of about UPDATE_RMS."""
    orthogonal = zeropower_via_newtonschulz(
        matrix, NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ_COEFFICIENTS, dtype=torch.float32
    )
    return orthogonal * (UPDATE_RMS * max(matrix.shape) ** 0.5)
