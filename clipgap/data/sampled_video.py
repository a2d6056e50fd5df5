"""Decoding a video's frames at intervals of time."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from fractions import Fraction
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import av

from clipgap.data.demuxer import Demuxer
from clipgap.data.video import Video
from clipgap.utils.threads import map_in_background

MAX_DECODERS = 4  # With more, converting and writing the frames limits the speed.


class SampledVideo(Video):
    """Yields frames that are at least `interval` seconds apart.

    With `keyframes_only`, nothing but the selected keyframes is decoded.
    """

    def __init__(self, path: Path, interval: float, keyframes_only: bool) -> None:
        self._interval, self._keyframes_only = interval, keyframes_only
        super().__init__(path)

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        if not self._keyframes_only:
            frames = enumerate(super()._decode_frames())
            yield from self._select_by_time(frames, lambda frame: frame.best_effort_timestamp)
            return
        keyframes = (item for item in enumerate(self._demuxer) if _is_shown_keyframe(item[1]))
        yield from self._decode_keyframes(self._select_by_time(keyframes, lambda x: x.pts))

    def _decode_keyframes(self, packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
        """Decode in parallel. Draining and flushing make each keyframe independent, like a seek."""
        decoders: SimpleQueue[av.VideoCodecContext] = SimpleQueue()

        def decode_packet(packet: av.Packet) -> tuple[list[av.VideoFrame], Any]:
            decoder = decoders.get()
            try:
                return decoder.decode(packet) + decoder.decode(None), decoder.sample_aspect_ratio
            except av.FFmpegError:
                return [], None
            finally:
                decoder.flush_buffers()
                decoders.put(decoder)

        with ExitStack() as stack:
            decoder_count = min(MAX_DECODERS, os.process_cpu_count() or 1)
            for demuxer in map(Demuxer, [self.path] * decoder_count):
                stack.enter_context(demuxer.container)
                decoders.put(demuxer.stream.cctx)
            results = map_in_background(decode_packet, packets, 2 * decoder_count, decoder_count)
            for frames, pixel_aspect in stack.enter_context(closing(results)):
                self._lost_frame_count += not frames
                self._corrupt_frame_count += sum(frame.is_corrupt for frame in frames)
                self._stream.cctx.sample_aspect_ratio = pixel_aspect or Fraction(1)
                yield from frames

    def _get_duration(self, frame: av.VideoFrame) -> float:
        return max(self._interval, super()._get_duration(frame))

    def _select_by_time[Item](
        self, indexed_items: Iterable[tuple[int, Item]], get_timestamp: Callable[[Item], int | None]
    ) -> Iterator[Item]:
        """Select from (frame index, item) pairs. A timestamp is in units of the time base."""
        previous_time, time_base = -math.inf, float(self._stream.time_base)
        for index, item in indexed_items:
            timestamp = get_timestamp(item)
            time = index / self.fps if timestamp is None else timestamp * time_base
            # The clock restarts in concatenated recordings. The margin covers its rounding.
            if abs(time - previous_time) >= self._interval - 0.5 / self.fps:
                previous_time = time
                yield item


def _is_shown_keyframe(packet: av.Packet) -> bool:
    return packet.is_keyframe and not packet.is_discard  # A trimmed file hides its first packets.
