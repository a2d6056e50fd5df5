"""Choosing the images that are most worth labeling, by uncertainty and diversity."""

from collections.abc import Sequence

import cv2
import numpy as np

DESCRIPTOR_SIZE = 16, 9
MIN_UNCERTAINTY_RATIO = 0.01  # Of the mean. Images without detections are ranked by diversity.


def compute_descriptor(pixels: np.ndarray) -> np.ndarray:
    """Map uint8 RGB [H, W, 3] to a vector of its layout and colors."""
    thumbnail = cv2.resize(pixels, DESCRIPTOR_SIZE, interpolation=cv2.INTER_AREA)
    return np.sqrt(thumbnail.ravel(), dtype=np.float32)  # This spreads the dark values.


def compute_class_uncertainty(
    scores: np.ndarray, classes: np.ndarray, class_count: int, threshold: float
) -> np.ndarray:
    """Sum the uncertainty of an image's detections by class. It is 1 at `threshold`."""
    closeness = np.interp(scores, [0, threshold, 1], [0, 1, 0])
    return np.bincount(classes, closeness**2, minlength=class_count)


def select_images(
    uncertainties: Sequence[np.ndarray], descriptors: Sequence[np.ndarray], count: int
) -> list[int]:
    """Return the indices of `count` images, the most valuable first.

    An image's value is its uncertainty, with higher weights for rare classes, times its distance
    from the nearest selected image.
    """
    class_uncertainties, vectors = np.stack(uncertainties), np.stack(descriptors)
    values = class_uncertainties @ class_uncertainties.sum(axis=0).clip(min=1) ** -0.5
    values += MIN_UNCERTAINTY_RATIO * values.mean() or 1
    distances, selected = np.full(len(vectors), np.inf), []
    index = int(values.argmax())
    for _ in range(min(count, len(vectors))):
        selected.append(index)
        distances = np.minimum(distances, np.linalg.norm(vectors - vectors[index], axis=1))
        distances[index] = -1
        index = int((values * distances).argmax())
    return selected
