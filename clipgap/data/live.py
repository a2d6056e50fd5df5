"""Frames from a camera or a network stream."""

import time
from collections.abc import Generator
from itertools import islice
from numbers import Integral
from typing import Any, TypeGuard
from urllib.parse import urlsplit

import av
import cv2

from clipgap.data.images import MAX_PIXELS, UnreadableImageError
from clipgap.data.video import Frame
from clipgap.utils.threads import iterate_latest

SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "udp", "tcp", "srt")
# Without "file", a playlist from a server cannot refer to local files.
PROTOCOLS = (*SCHEMES, "rtp", "tls", "crypto", "httpproxy")
TIMEOUT = 10.0  # In seconds, for connecting and for each read.


def is_live_source(source: object) -> TypeGuard[int | str]:
    """Return True for a camera index or a stream URL."""
    if isinstance(source, str):
        return source.lower().startswith(tuple(f"{scheme}://" for scheme in SCHEMES))
    return isinstance(source, Integral) and not isinstance(source, bool)


def describe_source(source: int | str) -> str:
    """Return a name for messages. A URL's credentials, path and query can be secret."""
    if not isinstance(source, str):
        return f"camera {source}"
    url = urlsplit(source)
    return f"the stream {url.scheme}://{url.netloc.rpartition('@')[2]}"


def read_live_frames(source: int | str, stride: int) -> Generator[Frame]:
    """Yield every `stride`-th frame, except those that a newer one replaces before it is requested.

    A URL of a recording, which declares its duration, loses no frame.
    """
    if not isinstance(source, str):
        yield from iterate_latest(_read_camera(int(source), stride))
        return
    try:
        options = {"protocol_whitelist": ",".join(PROTOCOLS)}
        with av.open(source, container_options=options, timeout=TIMEOUT) as container:
            if not container.streams.video:
                raise UnreadableImageError(f"{describe_source(source)}: it has no video")
            frames = _decode_stream(container, stride)
            yield from frames if container.duration else iterate_latest(frames)
    except av.FFmpegError as error:  # Its text has the full URL.
        raise UnreadableImageError(f"{describe_source(source)}: {error.strerror}") from None


def _read_camera(index: int, stride: int) -> Generator[Frame]:
    camera, start_time = cv2.VideoCapture(index), time.monotonic()
    try:
        if not camera.isOpened():
            raise UnreadableImageError(f"{describe_source(index)}: it is missing or in use")
        for _ in islice(iter(camera.grab, False), 0, None, stride):
            is_valid, pixels = camera.retrieve()
            if is_valid:
                timestamp = time.monotonic() - start_time
                yield Frame(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), timestamp, 0)
        raise UnreadableImageError(f"{describe_source(index)}: it stopped sending frames")
    finally:
        camera.release()


def _decode_stream(container: Any, stride: int) -> Generator[Frame]:
    stream, start_time = container.streams.video[0], None
    stream.cctx.options = {"max_pixels": MAX_PIXELS}

    def decode_frames() -> Generator[av.VideoFrame]:
        for packet in container.demux(stream):
            try:
                yield from packet.decode()
            except av.InvalidDataError:  # A lost packet must not end the stream.
                continue

    for frame in islice(decode_frames(), 0, None, stride):
        frame_time = time.monotonic() if frame.time is None else frame.time
        start_time = frame_time if start_time is None else start_time
        yield Frame(frame.to_ndarray(format="rgb24"), frame_time - start_time, 0)
