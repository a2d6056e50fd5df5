"""Selection of the compute dtype, and caching of weights in that dtype."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(setting: str, device: torch.device, prefers_bf16: bool = False) -> str:
    """Resolve "auto" to the fastest format that is accurate enough on `device`.

    `prefers_bf16` is for training a model that is accurate in bf16, which needs no loss scaling.
    """
    if setting != "auto":
        return setting
    if device.type == "cuda":
        if prefers_bf16 and torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp16"  # As fast as bf16 on CUDA, with a third of its error in CLIP.
    return "bf16" if device.type == "cpu" and has_native_bf16() else "fp32"


def has_native_bf16() -> bool:
    """Return True if the CPU has bf16 instructions. Emulated bf16 is far slower than fp32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def can_use_onednn(dtype: torch.dtype, *tensors: Tensor) -> bool:
    """Return True if oneDNN's operators apply. They support neither autograd nor export."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        return False
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if needs_gradient or not tensors[0].is_cpu or not tensors[0].numel():
        return False
    has_kernels = dtype == torch.float32 or (dtype == torch.bfloat16 and has_native_bf16())
    return has_kernels and torch.backends.mkldnn.is_available()


def autocast(setting: str, device: torch.device) -> torch.autocast:
    """Return the context manager that runs a model at the configured precision."""
    precision = choose_precision(setting, device)
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype that a convolution of `x` would use under the current autocast state."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def disable_autocast(x: Tensor) -> torch.autocast:
    """Disable autocast on the device of `x`. Inputs still need `.float()`."""
    return torch.autocast(x.device.type, enabled=False)


def disable_bf16(x: Tensor) -> torch.autocast:
    """Disable bf16 autocast, but keep fp16, which has three more mantissa bits."""
    return autocast("fp16" if get_compute_dtype(x) == torch.float16 else "fp32", x.device)


class DerivedWeights:
    """A cache of weights derived from source tensors, in one dtype, valid until a source changes.

    Fused optimizers do not increment tensor version counters, so the caller must pass
    `is_trainable` while the sources are being trained.
    """

    def __init__(self) -> None:
        self._key: object = None
        self._weights: tuple[Tensor, ...] = ()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return DerivedWeights, ()  # Copies start empty: packed weights cannot be copied.

    def get(
        self,
        compute_fn: Callable[[], tuple[Tensor, ...]],
        sources: Iterable[Tensor],
        dtype: torch.dtype,
        is_trainable: bool = False,
        extra_key: object = None,
    ) -> tuple[Tensor, ...]:
        """Return the cached weights, or `compute_fn()` cast to `dtype` on a cache miss.

        `extra_key` is any other value that the weights depend on.
        """
        if torch.compiler.is_exporting():  # The sources have no data. Export folds the constants.
            return tuple(x.to(dtype) for x in compute_fn())
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            is_trainable = True  # A CUDA graph would keep the address of a replaced entry.
        state = [(source.data_ptr(), source._version) for source in sources]
        key = None if is_trainable else (dtype, torch.is_inference_mode_enabled(), state, extra_key)
        if key is not None and key == self._key:
            return self._weights
        weights = tuple(x.to(dtype) for x in compute_fn())
        self._key, self._weights = key, () if is_trainable else weights
        return weights
