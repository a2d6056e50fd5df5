"""ResNet layers in channels-last format, with BatchNorm folded into convolutions where possible."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.backbones.convolution import convolve
from clipgap.precision import DerivedWeights, can_use_onednn, get_compute_dtype


class ConvNorm(nn.Module):
    """A convolution followed by BatchNorm.

    When BatchNorm uses running statistics, it is folded into the convolution. `project` applies the
    linear part and `normalize` the remainder, so callers can insert a linear operation between
    them.
    """

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.conv, self.norm = conv, norm
        conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
        self.is_norm_frozen = False
        self._folded_cache, self._packed_cache = DerivedWeights(), DerivedWeights()

    def freeze_norm(self) -> None:
        """Freeze BatchNorm's statistics and affine parameters, also in training mode."""
        self.is_norm_frozen = True
        self.norm.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.norm.train(mode and not self.is_norm_frozen)
        self._folded_cache, self._packed_cache = DerivedWeights(), DerivedWeights()
        return self

    def forward(self, x: Tensor) -> Tensor:
        if not self.norm.training:
            return self._convolve(x, *self._get_folded_weights(get_compute_dtype(x)))
        if self.conv.out_channels <= self.conv.in_channels:
            return self.norm(self.project(x))
        # A convolution that increases the channel count is cheap to recompute, and its output is
        # the largest tensor in the block.
        weight = self.conv.weight.to(get_compute_dtype(x))
        return self.normalize(lambda: self._convolve(x, weight, None))

    def apply_with_relu(
        self, x: Tensor, identity: Tensor | None = None, inplace: bool = False
    ) -> Tensor:
        """Return `relu(self(x) + identity)`. `identity` may be overwritten if `inplace`."""
        dtype = get_compute_dtype(x)
        inputs = (x, self.conv.weight, x if identity is None else identity)
        is_unfused = self.norm.training or self._forward_hooks or not can_use_onednn(dtype, *inputs)
        if is_unfused or (identity is not None and not (inplace and identity.dtype == dtype)):
            return (self(x) if identity is None else self(x).add_(identity)).relu_()
        # Fused kernel: one pass over the output, with weights cached in oneDNN's packed layout.
        x, folded = x.to(dtype), self._get_folded_weights(dtype)
        conv, onednn = self.conv, torch.ops.mkldnn
        conv_args = [conv.kernel_size[0] // 2 * conv.dilation[0]] * 2, conv.stride, conv.dilation, 1

        def pack_weights() -> tuple[Tensor, Tensor]:
            return onednn._reorder_convolution_weight(folded[0], *conv_args, x.shape), folded[1]

        is_trainable = self.training and conv.weight.requires_grad
        weights = self._packed_cache.get(
            pack_weights, self._get_source_tensors(), dtype, is_trainable, extra_key=x.shape
        )
        if identity is None:
            return onednn._convolution_pointwise(x, *weights, *conv_args, "relu", [], "")
        identity = identity.contiguous(memory_format=torch.channels_last)
        return onednn._convolution_pointwise_.binary(
            identity, x, *weights, *conv_args, "add", 1.0, "relu", [], ""
        )

    def project(self, x: Tensor) -> Tensor:
        dtype = get_compute_dtype(x)
        weight = (
            self.conv.weight.to(dtype) if self.norm.training else self._get_folded_weights(dtype)[0]
        )
        return self._convolve(x, weight, None)

    def normalize(self, project_fn: Callable[[], Tensor], inplace: bool = False) -> Tensor:
        """Apply the rest of the layer to the output of `project`, returned by `project_fn`.

        `project_fn` may be called again in the backward pass, to avoid storing its result. That
        result may be overwritten if `inplace`.
        """
        if self.norm.training:
            return _apply_with_input_recomputation(self.norm, project_fn)
        projected = project_fn()
        shift = self._compute_scale_and_shift()[1].to(projected.dtype)[:, None, None]
        return (
            projected.add_(shift) if inplace and not torch.is_grad_enabled() else projected + shift
        )

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return convolve(
            x.to(weight.dtype), weight, bias, self.conv.stride[0], self.conv.dilation[0]
        )

    def _compute_scale_and_shift(self) -> tuple[Tensor, Tensor]:
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return scale, norm.bias - norm.running_mean * scale

    def _get_source_tensors(self) -> list[Tensor]:
        norm = self.norm
        sources = (self.conv.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var)
        return [x for x in sources if x is not None]

    def _get_folded_weights(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        is_trainable = self.conv.weight.requires_grad and (self.training or torch.is_grad_enabled())
        return self._folded_cache.get(
            self._fold_norm, self._get_source_tensors(), dtype, is_trainable
        )

    def _fold_norm(self) -> tuple[Tensor, Tensor]:
        scale, shift = self._compute_scale_and_shift()
        return self.conv.weight * scale[:, None, None, None], shift


def _apply_with_input_recomputation(layer: nn.Module, input_fn: Callable[[], Tensor]) -> Tensor:
    """Return `layer(input_fn())`, recomputing the input in the backward pass to save memory."""
    x = input_fn()
    address = x.data_ptr()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: None if saved.data_ptr() == address else saved.detach(),
        lambda packed: input_fn() if packed is None else packed,
    ):
        return layer(x)


class Bottleneck(nn.Module):
    """A bottleneck residual block. CLIP downsamples by average pooling, ImageNet by striding."""

    def __init__(
        self, convs: list[ConvNorm], shortcut: ConvNorm | None, stride: int, use_avg_pool: bool
    ) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3 = convs
        self.shortcut = shortcut
        self.stride = stride
        self.averages = use_avg_pool
        if shortcut is not None:
            shortcut.conv.stride = (1, 1)  # `shrink` applies the stride instead.

    def downsample(self, x: Tensor) -> Tensor:
        """Downsample [N, C, H, W] as the shortcut does before its convolution."""
        if self.stride == 1:
            return x
        if self.averages:
            return F.avg_pool2d(x, self.stride)
        return x[:, :, :: self.stride, :: self.stride]

    def forward(self, x: Tensor, inplace: bool = False) -> Tensor:
        """Apply the block to `x` [N, C, H, W], which may be overwritten if `inplace`."""
        identity = x if self.shortcut is None else self.shortcut(self.downsample(x))
        return self.apply_tail(
            self.conv1.apply_with_relu(x), identity, inplace or identity is not x
        )

    def apply_tail(self, main: Tensor, identity: Tensor, inplace: bool) -> Tensor:
        """Apply the rest of the block to the outputs of `conv1`'s ReLU and of the shortcut."""
        main = self.conv2.apply_with_relu(main)
        if self.averages:
            main = self.downsample(main)
        return self.conv3.apply_with_relu(main, identity, inplace)


class BasicBlock(nn.Module):
    """The two-layer residual block of ResNet-18 and ResNet-34."""

    def __init__(self, convs: list[ConvNorm], shortcut: ConvNorm | None) -> None:
        super().__init__()
        self.conv1, self.conv2 = convs
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        identity = x if self.shortcut is None else self.shortcut(x)
        return self.conv2.apply_with_relu(
            self.conv1.apply_with_relu(x), identity, identity is not x
        )


class LastStage(nn.Sequential):
    """A ResNet's last stage, whose two initial 1×1 convolutions can be applied separately.

    They are linear and pointwise, so they commute with RoIAlign and distribute over a sum. Callers
    apply them once per feature map instead of once per use of it. Only a stage of bottleneck blocks
    can be split this way.
    """

    @property
    def first_block(self) -> Bottleneck:
        block = self[0]
        assert isinstance(block, Bottleneck)
        return block

    def project(self, main: Tensor, shortcut: Tensor) -> tuple[Tensor, Tensor]:
        """Apply each branch's first convolution to its input [N, C, H, W], of any spatial size."""
        assert self.first_block.shortcut is not None
        return self.first_block.conv1.project(main), self.first_block.shortcut.project(shortcut)

    def complete(
        self, main: Callable[[], Tensor], shortcut: Callable[[], Tensor], inplace: bool = False
    ) -> Tensor:
        """Apply the rest of the stage and return [N, 2C, S, S].

        `main` and `shortcut` return the projections [N, C/2, 2S, 2S] and [N, 2C, S, S], which may
        be overwritten if `inplace`.
        """
        first_block = self.first_block
        assert first_block.shortcut is not None
        x = first_block.apply_tail(
            first_block.conv1.normalize(main, inplace).relu_(),
            first_block.shortcut.normalize(shortcut, inplace),
            True,
        )
        for block in list(self)[1:]:
            x = block(x, inplace=True)
        return x


def get_out_channels(stage: nn.Module) -> int:
    return [layer.out_channels for layer in stage.modules() if isinstance(layer, nn.Conv2d)][-1]


def freeze_norms(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, ConvNorm):
            layer.freeze_norm()
