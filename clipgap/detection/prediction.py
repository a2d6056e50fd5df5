"""Detection results and box drawing."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, Self, overload

import numpy as np
from PIL import Image, ImageDraw

from clipgap.engine.prediction import Prediction
from clipgap.errors import UserError
from clipgap.utils.drawing import Color, create_thumbnail, draw_label
from clipgap.utils.palette import generate_colors

MIN_DRAWN_SCORE = 0.3  # For a model without a suggested threshold.


class Detection(NamedTuple):
    name: str
    score: float
    box: tuple[float, float, float, float]
    class_index: int


@dataclass
class DetectionPrediction(Prediction):
    """A sequence of D detections, sorted by descending score."""

    boxes: np.ndarray  # [D, 4] as x0, y0, x1, y1, in pixels of the original image.
    scores: np.ndarray  # [D]
    classes: np.ndarray  # [D] indices into `class_names`.
    suggested_threshold: float = field(default=0.0, repr=False)  # EVAL.THRESHOLD.

    @property
    def names(self) -> list[str]:
        return [self.class_names[index] for index in self.classes]

    @property
    def default_threshold(self) -> float:
        """The score below which detections are not drawn."""
        return self.suggested_threshold or MIN_DRAWN_SCORE

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        boxes = map(tuple, self.boxes.tolist())
        columns = self.names, self.scores.tolist(), boxes, self.classes.tolist()
        return map(Detection, *columns, strict=True)

    @overload
    def __getitem__(self, key: int) -> Detection: ...
    @overload
    def __getitem__(self, key: slice | np.ndarray | list[Any]) -> Self: ...
    def __getitem__(self, key: Any) -> Detection | Self:
        """Return one detection, or the prediction with those of a mask, slice or index list."""
        if isinstance(key, int | np.integer):
            return next(iter(self[[key]]))
        subset = copy(self)
        subset.boxes, subset.scores = self.boxes[key], self.scores[key]
        subset.classes = self.classes[key]
        return subset

    def __repr__(self) -> str:
        counts = Counter(self[self.scores >= self.default_threshold].names)
        summary = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        if weak_count := len(self) - counts.total():
            summary += f"{', and ' * bool(counts)}{weak_count} below {self.default_threshold:.2f}"
        return self._format_repr(summary or "no detections")

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`, for its trackers, zones and annotators."""
        try:
            import supervision
        except ImportError as error:
            raise UserError("to_supervision needs `pip install 'clipgap[supervision]'`.") from error
        return supervision.Detections(
            xyxy=self.boxes.astype(np.float32),
            confidence=self.scores.astype(np.float32),
            class_id=self.classes.astype(int),
            data={"class_name": np.array(self.names, str)},
        )

    def facts(self) -> dict[str, Any]:
        rows = zip(self.names, self.scores.tolist(), self.boxes.tolist(), strict=True)
        return {"detections": [{"class": c, "score": s, "box": b} for c, s, b in rows]}

    def draw(self, threshold: float | None = None) -> Image.Image:
        colors, names = _get_colors(len(self.class_names)), self.names
        if threshold is None:
            threshold = self.default_threshold
        visible = self.scores >= threshold
        annotations = [
            (self.boxes[i], f"{names[i]} {self.scores[i]:.2f}", colors[self.classes[i]])
            for i in np.flatnonzero(visible)[::-1]
        ]
        return draw_boxes(self.image, annotations)


def get_class_colors(classes: Sequence[str]) -> list[Color]:
    return list(_get_colors(len(classes)))


@cache
def _get_colors(count: int) -> Sequence[Color]:
    return [(red, green, blue) for red, green, blue in generate_colors(count).tolist()]


def draw_boxes(
    image: Image.Image,
    annotations: Iterable[tuple[np.ndarray, str, Color]],
    max_size: int | None = None,
) -> Image.Image:
    """Return a copy of the RGB `image` with a labeled box for each (box [4], text, color).

    If `max_size` is set, the copy is downscaled so that no side exceeds that many pixels.
    """
    canvas = create_thumbnail(image, max_size)
    draw, line_width = ImageDraw.Draw(canvas), max(1, min(canvas.size) // 250)
    for box, text, color in annotations:
        corners = (box * canvas.width / image.width).tolist()
        draw.rectangle(corners, outline=color, width=line_width)
        if text:
            draw_label(draw, text, (corners[0], corners[1]), 9 + 3 * line_width, color)
    return canvas
