"""Running an exported file, without torch or detectron2."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from clipgap.classification.prediction import ClassificationPrediction
from clipgap.deploy.backend import Backend, PreparedInput
from clipgap.detection.prediction import DetectionPrediction
from clipgap.engine.prediction import Prediction
from clipgap.errors import UserError
from clipgap.runtimes.exported_model import ExportedModel, InferenceFunction
from clipgap.runtimes.pipelines import ClassificationPipeline, DetectionPipeline, Pipeline
from proca_seg.prediction import SegmentationPrediction

_REDUNDANT_OVERRIDES = (("MODEL.DEVICE", "cpu"), ("RUN.PRECISION", "fp32"))


class ExportedBackend(Backend):
    def __init__(self, path: Path, overrides: Sequence[Any], runtime: str) -> None:
        for override in batched(overrides, 2, strict=False):
            if override not in _REDUNDANT_OVERRIDES:
                raise UserError(
                    f"{override[0]} has no effect on the exported file {path}, which runs on CPU "
                    "with the config of its export. Remove it, or use the model file."
                )
        self._model = model = ExportedModel(path, runtime)
        self.runtime, self.class_names = model.runtime, model.metadata.classes
        self.is_detector = isinstance(model.pipeline, DetectionPipeline)
        # Each stream has a second image waiting, so that it never idles.
        self.default_batch_size = 2 * model.stream_count if model.stream_count > 1 else 1
        self._create_prediction = _select_prediction_class(model.pipeline)

    def set_threshold(self, threshold: float | None) -> None:
        self._model.set_threshold(threshold)

    def prepare(self, pixels: np.ndarray, path: Path) -> dict[str, Any]:
        return {"source": self._model.pipeline.preprocess(pixels, path)}

    def run(self, prepared: Iterable[PreparedInput], batch_size: int) -> Iterator[Prediction]:
        def predict_image(infer: InferenceFunction, item: PreparedInput) -> Prediction:
            pixels, inputs = item
            outputs = infer(inputs["source"])
            prediction = self._create_prediction(pixels, self.class_names, **outputs)
            prediction.timestamp = inputs.get("timestamp")
            return prediction

        return self._model.map(predict_image, prepared, batch_size)


def _select_prediction_class(pipeline: Pipeline) -> Callable[..., Prediction]:
    if isinstance(pipeline, DetectionPipeline):
        threshold = pipeline.settings.suggested_threshold if pipeline.settings else 0.0
        return partial(DetectionPrediction, suggested_threshold=threshold)
    is_classifier = isinstance(pipeline, ClassificationPipeline)
    return ClassificationPrediction if is_classifier else SegmentationPrediction
