"""The interface between `Predictor` and the library that runs its model."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from clipgap.engine.prediction import Prediction

# An image as uint8 RGB [H, W, 3], and the model's input. A video frame's also has a "timestamp".
PreparedInput = tuple[np.ndarray, dict[str, Any]]


class Backend(Protocol):
    runtime: str
    class_names: list[str]
    is_detector: bool
    default_batch_size: int

    def set_threshold(self, threshold: float | None) -> None:
        """Set the score that a detection must exceed. None selects the model's."""

    def prepare(self, pixels: np.ndarray, path: Path) -> dict[str, Any]:
        """Return the model's input. May raise `UnreadableImageError`, which names `path`."""

    def run(self, prepared: Iterable[PreparedInput], batch_size: int) -> Iterator[Prediction]:
        """Yield the predictions in order, reading at most `batch_size` inputs ahead of them."""
