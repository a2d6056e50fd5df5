"""Top-1 accuracy."""

from collections.abc import Sequence

import numpy as np

from clipgap.evaluation.scores import Score, resample_metric


def score_accuracy(
    labels: np.ndarray,
    predictions: np.ndarray,
    class_names: Sequence[str],
    num_resamples: int,
    domain_name: str,
) -> Score:
    """Return the accuracy over all images and per class, in percent.

    `labels` and `predictions` are class indices of shape [num_images].
    """
    correct = 100.0 * (labels == predictions)
    counts = np.bincount(labels, minlength=len(class_names))
    per_class = np.bincount(labels, correct, len(class_names)) / np.where(counts, counts, np.nan)
    return Score(
        correct.mean().item(),
        resample_metric(
            lambda weights: correct @ weights / len(correct),
            len(correct),
            num_resamples,
            domain_name,
        ),
        dict(zip(class_names, per_class.tolist(), strict=True)),
        dict(zip(class_names, counts.tolist(), strict=True)),
    )
