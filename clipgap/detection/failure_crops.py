"""Enlarged views of a detector's errors, with labels that cover no box."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from clipgap.utils.drawing import Color, draw_label, measure_label

VIEW_SIZE = np.array([640, 400])  # Width and height, in pixels.
CONTEXT_FACTOR = 3  # A view covers this multiple of the central error's width and height.
MAX_ZOOM = 5
LINE_WIDTH, FONT_SIZE = 2, 15


def choose_window(image_size: tuple[int, int], errors: np.ndarray) -> np.ndarray:
    """Return the integer window [4] that has the most of `errors` [E, 4], around one of them."""
    centers = (errors[:, :2] + errors[:, 2:]) / 2
    scales = (CONTEXT_FACTOR * (errors[:, 2:] - errors[:, :2]) / VIEW_SIZE).max(axis=1)
    sizes = np.minimum(scales.clip(min=1 / MAX_ZOOM)[:, None] * VIEW_SIZE, image_size).round()
    starts = (centers - sizes / 2).clip(0, image_size - sizes).round()
    windows = np.hstack([starts, starts + sizes])[:100]
    is_inside = (windows[:, None, :2] <= centers) & (centers <= windows[:, None, 2:])
    # Per unit of side length: a window around a large error would leave the others too small.
    densities = is_inside.all(axis=2).sum(axis=1) / sizes[:100, 0]
    return windows[densities.argmax()].astype(int)


def draw_window(
    image: Image.Image, window: np.ndarray, annotations: Sequence[tuple[np.ndarray, str, Color]]
) -> Image.Image:
    """Enlarge `window` [4] to VIEW_SIZE, and outline each (box [4], text, color) from outside."""
    window_size = window[2:] - window[:2]
    zoom = (VIEW_SIZE / window_size).min()
    size = (zoom * window_size).round().clip(min=1).astype(int)
    canvas = image.resize(size.tolist(), Image.Resampling.BICUBIC, tuple(window.tolist()))
    boxes = np.array([box for box, _, _ in annotations]).reshape(-1, 4)
    boxes = (boxes - np.tile(window[:2], 2)) * zoom + LINE_WIDTH * np.array([-1, -1, 1, 1])
    visible = np.flatnonzero(_intersects(boxes, np.r_[0, 0, size])).tolist()
    draw, occupied = ImageDraw.Draw(canvas), boxes[visible]
    for index in visible:
        draw.rectangle(boxes[index].tolist(), outline=annotations[index][2], width=LINE_WIDTH)
    for index in visible:
        _, text, color = annotations[index]
        label_size = measure_label(text, FONT_SIZE)
        if text and (label := place_label(boxes[index], label_size, size, occupied)) is not None:
            draw_label(draw, text, (label[0], label[3] - 1), FONT_SIZE, color)
            occupied = np.vstack([occupied, label])
    return canvas


def place_label(
    box: np.ndarray, label_size: tuple[int, int], image_size: np.ndarray, occupied: np.ndarray
) -> np.ndarray | None:
    """Return a rectangle next to `box` that hides none of `occupied` [K, 4], if there is one.

    It may lie on a box that is much larger than itself.
    """
    (x0, y0, x1, y1), (width, height) = box, label_size
    occupied = occupied[(occupied[:, 2:] - occupied[:, :2] < 3 * np.array(label_size)).any(axis=1)]
    corners = [(x, y) for y in (y0 - height, y1) for x in (x0, x1 - width)]
    for corner in (*corners, (x1, y0), (x0 - width, y0), (x0, y0)):
        start = np.clip(corner, 0, np.maximum(image_size - label_size, 0))
        if not _intersects(occupied, label := np.r_[start, start + label_size]).any():
            return label
    return None


def _intersects(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    margin = 0.01  # Adjacent boxes share an edge, up to rounding.
    return ((boxes[:, :2] + margin < box[2:]) & (box[:2] + margin < boxes[:, 2:])).all(axis=1)
