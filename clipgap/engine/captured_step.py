"""Replaying the forward and backward pass as one CUDA graph, instead of launching each kernel."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard

import torch
from torch import Tensor, nn

WARMUP_STEPS = 2
# A plug-in's module may depend on Python code that runs at every step, so it is never captured.
KNOWN_PACKAGES = {"clipgap", "open_clip", "timm", "torch"}

type Losses = dict[str, Tensor]


class CapturableModel(Protocol):
    def stack_inputs(self, inputs: list[dict[str, Any]]) -> tuple[Tensor, ...]:
        """Return a batch as host tensors of fixed shapes. This runs in a data loader worker."""

    def compute_batch_losses(self, *tensors: Tensor) -> Losses:
        """Return the losses of those tensors, on the device, with no host read or host RNG."""


def is_capturable(model: nn.Module) -> TypeGuard[CapturableModel]:
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    return getattr(model, "is_capturable", False) and packages <= KNOWN_PACKAGES


class _Capture(NamedTuple):
    """A graph, and the tensors that each replay reads and overwrites."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    losses: Losses
    gradients: list[tuple[nn.Parameter, Tensor | None]]


class CapturedStep:
    """Runs `gradient_fn`, which sets the gradients of `model` and returns the detached losses.

    The first WARMUP_STEPS calls run eagerly. They are ordinary steps, and a capture runs no
    kernel, so neither has an extra effect on the model. Gradients must be None before each call.
    """

    def __init__(self, gradient_fn: Callable[..., Losses], model: nn.Module) -> None:
        self._gradient_fn, self._parameters = gradient_fn, list(model.parameters())
        self._stream = torch.cuda.Stream()  # The default stream cannot be captured.
        self._shapes: list[torch.Size] = []
        self._capture: _Capture | None = None
        self._eager_step_count = 0
        # Validation evicts cached tensors whose addresses the graph holds, and needs its memory.
        self._hook = model.register_forward_pre_hook(lambda *_: self._release_graph())

    def __call__(self, tensors: Sequence[Tensor]) -> Losses:
        """Apply `gradient_fn` to device copies of `tensors`, which should be in pinned memory."""
        if (shapes := [x.shape for x in tensors]) != self._shapes:
            self._shapes = shapes
            self._release_graph()
        if self._capture is None:
            inputs = [x.to(self._parameters[0].device, non_blocking=True) for x in tensors]
            if self._eager_step_count < WARMUP_STEPS:
                return self._run_eagerly(inputs)
            self._capture = self._capture_graph(inputs)
        return _replay_graph(self._capture, tensors)

    def close(self) -> None:
        self._hook.remove()
        self._release_graph()

    def _release_graph(self) -> None:
        self._capture, self._eager_step_count = None, 0

    def _run_eagerly(self, inputs: list[Tensor]) -> Losses:
        self._eager_step_count += 1
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            losses = self._gradient_fn(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return losses

    def _capture_graph(self, inputs: list[Tensor]) -> _Capture:
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # Destroying an earlier graph during the capture would invalidate it.
        try:
            # "thread_local" lets the data loader's thread pin memory during the capture.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                losses = self._gradient_fn(*inputs)
        except RuntimeError as error:
            error.add_note("Set RUN.CUDA_GRAPHS False to train without capturing the step.")
            raise
        return _Capture(graph, inputs, losses, [(x, x.grad) for x in self._parameters])


def _replay_graph(capture: _Capture, tensors: Sequence[Tensor]) -> Losses:
    for destination, source in zip(capture.inputs, tensors, strict=True):
        destination.copy_(source, non_blocking=True)
    capture.graph.replay()
    for parameter, gradient in capture.gradients:
        parameter.grad = gradient
    return {name: loss.clone() for name, loss in capture.losses.items()}
