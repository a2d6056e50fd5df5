"""The training loop shared by all stages and methods."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.engine import HookBase, TrainerBase, create_ddp_model
from detectron2.utils import comm
from torch import nn

from clipgap.data.loader import Batches, iterate_stacked_steps
from clipgap.engine.allocator import release_freed_memory, set_memory_retention
from clipgap.engine.captured_step import CapturedStep, Losses, is_capturable
from clipgap.precision import autocast, choose_precision

logger = logging.getLogger(__name__)
SLOW_FORWARD_SECONDS = 1.0


@dataclass
class Training:
    """The components of a training run. `model` maps a batch to a dict of losses."""

    model: nn.Module
    batches: Batches
    optimizer: torch.optim.Optimizer
    steps: int
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None
    max_grad_norm: float = 0.0
    hooks: Sequence[HookBase] = field(default_factory=list)
    pretrained: Sequence[nn.Parameter] = ()  # As passed to `build_optimizer`.


def seed_torch(*entropy: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


class Trainer(TrainerBase):
    """A mixed-precision trainer, single-process or distributed.

    Random number generators are seeded from the seed and the iteration number. A checkpoint
    therefore needs only that number to restore the generators and the data loader's position.
    """

    def __init__(
        self, training: Training, precision: str, seed: int, use_cuda_graphs: bool = True
    ) -> None:
        super().__init__()
        self.training, self.seed, self.use_cuda_graphs = training, seed, use_cuda_graphs
        self.model = training.model.train()
        self.device = next(self.model.parameters()).device
        self.skipped: list[str] = []
        self._losses: list[Losses] = []
        self._captured_step: CapturedStep | None = None
        prefers_bf16 = getattr(self.model, "prefers_bf16", False)
        self.precision = choose_precision(precision, self.device, prefers_bf16)
        use_fp16 = self.precision == "fp16"
        self._scaler = torch.GradScaler(self.device.type, init_scale=2.0**10, enabled=use_fp16)
        device_ids = [self.device.index] if self.device.type == "cuda" else None
        self._ddp_model = create_ddp_model(
            self.model, device_ids=device_ids, broadcast_buffers=False
        )

    def before_train(self) -> None:
        model, batches, steps = self.model, self.training.batches, (self.start_iter, self.max_iter)
        if self.use_cuda_graphs and self._supports_cuda_graphs() and is_capturable(model):
            gradient_fn = partial(self._compute_gradients, model.compute_batch_losses)
            self._captured_step = CapturedStep(gradient_fn, self.model)
            self._batches = iterate_stacked_steps(batches, *steps, model.stack_inputs)
        else:
            self._batches = batches.iterate_steps(*steps)
        set_memory_retention(self.device.type == "cpu")
        super().before_train()

    def after_train(self) -> None:
        del self._batches  # Shuts down the data loader's workers.
        if self._captured_step:
            self._captured_step.close()
            self._captured_step = None
        set_memory_retention(False)
        super().after_train()

    def run_step(self) -> None:
        inputs, skipped = next(self._batches)
        self._record_skipped(skipped)
        seed_torch(self.seed, self.iter, comm.get_rank())
        if self._captured_step:
            self._losses.append(self._captured_step(inputs))
        else:
            self._losses.append(self._compute_gradients(self._ddp_model, inputs))

        optimizer, scheduler = self.training.optimizer, self.training.scheduler
        if self.training.max_grad_norm:
            self._scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.training.max_grad_norm)
        self._scaler.step(optimizer)
        self._scaler.update()
        optimizer.zero_grad()
        lr = max(group["lr"] for group in optimizer.param_groups)
        self.storage.put_scalar("lr", lr, smoothing_hint=False)
        if scheduler is not None and self.iter + 1 < self.max_iter:
            scheduler.step()

    def _supports_cuda_graphs(self) -> bool:
        return self.device.type == "cuda" and comm.get_world_size() == 1

    def _compute_gradients(self, loss_fn: Callable[..., Losses], *inputs: Any) -> Losses:
        """Backpropagate the sum of `loss_fn(*inputs)`, and return the detached losses."""
        start_time = time.monotonic()
        with autocast(self.precision, self.device):
            losses = loss_fn(*inputs)
        if self.device.type == "cpu" and time.monotonic() - start_time > SLOW_FORWARD_SECONDS:
            release_freed_memory()  # Fragmentation from a large forward pass raises peak memory.
        self._scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        return {name: loss.detach().float() for name, loss in losses.items()}

    def is_due(self, period: int) -> bool:
        """Return True at the last step, and every `period` steps unless `period` is 0."""
        completed_steps = self.iter + 1
        return completed_steps == self.max_iter or (period > 0 and completed_steps % period == 0)

    def collect_losses(self) -> None:
        """Write the losses since the last call to `storage`, averaged over steps and processes.

        This synchronizes with the device, so it is not called at every step.
        """
        if not self._losses:
            return
        names = list(self._losses[0])
        step_losses = torch.stack([torch.stack(list(step.values())) for step in self._losses])
        self._losses.clear()
        means = np.mean(comm.all_gather(step_losses.mean(dim=0).tolist()), axis=0)
        if not np.isfinite(means).all():
            raise FloatingPointError("The loss is not finite.")
        scalars = dict(zip(names, means, strict=True))
        self.storage.put_scalars(total_loss=means.sum(), **scalars, smoothing_hint=False)

    def check_finite(self) -> None:
        """Raise `FloatingPointError` unless the losses and the weights are finite."""
        self.collect_losses()
        tensors = self.model.state_dict().values()
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise FloatingPointError("The weights are not finite.")

    def gather_skipped(self) -> list[str]:
        for messages in comm.all_gather(self.skipped):
            self._record_skipped(messages)
        return self.skipped

    def _record_skipped(self, messages: list[str]) -> None:
        for message in messages:
            if message not in self.skipped:
                self.skipped.append(message)
                logger.warning(f"Skipping {message}.")

    def _get_stateful_components(self) -> dict[str, Any]:
        components = {
            "model": self.model,
            "optimizer": self.training.optimizer,
            "scheduler": self.training.scheduler,
            "scaler": self._scaler,
        }
        return {name: component for name, component in components.items() if component is not None}

    def state_dict(self) -> dict[str, Any]:
        states = {
            name: component.state_dict()
            for name, component in self._get_stateful_components().items()
        }
        return super().state_dict() | states | {"skipped": self.gather_skipped()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.skipped = state["skipped"]
        for name, component in self._get_stateful_components().items():
            if state[name]:  # The scaler has no state unless the saved run used fp16.
                component.load_state_dict(state[name])
        optimizer = self.training.optimizer
        for group in optimizer.param_groups:  # `GradScaler` requires the constructor's setting.
            group["fused"] = optimizer.defaults.get("fused")
