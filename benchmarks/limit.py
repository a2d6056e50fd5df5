"""FLOP counting, and the hardware limit measured as peak convolution throughput."""

import time

import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from clipgap import load_config
from clipgap.precision import DTYPES, choose_precision

# Typical ResNet convolutions: (batch size, channels, feature map size, kernel size).
CONV_SHAPES = [(32, 512, 14, 3), (32, 1024, 14, 1), (4, 256, 56, 3)]


def count_flops(function):
    def count_conv_flops(*shapes, out_shape):
        shapes_4d = [shape for shape in shapes if isinstance(shape, torch.Size) and len(shape) == 4]
        weight_shape = shapes_4d[-1]  # The weight is the last 4D argument.
        return 2 * out_shape.numel() * weight_shape[1:].numel()

    onednn = torch.ops.mkldnn
    fused_formulas = dict.fromkeys(
        (onednn._convolution_pointwise, onednn._convolution_pointwise_), count_conv_flops
    )
    with FlopCounterMode(display=False, custom_mapping=fused_formulas) as counter:
        function()
    return counter.get_total_flops()


def build_convolution_limit_workload(optimized, overrides):
    """Measure the peak FLOP/s over CONV_SHAPES. The workload takes a precision."""
    device = torch.device(load_config("sdgod_day_clear", overrides).MODEL.DEVICE)
    batch_multiplier = 16 if device.type == "cuda" else 1

    def measure_throughput(precision, batch_size, channels, size, kernel_size):
        x, weight = (
            torch.randn(shape, device=device).to(
                DTYPES[precision], memory_format=torch.channels_last
            )
            for shape in (
                (batch_multiplier * batch_size, channels, size, size),
                (channels, channels, kernel_size, kernel_size),
            )
        )
        for repeats in (2, 10):  # The first pass is a warm-up.
            start = time.perf_counter()
            for _ in range(repeats):
                output = F.conv2d(x, weight, padding=kernel_size // 2)
            output[0, 0, 0, 0].item()
        return repeats * 2 * output.numel() * weight[0].numel() / (time.perf_counter() - start)

    return lambda precision: torch.tensor(
        max(
            measure_throughput(choose_precision(precision, device), *shape) for shape in CONV_SHAPES
        )
    )
