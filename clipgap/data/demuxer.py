"""Reading the packets of a video file, without opening any other file or URL."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import av
from av.stream import Disposition

from clipgap.data.images import MAX_PIXELS, UnreadableImageError

# The allowed FFmpeg demuxers and their usual suffixes. FFmpeg selects a demuxer by content, so this
# must include none that opens other files or URLs, as hls, dash, concat, sdp and image2 do.
_DEMUXER_SUFFIXES = {
    "mov": (".mp4", ".m4v", ".mov", ".3gp"),
    "matroska": (".mkv", ".webm"),
    "avi": (".avi",),
    "mpegts": (".ts", ".mts", ".m2ts"),
    "mpeg": (".mpg", ".mpeg", ".vob"),
    "asf": (".wmv", ".asf"),
    "flv": (".flv",),
    "mxf": (".mxf",),
    "ogg": (".ogv",),
    "dhav": (".dav",),
    "yuv4mpegpipe": (".y4m",),
    "h264": (".h264", ".264"),
    "hevc": (".h265", ".265", ".hevc"),
    "mjpeg": (".mjpeg", ".mjpg"),
    "mpegvideo": (".m2v",),
    "jpeg_pipe": (),
    "mpjpeg": (),
    "m4v": (),
}
VIDEO_SUFFIXES = tuple(chain.from_iterable(_DEMUXER_SUFFIXES.values()))
_OPEN_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": ",".join(_DEMUXER_SUFFIXES),
    "fflags": "-genpts",  # Generated timestamps are out of order in an AVI file with B-frames.
}
# The sortdts flag reads an AVI file through its index, so that a corrupt chunk does not shift the
# later timestamps. A larger file has several segments, and the last one can lack an index.
MAX_INDEXED_AVI_BYTES = 2**30
# These demuxers skip corrupt data, and report that only in FFmpeg's log.
_RESYNCING_DEMUXERS = ("matroska,webm", "flv")
_LOG_LOCK = threading.Lock()  # FFmpeg's log settings are global.
DEFAULT_FPS = 25.0  # For files that declare no frame rate.
# A file is truncated if its packets end this long before the declared duration.
TOLERANCE_FRAMES = 2.5
AUDIO_TOLERANCE_SECONDS = 0.25  # Added if the file has audio, for the delay of its codec.


class Demuxer:
    """The packets of a file's main video stream. All times are in seconds.

    The constructor raises `UnreadableImageError` if the file has no such stream.
    """

    def __init__(self, path: Path) -> None:
        self.error_count = 0  # The number of positions at which corrupt data was skipped.
        try:
            options = dict(_OPEN_OPTIONS)
            if path.stat().st_size < MAX_INDEXED_AVI_BYTES:
                options["fflags"] += "+sortdts"
            with self._count_logged_errors():
                self.container = av.open(path, "r", container_options=options)
        except OSError as error:
            raise UnreadableImageError(f"{path}: {error.strerror}") from error
        except av.FFmpegError as error:
            raise UnreadableImageError(
                f"{path}: not a video in a supported format, or its header is missing"
            ) from error
        self.stream = stream = self._select_stream(path)
        # With frame threads, a corrupt packet near the end would discard all the frames after it.
        stream.cctx.thread_type = "SLICE"
        stream.cctx.options = {"max_pixels": MAX_PIXELS}
        is_raw = self.container.format.flags & av.format.Flags.no_timestamps.value
        average_rate = None if is_raw else stream.average_rate  # A placeholder in a raw stream.
        self.fps = float(average_rate or stream.guessed_rate or DEFAULT_FPS)
        self.start_time = float((stream.start_time or 0) * stream.time_base)
        self._declared_end_time, self._end_time = self._read_end_time(), 0.0
        self._packet_count, self._has_failed = 0, False

    def __iter__(self) -> Iterator[av.Packet]:
        """Yield the packets, and resume after a read error unless another one directly follows."""
        # A header without a frame count declares the duration of the longest stream.
        streams = [self.stream] if self.stream.frames else list(self.container.streams)
        packets = self.container.demux(*streams)
        while True:
            try:
                with self._count_logged_errors():
                    packet = next(packets, None)
            except av.FFmpegError:
                if self._has_failed:
                    return
                self.error_count, self._has_failed = self.error_count + 1, True
                packets = self.container.demux(*streams)
                continue
            if packet is None:
                return
            if not packet.size:
                continue
            timestamp = packet.dts if packet.pts is None else packet.pts
            end_time = ((timestamp or 0) + (packet.duration or 0)) * packet.time_base
            self._end_time, self._has_failed = max(self._end_time, float(end_time)), False
            if packet.stream_index == self.stream.index:
                self._packet_count += 1
                yield packet

    def describe_truncation(self) -> str | None:
        """After the last packet, describe what is missing at the end of the file, if anything."""
        remainder = f"all frames after {self._end_time - self.start_time:.2f} s"
        has_all_packets = 0 < self.stream.frames <= self._packet_count
        tolerance = TOLERANCE_FRAMES / self.fps
        if self.container.streams.audio:
            tolerance += AUDIO_TOLERANCE_SECONDS
        if self._end_time + tolerance < self._declared_end_time and not has_all_packets:
            duration = self._declared_end_time - self.start_time
            return f"{remainder} of {duration:.2f} s, as the file is truncated or corrupt"
        return f"{remainder}, which cannot be read" if self._has_failed else None

    def _select_stream(self, path: Path) -> av.VideoStream:
        stream = self.container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or Disposition.attached_pic in stream.disposition:
            cause = "it has no video stream"
        elif stream.cctx is None:
            cause = "its codec is not supported"
        elif stream.cctx.width * stream.cctx.height > MAX_PIXELS:
            cause = f"its frames have over {MAX_PIXELS:,} pixels"
        else:
            return stream
        self.container.close()
        raise UnreadableImageError(f"{path}: {cause}")

    def _read_end_time(self) -> float:
        """Return the end time that the header declares, or 0 if it declares none."""
        container, stream = self.container, self.stream
        if container.duration_estimation_method != "stream":
            return 0
        if container.format.name == "avi":  # FFmpeg shortens the duration to match the file size.
            return float(stream.frames * stream.time_base)
        if stream.duration:
            return self.start_time + float(stream.duration * stream.time_base)
        return (container.duration or 0) / av.time_base

    @contextmanager
    def _count_logged_errors(self) -> Iterator[None]:
        with _LOG_LOCK, av.logging.Capture() as records:
            level, skips_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
            av.logging.set_level(av.logging.ERROR)
            av.logging.set_skip_repeated(False)
            try:
                yield
            finally:
                av.logging.set_level(level)
                av.logging.set_skip_repeated(skips_repeated)
        self.error_count += any(source in _RESYNCING_DEMUXERS for _, source, _ in records)
