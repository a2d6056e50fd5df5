"""Classification results and caption drawing."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from clipgap.engine.prediction import Prediction
from clipgap.utils.drawing import create_thumbnail, draw_label

TOP_K = 5


@dataclass
class ClassificationPrediction(Prediction):
    probabilities: np.ndarray  # [classes]

    @property
    def name(self) -> str:
        return self.class_names[int(self.probabilities.argmax())]

    @property
    def score(self) -> float:
        return self.probabilities.max().item()

    def __repr__(self) -> str:
        return self._format_repr(f"{self.name} {self.score:.2f}")

    def facts(self) -> dict[str, Any]:
        order = np.argsort(-self.probabilities, kind="stable")[:TOP_K]
        top_classes = {self.class_names[i]: self.probabilities[i].item() for i in order}
        return {"class": self.name, "score": self.score, "likeliest": top_classes}

    def draw(self, threshold: float | None = None) -> Image.Image:
        return draw_caption(self.image, f"{self.name} {self.score:.2f}")


def draw_caption(image: Image.Image, text: str, max_size: int | None = None) -> Image.Image:
    canvas = create_thumbnail(image, max_size)
    font_size = max(12, min(canvas.size) // 20)
    draw_label(ImageDraw.Draw(canvas), text, (0, 0), font_size, (255, 255, 255))
    return canvas
