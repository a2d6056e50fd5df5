"""A detector's pseudo-labels: confident boxes to learn from, and uncertain ones to ignore."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from safetensors.numpy import load_file
from torchvision.ops import box_iou, nms

from clipgap.data.structures import BoxSample, Sample
from clipgap.detection.compatibility import is_dense
from clipgap.detection.error_analysis import choose_class_thresholds
from clipgap.detection.prediction import MIN_DRAWN_SCORE
from clipgap.engine.evaluator import SplitResult
from clipgap.engine.pseudo_labeler import PseudoLabeler, count_labels, save_labels

# A box that scores at least this fraction of its threshold is neither an object nor background.
IGNORED_SCORE_RATIO = 0.5
SAME_OBJECT_IOU = 0.7  # Of two classes' boxes. A rider overlaps a bike by less.
DIVERSIFY_PROBABILITY = 0.5  # For a two-stage student that would otherwise see clean images.


class DetectionPseudoLabeler(PseudoLabeler):
    def choose_thresholds(
        self, teacher_cfg: CfgNode, validate: Callable[[], Sequence[SplitResult]]
    ) -> np.ndarray:
        classes, results = teacher_cfg.DATA.CLASSES, validate()
        thresholds = choose_class_thresholds(results, classes) if results else np.zeros(1)
        if thresholds.all():
            return thresholds
        return np.full(len(classes), teacher_cfg.EVAL.THRESHOLD or MIN_DRAWN_SCORE)

    def write_labels(
        self, output: Any, thresholds: np.ndarray, class_map: np.ndarray, path: Path
    ) -> np.ndarray:
        instances = output["instances"].to("cpu")
        instances = instances[torch.from_numpy(class_map)[instances.pred_classes] >= 0]
        boxes, teacher_classes = instances.pred_boxes.tensor, instances.pred_classes
        ratios = instances.scores / torch.from_numpy(thresholds).float()[teacher_classes]
        keep = nms(boxes, ratios, SAME_OBJECT_IOU)
        confident = keep[ratios[keep] > 1]
        ignored = boxes[keep[(ratios[keep] > IGNORED_SCORE_RATIO) & (ratios[keep] <= 1)]]
        # Ignoring a second box of an object would take its positive samples.
        ignored = ignored[(box_iou(ignored, boxes[confident]) < 0.5).all(dim=1)]
        classes = torch.from_numpy(class_map)[teacher_classes[confident]]
        save_labels(path, boxes=boxes[confident], classes=classes, ignored_boxes=ignored)
        return count_labels(classes.numpy(), class_map)

    def read_sample(self, classes: Sequence[str], sample: Sample, path: Path) -> Sample | None:
        labels = load_file(path)
        # In a new domain, an image without detections is not reliable as background.
        if not (box_count := len(labels["boxes"])):
            return None
        difficult = np.zeros(box_count, bool)
        return sample.add_labels(BoxSample, difficult=difficult, is_pseudo_labeled=True, **labels)

    def update_student_config(self, cfg: CfgNode) -> None:
        if not is_dense(cfg):
            cfg.DIVERSIFY.PROBABILITY = cfg.DIVERSIFY.PROBABILITY or DIVERSIFY_PROBABILITY
