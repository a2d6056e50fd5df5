"""The pre- and post-processing around each task's exported graph.

A dynamic graph contains both. A static graph takes a resized image at the top left of its input.
Sizes are (width, height).
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import cv2
import numpy as np
from PIL import Image

from clipgap.data import resizing
from clipgap.data.images import Size, resize_image
from clipgap.errors import UserError
from clipgap.runtimes.metadata import (
    ClassificationSettings,
    DetectionSettings,
    ExportMetadata,
    SegmentationSettings,
)
from clipgap.runtimes.suppression import suppress_boxes
from clipgap.utils.sizes import MAX_STRIDE

type Outputs = dict[str, np.ndarray]


class GraphInput(NamedTuple):
    pixels: np.ndarray  # uint8 RGB: [H, W, 3] for a dynamic graph, [1, H, W, 3] for a static one.
    image_size: Size  # Of the original image.
    resized_size: Size  # Of the part of `pixels` that is not padding.


@dataclass(frozen=True)
class Pipeline[Settings]:
    """The processing of a dynamic graph. Subclasses add that of each task's static graph."""

    output_names: ClassVar[tuple[str, ...]]
    settings: Settings | None  # None in the files of earlier releases, which are all dynamic.
    input_size: Size | None  # None for a dynamic graph.

    def preprocess(self, pixels: np.ndarray, path: Path) -> GraphInput:
        """Convert uint8 RGB [H, W, 3]. May raise `UnreadableImageError`, which names `path`."""
        return GraphInput(pixels, _get_size(pixels), _get_size(pixels))

    def postprocess(self, outputs: Outputs, source: GraphInput, threshold: float | None) -> Outputs:
        """Map the graph's `outputs`, without a batch axis, to those of the original image."""
        return {name: outputs[name] for name in self.output_names}

    def count_classes(self, outputs: Outputs) -> int:
        """Return the number of class names that the result of `postprocess` needs."""
        return int(outputs[self.output_names[-1]].max(initial=0)) + 1


class DetectionPipeline(Pipeline[DetectionSettings]):
    output_names = ("boxes", "scores", "classes")

    def preprocess(self, pixels: np.ndarray, path: Path) -> GraphInput:
        if not (settings := self.settings):
            return super().preprocess(pixels, path)
        test_sides = settings.min_size, settings.max_size
        size = resizing.compute_detector_size(_get_size(pixels), *test_sides)
        resizing.check_detector_size(size, path)
        if not self.input_size:
            return super().preprocess(pixels, path)
        size = _fit_size(size, self.input_size, test_sides)
        canvas = np.full((1, *self.input_size[::-1], 3), settings.pad_value, np.uint8)
        canvas[0, : size[1], : size[0]] = _resize(pixels, size, Image.Resampling.BILINEAR)
        return GraphInput(canvas, _get_size(pixels), size)

    def postprocess(self, outputs: Outputs, source: GraphInput, threshold: float | None) -> Outputs:
        boxes, scores, classes = (outputs[name] for name in self.output_names)
        if threshold is None:
            threshold = self.settings.score_threshold if self.settings else 0
        keep = np.flatnonzero((scores > threshold) & np.isfinite(boxes).all(axis=1))
        boxes = boxes[keep]
        if self.settings and self.input_size:
            limits = self.settings.nms_threshold, self.settings.max_detections
            survivors = suppress_boxes(boxes, classes[keep], *limits)
            extent = np.array(source.image_size * 2, np.float32)
            scale = np.divide(source.image_size * 2, source.resized_size * 2).astype(np.float32)
            boxes = (boxes[survivors] * scale).clip(0, extent)
            has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
            boxes, keep = boxes[has_area], keep[survivors[has_area]]
        return {"boxes": boxes, "scores": scores[keep], "classes": classes[keep].astype(np.int64)}


class ClassificationPipeline(Pipeline[ClassificationSettings]):
    output_names = ("probabilities",)

    def preprocess(self, pixels: np.ndarray, path: Path) -> GraphInput:
        if not (self.settings and self.input_size):
            return super().preprocess(pixels, path)
        box = None if self.settings.full_image else resizing.get_center_box(*_get_size(pixels))
        resampling = Image.Resampling(self.settings.resampling)
        image = resize_image(Image.fromarray(pixels), self.input_size, resampling, box)
        return GraphInput(np.array(image)[None], _get_size(pixels), self.input_size)

    def count_classes(self, outputs: Outputs) -> int:
        return len(outputs["probabilities"])


class SegmentationPipeline(Pipeline[SegmentationSettings]):
    output_names = ("labels",)

    def preprocess(self, pixels: np.ndarray, path: Path) -> GraphInput:
        if not (self.settings and self.input_size):
            return super().preprocess(pixels, path)
        size_spec = self.settings.inference_size
        size = resizing.compute_segmenter_size(_get_size(pixels), size_spec)
        size = _fit_size(size, self.input_size, sorted(size_spec))
        resized = _resize(pixels, size, Image.Resampling.BICUBIC)
        right, bottom = self.input_size[0] - size[0], self.input_size[1] - size[1]
        canvas = cv2.copyMakeBorder(resized, 0, bottom, 0, right, cv2.BORDER_REFLECT)
        return GraphInput(canvas[None], _get_size(pixels), size)

    def postprocess(self, outputs: Outputs, source: GraphInput, threshold: float | None) -> Outputs:
        width, height = source.resized_size
        labels = outputs["labels"][:height, :width].astype(np.uint8)
        nearest = cv2.INTER_NEAREST_EXACT
        return {"labels": cv2.resize(labels, source.image_size, interpolation=nearest)}


_PIPELINES: list[tuple[str, type, type[Pipeline]]] = [
    ("detection", DetectionSettings, DetectionPipeline),
    ("classification", ClassificationSettings, ClassificationPipeline),
    ("segmentation", SegmentationSettings, SegmentationPipeline),
]


def build_pipeline(metadata: ExportMetadata, path: Path) -> Pipeline:
    """Select by the settings, so that a task that extends a built-in one gets its pipeline."""
    settings, shape = metadata.settings, metadata.input_size
    for task, settings_class, pipeline_class in _PIPELINES:
        if isinstance(settings, settings_class) or (
            not (settings or shape) and metadata.task == task
        ):
            return pipeline_class(settings, shape and shape[::-1])
    raise UserError(
        f"{path} is a model of the task {metadata.task!r}, whose outputs clipgap cannot interpret. "
        "Use its model file, or run it in onnxruntime or OpenVINO directly."
    )


def _get_size(pixels: np.ndarray) -> Size:
    return pixels.shape[1], pixels.shape[0]


def _fit_size(size: Size, input_size: Size, test_sides: list[int] | tuple[int, int]) -> Size:
    """Shrink `size` to fit `input_size`. Also enlarge it if that exceeds the model's test size.

    `test_sides` are the model's short side, which is 0 for no resize, and optionally its long side.
    """
    scale = min(input_size[0] / size[0], input_size[1] / size[1])
    side_pairs = zip(sorted(input_size), test_sides, strict=False)
    is_enlarged = test_sides[0] and any(a - b >= MAX_STRIDE for a, b in side_pairs)
    return resizing.scale_size(size, scale) if scale < 1 or is_enlarged else size


def _resize(pixels: np.ndarray, size: Size, resampling: Image.Resampling) -> np.ndarray:
    if size == _get_size(pixels):
        return pixels
    return np.asarray(resize_image(Image.fromarray(pixels), size, resampling))
