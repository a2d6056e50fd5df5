"""The data that has influenced a model, which evaluation must not call unseen."""

from collections.abc import Set
from dataclasses import dataclass, field

import numpy as np

from clipgap.data.identity import NO_IMAGES


@dataclass(frozen=True)
class DataHistory:
    """Images are arrays of `IDENTITY`. A model inherits its initial model's and its teacher's."""

    domains: Set[str] = frozenset()  # Those with labels.
    images: np.ndarray = field(default_factory=NO_IMAGES.copy)  # They trained or selected weights.
    unlabeled_domains: Set[str] = frozenset()
    unlabeled_images: np.ndarray = field(default_factory=NO_IMAGES.copy)  # A teacher labeled them.

    def __or__(self, other: DataHistory) -> DataHistory:
        return DataHistory(
            self.domains | other.domains,
            np.concatenate([self.images, other.images]),
            self.unlabeled_domains | other.unlabeled_domains,
            np.concatenate([self.unlabeled_images, other.unlabeled_images]),
        )
