"""The transformer block shared by CLIP's text encoder and all ViTs.

B: sequences. T: tokens. W: width.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.precision import DerivedWeights, can_use_onednn, disable_autocast, get_compute_dtype
from clipgap.tracing import is_building_graph

QUICK_GELU_SCALE = 1.702
_POINTWISE_CONV_ARGS = [0, 0], [1, 1], [1, 1], 1  # Padding, stride, dilation and groups.


class _FrozenLinearFunction(torch.autograd.Function):
    """Differentiates `CastOnceLinear.convolve` with respect to its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: CastOnceLinear) -> Tensor:
        ctx.layer = layer
        return layer.convolve(x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.convolve(grad_output, transposed=True), None


class CastOnceLinear(nn.Module):
    """A linear layer that caches its frozen weights in the compute dtype.

    Autocast would cast them on every call, which costs more than the matmul for a few tokens.
    """

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self._cast_cache, self._packed_cache = DerivedWeights(), DerivedWeights()
        self._transposed_cache = DerivedWeights()

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.requires_grad:
            return F.linear(x, self.weight, self.bias)
        dtype = get_compute_dtype(x)
        parameters = self.weight, self.bias
        if dtype == torch.float32 and can_use_onednn(dtype, x.detach()):
            rows = x.to(dtype).reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
            output = _FrozenLinearFunction.apply(rows, self)
            return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
        if can_use_onednn(dtype, x):
            # oneDNN's packed layout is 10% faster in bf16.
            onednn = torch.ops.mkldnn

            def pack_weights() -> tuple[Tensor, Tensor]:
                return onednn._reorder_linear_weight(parameters[0].to(dtype), None), parameters[1]

            packed = self._packed_cache.get(pack_weights, parameters, dtype)
            return onednn._linear_pointwise(x.to(dtype), *packed, "none", [], "")
        return F.linear(x.to(dtype), *self._cast_cache.get(lambda: parameters, parameters, dtype))

    def convolve(self, x: Tensor, transposed: bool = False) -> Tensor:
        """Apply the layer, or its transposed weight, to fp32 rows [1, C, rows, 1] on CPU.

        oneDNN's 1×1 convolution is faster on AMD CPUs than both its linear operator and MKL.
        """
        onednn, x = torch.ops.mkldnn, x.detach().contiguous(memory_format=torch.channels_last)

        def pack_weight() -> tuple[Tensor]:
            weight = (self.weight.T if transposed else self.weight).float()[:, :, None, None]
            return (onednn._reorder_convolution_weight(weight, *_POINTWISE_CONV_ARGS, x.shape),)

        cache = self._transposed_cache if transposed else self._packed_cache
        # The best layout depends on the row count, and oneDNN is slow to convert between layouts.
        (weight,) = cache.get(pack_weight, (self.weight,), x.dtype, extra_key=x.shape)
        bias = None if transposed else self.bias
        return onednn._convolution_pointwise(x, weight, bias, *_POINTWISE_CONV_ARGS, "none", [], "")


def apply_quick_gelu(x: Tensor) -> Tensor:
    return x * (QUICK_GELU_SCALE * x).sigmoid_()


class Block(nn.Module):
    """A pre-norm residual block: self-attention, then an MLP."""

    def __init__(
        self,
        num_heads: int,
        norms: Sequence[nn.Module],
        linears: Sequence[CastOnceLinear],
        activation: Callable[[Tensor], Tensor],
        gains: Sequence[nn.Parameter | None] = (None, None),
    ) -> None:
        """`gains` [W] scale the two residual branches (DINOv2's LayerScale)."""
        super().__init__()
        self.num_heads, self.activation = num_heads, activation
        self.ln_1, self.ln_2 = norms
        self.qkv, self.merge, self.widen, self.narrow = linears
        self.gain_1, self.gain_2 = gains

    @classmethod
    def from_open_clip(cls, source: Any) -> Self:
        """Convert a `ResidualAttentionBlock` with QuickGELU, sharing its parameters."""
        attn, mlp = source.attn, source.mlp
        qkv = CastOnceLinear(attn.in_proj_weight, attn.in_proj_bias)
        other_linears = _convert_linears(attn.out_proj, mlp.c_fc, mlp.c_proj)
        return cls(
            attn.num_heads, (source.ln_1, source.ln_2), [qkv, *other_linears], apply_quick_gelu
        )

    @classmethod
    def from_timm(cls, source: Any) -> Self:
        """Convert a DINOv2 block, sharing its parameters."""
        linears = _convert_linears(
            source.attn.qkv, source.attn.proj, source.mlp.fc1, source.mlp.fc2
        )
        norms, gains = (source.norm1, source.norm2), (source.ls1.gamma, source.ls2.gamma)
        return cls(source.attn.num_heads, norms, linears, F.gelu, gains)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        output_indices: Tensor | None = None,
        attention_fn: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Map [B, T, W] to [B, T, W], or to only the tokens at `output_indices`, all in fp32.

        `mask` [T, T] is True where a query (row) may attend to a key (column); the default is full
        attention. `attention_fn` replaces masked attention, and maps queries, keys and values
        [B, T, heads, W / heads] to the same shape.
        """
        query, key, value = self.qkv(self.ln_1(x)).unflatten(2, (3, self.num_heads, -1)).unbind(2)
        if output_indices is not None:
            x, query = x[:, output_indices], query[:, output_indices]
            mask = None if mask is None else mask[output_indices]
        attention_fn = attention_fn or partial(compute_attention, mask=mask)
        attended = attention_fn(query, key, value).flatten(2)
        x = _add_residual(x, self.merge(attended), self.gain_1)
        return _add_residual(x, self.narrow(self.activation(self.widen(self.ln_2(x)))), self.gain_2)


def _convert_linears(*layers: Any) -> list[CastOnceLinear]:
    return [CastOnceLinear(layer.weight, layer.bias) for layer in layers]


def _add_residual(x: Tensor, branch: Tensor, gain: Tensor | None) -> Tensor:
    return x + branch if gain is None else x.addcmul(branch, gain)


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Attend over inputs [B, T, heads, D] and return the shape of `query`.

    `mask` is as in `Block.forward`.
    """
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    # On CPU, the fused bf16 kernel is 2× slower than two matmuls, and 3× slower in backward.
    # In an exported graph, the fused operator would scale the keys too.
    if mask is None and (is_building_graph() or (query.is_cpu and query.dtype == torch.bfloat16)):
        scores = (query * int(query.shape[3]) ** -0.5) @ key.contiguous().mT
        return (scores.softmax(dim=3) @ value).transpose(1, 2)
    if not (query.is_cpu and query.requires_grad and query.itemsize == 2):
        return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)
    with disable_autocast(query):
        query, key, value = query.float(), key.float(), value.float()
        return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)
