"""Pascal VOC average precision at IoU 0.5, vectorized over many image weight vectors.

D: detections. G: ground-truth boxes. I: images. B: weight vectors, such as bootstrap resamples.
Boxes are (x0, y0, x1, y1) in continuous coordinates from 0 to the image size. Standard IoU on
these coordinates equals VOC's IoU on inclusive pixel indices.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from clipgap.data.structures import BoxSample

IOU_THRESHOLD = 0.5
MAX_BOX_PAIRS = 2**18  # Per IoU matrix, which would otherwise grow quadratically with density.
# Matches detectron2's `voc_ap`, where rounding puts three values just above a multiple of 0.1.
VOC07_RECALL_THRESHOLDS = np.arange(0.0, 1.1, 0.1)
AP_RULES = {"voc07": "VOC07 11-point rule", "area": "area rule (VOC 2010 and later)"}


class Detections(NamedTuple):
    images: np.ndarray  # [D] sample indices, in ascending order.
    boxes: np.ndarray  # [D, 4]
    scores: np.ndarray  # [D]
    classes: np.ndarray  # [D]


class Ranking(NamedTuple):
    """The detections of one class, sorted by descending score, excluding ignored detections."""

    images: np.ndarray  # [D] sample indices.
    is_true_positive: np.ndarray  # [D] True for a true positive.
    gt_counts: np.ndarray  # [I] number of non-difficult ground-truth boxes per image.
    order: np.ndarray  # [D] indices into the detections.
    matched_gt_indices: (
        np.ndarray
    )  # [D] index of the matched ground-truth box across all images, or -1.


def compute_box_iou(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Return the pairwise IoU [D, G] of `boxes1` [D, 4] and `boxes2` [G, 4]."""
    intersection = _compute_intersection(boxes1, boxes2)
    areas1 = _compute_area(boxes1[:, :2], boxes1[:, 2:])
    area_sum = areas1[:, None] + _compute_area(boxes2[:, :2], boxes2[:, 2:])
    return intersection / np.maximum(area_sum - intersection, np.finfo(float).tiny)


def _compute_intersection(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    # One axis at a time: NumPy is several times slower on arrays whose last dimension is 2.
    widths, heights = (
        np.minimum(boxes1[:, axis + 2, None], boxes2[:, axis + 2])
        - np.maximum(boxes1[:, axis, None], boxes2[:, axis])
        for axis in (0, 1)
    )
    return np.maximum(widths, 0) * np.maximum(heights, 0)


def _compute_area(top_left: np.ndarray, bottom_right: np.ndarray) -> np.ndarray:
    sizes = np.maximum(bottom_right - top_left, 0)
    return sizes[..., 0] * sizes[..., 1]


def find_small_boxes(boxes: np.ndarray, min_size: float) -> np.ndarray:
    """Return which of `boxes` [D, 4] have a width or height under `min_size`."""
    return (boxes[:, 2:] - boxes[:, :2]).clip(min=0).min(axis=1) < min_size


def ignore_small_boxes(samples: Sequence[BoxSample], min_size: float) -> list[BoxSample]:
    """Return `samples`, with the boxes under `min_size` marked as difficult."""
    return [
        replace(x, difficult=x.difficult | find_small_boxes(x.boxes, min_size)) if min_size else x
        for x in samples
    ]


def rank_detections(
    samples: Sequence[BoxSample], detections: Detections, num_classes: int, min_size: float = 0
) -> list[Ranking]:
    """Match detections to ground-truth boxes and return one `Ranking` per class.

    Detections with equal scores keep their input order. Those under `min_size` are ignored
    unless they match a box, as outside one of COCO's area ranges.
    """
    matched = np.full(len(detections.scores), -1)  # Ground-truth box indices across all images.
    ignored = np.zeros(len(matched), dtype=bool)
    positives = np.zeros((num_classes, len(samples)), dtype=np.int64)
    offsets = np.searchsorted(detections.images, np.arange(len(samples) + 1))
    gt_offset = 0
    for image_index, sample in enumerate(samples):
        positives[:, image_index] = np.bincount(
            sample.classes[~sample.difficult], minlength=num_classes
        )
        rows = slice(offsets[image_index], offsets[image_index + 1])
        if len(sample.classes):
            chunk_size = max(1, MAX_BOX_PAIRS // len(sample.classes))
            for start in range(rows.start, rows.stop, chunk_size):
                chunk = slice(start, min(start + chunk_size, rows.stop))
                iou = compute_box_iou(detections.boxes[chunk].astype(np.float64), sample.boxes)
                iou *= detections.classes[chunk, None] == sample.classes
                best_gt = iou.argmax(axis=1)
                is_match = iou[np.arange(len(iou)), best_gt] > IOU_THRESHOLD
                matched[chunk] = np.where(is_match, gt_offset + best_gt, -1)
                ignored[chunk] = is_match & sample.difficult[best_gt]
        if sample.crowds is not None:
            crowd_boxes, crowd_classes = sample.crowds
            pred_boxes = detections.boxes[rows].astype(np.float64)
            pred_areas = _compute_area(pred_boxes[:, :2], pred_boxes[:, 2:])[:, None]
            in_crowd = _compute_intersection(pred_boxes, crowd_boxes) > IOU_THRESHOLD * pred_areas
            in_crowd &= detections.classes[rows, None] == crowd_classes
            ignored[rows] |= in_crowd.any(axis=1) & (matched[rows] < 0)
        gt_offset += len(sample.classes)

    ignored |= find_small_boxes(detections.boxes, min_size) & (matched < 0)
    rankings = []
    for class_index in range(num_classes):
        order = np.flatnonzero((detections.classes == class_index) & ~ignored)
        order = order[np.argsort(-detections.scores[order], kind="stable")]
        # Only the highest-scoring detection of each ground-truth box is a true positive.
        gt_indices, first_matches = np.unique(matched[order], return_index=True)
        is_tp = np.zeros(len(order), dtype=bool)
        is_tp[first_matches[gt_indices >= 0]] = True
        rankings.append(
            Ranking(detections.images[order], is_tp, positives[class_index], order, matched[order])
        )
    return rankings


def compute_average_precision(ranking: Ranking, weights: np.ndarray, rule: str) -> np.ndarray:
    """Return AP [B] in percent, or NaN where there is no ground-truth box.

    `weights` has shape [I, B]: image i is counted `weights[i, b]` times. `rule` is a key of
    `AP_RULES`.
    """
    positives = ranking.gt_counts @ weights
    ap = np.zeros(weights.shape[1])
    tp_ranks = np.flatnonzero(ranking.is_true_positive)
    if len(tp_ranks):
        # Precision peaks only at true positives, so sum the detection weights of each segment
        # that ends in one.
        segment_sums = F.embedding_bag(
            torch.from_numpy(ranking.images[: tp_ranks[-1] + 1]),
            torch.from_numpy(np.ascontiguousarray(weights, np.float32)),
            torch.from_numpy(np.r_[0, tp_ranks[:-1] + 1]),
            mode="sum",
        )
        tp_images = ranking.images[tp_ranks]
        # Process one weight vector at a time so that the sums fit in the CPU cache, even for a
        # large domain.
        for column, segment_weights in enumerate(segment_sums.T.contiguous().numpy()):
            tp_weights = weights[:, column][tp_images]
            cumulative_tp = tp_weights.cumsum(dtype=np.float64)
            precision = cumulative_tp / np.maximum(segment_weights.cumsum(dtype=np.float64), 1)
            envelope = np.maximum.accumulate(precision[::-1])[::-1]
            num_positives = max(positives[column], 1)
            if rule == "area":
                ap[column] = (tp_weights * envelope).sum() / num_positives
            else:
                indices = np.searchsorted(cumulative_tp / num_positives, VOC07_RECALL_THRESHOLDS)
                ap[column] = envelope[indices[indices < len(tp_ranks)]].sum() / 11
    return np.where(positives > 0, 100 * ap, np.nan)
