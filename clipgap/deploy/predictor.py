"""The Python inference API for a trained model."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard, overload

import cv2
import numpy as np
from PIL import Image

from clipgap.data.images import UnreadableImageError, convert_to_8_bit, read_rgb, to_rgb
from clipgap.data.live import describe_source, is_live_source, read_live_frames
from clipgap.data.video import Frame, Video, is_video_path
from clipgap.deploy.backend import Backend, PreparedInput
from clipgap.deploy.exported_backend import ExportedBackend
from clipgap.engine.prediction import Prediction
from clipgap.errors import UserError, format_names
from clipgap.runtimes.files import check_model_file_runtime, is_exported_file
from clipgap.utils.console import log_warnings
from clipgap.utils.strings import normalize_name

if TYPE_CHECKING:
    from detectron2.config import CfgNode
    from torch import nn

    from clipgap.engine.task import Task

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray
# Each prediction holds its image, so the list for a long video would exhaust the memory.
MAX_LISTED_PIXELS = 500_000_000


class Predictor:
    """Run a model file or an exported file on images or a video. Needs no config or network access.

    An exported file (.onnx or .xml) runs on CPU, without torch or detectron2, in `runtime`:
    "openvino", "onnxruntime", or "auto" for the fastest one that is installed.

    An array is uint8 [H, W, 3] in RGB order, or BGR (as from OpenCV) if `colour_order` is "bgr".
    Grayscale [H, W], alpha [H, W, 4] and uint16 are also supported. `threshold` is the score that
    a detection must exceed. Results are in the input image's coordinates, after any EXIF rotation.

    `device` is "cpu" or "cuda". `classes` names the classes whose detections are returned. Only
    every `stride`-th frame of a video, camera or stream is processed.

    `threshold`, `classes`, `stride`, `colour_order` and `batch_size` can be assigned. Assigning any
    other public attribute raises `AttributeError`.
    """

    __slots__ = (
        *("__weakref__", "_backend", "_batch_size", "_class_indices"),
        *("_colour_order", "_path", "_stride", "_threshold"),
    )

    def __init__(
        self,
        weights: str | os.PathLike[str],
        *,
        threshold: float | None = None,
        classes: Iterable[str] | None = None,
        stride: int = 1,
        device: str | None = None,
        colour_order: str = "rgb",
        overrides: Sequence[Any] = (),
        runtime: str = "auto",
    ) -> None:
        self.colour_order, self.stride, self._path = colour_order, stride, Path(weights)
        if device is not None:
            overrides = [*overrides, "MODEL.DEVICE", _parse_device(device, overrides)]
        self._backend = _open_backend(self._path, overrides, runtime)
        if threshold is not None and self.threshold_key in overrides[::2]:
            raise UserError(f"Set either threshold or {self.threshold_key}, not both.")
        self.threshold, self.batch_size = threshold, self._backend.default_batch_size
        self.classes = classes

    @property
    def cfg(self) -> CfgNode:
        """The frozen config. To change a key, pass `overrides` to the constructor."""
        return self._get_model_file_attribute("cfg")

    @property
    def model(self) -> nn.Module:
        return self._get_model_file_attribute("model")

    @property
    def task(self) -> Task:
        return self._get_model_file_attribute("task")

    @property
    def class_names(self) -> list[str]:
        return self._backend.class_names

    @property
    def runtime(self) -> str:
        """The library that runs the model: "pytorch", "openvino" or "onnxruntime"."""
        return self._backend.runtime

    @property
    def is_detector(self) -> bool:
        return self._backend.is_detector

    @property
    def threshold_key(self) -> str:
        """The config key of the score threshold, or "" unless the model is a `Detector`."""
        return getattr(self._backend, "threshold_key", "")

    @property
    def threshold(self) -> float | None:
        """The score that a detection must exceed. None selects the value in the model's config."""
        return self._threshold

    @threshold.setter
    def threshold(self, threshold: float | None) -> None:
        is_valid = isinstance(threshold, Real) and 0 <= threshold <= 1 and self._backend.is_detector
        if threshold is not None and not is_valid:
            raise UserError(
                f"threshold={threshold!r} is invalid for {self._path}: it must be "
                "a number from 0 to 1, and applies only to a detector."
            )
        threshold = None if threshold is None else float(threshold)
        self._backend.set_threshold(threshold)
        self._threshold = threshold

    @property
    def classes(self) -> list[str] | None:
        """The classes whose detections are returned. None selects all."""
        indices = self._class_indices
        return None if indices is None else [self.class_names[index] for index in indices]

    @classes.setter
    def classes(self, classes: Iterable[str] | None) -> None:
        if classes is None:
            self._class_indices: list[int] | None = None
            return
        names = [classes] if isinstance(classes, str) else list(classes)
        indices = {normalize_name(name): index for index, name in enumerate(self.class_names)}
        keys = [normalize_name(str(name)) for name in names]
        if not (self.is_detector and keys and indices.keys() >= set(keys)):
            raise UserError(
                f"classes={names!r} is invalid for {self._path}: it applies only to a detector, "
                f"and must name some of {format_names(self.class_names, 30)}."
            )
        self._class_indices = [indices[key] for key in keys]

    @property
    def stride(self) -> int:
        return self._stride

    @stride.setter
    def stride(self, stride: int) -> None:
        self._stride: int = _require_positive_int("stride", stride)

    @property
    def colour_order(self) -> str:
        return self._colour_order

    @colour_order.setter
    def colour_order(self, colour_order: str) -> None:
        if colour_order not in ("rgb", "bgr"):
            raise UserError(f'colour_order is {colour_order!r}, but must be "rgb" or "bgr".')
        self._colour_order = colour_order

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        self._batch_size: int = _require_positive_int("batch_size", batch_size)

    @overload
    def __call__(self, images: ImageSource) -> Any: ...
    @overload
    def __call__(self, images: Iterable[ImageSource]) -> list[Any]: ...
    def __call__(self, images: ImageSource | Iterable[ImageSource]) -> Any:
        """Return a `Prediction` for one image, or a list for several images or a short video."""
        if is_live_source(images):
            raise UserError(
                f"A list cannot hold {describe_source(images)}, which may never end. Iterate over "
                "`predictor.stream(source)`."
            )
        if not _is_video(images):
            return next(self.stream(images)) if _is_single(images) else list(self.stream(images))
        predictions, pixel_count = [], 0
        for prediction in self.stream(images):
            predictions.append(prediction)
            pixel_count += math.prod(prediction.image_size)
            if pixel_count > MAX_LISTED_PIXELS:
                raise UserError(
                    f"{images} has over {MAX_LISTED_PIXELS:,} pixels, which is too many to return "
                    "as a list. Iterate over `predictor.stream(path)`."
                )
        return predictions

    def stream(self, images: ImageSource | int | Iterable[Any]) -> Iterator[Any]:
        """Yield predictions in constant memory, for images, a video, a camera index or a URL.

        Live frames are not batched, and those that arrive while the caller is busy are dropped.
        """
        try:
            if is_live_source(images):
                with closing(read_live_frames(images, self.stride)) as frames:
                    yield from self.run(map(self.prepare, frames), batch_size=1)
            elif _is_video(images):
                with Video(Path(images).expanduser(), self.stride) as video:
                    yield from self.run(map(self.prepare, video))
                    log_warnings([f"Skipping {issue}." for issue in video.list_issues()])
            else:
                sources: Any = [images] if _is_single(images) else images
                yield from self.run(map(self.prepare, sources))
        except UnreadableImageError as error:
            raise UserError(f"Cannot use {error}.") from error

    def prepare(self, source: ImageSource | Frame) -> PreparedInput:
        """Decode and preprocess one image. May raise `UnreadableImageError`."""
        if _is_video(source):
            raise UserError(f"{source} is a video. Pass its path alone, not in a list of images.")
        if isinstance(source, Frame):
            path, pixels = Path("the frame"), source.pixels
        elif isinstance(source, str | os.PathLike):
            path, pixels = Path(source), read_rgb(Path(source).expanduser())
        else:
            path, pixels = Path("the image"), self._to_rgb_array(source)
        inputs = self._backend.prepare(pixels, path)
        if isinstance(source, Frame):
            inputs["timestamp"] = source.timestamp
        return pixels, inputs

    def run(self, prepared: Iterable[PreparedInput], batch_size: int = 0) -> Iterator[Prediction]:
        predictions: Iterator[Any] = self._backend.run(prepared, batch_size or self.batch_size)
        if (indices := self._class_indices) is None:
            return predictions
        return (prediction[np.isin(prediction.classes, indices)] for prediction in predictions)

    def _get_model_file_attribute(self, name: str) -> Any:
        if not hasattr(self._backend, name):
            raise AttributeError(f"The Predictor of the exported file {self._path} has no {name}.")
        return getattr(self._backend, name)

    def _to_rgb_array(self, source: Image.Image | np.ndarray) -> np.ndarray:
        if isinstance(source, Image.Image):
            return to_rgb(source.copy())
        if not isinstance(source, np.ndarray):
            raise UserError(
                f"Expected a path, a PIL image or a NumPy array, got {type(source).__name__}."
            )
        has_valid_channels = source.shape[2:] in ((), (1,), (3,), (4,))
        has_valid_shape = source.size and source.ndim >= 2 and has_valid_channels
        if not has_valid_shape or source.dtype not in (np.uint8, np.uint16):
            raise UserError(
                f"An image array must be [H, W, 3] in uint8, got shape {list(source.shape)} "
                f"and dtype {source.dtype}."
            )
        pixels = convert_to_8_bit(source) if source.dtype == np.uint16 else source
        if pixels.shape[2:] == (1,):
            pixels = pixels[..., 0]
        if pixels.ndim == 3 and self.colour_order == "bgr":
            conversion_code = cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA
            pixels = cv2.cvtColor(pixels, conversion_code)
        if pixels.shape[2:] != (3,):
            return to_rgb(Image.fromarray(pixels))
        # The prediction keeps the array, and a camera loop may overwrite the caller's.
        return source.copy() if pixels is source else pixels


def _open_backend(path: Path, overrides: Sequence[Any], runtime: str) -> Backend:
    if is_exported_file(path):
        return ExportedBackend(path, overrides, runtime)
    check_model_file_runtime(path, runtime)
    from clipgap.deploy.torch_backend import TorchBackend

    return TorchBackend(path, overrides)


def _parse_device(device: object, overrides: Sequence[Any]) -> str:
    if "MODEL.DEVICE" in overrides[::2]:
        raise UserError("Set either device or MODEL.DEVICE, not both.")
    if str(device) not in ("cpu", "cuda", "cuda:0"):
        raise UserError(
            f'device is {device!r}, but must be "cpu" or "cuda". To select a GPU, set '
            "CUDA_VISIBLE_DEVICES."
        )
    return str(device).removesuffix(":0")


def _require_positive_int(name: str, value: object) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise UserError(f"{name} is {value!r}, but must be a positive integer.")
    return int(value)


def _is_video(source: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(source, str | os.PathLike) and is_video_path(Path(source))


def _is_single(source: object) -> bool:
    """Return False for an iterable of images, including an array [N, H, W, 3]."""
    if isinstance(source, np.ndarray):
        return source.ndim != 4
    is_tensor = hasattr(source, "__dlpack__")  # Rejected as a whole, and not row by row.
    return is_tensor or isinstance(source, str | bytes) or not isinstance(source, Iterable)
