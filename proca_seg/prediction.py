"""Segmentation results."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from clipgap.engine.prediction import Prediction
from clipgap.utils.palette import get_mask_palette, to_palette_image

OVERLAY_OPACITY = 0.5
MAX_LISTED_CLASSES = 5


@dataclass
class SegmentationPrediction(Prediction):
    labels: np.ndarray  # [H, W] in uint8: indices into `class_names`.

    def __repr__(self) -> str:
        counts = Counter(self.facts()["pixels"]).most_common(MAX_LISTED_CLASSES)
        fractions = (f"{name} {count / self.labels.size:.0%}" for name, count in counts if count)
        return self._format_repr(", ".join(fractions))

    def facts(self) -> dict[str, Any]:
        counts = Image.fromarray(self.labels).histogram()
        return {"pixels": dict(zip(self.class_names, counts, strict=False))}

    def label_map(self) -> Image.Image:
        return to_palette_image(self.labels, get_mask_palette(self.class_names))

    def draw(self, threshold: float | None = None) -> Image.Image:
        return Image.blend(self.image, self.label_map().convert("RGB"), OVERLAY_OPACITY)
