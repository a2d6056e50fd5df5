"""The exported graphs of detectors."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image
from torch import Tensor
from torchvision.ops import box_iou

from clipgap.config.keys import flatten
from clipgap.detection.config import get_head_config
from clipgap.detection.modeling.dense.detector import PAD_VALUE, DenseDetector
from clipgap.detection.modeling.detector import Detector
from clipgap.detection.prediction import DetectionPrediction
from clipgap.engine.export_wrapper import (
    ComparisonResult,
    ExportWrapper,
    StaticGraph,
)
from clipgap.engine.prediction import Prediction
from clipgap.errors import UserError
from clipgap.runtimes.metadata import DetectionSettings
from clipgap.runtimes.sessions import THRESHOLD_CONSTANT
from clipgap.tracing import as_real, as_size, resize_pixels, sort_sides
from clipgap.utils.sizes import round_up

BOX_TOLERANCE = 0.5  # In pixels.
SCORE_TOLERANCE = 0.01  # Absolute difference in probability.
MIN_MATCHED_FRACTION = 0.9  # Rounding errors can reorder near ties in the ranking or in NMS.
COMPARED_CANDIDATE_COUNT = 50  # The best candidates of a static graph, whatever their scores.
# By reduced precision: the minimum IoU, the score tolerance and the minimum matched fraction.
APPROXIMATE_MATCH_LIMITS = {"fp16": (0.9, 0.03, 0.9), "int8": (0.5, 0.25, 0.7)}


class DetectorExportWrapper(ExportWrapper):
    output_axes = {  # noqa: RUF012
        "boxes": ("detections", 4),
        "scores": ("detections",),
        "classes": ("detections",),
    }

    def __init__(self, cfg: CfgNode, model: Any) -> None:
        super().__init__(cfg, model)
        if cfg.TILING.SCALE:
            raise UserError(
                f"{cfg.MODEL.WEIGHTS} tiles large images (TILING.SCALE={cfg.TILING.SCALE}), which "
                "an exported file cannot do. Use `clipgap predict` or `Predictor`, or add "
                "TILING.SCALE 0 to export the network for a single tile."
            )
        self.score_threshold = dict(flatten(cfg))[model.score_threshold_key]
        self.register_buffer(THRESHOLD_CONSTANT, torch.tensor(self.score_threshold))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        detector = cast(Detector, self.model)
        height, width = (as_size(side) for side in image.shape[:2])
        size = self._compute_input_size(width, height)
        pixels = resize_pixels(image, size, Image.Resampling.BILINEAR)
        threshold = self.get_buffer(THRESHOLD_CONSTANT)
        (instances,) = detector.detect_objects([{"image": pixels}], threshold)
        original_extent = torch.stack([width, height] * 2).float()
        resized_extent = torch.stack([*size] * 2).float()
        boxes = instances.pred_boxes.tensor * (original_extent / resized_extent)
        boxes = boxes.clamp(min=0).minimum(original_extent)
        has_area = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        keep = (has_area & (instances.scores > threshold)).nonzero()[:, 0]
        return boxes[keep], instances.scores[keep], instances.pred_classes[keep]

    def _compute_input_size(self, width: Tensor, height: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (width, height) that detectron2's `ResizeShortestEdge` would resize to."""
        min_size, max_size = self.cfg.INPUT.MIN_SIZE_TEST, self.cfg.INPUT.MAX_SIZE_TEST
        if not min_size:
            return width, height
        short_side, long_side = sort_sides(width, height)
        scale = as_real(min_size) / short_side
        sides = torch.stack([width, height]).double() * scale
        sides = sides * (as_real(max_size) / (long_side * scale)).clamp(max=1)
        rounded = (sides + 0.5).long()
        return rounded[0], rounded[1]

    def compare_outputs(self, expected: Prediction, *actual: np.ndarray) -> ComparisonResult:
        assert isinstance(expected, DetectionPrediction)
        is_match = _match_detections((expected.boxes, expected.scores, expected.classes), actual)
        match_count, count = is_match.any(axis=1).sum(), max(is_match.shape)
        message = (
            f"{match_count} of {count} detections match" if count else "both outputs are empty"
        )
        return ComparisonResult(bool(match_count >= MIN_MATCHED_FRACTION * count), message)

    def build_static_graph(self) -> StaticGraph | None:
        is_dense = all(
            getattr(type(self.model), name) is getattr(DenseDetector, name)
            for name in ("forward", "detect_objects")
        )
        return StaticDetectorGraph(self.cfg, self.model) if is_dense else None

    def build_settings(self) -> DetectionSettings:
        cfg = self.cfg
        head_cfg = get_head_config(cfg)
        return DetectionSettings(
            min_size=cfg.INPUT.MIN_SIZE_TEST,
            max_size=cfg.INPUT.MAX_SIZE_TEST,
            score_threshold=self.score_threshold,
            nms_threshold=head_cfg.NMS_THRESH_TEST,
            max_detections=cfg.TEST.DETECTIONS_PER_IMAGE,
            suggested_threshold=cfg.EVAL.THRESHOLD,
            pad_value=PAD_VALUE,
        )


class StaticDetectorGraph(StaticGraph):
    """The one-stage detector's candidates, before the threshold and NMS."""

    output_names = ("boxes", "scores", "classes")
    model: DenseDetector

    def get_default_size(self) -> tuple[int, int] | None:
        """Return the size that holds any landscape image after the test resize."""
        min_size, max_size = self.cfg.INPUT.MIN_SIZE_TEST, self.cfg.INPUT.MAX_SIZE_TEST
        if not min_size:
            return None
        return self._round_up(min(min_size, max_size)), self._round_up(max_size)

    def check_size(self, size: tuple[int, int]) -> None:
        if (rounded := tuple(map(self._round_up, size))) != size:
            raise UserError(
                f"--input-size is {size[0]} {size[1]}, but a detector needs multiples of "
                f"{self.model.backbone.size_divisibility}, such as {rounded[0]} {rounded[1]}."
            )

    def _round_up(self, side: int) -> int:
        return round_up(side, self.model.backbone.size_divisibility)

    def predict_batch(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.model.predict_candidates(images)

    def compare_outputs(
        self, image: Tensor, actual: Sequence[np.ndarray], precision: str
    ) -> ComparisonResult:
        candidates = self.model.predict_candidates(image[None])
        expected = [x[0, :COMPARED_CANDIDATE_COUNT].numpy() for x in candidates]
        has_match = _match_detections(expected, actual, precision).any(axis=1)
        *_, min_fraction = APPROXIMATE_MATCH_LIMITS.get(precision, [MIN_MATCHED_FRACTION])
        message = f"{has_match.sum()} of the best {len(has_match)} candidates match"
        return ComparisonResult(bool(has_match.mean() >= min_fraction), message)


def _match_detections(
    expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], precision: str = "fp32"
) -> np.ndarray:
    """Return whether each pair matches: [expected, actual]. Each has boxes, scores and classes."""
    (expected_boxes, expected_scores, expected_classes), (boxes, scores, classes) = expected, actual
    if precision == "fp32":
        is_close = np.abs(expected_boxes[:, None] - boxes).max(axis=2) < BOX_TOLERANCE
        score_tolerance = SCORE_TOLERANCE
    else:
        min_iou, score_tolerance, _ = APPROXIMATE_MATCH_LIMITS[precision]
        is_close = box_iou(torch.tensor(expected_boxes), torch.tensor(boxes)).numpy() > min_iou
    is_close &= np.abs(expected_scores[:, None] - scores) < score_tolerance
    return is_close & (expected_classes[:, None] == classes)
