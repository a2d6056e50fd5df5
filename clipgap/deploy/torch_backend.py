"""Running a model file in PyTorch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.modeling import META_ARCH_REGISTRY, build_model
from PIL import Image
from torch import nn

from clipgap.api.workflows import load_inference_config
from clipgap.config.keys import flatten
from clipgap.config.loading import merge_overrides
from clipgap.data.loader import LoadedSample
from clipgap.data.structures import Sample
from clipgap.deploy.backend import Backend, PreparedInput
from clipgap.engine.inference import run_in_batches
from clipgap.engine.model_file import build_trained_model
from clipgap.engine.prediction import Prediction
from clipgap.engine.task import get_task
from clipgap.precision import autocast


@dataclass(frozen=True, slots=True)
class _InMemorySample(Sample):
    pixels: np.ndarray

    def read(self) -> np.ndarray:
        return self.pixels


class TorchBackend(Backend):
    """The first call of `set_threshold` builds the model."""

    runtime = "pytorch"
    model: nn.Module

    def __init__(self, path: Path, overrides: Sequence[Any]) -> None:
        self.cfg = cfg = load_inference_config(path, overrides)
        cfg.freeze()
        self.task, self.class_names = get_task(cfg), cfg.DATA.CLASSES
        model_class = META_ARCH_REGISTRY.get(cfg.MODEL.META_ARCHITECTURE)
        self.threshold_key: str = getattr(model_class, "score_threshold_key", "")
        self.is_detector = bool(self.threshold_key)
        self.default_batch_size = self.task.batch_sizes[cfg.MODEL.DEVICE]
        self._default_threshold: float = dict(flatten(cfg)).get(self.threshold_key, 0.0)
        self._mapper = self.task.build_test_mapper(cfg)

    def set_threshold(self, threshold: float | None) -> None:
        self._min_score = self._default_threshold if threshold is None else threshold
        if self.threshold_key:
            merge_overrides(self.cfg, [self.threshold_key, self._min_score])
        if not hasattr(self, "model"):
            self.model, self._model_threshold = build_trained_model(self.cfg), self._min_score
        elif self._min_score < self._model_threshold:  # `run` applies a higher one by filtering.
            model = build_model(self.cfg)
            model.load_state_dict(self.model.state_dict())
            self.model, self._model_threshold = model.eval(), self._min_score

    def prepare(self, pixels: np.ndarray, path: Path) -> dict[str, Any]:
        height, width = pixels.shape[:2]
        return self._mapper(_InMemorySample("", path, width, height, True, pixels))

    def run(self, prepared: Iterable[PreparedInput], batch_size: int) -> Iterator[Prediction]:
        cfg = self.cfg
        for batch in batched(prepared, batch_size, strict=False):
            samples = [LoadedSample(inputs, []) for _, inputs in batch]
            with torch.no_grad(), autocast(cfg.RUN.PRECISION, torch.device(cfg.MODEL.DEVICE)):
                outputs = list(run_in_batches(self.model, samples, len(batch)))
            for (pixels, inputs), (output, _) in zip(batch, outputs, strict=True):
                image = Image.fromarray(pixels)
                prediction = self.task.to_prediction(cfg, image, self._filter_detections(output))
                prediction.timestamp = inputs.get("timestamp")
                yield prediction

    def _filter_detections(self, output: Any) -> Any:
        """Apply a threshold above the model's. NMS keeps the same boxes before and after it."""
        if self._min_score <= self._model_threshold:
            return output
        instances = output["instances"]
        return output | {"instances": instances[instances.scores > self._min_score]}
