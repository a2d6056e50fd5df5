"""Square image views for classifiers, each cropped and resized in one operation."""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from PIL import Image

from clipgap.data.images import resize_image
from clipgap.data.resizing import get_center_box
from clipgap.data.structures import Sample

Box = tuple[float, float, float, float]
TRANSLATION_SCALE = 1.125
MIN_AREA_FRACTION = 0.08
MAX_ASPECT_RATIO = 4 / 3
MAX_ATTEMPTS = 10


def _get_full_box(width: int, height: int) -> Box:
    return 0, 0, width, height


def _sample_translated_box(width: int, height: int) -> Box:
    """Return Dassl's random translation: with probability 0.5, a crop of the upscaled image."""
    if np.random.rand() < 0.5:
        return _get_full_box(width, height)
    return _sample_box(width / TRANSLATION_SCALE, height / TRANSLATION_SCALE, width, height)


def _sample_resized_crop_box(width: int, height: int) -> Box:
    """Sample a box as torchvision's `RandomResizedCrop` does."""
    for _ in range(MAX_ATTEMPTS):
        area = width * height * np.random.uniform(MIN_AREA_FRACTION, 1)
        aspect_ratio = MAX_ASPECT_RATIO ** np.random.uniform(-1, 1)
        crop_width, crop_height = math.sqrt(area * aspect_ratio), math.sqrt(area / aspect_ratio)
        if crop_width <= width and crop_height <= height:
            return _sample_box(crop_width, crop_height, width, height)
    return get_center_box(width, height)


def _sample_box(crop_width: float, crop_height: float, width: int, height: int) -> Box:
    x, y = np.random.rand(2) * (width - crop_width, height - crop_height)
    return x, y, x + crop_width, y + crop_height


TEST_VIEW = "centre"
TRAINING_VIEWS = {
    "whole": _get_full_box,
    "translate": _sample_translated_box,
    "resized_crop": _sample_resized_crop_box,
}


@dataclass(frozen=True)
class SquareMapper:
    """Return "image", RGB [3, size, size] in uint8."""

    size: int
    view: str
    resampling: Image.Resampling
    full_image: bool = False  # Take the view from the image stretched to a square.
    flip: bool = True  # Flip training views horizontally with probability 0.5.

    def __call__(self, sample: Sample) -> dict[str, Any]:
        image = Image.fromarray(sample.read())
        box = self._select_box(*image.size)
        image = resize_image(image, (self.size, self.size), self.resampling, box)
        if self.flip and self.view != TEST_VIEW and np.random.rand() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return {"image": torch.from_numpy(np.array(image)).permute(2, 0, 1)}

    def _select_box(self, width: int, height: int) -> Box:
        select_box = TRAINING_VIEWS.get(self.view, get_center_box)
        if not self.full_image:
            return select_box(width, height)
        left, top, right, bottom = select_box(1, 1)
        return left * width, top * height, right * width, bottom * height

    def __repr__(self) -> str:
        """Omit default values, as fingerprints do: this string identifies the feature cache."""
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return f"SquareMapper({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"
