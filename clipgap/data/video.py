"""Decoding video files into upright RGB frames with timestamps."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Self

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from clipgap.data.demuxer import VIDEO_SUFFIXES, Demuxer
from clipgap.data.images import IMAGE_SUFFIXES, MAX_PIXELS, UnreadableImageError

INPUT_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES


def is_video_path(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


@dataclass(frozen=True, slots=True)
class Frame:
    pixels: np.ndarray  # uint8 RGB [H, W, 3], upright and with square pixels.
    timestamp: float  # In seconds. NaN if the file has none, until `repair_timestamps`.
    duration: float  # In seconds.


class Video:
    """A context manager over the frames of a video file, which can be iterated once.

    The constructor raises `UnreadableImageError` if no frame can be decoded. Iteration continues
    past corrupt data, and `list_issues` then describes it. `width` and `height` are those of
    `first_frame`; later frames can have another size.
    """

    def __init__(self, path: Path, stride: int = 1) -> None:
        """Only every `stride`-th frame is converted and yielded."""
        self.path = path
        self._demuxer = demuxer = Demuxer(path)
        self._stream, self.fps = demuxer.stream, demuxer.fps
        duration = (demuxer.container.duration or 0) / av.time_base
        self.frame_count = self._stream.frames or round(duration * self.fps)  # An estimate.
        self._lost_frame_count = self._corrupt_frame_count = 0
        self._has_lost_start = False

        self._stride = stride
        frames = self._convert_frames(islice(self._decode_frames(), 0, None, stride))
        if (first_frame := next(frames, None)) is None:
            demuxer.container.close()
            raise UnreadableImageError(f"{path}: no frame of the video can be decoded")
        # Frames that are lost at the start must not shift the timestamps of the others.
        has_lost_start = self._has_lost_start or self._lost_frame_count
        origin = demuxer.start_time if has_lost_start else first_frame.timestamp
        self._frames = repair_timestamps(chain([first_frame], frames), origin)
        self.first_frame = first_frame
        self.height, self.width = first_frame.pixels.shape[:2]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._demuxer.container.close()

    def __iter__(self) -> Iterator[Frame]:
        return self._frames

    def list_issues(self) -> list[str]:
        """Return a "FILE: CAUSE" message for each kind of data loss, after a complete iteration."""
        causes = []
        if count := self._lost_frame_count:
            causes.append(f"{_format_count(count, 'frame')} that cannot be decoded")
        if count := self._corrupt_frame_count:
            causes.append(f"corrupt data in {_format_count(count, 'frame')}")
        if truncation := self._demuxer.describe_truncation():
            causes.append(truncation)
        elif count := self._demuxer.error_count:
            causes.append(f"the frames in {_format_count(count, 'corrupt section')} of the file")
        return [f"{self.path}: {cause}" for cause in causes]

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        packet_count = frame_count = corrupt_packet_count = 0
        is_interlaced = False
        for packet in chain(self._demuxer, [None]):  # None drains the decoder.
            if packet is not None and not packet.is_discard:
                self._has_lost_start |= not (packet_count or frame_count or packet.is_keyframe)
                packet_count += 1
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                self._lost_frame_count += 1
                continue
            corrupt_packet_count += packet is not None and packet.is_corrupt
            for frame in frames:
                frame_count += 1
                self._corrupt_frame_count += frame.is_corrupt
                is_interlaced |= frame.interlaced_frame
                yield frame
        # The demuxer and the decoder often flag the same frame.
        self._corrupt_frame_count = max(self._corrupt_frame_count, corrupt_packet_count)
        # Decoders drop a frame without an error if its reference is missing. An intact stream can
        # also have more packets than frames, such as one for each field.
        if (self._has_lost_start or self._lost_frame_count) and not is_interlaced:
            self._lost_frame_count = max(self._lost_frame_count, packet_count - frame_count)

    def _convert_frames(self, frames: Iterable[av.VideoFrame]) -> Iterator[Frame]:
        stream, reformatter, time_base = self._stream, VideoReformatter(), self._stream.time_base
        size, matrix, pixel_aspect = None, np.eye(2, dtype=np.int32), stream.sample_aspect_ratio
        for frame in frames:
            if size is None:
                # Read once: `side_data` creates a reference cycle, which delays freeing the frame.
                if (side_data := frame.side_data.get("DISPLAYMATRIX")) is not None:
                    matrix = np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2]
            elif size != (frame.width, frame.height):
                pixel_aspect = stream.cctx.sample_aspect_ratio
            size = (frame.width, frame.height)
            width = max(1, round(frame.width * float(pixel_aspect or 1)))
            pixels = None
            if width * frame.height <= MAX_PIXELS:
                with suppress(av.FFmpegError):
                    pixels = reformatter.reformat(frame, width, format="rgb24").to_ndarray()
            if pixels is None:
                self._lost_frame_count += 1
                continue
            timestamp = frame.best_effort_timestamp
            yield Frame(
                _apply_display_matrix(pixels, matrix),
                math.nan if timestamp is None else float(timestamp * time_base),
                self._get_duration(frame),
            )

    def _get_duration(self, frame: av.VideoFrame) -> float:
        """Return the seconds to the next yielded frame, which may lack a timestamp."""
        duration = float(max(0, frame.duration) * self._stream.time_base) or 1 / self.fps
        return self._stride * duration


def _apply_display_matrix(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Rotate by a multiple of 90° and flip. `matrix` [2, 2] maps stored (x, y) rows to display."""
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = cv2.transpose(pixels), matrix[::-1]
    if matrix[0, 0] < 0:
        pixels = cv2.flip(pixels, 1)
    return cv2.flip(pixels, 0) if matrix[1, 1] < 0 else pixels


def repair_timestamps(frames: Iterable[Frame], origin: float) -> Iterator[Frame]:
    """Make the timestamps relative to `origin` and strictly increasing.

    A frame whose timestamp is missing or out of order directly follows the previous frame. If the
    clock restarts, as in concatenated recordings, all later frames are shifted with it.
    """
    offset, previous_time, expected_time = -origin, -math.inf, 0.0
    for frame, next_frame in pairwise(chain(frames, [None])):
        assert frame is not None
        time = frame.timestamp + offset
        next_time = next_frame.timestamp + offset if next_frame else math.nan
        if previous_time < next_time < time or time <= previous_time < next_time:  # An outlier.
            time = expected_time if expected_time < next_time else (previous_time + next_time) / 2
        if not time > previous_time or time < 0:
            time = expected_time
            if not math.isnan(frame.timestamp):
                offset = time - frame.timestamp
        previous_time, expected_time = time, time + frame.duration
        yield replace(frame, timestamp=time)


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
