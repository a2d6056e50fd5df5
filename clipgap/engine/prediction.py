"""The base class of the results that `Predictor` returns."""

import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from clipgap.utils.drawing import create_thumbnail

NOTEBOOK_IMAGE_SIZE = 1280


@dataclass
class _PredictionFields:
    image: Image.Image = field(repr=False)  # RGB, with the EXIF orientation applied.
    class_names: Sequence[str] = field(repr=False)
    # For a frame of a video or stream, the seconds from its start.
    timestamp: float | None = field(default=None, init=False)


class Prediction(_PredictionFields, ABC):
    """A model's prediction for one image. Subclasses are dataclasses.

    `image` may be given as a uint8 array [H, W, 3], which is converted when it is first read.
    """

    _image: Image.Image | np.ndarray

    @property
    def image(self) -> Image.Image:
        if isinstance(self._image, np.ndarray):
            self._image = Image.fromarray(self._image)
        return self._image

    @image.setter
    def image(self, image: Image.Image | np.ndarray) -> None:
        self._image = image

    @property
    def image_size(self) -> tuple[int, int]:
        """The (width, height) of `image`."""
        image = self._image
        return (image.shape[1], image.shape[0]) if isinstance(image, np.ndarray) else image.size

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """Return the prediction as a JSON-serializable dict."""

    @abstractmethod
    def draw(self, threshold: float | None = None) -> Image.Image:
        """Draw on a copy of the image. `threshold` is the minimum score of a drawn box."""

    def _repr_jpeg_(self) -> bytes:
        """Return the drawing, which a notebook displays."""
        buffer = io.BytesIO()
        create_thumbnail(self.draw(), NOTEBOOK_IMAGE_SIZE).save(buffer, "JPEG", quality=90)
        return buffer.getvalue()

    def _format_repr(self, summary: str) -> str:
        width, height = self.image_size
        time = "" if self.timestamp is None else f" at {self.timestamp:.2f} s"
        return f"<{type(self).__name__} {width}×{height}{time}: {summary}>"

    def label_map(self) -> Image.Image | None:
        """Return the class index of each pixel, or None if the task does not predict one."""
        return None
