"""Error analysis data for the HTML report. Each task fills in the fields that apply to it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from clipgap.data.images import UnreadableImageError
from clipgap.data.structures import Sample

MAX_GALLERY_IMAGES, GALLERY_IMAGE_SIZE = 6, 640


@dataclass
class FailureCase:
    image_id: str
    caption: str
    image: Image.Image


@dataclass
class DomainAnalysis:
    """The error analysis of one domain."""

    failures: list[FailureCase]
    sizes: dict[str, float] = field(default_factory=dict)  # Score per object size range.
    # Per-class precision at evenly spaced recall values from 0 to 1.
    curves: dict[str, np.ndarray] = field(default_factory=dict)
    confusion: np.ndarray | None = None  # Counts [ground-truth class, predicted class].


@dataclass
class Threshold:
    """The detection score threshold that maximizes F1 on `chosen_on`, or else the model's own."""

    value: float
    chosen_on: list[str]
    counts: dict[str, list[int]]  # Per domain: true positives, false negatives, false positives.


@dataclass
class Report:
    domains: dict[str, DomainAnalysis] = field(default_factory=dict)
    legend: str = ""  # The legend of the failure gallery.
    threshold: Threshold | None = None


def build_gallery(
    samples: Sequence[Sample],
    error_scores: np.ndarray,
    visualize: Callable[[int], tuple[str, Image.Image]],
) -> list[FailureCase]:
    """Return the samples with the highest `error_scores` [num_samples], if above 0.

    `visualize` maps a sample index to a caption and an image.
    """
    failures = []
    for index in np.argsort(-error_scores, kind="stable")[:MAX_GALLERY_IMAGES].tolist():
        with suppress(UnreadableImageError):
            if error_scores[index] > 0:
                failures.append(FailureCase(samples[index].image_id, *visualize(index)))
    return failures
