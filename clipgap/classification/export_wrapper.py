"""The exported graphs of classifiers."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from torch import Tensor

from clipgap.classification.config import build_square_mapper
from clipgap.classification.modeling.classifiers import Classifier
from clipgap.classification.prediction import ClassificationPrediction
from clipgap.engine.export_wrapper import ComparisonResult, ExportWrapper, StaticGraph
from clipgap.engine.prediction import Prediction
from clipgap.errors import UserError
from clipgap.runtimes.metadata import ClassificationSettings
from clipgap.tracing import as_real, resize_pixels

# The absolute difference in probability, by precision.
PROBABILITY_TOLERANCES = {"fp32": 0.005, "fp16": 0.05, "int8": 0.5}


class ClassifierExportWrapper(ExportWrapper):
    output_axes = {"probabilities": ("classes",)}  # noqa: RUF012

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        mapper = build_square_mapper(self.cfg, training=False)
        crop_box = None if mapper.full_image else _trace_center_box(image)
        pixels = resize_pixels(image, (mapper.size, mapper.size), mapper.resampling, crop_box)
        (output,) = self.model([{"image": pixels.reshape(3, mapper.size, mapper.size)}])
        return (output["probabilities"],)

    def compare_outputs(self, expected: Prediction, *actual: np.ndarray) -> ComparisonResult:
        assert isinstance(expected, ClassificationPrediction)
        return _compare_probabilities(expected.probabilities, actual[0], "fp32")

    def build_static_graph(self) -> StaticGraph | None:
        """Return None for a plug-in's model that overrides a method which the graph bypasses."""
        methods = self.model.forward, getattr(self.model, "encode", self.model.forward)
        is_supported = all(method.__module__ == Classifier.__module__ for method in methods)
        return StaticClassifierGraph(self.cfg, self.model) if is_supported else None

    def build_settings(self) -> ClassificationSettings:
        mapper = build_square_mapper(self.cfg, training=False)
        return ClassificationSettings(
            resampling=int(mapper.resampling), full_image=mapper.full_image
        )


class StaticClassifierGraph(StaticGraph):
    output_names = ("probabilities",)

    def get_default_size(self) -> tuple[int, int]:
        side = build_square_mapper(self.cfg, training=False).size
        return side, side

    def check_size(self, size: tuple[int, int]) -> None:
        if size[0] != size[1]:
            raise UserError(
                f"--input-size is {size[0]} {size[1]}, but a classifier's input must be square."
            )

    def predict_batch(self, images: Tensor) -> tuple[Tensor, ...]:
        return (cast(Classifier, self.model).predict_probabilities(images),)

    def compare_outputs(
        self, image: Tensor, actual: Sequence[np.ndarray], precision: str
    ) -> ComparisonResult:
        (output,) = self.model([{"image": image}])
        return _compare_probabilities(output["probabilities"].numpy(), actual[0], precision)


def _compare_probabilities(
    expected: np.ndarray, actual: np.ndarray, precision: str
) -> ComparisonResult:
    max_error = np.abs(actual - expected).max()
    message = f"probabilities differ by at most {max_error:.1e}"
    return ComparisonResult(bool(max_error < PROBABILITY_TOLERANCES[precision]), message)


def _trace_center_box(image: Tensor) -> tuple[Tensor, ...]:
    height, width = (as_real(side) for side in image.shape[:2])
    side = height.minimum(width)
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
