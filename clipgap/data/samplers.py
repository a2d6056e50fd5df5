"""Balanced sampling, which oversamples rare classes and small datasets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clipgap.data.loader import TrainingBatches
from clipgap.data.structures import Split

BLOCK_SIZE = 3000  # The class counts are reset after this many draws.


def sample_balanced_indices(
    classes: Sequence[Sequence[int]], count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample `count` image indices, given the classes in each image (Jiang et al., ECCV 2022).

    Each draw selects a class and takes its next image. A class has weight 1 / ln(1.01 + d), where
    d is its fraction of the class occurrences in the images drawn so far in the current block.
    """
    class_ids = sorted({class_id for image_classes in classes for class_id in image_classes})
    has_class = np.array([[i in image_classes for i in class_ids] for image_classes in classes])
    queues = [generate_shuffled_indices(np.flatnonzero(column), rng) for column in has_class.T]
    indices, class_counts = np.empty(count, np.int64), np.zeros(len(class_ids))
    for draw, uniform_value in enumerate(rng.random(count)):
        if draw % BLOCK_SIZE == 0:
            class_counts[:] = 0
        cumulative_weights = np.cumsum(1 / np.log(1.01 + class_counts / max(class_counts.sum(), 1)))
        indices[draw] = next(
            queues[cumulative_weights.searchsorted(uniform_value * cumulative_weights[-1])]
        )
        class_counts += has_class[indices[draw]]
    return indices


def generate_shuffled_indices(items: np.ndarray, rng: np.random.Generator) -> Iterator[int]:
    while True:
        yield from rng.permutation(items)


@dataclass(kw_only=True)
class BalancedBatches(TrainingBatches):
    """Batches for all `steps` as one shuffled epoch drawn by `sample_balanced_indices`."""

    classes: Sequence[Sequence[int]]  # The classes in each sample.
    steps: int

    def sample_epoch(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, epoch])
        indices = sample_balanced_indices(self.classes, self.steps * self.batch_size, rng)
        return rng.permutation(indices).reshape(self.steps, self.batch_size)

    @property
    def _steps_per_epoch(self) -> int:
        return self.steps


@dataclass(kw_only=True)
class DatasetBalancedBatches(BalancedBatches):
    """Batches to which the datasets contribute in turn. Classes are balanced within each one."""

    datasets: Sequence[np.ndarray]  # The indices of each dataset's samples.

    def sample_epoch(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, epoch])
        indices = np.empty(self.steps * self.batch_size, np.int64)
        for offset, dataset in enumerate(rng.permutation(len(self.datasets)).tolist()):
            members, draws = self.datasets[dataset], indices[offset :: len(self.datasets)]
            classes = [self.classes[index] for index in members]
            draws[:] = members[rng.permutation(sample_balanced_indices(classes, len(draws), rng))]
        # Shuffle within each batch, so that no rank is limited to one dataset.
        return rng.permuted(indices.reshape(self.steps, self.batch_size), axis=1)


def balance_datasets(batches: TrainingBatches, splits: Sequence[Split]) -> TrainingBatches:
    """Return `batches`, modified to draw equally often from each item of `splits`."""
    sample_ids = np.array(list(map(id, batches.samples)))
    masks = (np.isin(sample_ids, list(map(id, split.samples))) for split in splits)
    datasets = [np.flatnonzero(mask) for mask in masks if mask.any()]
    if len(datasets) == 1:
        return batches
    # Without class balancing, all samples are of one class and an epoch covers every sample.
    defaults: dict[str, Any] = {
        "classes": [[0]] * len(batches.samples),
        "steps": -(-len(datasets) * max(map(len, datasets)) // batches.batch_size),
    }
    return DatasetBalancedBatches(**defaults | vars(batches), datasets=datasets)


def mix_datasets(
    batches: TrainingBatches, sources: Sequence[Split], balance: bool, pseudo_labeled: Split | None
) -> TrainingBatches:
    """Draw half of the images from `pseudo_labeled`, and with `balance` equally from `sources`."""
    if not balance:
        samples = [sample for split in sources for sample in split.samples]
        sources = [replace(sources[0], samples=samples)]
    pseudo_splits = [pseudo_labeled] * len(sources) if pseudo_labeled else []
    return balance_datasets(batches, [*sources, *pseudo_splits])
