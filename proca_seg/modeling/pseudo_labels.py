"""Pseudo-labels with per-class thresholds, using memory independent of the dataset size.

C: classes. A pixel's confidence is its maximum class probability.
"""

import torch
from torch import Tensor

from clipgap.data.formats.label_maps import IGNORE_INDEX
from proca_seg.modeling.losses import upsample

NUM_BINS = 2**16


def predict_classes(logits: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return confidences and predicted classes, both [N, *size], for `logits` [N, C, h, w]."""
    confidences, classes = upsample(logits, size).softmax(dim=1).max(dim=1)
    return confidences, classes


def update_confidence_histogram(histogram: Tensor, confidences: Tensor, classes: Tensor) -> None:
    """Add pixels to the per-class confidence `histogram` [C, NUM_BINS] in place."""
    bins = classes * NUM_BINS + (confidences * NUM_BINS).long().clamp_(max=NUM_BINS - 1)
    histogram.view(-1).index_add_(0, bins.flatten(), histogram.new_ones(1).expand(bins.numel()))


def compute_class_thresholds(histogram: Tensor, quantile: float, max_threshold: float) -> Tensor:
    """Return per-class thresholds [C] from `histogram` [C, NUM_BINS].

    Each is the confidence at `quantile`, rounded down to a bin edge and clamped to `max_threshold`.
    A class without pixels gets 0.
    """
    cumulative_counts = histogram.cumsum(dim=1)
    counts = cumulative_counts[:, -1:]
    ranks = (quantile * counts.double()).round().long().minimum(counts - 1)
    return ((cumulative_counts <= ranks).sum(dim=1) / NUM_BINS).clamp(max=max_threshold)


def compute_pseudo_labels(logits: Tensor, size: tuple[int, ...], thresholds: Tensor) -> Tensor:
    """Map `logits` [N, C, h, w] to labels [N, *size].

    Pixels with a confidence below their class's entry in `thresholds` [C] get IGNORE_INDEX.
    """
    confidences, classes = predict_classes(logits, size)
    return torch.where(confidences >= thresholds[classes], classes, IGNORE_INDEX)
