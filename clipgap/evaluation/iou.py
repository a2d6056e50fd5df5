"""Intersection over union of label maps. C: classes."""

import numpy as np


def count_confusion(labels: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Return the confusion matrix [true C, predicted C] of two class index arrays of equal shape.

    Labels >= C are ignored.
    """
    pairs = labels.ravel().astype(np.intp) * class_count + predicted.ravel()
    return np.bincount(pairs, minlength=class_count**2)[: class_count**2].reshape(class_count, -1)


def compute_overlaps(confusion: np.ndarray) -> np.ndarray:
    """Return the per-class pixel counts [3, C]: intersection, ground truth and prediction."""
    return np.stack([confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)])


def compute_iou(overlaps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the IoU in percent [C, B], or NaN for a class with no labeled pixel.

    `overlaps` [images, 3, C] stacks each image's `compute_overlaps`. `weights` is [images, B].
    """
    intersection, labeled, predicted = np.tensordot(overlaps.astype(float), weights, axes=(0, 0))
    return 100 * intersection / np.where(labeled, labeled + predicted - intersection, np.nan)
