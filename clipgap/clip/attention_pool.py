"""CLIP's attention pooling, computed without projecting every token.

N: feature maps. C: channels. T: tokens (the mean, then each position). E: embedding width.
"""

import math
from functools import cache
from typing import Any

import torch
from open_clip.modified_resnet import AttentionPool2d
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from clipgap.precision import DerivedWeights, disable_autocast, get_compute_dtype

CPU_CHUNK_NUMEL = 64 * 2048 * 7 * 7


def compute_spatial_mean(x: Tensor) -> Tensor:
    """Average [N, C, H, W] to [N, C]. Unlike `mean`, pooling makes no fp32 copy of bf16 input."""
    return F.avg_pool2d(x, [int(side) for side in x.shape[-2:]]).flatten(1)


def _transpose_contiguous(x: Tensor) -> Tensor:
    return x.transpose(0, 1).contiguous()


class _MatmulTransposed(torch.autograd.Function):
    """Compute `a @ b.mT`. Autograd's default gradient for `b` is transposed, and slow to use."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return a @ b.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        a, b = ctx.saved_tensors
        return gradient @ b, gradient.mT @ a if ctx.needs_input_grad[1] else None


class AttentionPool(nn.Module):
    """open_clip's `AttentionPool2d`, sharing its parameters, with 1/20 of the FLOPs.

    Only the mean token is a query. The query is therefore multiplied into the key weights, and the
    value weights are applied after the weighted sum of the tokens.
    """

    def __init__(self, source: AttentionPool2d) -> None:
        super().__init__()
        self.num_heads = source.num_heads
        self.positional_embedding = source.positional_embedding
        self.q_proj, self.v_proj, self.c_proj = source.q_proj, source.v_proj, source.c_proj
        # The key bias adds a constant to every token's score, which the softmax cancels.
        self.key_weight = source.k_proj.weight
        self._cast_cache = DerivedWeights()

    def forward(self, x: Tensor) -> Tensor:
        """Map [N, C, H, W] to [N, E], resampling position embeddings if the grid is not CLIP's."""
        return self.pool_with_mean(x)[0]

    def pool_with_mean(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embeddings [N, E] and the intermediate `compute_spatial_mean(x)` [N, C]."""
        features = x.permute(0, 2, 3, 1)  # Keeps the chunks' concatenated gradient channels last.
        if not (x.is_cpu and x.requires_grad and x.numel() > CPU_CHUNK_NUMEL):
            return self._attend(features)
        # The temporaries are several times the size of the input. On CPU, allocating them costs
        # more than recomputing them in chunks.
        chunks = features.split(max(1, CPU_CHUNK_NUMEL // x[0].numel()))
        results = [checkpoint(self._attend, chunk, use_reentrant=False) for chunk in chunks]
        embeddings, means = map(torch.cat, zip(*results, strict=True))
        return embeddings, means

    def _attend(self, features: Tensor) -> tuple[Tensor, Tensor]:
        x = features.permute(0, 3, 1, 2)
        mean = compute_spatial_mean(x)
        batch_size, channels, height, width = x.shape
        head_dim = channels // self.num_heads
        dtype = get_compute_dtype(x)
        positions = self._get_positions(int(height), int(width)).to(dtype)
        tokens = (
            torch.cat([mean[:, None], features.flatten(1, 2)], dim=1).to(dtype).add_(positions)
        )  # [N, T, C]
        source_weights = self.key_weight, self.v_proj.weight
        is_trainable = self.key_weight.requires_grad and (self.training or torch.is_grad_enabled())
        weights = self._cast_cache.get(lambda: source_weights, source_weights, dtype, is_trainable)
        key_weights, value_weights = (
            weight.view(self.num_heads, head_dim, channels) for weight in weights
        )

        query = self.q_proj(mean + positions[0]) * head_dim**-0.5
        query = query.view(batch_size, self.num_heads, head_dim).transpose(0, 1)
        projected_query = _transpose_contiguous(query @ key_weights)  # [N, heads, C]
        # [N, heads, T]
        attention = _MatmulTransposed.apply(projected_query, tokens).softmax(dim=-1)
        weighted_sums = _transpose_contiguous(attention @ tokens)
        pooled = _MatmulTransposed.apply(weighted_sums, value_weights)  # [heads, N, C / heads]
        return self.c_proj(_transpose_contiguous(pooled).flatten(1) + self.v_proj.bias), mean

    def _get_positions(self, height: int, width: int) -> Tensor:
        mean_position = self.positional_embedding[:1]
        spatial_positions = self.positional_embedding[1:]
        side = math.isqrt(len(spatial_positions))
        if (height, width) == (side, side):
            return self.positional_embedding
        with disable_autocast(spatial_positions):
            matrix = _build_pooling_matrix(side, height, width, spatial_positions.device)
            pooled_positions = matrix.to(spatial_positions.dtype) @ spatial_positions
            return torch.cat([mean_position, pooled_positions])


@cache
@torch.inference_mode(False)
def _build_pooling_matrix(side: int, height: int, width: int, device: torch.device) -> Tensor:
    """Return adaptive average pooling as a matrix [height × width, side²]; ONNX has no such op."""
    basis = torch.eye(side * side, device=device).view(-1, side, side)
    return F.adaptive_avg_pool2d(basis, (height, width)).flatten(1).T
