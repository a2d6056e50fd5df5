"""On-disk cache of images at their training size, so that large files are decoded only once."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from detectron2.utils import comm
from PIL import Image

from clipgap.data.formats.masks import MaskSample
from clipgap.data.images import resize_image
from clipgap.data.resizing import compute_segmenter_size
from clipgap.data.structures import Sample

Size = tuple[int, int]  # Width and height.


def resolve_size(size_spec: Sequence[int], sample: Sample) -> Size:
    """Return the (width, height) that `size_spec` specifies for `sample`."""
    return compute_segmenter_size((sample.width, sample.height), size_spec)


def read_resized(sample: Sample, size: Size) -> np.ndarray:
    """Return RGB [H, W, 3] in uint8. For a `MaskSample`, the labels are a fourth channel."""
    image = Image.fromarray(sample.read())
    pixels = np.asarray(resize_image(image, size, Image.Resampling.BICUBIC))
    if isinstance(sample, MaskSample):
        return np.dstack([pixels, sample.read_labels(size)])
    return pixels


class ResizedCache:
    """Cache `read_resized` for as many samples as fit. The files are shared across processes."""

    def __init__(self, directory: Path, max_gigabytes: float) -> None:
        self.directory = directory
        self._free_bytes = min(
            max_gigabytes * 1e9, shutil.disk_usage(directory.parents[1]).free / 2
        )
        self._file_names: dict[tuple[Path, Path | None, Size], str] = {}

    def reserve(self, samples: Iterable[Sample], size_spec: Sequence[int]) -> None:
        """Allocate space up front, so that loader workers need not coordinate on free space."""
        for sample in samples:
            size = resolve_size(size_spec, sample)
            self._free_bytes -= 4 * size[0] * size[1]
            self._file_names.setdefault(
                _get_cache_key(sample, size),
                f"{len(self._file_names)}.npy" * (self._free_bytes >= 0),
            )

    def read(self, sample: Sample, size: Size) -> np.ndarray:
        file_name = self._file_names.get(_get_cache_key(sample, size))
        if file_name and (self.directory / file_name).exists():
            return np.load(self.directory / file_name)
        pixels = read_resized(sample, size)
        if file_name:
            temporary_path = self.directory / f"{comm.get_rank()}.{os.getpid()}.{file_name}"
            with suppress(OSError):  # A failed cache write must not stop training.
                np.save(temporary_path, pixels)
                temporary_path.replace(self.directory / file_name)
        return pixels

    @contextmanager
    def open(self) -> Iterator[None]:
        if comm.is_main_process():
            shutil.rmtree(self.directory, ignore_errors=True)  # Stale files from a killed run.
            self.directory.mkdir(parents=True, exist_ok=True)
        comm.synchronize()
        try:
            yield
        finally:
            if comm.is_main_process():
                shutil.rmtree(self.directory, ignore_errors=True)


def _get_cache_key(sample: Sample, size: Size) -> tuple[Path, Path | None, Size]:
    return sample.path, sample.label_path if isinstance(sample, MaskSample) else None, size
