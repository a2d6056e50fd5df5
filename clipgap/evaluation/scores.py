"""Per-domain scores with a bootstrap over images. B: image weight vectors, one per resample."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

RESAMPLE_BATCH_SIZE = 50  # Bounds memory usage on a large domain.


@dataclass
class Score:
    """Metric values in percent. A value is NaN where there is no ground truth."""

    value: float
    resampled: np.ndarray  # [num_resamples]
    per_class: dict[str, float]
    labels: dict[str, int]  # Ground-truth count per class.
    # Means over subsets of the classes, keyed by the name used in the literature.
    subsets: dict[str, float] = field(default_factory=dict)
    details: Any = field(default=None, repr=False)  # Task-specific data for the error analysis.


def score_classes(
    per_class_metric: Callable[[np.ndarray], np.ndarray],
    label_counts: dict[str, int],
    num_images: int,
    num_resamples: int,
    domain_name: str,
) -> Score:
    """Return the mean score over the classes that have ground truth.

    `per_class_metric` maps image weights [num_images, B] to scores [num_classes, B].
    """
    resampled = resample_metric(
        lambda weights: compute_nanmean(per_class_metric(weights)),
        num_images,
        num_resamples,
        domain_name,
    )
    scores = per_class_metric(np.ones((num_images, 1), dtype=np.int64))
    per_class = dict(zip(label_counts, scores[:, 0].tolist(), strict=True))
    return Score(compute_nanmean(scores).item(), resampled, per_class, label_counts)


def resample_metric(
    metric: Callable[[np.ndarray], np.ndarray],
    num_images: int,
    num_resamples: int,
    domain_name: str,
) -> np.ndarray:
    """Return the value of `metric` on each bootstrap resample of the images, [num_resamples].

    `metric` maps image weights [num_images, B] to scores [B]. The resamples are seeded from
    `domain_name`, so they are identical across models and differ between domains.
    """
    rng = np.random.default_rng(zlib.crc32(domain_name.encode()))
    resampled = [np.empty(0)]
    for start in range(0, num_resamples, RESAMPLE_BATCH_SIZE):
        batch_size = min(RESAMPLE_BATCH_SIZE, num_resamples - start)
        indices = rng.integers(num_images, size=(batch_size, num_images))
        weights = np.stack([np.bincount(row, minlength=num_images) for row in indices]).T
        resampled.append(metric(weights))
    return np.concatenate(resampled)


def average_scores(scores: Sequence[Score]) -> Score:
    """Return the mean of several domains' scores, each resampled independently."""
    values = np.array([[score.value, *score.resampled] for score in scores])
    means = compute_nanmean(values)
    return Score(means[0].item(), means[1:], {}, {})


def subtract_scores(score: Score, baseline: Score) -> Score:
    """Return `score` minus `baseline`. Both must use the same resamples."""
    return Score(score.value - baseline.value, score.resampled - baseline.resampled, {}, {})


def compute_harmonic_mean(first: Score, second: Score) -> Score:
    a, b = (np.array([score.value, *score.resampled]) for score in (first, second))
    means = 2 * a * b / np.where(a + b, a + b, 1)
    return Score(means[0].item(), means[1:], {}, {})


def compute_interval(score: Score) -> tuple[float, float] | None:
    """Return the 95% percentile bootstrap interval, or None if no resample has a value."""
    values = score.resampled[~np.isnan(score.resampled)]
    if not len(values):
        return None
    low, high = np.percentile(values, [2.5, 97.5]).tolist()
    return low, high


def compute_nanmean(values: np.ndarray) -> np.ndarray:
    """Return `np.nanmean(values, axis=0)` without its warning for all-NaN slices."""
    valid_counts = np.count_nonzero(~np.isnan(values), axis=0)
    return np.nansum(values, axis=0) / np.where(valid_counts, valid_counts, np.nan)
