"""COCO detection metrics, computed with pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from clipgap.data.structures import BoxSample
from clipgap.evaluation.average_precision import Detections

METRIC_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl")
STANDARD_MAX_DETECTIONS = 100  # COCO's `maxDets`. An image with more boxes is dense.


def compute_coco_metrics(
    samples: Sequence[BoxSample], detections: Detections, num_classes: int
) -> dict[str, float]:
    """Return the COCO metrics in percent, with NaN for a size range that has no ground truth.

    An object's area is the area of its bounding box. If any image is dense, `maxDets` is raised so
    that every detection counts.
    """
    gt_annotations = []
    for image_index, sample in enumerate(samples):
        for box, class_index, difficult in zip(
            sample.boxes, sample.classes, sample.difficult, strict=True
        ):
            # pycocotools ignores a box whose area is outside all of its area ranges.
            gt_annotations.append(
                _to_annotation(image_index, box, class_index) | ({"area": -1} if difficult else {})
            )
        for box, class_index in zip(*sample.crowds or ((), ()), strict=True):
            gt_annotations.append(_to_annotation(image_index, box, class_index) | {"iscrowd": 1})
    pred_annotations = [
        _to_annotation(image_index, box, class_index) | {"score": float(score)}
        for image_index, box, score, class_index in zip(*detections, strict=True)
    ]
    with redirect_stdout(io.StringIO()):
        datasets = (
            _to_coco(annotations, len(samples), num_classes)
            for annotations in (gt_annotations, pred_annotations)
        )
        coco_eval = COCOeval(*datasets, "bbox")
        is_dense = any(len(sample.boxes) > STANDARD_MAX_DETECTIONS for sample in samples)
        coco_eval.params.maxDets = [len(pred_annotations) if is_dense else STANDARD_MAX_DETECTIONS]
        coco_eval.evaluate()
        coco_eval.accumulate()
    # `COCOeval.summarize` hard-codes maxDets=100 for AP, so average the same entries here.
    precision = coco_eval.eval["precision"]  # [IoU thresholds, recalls, classes, area ranges, 1]
    all_areas, *by_area = np.moveaxis(precision, 3, 0)
    subsets = all_areas, all_areas[0], all_areas[5], *by_area  # IoU 0.5 and 0.75.
    return {
        f"COCO {name}": 100 * x[x >= 0].mean().item() if (x >= 0).any() else np.nan
        for name, x in zip(METRIC_NAMES, subsets, strict=True)
    }


def _to_annotation(image_index: int, box: np.ndarray, class_index: int) -> dict[str, Any]:
    x0, y0, x1, y1 = box.tolist()
    bbox, area = [x0, y0, x1 - x0, y1 - y0], (x1 - x0) * (y1 - y0)
    return {
        "image_id": int(image_index),
        "category_id": int(class_index),
        "bbox": bbox,
        "area": area,
        "iscrowd": 0,
    }


def _to_coco(annotations: list[dict[str, Any]], num_images: int, num_classes: int) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(num_images)],
        "categories": [{"id": index} for index in range(num_classes)],
        # IDs start at 1 because COCOeval uses 0 to mean unmatched.
        "annotations": [
            annotation | {"id": index} for index, annotation in enumerate(annotations, 1)
        ],
    }
    coco.createIndex()
    return coco
