"""The detector's test-time resize."""

from typing import Any

import numpy as np
from detectron2.data import transforms as T
from PIL import Image

from clipgap.data.images import resize_image


class _FixedOrderResizeTransform(T.ResizeTransform):
    def apply_image(self, img: np.ndarray, interp: Any = None) -> np.ndarray:
        size = self.new_w, self.new_h
        return np.asarray(resize_image(Image.fromarray(img), size, interp or self.interp))


class FixedOrderResize(T.ResizeShortestEdge):
    """detectron2's `ResizeShortestEdge` for uint8 images, computed by `resize_image`."""

    def get_transform(self, image: np.ndarray) -> T.Transform:
        resize = super().get_transform(image)
        if not isinstance(resize, T.ResizeTransform):  # A size of 0 keeps the image as it is.
            return resize
        return _FixedOrderResizeTransform(resize.h, resize.w, resize.new_h, resize.new_w)
