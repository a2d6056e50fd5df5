"""Data loading. Batches depend only on the seed and the step, not on the number of workers."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np
import torch
from detectron2.utils import comm
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from clipgap.data.images import UnreadableImageError
from clipgap.data.mappers import Mapper
from clipgap.data.structures import Sample
from clipgap.errors import UserError

_HAS_SIGWAITINFO = sys.platform == "linux"  # It identifies the sender of a signal.

type StackFunction = Callable[[list[dict[str, Any]]], tuple[Tensor, ...]]


class LoadedSample(NamedTuple):
    inputs: dict[str, Any] | None  # None if no image could be read.
    skipped: list[str]  # A message for each unreadable image encountered.


class _MappedDataset(Dataset):
    """Maps (index, seed) to a model input, trying up to `max_attempts` consecutive samples."""

    def __init__(self, samples: Sequence[Sample], mapper: Mapper, max_attempts: int) -> None:
        self.samples, self.mapper, self.max_attempts = samples, mapper, max_attempts

    def __getitem__(self, key: tuple[int, list[int]]) -> LoadedSample:
        index, seed = key
        np.random.seed(seed)
        skipped: list[str] = []
        for offset in range(self.max_attempts):
            try:
                sample = self.samples[(index + offset) % len(self.samples)]
                return LoadedSample(self.mapper(sample), skipped)
            except UnreadableImageError as error:
                skipped.append(str(error))
        return LoadedSample(None, skipped)


def _init_worker(worker_id: int) -> None:
    # The parent handles interrupts, but job schedulers send them to every process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if _HAS_SIGWAITINFO:
        threading.Thread(target=_wait_for_parent_sigterm, daemon=True).start()
    cv2.setNumThreads(0)  # Otherwise each worker would use every core.


def _wait_for_parent_sigterm() -> None:
    """Exit on a SIGTERM from the parent process, and ignore it from any other sender."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)


def _load_batches(
    dataset: _MappedDataset,
    batches: Iterable[list[tuple[int, list[int]]]],
    workers: int,
    collate_fn: Callable[[list[LoadedSample]], Any] = list,
    pin_memory: bool = False,
) -> Iterator[Any]:
    loader = DataLoader(
        dataset,
        batch_sampler=batches,
        collate_fn=collate_fn,
        pin_memory=pin_memory,
        num_workers=min(workers, os.cpu_count() or 1),
        worker_init_fn=_init_worker,
        # Fork even from a spawned process: a spawned worker has threads that receive signals.
        multiprocessing_context="fork" if workers and _HAS_SIGWAITINFO else None,
    )
    # Workers inherit the signal mask, so SIGTERM cannot terminate them even during startup.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * _HAS_SIGWAITINFO)
    try:
        iterator = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    yield from iterator


def load_samples(
    samples: Sequence[Sample], mapper: Mapper, workers: int = 0, seed: int = 0
) -> Iterator[LoadedSample]:
    """Load each sample once, in order."""
    keys = [[(index, [seed, index])] for index in range(len(samples))]
    return (batch[0] for batch in _load_batches(_MappedDataset(samples, mapper, 1), keys, workers))


class Batches(Protocol):
    @property
    def batch_size(self) -> int:
        """The total batch size across all processes."""

    def iterate_steps(self, start: int, stop: int) -> Iterator[tuple[Any, list[str]]]:
        """Yield, per step, this process's shard of the batch and unreadable-image messages."""


@dataclass
class TrainingBatches:
    """Batches from shuffled epochs. An unreadable sample is replaced by the next one."""

    samples: Sequence[Sample]
    mapper: Mapper
    batch_size: int  # The total across all processes.
    seed: int
    workers: int = 0
    group_by_shape: bool = False  # Separate portrait from landscape images to reduce padding.

    def sample_epoch(self, epoch: int) -> np.ndarray:
        """Return sample indices [steps, batch_size]. The last batch is padded from the first."""
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(len(self.samples))
        if self.group_by_shape:
            is_portrait = np.array([sample.height > sample.width for sample in self.samples])
            order = order[np.argsort(is_portrait[order], kind="stable")]
        return rng.permutation(np.resize(order, (self._steps_per_epoch, self.batch_size)))

    def iterate_steps(
        self, start: int, stop: int, stack_fn: StackFunction | None = None
    ) -> Iterator[tuple[Any, list[str]]]:
        """With `stack_fn`, each batch is its result, computed by a worker and pinned."""
        dataset = _MappedDataset(self.samples, self.mapper, max_attempts=len(self.samples))
        keys, collate_fn = self._generate_keys(start, stop), partial(_collate, stack_fn or list)
        pin_memory = stack_fn is not None and torch.cuda.is_available()
        for inputs, skipped in _load_batches(dataset, keys, self.workers, collate_fn, pin_memory):
            if inputs is None:
                raise UserError(f"No training image can be read. First error: {skipped[0]}.")
            yield inputs, skipped

    @property
    def _steps_per_epoch(self) -> int:
        return -(-len(self.samples) // self.batch_size)

    def _generate_keys(self, start: int, stop: int) -> Iterator[list[tuple[int, list[int]]]]:
        slots = range(comm.get_rank(), self.batch_size, comm.get_world_size())
        for step in range(start, stop):
            epoch, batch_index = divmod(step, self._steps_per_epoch)
            if step == start or batch_index == 0:
                indices = self.sample_epoch(epoch)
            yield [(int(indices[batch_index, slot]), [self.seed, step, slot]) for slot in slots]


def _collate(
    stack_fn: Callable[[list[dict[str, Any]]], Any], batch: list[LoadedSample]
) -> tuple[Any, list[str]]:
    """Return the stacked inputs, or None if a sample has none, and the samples' messages."""
    inputs = [item.inputs for item in batch if item.inputs is not None]
    skipped = [message for item in batch for message in item.skipped]
    return stack_fn(inputs) if len(inputs) == len(batch) else None, skipped


def iterate_stacked_steps(
    batches: Batches, start: int, stop: int, stack_fn: StackFunction
) -> Iterator[tuple[Sequence[Tensor], list[str]]]:
    """Apply `stack_fn` to each batch, in the workers if possible.

    Receiving a tensor from a worker has a fixed cost, so a few large ones are far cheaper.
    """
    if isinstance(batches, TrainingBatches):
        return batches.iterate_steps(start, stop, stack_fn)
    return ((stack_fn(inputs), skipped) for inputs, skipped in batches.iterate_steps(start, stop))


@dataclass
class NamedBatches:
    """Combines streams of equal batch size into one dict of batches, keyed by stream name."""

    streams: Mapping[str, Batches]

    @property
    def batch_size(self) -> int:
        return next(iter(self.streams.values())).batch_size

    def iterate_steps(self, start: int, stop: int) -> Iterator[tuple[dict[str, Any], list[str]]]:
        iterators = (stream.iterate_steps(start, stop) for stream in self.streams.values())
        for outputs in zip(*iterators, strict=True):
            batches, stream_messages = zip(*outputs, strict=True)
            skipped = [message for messages in stream_messages for message in messages]
            yield dict(zip(self.streams, batches, strict=True)), skipped
