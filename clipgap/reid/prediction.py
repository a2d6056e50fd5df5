"""An image's embedding, as `Predictor` returns it and as an exported graph computes it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from clipgap.engine.export_wrapper import ComparisonResult, ExportWrapper
from clipgap.engine.prediction import Prediction
from clipgap.reid.model import RESAMPLING
from clipgap.tracing import resize_pixels

MAX_EXPORT_ERROR = 0.005  # The distance between two unit vectors.


@dataclass
class EmbeddingPrediction(Prediction):
    embedding: np.ndarray  # [E], with unit norm.

    def __repr__(self) -> str:
        return self._format_repr(f"{len(self.embedding)} dimensions")

    def facts(self) -> dict[str, Any]:
        return {"embedding": self.embedding.tolist()}

    def draw(self, threshold: float | None = None) -> Image.Image:
        return self.image.copy()


class EmbeddingExportWrapper(ExportWrapper):
    output_axes = {"embedding": ("dimensions",)}  # noqa: RUF012

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        height, width = self.cfg.REID.INPUT_SIZE
        pixels = resize_pixels(image, (width, height), RESAMPLING).reshape(3, height, width)
        return (self.model([{"image": pixels}])[0]["embedding"],)

    def compare_outputs(self, expected: Prediction, *actual: np.ndarray) -> ComparisonResult:
        assert isinstance(expected, EmbeddingPrediction)
        distance = np.linalg.norm(actual[0] - expected.embedding)
        message = f"the embeddings differ by {distance:.1e}"
        return ComparisonResult(bool(distance < MAX_EXPORT_ERROR), message)
