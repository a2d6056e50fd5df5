"""Encoding visualizations as an MP4 file that browsers can play."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from PIL import Image, ImageOps

from clipgap.utils.files import write_atomically
from clipgap.utils.signatures import SIGNATURE

# Exact for milliseconds and the standard frame rates, including 24000/1001 and 30000/1001.
TICKS_PER_SECOND = 120_000
MAX_FRAME_TICKS = 3600 * TICKS_PER_SECOND  # MP4 stores the duration of a frame in 32 bits.
MAX_SIDE = 16_384  # The limit of x264, in pixels.
# Slower presets write smaller files, but encoding would then limit the throughput on a GPU.
ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "23"}

FrameWriter = Callable[[Image.Image, float, float], None]


@contextmanager
def open_video_writer(path: Path, size: tuple[int, int], fps: float) -> Iterator[FrameWriter]:
    """Yield a function that appends an RGB image, given its timestamp and duration in seconds.

    An image that is not of `size` (width, height) is scaled to fit, with black borders. An odd
    side gains a copy of its last row or column, because 4:2:0 chroma requires even sides.
    """
    scale = min(1, MAX_SIDE / max(size))
    width, height = (max(1, int(side * scale)) for side in size)
    reformatter, time_base = VideoReformatter(), Fraction(1, TICKS_PER_SECOND)
    with (
        write_atomically(path) as partial_path,
        av.open(partial_path, "w", "mp4", container_options={"movflags": "faststart"}) as container,
    ):
        container.metadata["comment"] = SIGNATURE
        nominal_rate = Fraction(max(1, round(min(fps, 1000) * 1001)), 1001)  # Selects the level.
        stream = container.add_stream("libx264", nominal_rate, ENCODER_OPTIONS)
        assert isinstance(stream, av.VideoStream)
        encoder = stream.cctx
        encoder.width, encoder.height = width + width % 2, height + height % 2
        encoder.pix_fmt = "yuv420p"
        stream.time_base = encoder.time_base = time_base
        # Without these tags, a player guesses the color matrix from the frame size.
        encoder.colorspace, encoder.color_range = Colorspace.ITU709, ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        container.start_encoding()
        previous_pts, removed_ticks = -1, 0

        def write_frame(image: Image.Image, timestamp: float, duration: float) -> None:
            nonlocal previous_pts, removed_ticks
            if image.size != (width, height):
                image = ImageOps.pad(image, (width, height), Image.Resampling.BILINEAR)
            # Four bytes per pixel are faster than three, for both Pillow and FFmpeg.
            content = image.tobytes("raw", "RGBX")
            pixels: np.ndarray = np.frombuffer(content, np.uint8).reshape(height, width, 4)
            if width % 2 or height % 2:
                pixels = cv2.copyMakeBorder(
                    pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE
                )
            frame = reformatter.reformat(
                av.VideoFrame.from_numpy_buffer(pixels, "rgba"),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            pts = round(timestamp * TICKS_PER_SECOND)
            removed_ticks = max(removed_ticks, pts - previous_pts - MAX_FRAME_TICKS)
            frame.pts = previous_pts = max(pts - removed_ticks, previous_pts + 1)
            frame.duration = min(max(1, round(duration * TICKS_PER_SECOND)), MAX_FRAME_TICKS)
            frame.time_base = time_base
            container.mux(stream.encode(frame))

        yield write_frame
        container.mux(stream.encode())
