"""Convolution with a faster weight gradient for bf16 on CPU.

oneDNN's weight gradient kernel reaches only 1/6 to 2/3 of its matmul throughput when the kernel is
1×1 or dilated, or the feature map is small, as for a RoI.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

SMALL_MAP_SIZE = 4  # Side length, in feature map cells.


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, dilation: int) -> Tensor:
    """Apply `conv2d` to [N, C, H, W], with "same" padding for an odd, square kernel."""
    kernel_size = weight.shape[-1]
    needs_weight_gradient = weight.requires_grad and torch.is_grad_enabled()
    is_matmul_faster = (
        stride == 1
        and (kernel_size == 1 or dilation > 1 or x.shape[-1] <= SMALL_MAP_SIZE)
        and x.shape[0] > 0
    )
    if needs_weight_gradient and is_matmul_faster and x.is_cpu and x.dtype == torch.bfloat16:
        return MatmulGradientConv.apply(x, weight, bias, dilation)
    return F.conv2d(x, weight, bias, stride, kernel_size // 2 * dilation, dilation)


class MatmulGradientConv(torch.autograd.Function):
    """A stride-1 convolution whose weight gradient takes one matmul per kernel position."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.dilation = dilation
        return F.conv2d(x, weight, bias, 1, weight.shape[-1] // 2 * dilation, dilation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        needs_x_gradient, _, needs_bias_gradient, _ = ctx.needs_input_grad
        kernel_size, dilation = weight.shape[-1], ctx.dilation
        padding, (height, width) = kernel_size // 2 * dilation, x.shape[2:]
        x_gradient = None
        if needs_x_gradient:
            x_gradient = torch.ops.aten.convolution_backward(
                gradient, x, weight, None, [1, 1], [padding, padding], [dilation] * 2, False,
                [0, 0], 1, [True, False, False],
            )[0]  # fmt: skip

        output_gradient = gradient.permute(0, 2, 3, 1).flatten(0, 2)  # [N × H × W, C']
        inputs = x.permute(0, 2, 3, 1)
        if padding:
            inputs = F.pad(inputs, (0, 0, padding, padding, padding, padding))
        position_gradients = [
            output_gradient.T @ inputs[:, row : row + height, column : column + width].flatten(0, 2)
            for row, column in itertools.product(range(0, 2 * padding + 1, dilation), repeat=2)
        ]
        weight_gradient = torch.stack(position_gradients, dim=1)
        weight_gradient = weight_gradient.unflatten(1, (kernel_size, kernel_size))
        return (
            x_gradient,
            weight_gradient.permute(0, 3, 1, 2),
            output_gradient.sum(0) if needs_bias_gradient else None,
            None,
        )
