"""Stages that make one pass over a dataset without training."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import Tensor

from clipgap.data.loader import load_samples
from clipgap.data.mappers import Mapper
from clipgap.data.structures import Sample
from clipgap.engine.checkpoint import (
    gather_signal,
    interrupt_after_checkpoint,
    read_checkpoint,
    write_checkpoint,
)
from clipgap.engine.stages import Stage
from clipgap.errors import UserError
from clipgap.precision import autocast
from clipgap.utils.console import Progress, log_warnings
from clipgap.utils.signals import defer_signals

Totals = dict[str, Tensor]


class PassStage(Stage):
    def run_pass(
        self,
        key: str,
        title: str,
        samples: Sequence[Sample],
        mapper: Mapper,
        totals: Totals,
        accumulate: Callable[[Totals, int, dict[str, Any]], None],
    ) -> Totals:
        """Call `accumulate(totals, index, mapped_sample)` for each sample, and return the totals.

        The samples are sharded across processes. Every SOLVER.CHECKPOINT_PERIOD samples, the totals
        are saved in the checkpoint under `key`, from which an interrupted pass resumes.
        """
        cfg, device = self.cfg, torch.device(self.cfg.MODEL.DEVICE)
        pass_states = read_checkpoint(self.checkpoint)["sweeps"] if self.checkpoint.exists() else {}
        state = pass_states.setdefault(key, {"done": 0, "totals": totals, "skipped": []})
        totals = state["totals"] = {
            name: tensor.to(device) for name, tensor in state["totals"].items()
        }
        period, world_size = cfg.SOLVER.CHECKPOINT_PERIOD, comm.get_world_size()
        rank_samples = samples[state["done"] + comm.get_rank() :: world_size]
        loader = load_samples(rank_samples, mapper, cfg.DATALOADER.NUM_WORKERS)
        with (
            defer_signals() as deferred_signal,
            Progress(title, len(samples), state["done"]) as progress,
            torch.no_grad(),
            autocast(cfg.RUN.PRECISION, device),
        ):
            # Reduce after one sample per process, so that resuming does not change the sums.
            for start in range(state["done"], len(samples), world_size):
                increments = {name: torch.zeros_like(tensor) for name, tensor in totals.items()}
                inputs, skipped = next(loader, (None, []))
                if inputs is not None:
                    accumulate(increments, start + comm.get_rank(), inputs)
                _add_across_processes(totals, increments)
                state["skipped"] += [
                    message for messages in comm.all_gather(skipped) for message in messages
                ]
                processed = state["done"] = min(start + world_size, len(samples))
                progress.advance(processed - start)
                signal_number = gather_signal(deferred_signal)
                if (
                    signal_number
                    or processed == len(samples)
                    or processed // period > start // period
                ):
                    write_checkpoint(self.checkpoint, self.fingerprint, sweeps=pass_states)
                if signal_number:
                    interrupt_after_checkpoint(self.checkpoint, signal_number)
        comm.synchronize()
        if len(state["skipped"]) == len(samples):
            raise UserError(f"Stage {self.name!r} cannot read any image: {state['skipped'][0]}.")
        log_warnings([f"Skipping {message}." for message in state["skipped"]])
        return totals


def _add_across_processes(totals: Totals, increments: Mapping[str, Tensor]) -> None:
    for name, tensor in increments.items():
        if comm.get_world_size() > 1:
            dist.all_reduce(tensor)
        totals[name] += tensor
