"""A nearest-neighbor test for pairs of classes that a horizontal flip turns into each other.

N: objects. C: classes. Boxes are (x0, y0, x1, y1) in pixels.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol, runtime_checkable

import cv2
import numpy as np
import torch

from clipgap.data.formats.masks import MaskSample
from clipgap.data.images import UnreadableImageError
from clipgap.data.structures import BoxSample, Sample

MAX_OBJECTS, MAX_OBJECTS_PER_CLASS, MAX_OBJECTS_PER_IMAGE_AND_CLASS = 2000, 64, 2
CROP_SIZE, GRID_SIZE, ORIENTATION_COUNT = 24, 6, 4
FOREGROUND_SEARCH_SIZE = 96
# Below 1, so that position decides only between objects that look alike.
POSITION_WEIGHT = 0.5
# The minimum excess of the rate at which flipped objects swap classes, absolute and as a z-score.
MIN_EXCESS_RATE, MIN_Z_SCORE = 0.25, 2.5


@runtime_checkable
class _LabeledImage(Protocol):
    label: int


class _Object(NamedTuple):
    label: int
    image_index: int
    crop: np.ndarray  # RGB [CROP_SIZE, CROP_SIZE, 3] in uint8.
    center: np.ndarray  # (x, y), as fractions of the image size.

    def flip(self) -> _Object:
        center = np.array([1 - self.center[0], self.center[1]])
        return self._replace(crop=self.crop[:, ::-1], center=center)


def find_mirror_pairs(samples: Sequence[Sample], class_count: int) -> list[tuple[int, int]]:
    """Return the pairs of class indices that are mirror images in shape or in position."""
    objects = _sample_objects(samples, class_count)
    labels = np.array([item.label for item in objects])
    image_indices = np.array([item.image_index for item in objects])
    if len(set(labels)) < 2 or len(set(image_indices)) < 2:
        return []
    queries = [*objects, *(item.flip() for item in objects)]
    shape, color, position = (
        _compute_relative_distances(np.array(features, np.float32))
        for features in zip(*map(_compute_features, queries), strict=True)
    )
    is_same_image = np.tile(image_indices[:, None] == image_indices, (2, 1))
    pairs: set[tuple[int, int]] = set()
    for distances in (shape, shape + color + POSITION_WEIGHT * position):
        neighbors = np.where(is_same_image, np.inf, distances).argmin(axis=1)
        pairs.update(_find_swapped_classes(labels, *labels[neighbors].reshape(2, -1)))
    return sorted(pairs)


def _find_swapped_classes(
    labels: np.ndarray, predicted: np.ndarray, flipped_predicted: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Yield the pairs of classes whose flipped objects are predicted as each other.

    That must be more frequent than it is without the flip, and than the correct prediction.
    """
    classes, counts = np.unique(labels, return_counts=True)

    def compute_confusion_rates(predictions: np.ndarray) -> np.ndarray:
        confusion = np.zeros((len(classes), len(classes)))
        np.add.at(confusion, tuple(classes.searchsorted([labels, predictions])), 1)
        return confusion / counts[:, None]

    def average_over_pairs(values: np.ndarray) -> np.ndarray:
        return (values + values.T) / 2

    flipped_rates = compute_confusion_rates(flipped_predicted)
    swap_rates = average_over_pairs(flipped_rates)
    baseline_rates = np.maximum(
        average_over_pairs(compute_confusion_rates(predicted)),
        average_over_pairs(flipped_rates.diagonal()[:, None]),
    )
    # The standard error of a sign test between the two outcomes.
    errors = np.sqrt((swap_rates + baseline_rates) * average_over_pairs(1 / counts[:, None]) / 2)
    is_swapped = swap_rates - baseline_rates > np.maximum(MIN_EXCESS_RATE, MIN_Z_SCORE * errors)
    return map(tuple, classes[np.argwhere(np.triu(is_swapped))].tolist())


def _compute_features(item: _Object) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a grid of edge orientation strengths, a grid of colors, and the position."""
    grid = (GRID_SIZE, GRID_SIZE)
    pixels = item.crop.astype(np.float32)
    dy, dx = (np.gradient(pixels, axis=axis) for axis in (0, 1))
    angles = np.linspace(0, np.pi, ORIENTATION_COUNT, endpoint=False)
    energy = np.square(dx[..., None] * np.cos(angles) + dy[..., None] * np.sin(angles)).sum(axis=2)
    edges = np.sqrt(cv2.resize(energy, grid, interpolation=cv2.INTER_AREA)).ravel()
    colors = cv2.resize(pixels, grid, interpolation=cv2.INTER_AREA).ravel()
    return edges / max(np.linalg.norm(edges), 1), colors, item.center


def _compute_relative_distances(features: np.ndarray) -> np.ndarray:
    """Map features [2N, F] to their distances to the first N, [2N, N] with a mean of 1."""
    queries = torch.from_numpy(features - features.mean(axis=0))
    distances = torch.cdist(queries, queries[: len(queries) // 2]).numpy()
    return distances / (distances.mean() or 1)


def _sample_objects(samples: Sequence[Sample], class_count: int) -> list[_Object]:
    """Return a seeded sample of each class's objects. Only the images that it needs are decoded."""
    quota = np.clip(MAX_OBJECTS // class_count, 1, MAX_OBJECTS_PER_CLASS)
    objects, class_counts = [], Counter[int]()
    for index in np.random.default_rng(0).permutation(len(samples)).tolist():
        sample = samples[index]
        if not (labels := [i for i in _list_labels(sample) if class_counts[i] < quota]):
            continue
        with suppress(UnreadableImageError):  # Training reports it.
            pixels = sample.read()
            for label, box in _locate_objects(sample, pixels, labels):
                objects.append(_Object(label, index, *_crop_object(pixels, box)))
                class_counts[label] += 1
    return objects


def _list_labels(sample: Sample) -> list[int]:
    if isinstance(sample, BoxSample | MaskSample):
        return np.unique(sample.classes).tolist()
    return [sample.label] if isinstance(sample, _LabeledImage) else []


def _locate_objects(
    sample: Sample, pixels: np.ndarray, labels: list[int]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the label and the box of the largest objects of each of `labels`."""
    label_map = sample.read_labels() if isinstance(sample, MaskSample) else None
    for label in labels:
        if isinstance(sample, BoxSample):
            boxes = sample.boxes[sample.classes == label]
        elif label_map is not None:
            stats = cv2.connectedComponentsWithStats((label_map == label).view(np.uint8))[2][1:]
            boxes = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]])
        else:
            boxes = _locate_foreground(pixels)[None]
        order = np.argsort(-(boxes[:, 2:] - boxes[:, :2]).prod(axis=1), kind="stable")
        yield from ((label, box) for box in boxes[order[:MAX_OBJECTS_PER_IMAGE_AND_CLASS]])


def _locate_foreground(pixels: np.ndarray) -> np.ndarray:
    """Return the box around an image's strong edges: two standard deviations from their mean."""
    size = (FOREGROUND_SEARCH_SIZE, FOREGROUND_SEARCH_SIZE)
    thumbnail = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    energy = np.square(np.gradient(thumbnail, axis=(0, 1))).sum(axis=(0, 3))
    points = (np.argwhere(energy >= energy.max() / 4) + 0.5) * pixels.shape[:2] / size
    center, radius = points.mean(axis=0)[::-1], 2 * points.std(axis=0)[::-1]
    return np.concatenate([center - radius, center + radius])


def _crop_object(pixels: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `_Object.crop` and `_Object.center`. A margin keeps the outline inside the crop."""
    image_size = np.array(pixels.shape[1::-1])
    margin = (box[2:] - box[:2]) / CROP_SIZE
    left, top = np.floor(box[:2] - margin).clip(0, image_size - 1).astype(int)
    right, bottom = np.ceil(box[2:] + margin).clip((left + 1, top + 1)).astype(int)
    size = (CROP_SIZE, CROP_SIZE)
    crop = cv2.resize(pixels[top:bottom, left:right], size, interpolation=cv2.INTER_AREA)
    return crop, (box[:2] + box[2:]) / 2 / image_size
