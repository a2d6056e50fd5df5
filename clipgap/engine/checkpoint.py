"""Checkpoints for resuming an interrupted stage."""

import logging
from pathlib import Path
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm

from clipgap.engine.migrations import FINGERPRINT_FIELD, migrate_metadata
from clipgap.engine.serialization import build_header, parse_version
from clipgap.utils.files import read_tensors, write_atomically
from clipgap.utils.signals import DeferredSignal, raise_interrupt

logger = logging.getLogger(__name__)
KIND = "checkpoint"


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the migrated checkpoint. Its "trainer" state was saved after step "iteration"."""
    content = read_tensors(path)
    return migrate_metadata(content, KIND, parse_version(path, content, KIND))


def write_checkpoint(path: Path, fingerprint: dict[str, Any], **state: Any) -> None:
    if comm.is_main_process():
        with write_atomically(path) as temporary_path:
            try:
                content = build_header(KIND) | {FINGERPRINT_FIELD: fingerprint} | state
                torch.save(content, temporary_path)
            except RuntimeError as error:  # torch.save raises this when the disk is full.
                raise OSError(f"the disk may be full ({error})") from error


def gather_signal(deferred_signal: DeferredSignal) -> int:
    """Return the signal number that any process has received, or 0.

    Every process must call this, so that all stop at the same step.
    """
    return max(comm.all_gather(deferred_signal.signal_number))


def interrupt_after_checkpoint(path: Path, signal_number: int) -> None:
    logger.info(f"Saved checkpoint {path}.")
    comm.synchronize()  # The launcher terminates all processes as soon as one exits.
    raise_interrupt(signal_number)


class CheckpointHook(HookBase):
    """Overwrites the checkpoint every `period` steps and on a signal, unless training diverged."""

    def __init__(
        self, path: Path, period: int, fingerprint: dict[str, Any], deferred_signal: DeferredSignal
    ) -> None:
        self.path, self.period = path, period
        self.fingerprint, self.deferred_signal = fingerprint, deferred_signal

    def after_step(self) -> None:
        signal_number = gather_signal(self.deferred_signal)
        if not (signal_number or self.trainer.is_due(self.period)):
            return
        self.trainer.check_finite()
        if self.trainer.iter + 1 == self.trainer.max_iter:
            if signal_number and not self.deferred_signal.signal_number:
                self.deferred_signal(signal_number)
            return  # The stage writes its result next, so no checkpoint is needed.
        write_checkpoint(self.path, self.fingerprint, trainer=self.trainer.state_dict())
        if signal_number:
            interrupt_after_checkpoint(self.path, signal_number)
