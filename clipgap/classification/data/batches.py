"""Mappers and batch samplers for classifier training."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from detectron2.utils import comm
from torch import Tensor

from clipgap.classification.data.datasets import ClassSample
from clipgap.data.images import UnreadableImageError
from clipgap.data.loader import TrainingBatches
from clipgap.data.mappers import Mapper
from clipgap.data.samplers import generate_shuffled_indices
from clipgap.data.structures import Sample


@dataclass
class LabelMapper:
    """Add "label" to the output of `mapper`."""

    mapper: Mapper

    def __call__(self, sample: Sample) -> dict[str, Any]:
        assert isinstance(sample, ClassSample)
        return self.mapper(sample) | {"label": sample.label}


@dataclass
class CachedViewMapper:
    """Return the precomputed "features" [F] of a randomly chosen view of the image."""

    views: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)  # Keyed by image path.
    errors: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, sample: Sample) -> dict[str, Any]:
        if error_message := self.errors.get(str(sample.path)):
            raise UnreadableImageError(error_message)
        views = self.views[str(sample.path)]
        return {"features": views[np.random.randint(len(views))]}


@dataclass(kw_only=True)
class PairedDomainBatches(TrainingBatches):
    """Sample two domains per batch and fill half of the batch from each, on every rank too."""

    domains: Sequence[str]  # The domain of each sample.

    def sample_epoch(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, epoch])
        indices_per_domain = (
            np.flatnonzero(np.equal(self.domains, domain)) for domain in sorted(set(self.domains))
        )
        index_streams = [generate_shuffled_indices(indices, rng) for indices in indices_per_domain]
        domain_pairs = [
            rng.choice(len(index_streams), 2, replace=False) for _ in range(self._steps_per_epoch)
        ]
        batch_domains = np.repeat(domain_pairs, self.batch_size // 2, axis=1)
        return np.array(
            [[next(index_streams[domain]) for domain in batch] for batch in batch_domains]
        )


@dataclass
class IndexBatches:
    """Batches of table row indices, shuffled each epoch. The last batch wraps around."""

    rows: int
    batch_size: int
    seed: int

    def iterate_steps(self, start: int, stop: int) -> Iterator[tuple[Tensor, list[str]]]:
        steps_per_epoch = -(-self.rows // self.batch_size)
        for step in range(start, stop):
            epoch, batch_index = divmod(step, steps_per_epoch)
            if step == start or batch_index == 0:
                order = np.random.default_rng([self.seed, epoch]).permutation(self.rows)
                batches = torch.from_numpy(np.resize(order, (steps_per_epoch, self.batch_size)))
            yield batches[batch_index, comm.get_rank() :: comm.get_world_size()], []
