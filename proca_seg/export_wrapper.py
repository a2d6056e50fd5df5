"""The exported graphs of segmenters."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from clipgap.data.resizing import MAX_ASPECT_RATIO
from clipgap.engine.export_wrapper import ComparisonResult, ExportWrapper, StaticGraph
from clipgap.engine.prediction import Prediction
from clipgap.errors import UserError
from clipgap.runtimes.metadata import SegmentationSettings
from clipgap.tracing import as_real, as_size, resize_pixels, sort_sides
from proca_seg.config import get_inference_size
from proca_seg.modeling.segmenter import Segmenter, average_views
from proca_seg.prediction import SegmentationPrediction

# By precision. Rounding errors can change the class of a nearly tied pixel.
MIN_MATCHED_FRACTIONS = {"fp32": 0.995, "fp16": 0.97, "int8": 0.7}


class SegmenterExportWrapper(ExportWrapper):
    output_axes = {"labels": ("height", "width"), "scores": ("height", "width")}  # noqa: RUF012

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        if self.cfg.SEGMENTER.TILE_SIZE:
            raise UserError(
                f"{self.cfg.MODEL.WEIGHTS} runs in tiles, whose number depends on the image. Pass "
                "--input-size HEIGHT WIDTH, or SEGMENTER.TILE_SIZE [] to export without tiling."
            )
        height, width = (as_size(side) for side in image.shape[:2])
        size = self._compute_input_size(width, height)
        pixels = resize_pixels(image, size, Image.Resampling.BICUBIC)
        (output,) = self.model([{"image": pixels, "height": height, "width": width}])
        scores, labels = output["sem_seg"].max(dim=0)
        return labels.to(torch.uint8), scores

    def _compute_input_size(self, width: Tensor, height: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (width, height) that `resolve_size` would return, using traceable ops."""
        inference_size = get_inference_size(self.cfg)
        if len(inference_size) == 2:
            return as_size(inference_size[0]), as_size(inference_size[1])
        if not inference_size[0]:
            return width, height
        short_side, long_side = sort_sides(width, height)
        scale = as_real(inference_size[0]) / short_side.maximum(long_side / MAX_ASPECT_RATIO)
        rounded = (scale * torch.stack([width, height]).double()).round().long().clamp(min=1)
        return rounded[0], rounded[1]

    def compare_outputs(self, expected: Prediction, *actual: np.ndarray) -> ComparisonResult:
        assert isinstance(expected, SegmentationPrediction)
        return _compare_labels(expected.labels, actual[0], "fp32")

    def build_static_graph(self) -> StaticGraph | None:
        is_supported = type(self.model).forward is Segmenter.forward
        return StaticSegmenterGraph(self.cfg, self.model) if is_supported else None

    def build_settings(self) -> SegmentationSettings:
        return SegmentationSettings(inference_size=list(get_inference_size(self.cfg)))


class StaticSegmenterGraph(StaticGraph):
    output_names = ("labels", "scores")
    model: Segmenter

    def get_default_size(self) -> tuple[int, int] | None:
        size = get_inference_size(self.cfg)
        return (size[1], size[0]) if len(size) == 2 else None

    def predict_batch(self, images: Tensor) -> tuple[Tensor, ...]:
        views = self.model.predict_views((images - self.model.pixel_mean) / self.model.pixel_std)
        scores, labels = average_views(views, images.shape[2:]).max(dim=1)
        return labels.to(torch.uint8), scores

    def compare_outputs(
        self, image: Tensor, actual: Sequence[np.ndarray], precision: str
    ) -> ComparisonResult:
        (output,) = self.model([{"image": image, "labels_only": True}])
        return _compare_labels(output["labels"].numpy(), actual[0], precision)


def _compare_labels(expected: np.ndarray, actual: np.ndarray, precision: str) -> ComparisonResult:
    matched_fraction = (actual == expected).mean() if actual.shape == expected.shape else 0
    message = f"{matched_fraction:.2%} of the pixels match"
    return ComparisonResult(bool(matched_fraction >= MIN_MATCHED_FRACTIONS[precision]), message)
