"""Class-wise non-maximum suppression on NumPy arrays."""

import cv2
import numpy as np

PREFIX_GROWTH = 2


def suppress_boxes(
    boxes: np.ndarray, classes: np.ndarray, iou_threshold: float, max_count: int
) -> np.ndarray:
    """Return the indices of the first `max_count` boxes that NMS keeps, or of all if negative.

    `boxes` [K, 4] are x0, y0, x1, y1, sorted by descending score.
    """
    box_count = len(boxes)
    max_count = box_count if max_count < 0 else min(max_count, box_count)
    if not max_count:
        return np.empty(0, np.int64)
    rectangles = boxes.astype(np.float64)  # Becomes x, y, width, height.
    rectangles[:, 2:] -= rectangles[:, :2]
    # OpenCV suppresses one empty rectangle by another, wherever they are.
    rectangles[:, 2:] = rectangles[:, 2:].clip(min=1e-6)
    rectangles[:, 0] += classes * (np.ptp(boxes).item() + 1)  # Separates the classes.
    ranks = np.arange(box_count, 0, -1, dtype=np.float32)
    # A box depends only on those before it. NMS is quadratic, so stop at a sufficient prefix.
    length = max_count
    while True:
        length *= PREFIX_GROWTH
        keep = cv2.dnn.NMSBoxes(rectangles[:length], ranks[:length], 0, iou_threshold)  # type: ignore[arg-type]
        if len(keep) >= max_count or length >= box_count:
            return np.asarray(keep[:max_count], np.int64)
