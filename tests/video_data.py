"""Small synthetic videos. Each frame shows its index as a bar code."""

from fractions import Fraction

import av
import numpy as np

SIZE, BIT_COUNT = (96, 64), 8
RED, BLUE = (200, 60, 30), (30, 150, 220)


def draw_frame(index, size=SIZE):
    """Draw the bits of `index` in the top half, above a red (left) and a blue quarter."""
    width, height = size
    bits = index >> (np.arange(width) * BIT_COUNT // width) & 1
    pixels = np.empty((height, width, 3), np.uint8)
    pixels[: height // 2] = 255 * bits[:, None]
    pixels[height // 2 :, : width // 2], pixels[height // 2 :, width // 2 :] = RED, BLUE
    return pixels


def read_index(pixels):
    height, width = pixels.shape[:2]
    columns = ((np.arange(BIT_COUNT) + 0.5) * width / BIT_COUNT).astype(int)
    return int((pixels[height // 4, columns, 1] > 127) @ (1 << np.arange(BIT_COUNT)))


def write_video(
    path,
    timestamps=range(10),
    *,
    fps=25,
    time_base=None,
    size=SIZE,
    codec="libx264",
    rotation=None,
    audio_seconds=0,
    options=None,
    **encoder_attributes,
):
    """Write one frame for each of `timestamps`, which are in `time_base` (default: 1 / `fps`)."""
    time_base = time_base or 1 / Fraction(fps)
    muxer_options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    codec_options = {"x265-params": "log-level=none"} if codec == "libx265" else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", container_options=muxer_options) as container:
        stream = container.add_stream(codec, fps, {"g": "10"} | codec_options | (options or {}))
        encoder = stream.cctx
        encoder.width, encoder.height = size
        stream.time_base = encoder.time_base = time_base
        for name, value in encoder_attributes.items():
            setattr(encoder, name, value)
        if rotation:
            stream.set_display_rotation(*rotation)
        if audio_seconds:
            audio_stream = container.add_stream("aac", 8000, layout="mono")
            samples = np.zeros((1, 8000 * audio_seconds), np.float32)
            audio = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
            audio.sample_rate, audio.pts = 8000, 0
            container.mux(audio_stream.encode(audio) + audio_stream.encode())
        for index, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_ndarray(draw_frame(index, size)).reformat(
                format=encoder.pix_fmt,
                dst_colorspace=encoder_attributes.get("colorspace"),
                dst_color_range=encoder_attributes.get("color_range"),
            )
            frame.pts, frame.time_base = timestamp, time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def locate_packet(path, index):
    """Return the (offset, size) in bytes of a video packet."""
    with av.open(path) as container:
        packet = list(container.demux(video=0))[index]
        return packet.pos, packet.size


def zero_packet(path, index):
    offset, size = locate_packet(path, index)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(size))
    return path


def concatenate_files(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path
