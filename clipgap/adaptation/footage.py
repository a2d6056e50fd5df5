"""Turning unlabeled images and videos into samples, without near-duplicates."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from clipgap.data.demuxer import Demuxer
from clipgap.data.formats.mask_layouts import is_ground_truth
from clipgap.data.images import UnreadableImageError, read_rgb
from clipgap.data.paths import list_files
from clipgap.data.sampled_video import SampledVideo
from clipgap.data.structures import Sample
from clipgap.data.video import INPUT_SUFFIXES, Frame, Video
from clipgap.errors import UserError
from clipgap.utils.console import Progress
from clipgap.utils.output_directory import save_image
from clipgap.utils.threads import map_in_background

MAX_DECODED_SECONDS = 600  # Of all videos. Beyond this, only keyframes are decoded.
MAX_KEYFRAME_GAP = 30  # In seconds. A video with sparser keyframes is decoded completely.
THUMBNAIL_SIZE = 96, 54
# An image is a near-duplicate unless this many thumbnail pixels change by this many gray levels.
# A local test keeps the frames of a fixed camera in which only a small object moves.
MIN_CHANGED_PIXELS, MIN_CHANGE = 2, 10
JPEG_QUALITY = 95
HASHED_BYTES = 2**16  # From each end of a file.
LOOKAHEAD = 4


def list_footage(paths: Iterable[Path]) -> list[Path]:
    """Return the images and videos among `paths` and in their directories, each once."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"No such file or directory: {path}.")
        candidates = list_files(path) if path.is_dir() else [path]
        matches = [
            x for x in candidates if x.suffix.lower() in INPUT_SUFFIXES and not is_ground_truth(x)
        ]
        if not matches:
            raise UserError(f"{path} has no image or video ({', '.join(INPUT_SUFFIXES)}).")
        for match in matches:
            files.setdefault(match.resolve(), match)
    return list(files.values())


def hash_footage(files: Iterable[Path]) -> str:
    """Return a digest of each file's size, start and end, which is independent of its location."""
    digest = hashlib.sha256()
    for path in files:
        with suppress(OSError), path.open("rb") as file:  # Reading it later reports the error.
            size = file.seek(0, 2)
            for offset in (0, max(0, size - HASHED_BYTES)):
                file.seek(offset)
                digest.update(b"%d %b" % (size, file.read(HASHED_BYTES)))
    return digest.hexdigest()[:16]


def compute_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Map uint8 RGB [H, W, 3] to gray levels of THUMBNAIL_SIZE."""
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    return cv2.resize(gray, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)


@dataclass
class FootageSampler:
    """Writes video frames to `directory` as JPEG files. Memory does not depend on their length."""

    directory: Path
    interval: float  # The minimum seconds between two frames of a video.
    skipped: list[str] = field(default_factory=list)  # "FILE: CAUSE" messages.
    duplicate_count: int = 0
    _previous_thumbnail: np.ndarray | None = None

    def sample_images(self, paths: Sequence[Path]) -> Iterator[Sample]:
        """Yield the images that differ from the previous one."""

        def read_image(path: Path) -> tuple[Sample, np.ndarray] | None:
            try:
                pixels = read_rgb(path)
            except UnreadableImageError as error:
                self.skipped.append(str(error))
                return None
            return _create_sample(path, pixels), compute_thumbnail(pixels)

        with Progress("Indexing images", len(paths)) as progress:
            for result in map_in_background(read_image, paths, LOOKAHEAD):
                progress.advance()
                if result and self._is_new(result[1]):
                    yield result[0]

    def sample_videos(
        self, paths_by_name: dict[str, Path], max_count: float = math.inf
    ) -> Iterator[Sample]:
        """Yield about `max_count` frames at most, as NAME_MILLISECONDS.jpg."""
        durations = {name: self._read_duration(path) for name, path in paths_by_name.items()}
        total_duration = sum(filter(None, durations.values()))
        interval = max(self.interval, total_duration / max_count)
        with Progress("Sampling videos", len(durations)) as progress:
            for name, path in paths_by_name.items():
                if durations[name] is not None:
                    is_long = total_duration > MAX_DECODED_SECONDS
                    keyframes_only = is_long and _has_second_keyframe(path)
                    with SampledVideo(path, interval, keyframes_only) as video:
                        yield from self._write_frames(video, name)
                        self.skipped += video.list_issues()
                progress.advance()

    def _write_frames(self, video: Video, name: str) -> Iterator[Sample]:
        def write_frame(frame: Frame) -> Sample | None:
            if not self._is_new(compute_thumbnail(frame.pixels)):
                return None
            path = self.directory / f"{name}_{round(1000 * frame.timestamp):09}.jpg"
            save_image(Image.fromarray(frame.pixels), path, quality=JPEG_QUALITY)
            return _create_sample(path, frame.pixels)

        self._previous_thumbnail = None
        return filter(None, map_in_background(write_frame, video, LOOKAHEAD))

    def _read_duration(self, path: Path) -> float | None:
        try:
            with Video(path) as video:
                return video.frame_count / video.fps
        except UnreadableImageError as error:
            self.skipped.append(str(error))
            return None

    def _is_new(self, thumbnail: np.ndarray) -> bool:
        if self._previous_thumbnail is not None:
            is_changed = cv2.absdiff(thumbnail, self._previous_thumbnail) >= MIN_CHANGE
            if np.count_nonzero(is_changed) < MIN_CHANGED_PIXELS:
                self.duplicate_count += 1
                return False
        self._previous_thumbnail = thumbnail
        return True


def _has_second_keyframe(path: Path) -> bool:
    """Return False if MAX_KEYFRAME_GAP passes without one, as in a stream with intra refresh."""
    demuxer = Demuxer(path)
    with demuxer.container:
        packets = islice(demuxer, 1, round(MAX_KEYFRAME_GAP * demuxer.fps))
        return any(packet.is_keyframe for packet in packets)


def _create_sample(path: Path, pixels: np.ndarray) -> Sample:
    return Sample(path.stem, path, pixels.shape[1], pixels.shape[0], apply_exif=True)
