"""Decoding and encoding of video files."""

import gc
import math
from fractions import Fraction
from itertools import accumulate, pairwise

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import ColorRange, Colorspace
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from clipgap.data.images import UnreadableImageError
from clipgap.data.video import Frame, Video, is_video_path, repair_timestamps
from clipgap.deploy.video_writer import open_video_writer
from tests.video_data import (
    BLUE,
    RED,
    SIZE,
    concatenate_files,
    draw_frame,
    locate_packet,
    read_index,
    write_video,
    zero_packet,
)

CODECS = {
    **dict.fromkeys(("mp4", "mov", "mkv", "avi", "ts", "m2ts", "flv", "h264"), "libx264"),
    **dict.fromkeys(("mpg", "vob", "m2v", "mxf"), "mpeg2video"),
    **{"webm": "libvpx-vp9", "wmv": "wmv2", "hevc": "libx265", "3gp": "mpeg4"},
    **{"mjpeg": "mjpeg", "y4m": "wrapped_avframe"},
}


def read_video(path):
    """Return the frames, and the issues without the file name."""
    with Video(path) as video:
        return list(video), [issue.removeprefix(f"{path}: ") for issue in video.list_issues()]


def get_indices(frames):
    return [read_index(frame.pixels) for frame in frames]


def get_timestamps(frames):
    return [frame.timestamp for frame in frames]


@pytest.mark.parametrize("suffix", CODECS)
def test_video_reads_every_frame_of_each_format(suffix, tmp_path):
    codec = CODECS[suffix]
    fps = 25 if codec in ("mjpeg", "mpeg2video") else 30
    pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    options = {"bf": "2"} if codec == "mpeg2video" else {}
    path = tmp_path / f"file: 100%d é.{suffix}"
    write_video(path, range(24), fps=fps, codec=codec, options=options, pix_fmt=pix_fmt)
    frames, issues = read_video(path)
    assert is_video_path(path) and get_indices(frames) == list(range(24)) and not issues
    assert get_timestamps(frames) == pytest.approx(np.arange(24) / fps, abs=1e-3)


@settings(max_examples=15)
@given(
    suffix=st.sampled_from(["mp4", "mkv", "ts"]),
    start_ms=st.sampled_from([0, 40, 3_600_000]),
    intervals_ms=st.lists(st.integers(1, 3000), min_size=3, max_size=12),
)
def test_variable_timestamps_survive_reading_and_writing(
    tmp_path_factory, suffix, start_ms, intervals_ms
):
    path = tmp_path_factory.getbasetemp() / f"variable.{suffix}"
    timestamps_ms = list(accumulate(intervals_ms, initial=start_ms))
    write_video(path, timestamps_ms, time_base=Fraction(1, 1000), options={"bf": "0"})
    frames, issues = read_video(path)
    expected = pytest.approx([(time - start_ms) / 1000 for time in timestamps_ms], abs=1e-6)
    assert get_timestamps(frames) == expected and not issues

    with open_video_writer(path.with_name("output.mp4"), SIZE, 25) as write_frame:
        for frame in frames:
            write_frame(Image.fromarray(frame.pixels), frame.timestamp, frame.duration)
    with av.open(path.with_name("output.mp4")) as container:
        assert [frame.time for frame in container.decode(video=0)] == expected


def repair(timestamps):
    frames = [Frame(None, timestamp, 1) for timestamp in timestamps]
    return get_timestamps(repair_timestamps(frames, timestamps[0]))


@pytest.mark.parametrize(
    ("timestamps", "expected"),
    [
        ([5, 6, 900, 8, 20], [0, 1, 2, 3, 15]),
        ([5, 6, -900, 8, 20], [0, 1, 2, 3, 15]),
        ([5, 6, 6, 7, 20], [0, 1, 1.5, 2, 15]),
        ([5, 6, 7, 0, 1, 10], [0, 1, 2, 3, 4, 13]),
        ([5, 6, 5, 6, 9], [0, 1, 2, 3, 6]),
        ([90, 1, 2, 9], [0, 1, 2, 9]),
        ([5, math.nan, 9, math.nan], [0, 1, 4, 5]),
        ([math.nan, math.nan, 70, 75], [0, 1, 2, 7]),
    ],
)
def test_repair_timestamps_keeps_valid_intervals(timestamps, expected):
    assert repair(timestamps) == expected


@given(st.lists(st.integers(-9, 9) | st.just(math.nan), min_size=1, max_size=20))
def test_repair_timestamps_increases_strictly_from_zero(timestamps):
    repaired = repair(timestamps)
    assert len(repaired) == len(timestamps) and repaired[0] == 0
    assert all(first < second for first, second in pairwise(repaired))


@pytest.mark.parametrize(
    ("suffix", "index"), [("mp4", 9), ("mp4", 28), ("mov", 29), ("avi", 19), ("flv", 9), ("ts", 19)]
)
def test_corrupt_packet_loses_one_frame_and_is_reported(suffix, index, tmp_path):
    options = {"bf": "0", "sc_threshold": "0"}
    path = write_video(tmp_path / f"video.{suffix}", range(30), options=options)
    frames, (issue,) = read_video(zero_packet(path, index))
    expected_indices = [other for other in range(30) if other != index]
    assert get_timestamps(frames) == pytest.approx(np.array(expected_indices) / 25)
    assert get_indices(frames)[:index] == expected_indices[:index]
    assert "1 frame" in issue or "1 corrupt section" in issue
    if index % 10 == 9:  # A keyframe follows.
        assert get_indices(frames) == expected_indices


def test_corrupt_first_keyframe_does_not_shift_timestamps(tmp_path):
    path = write_video(tmp_path / "video.mp4", range(30), options={"bf": "0", "sc_threshold": "0"})
    frames, issues = read_video(zero_packet(path, 0))
    assert get_timestamps(frames) == pytest.approx(np.array(get_indices(frames)) / 25)
    assert issues == [f"{30 - len(frames)} frames that cannot be decoded"]


def test_corrupt_matroska_block_is_reported_on_every_read(tmp_path, capfd):
    options = {"bf": "0", "sc_threshold": "0"}
    path = zero_packet(write_video(tmp_path / "video.mkv", range(250), options=options), 15)
    for _ in range(2):
        frames, issues = read_video(path)
        assert read_index(frames[-1].pixels) == 249 and frames[-1].timestamp == 249 / 25
        assert issues == ["the frames in 1 corrupt section of the file"]
    assert av.logging.get_level() is None and not capfd.readouterr().err


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv"])
def test_truncated_file_is_reported(suffix, tmp_path):
    path = write_video(tmp_path / f"video.{suffix}", range(30), options={"bf": "0"})
    path.write_bytes(path.read_bytes()[: locate_packet(path, 20)[0]])
    frames, issues = read_video(path)
    assert get_indices(frames) == list(range(20))
    assert issues == ["all frames after 0.80 s of 1.20 s, as the file is truncated or corrupt"]


@pytest.mark.parametrize(
    ("name", "timestamps", "audio_seconds"),
    [
        ("longer_audio.mkv", range(10), 3),
        ("longer_audio.mp4", range(10), 3),
        ("longer_audio.flv", range(10), 3),
        ("dropped_frames.avi", [0, 1, 2, 20, 21, 40], 0),
        ("edit_list.mp4", range(-6, 10), 0),
        ("start_offset.mkv", range(500, 510), 0),
    ],
)
def test_complete_file_is_not_reported(name, timestamps, audio_seconds, tmp_path):
    path = write_video(tmp_path / name, timestamps, audio_seconds=audio_seconds)
    frames, issues = read_video(path)
    assert len(frames) == sum(timestamp >= 0 for timestamp in timestamps) and not issues


@pytest.fixture(scope="module")
def intact_videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("intact")
    suffixes = ("mp4", "mkv", "avi", "ts", "flv", "h264")
    return [write_video(directory / f"video.{suffix}", range(20)) for suffix in suffixes]


@given(data=st.data(), noise=st.binary(min_size=1, max_size=40))
def test_random_corruption_gives_ordered_frames_or_a_named_error(intact_videos, data, noise):
    source = data.draw(st.sampled_from(intact_videos))
    content, path = bytearray(source.read_bytes()), source.with_stem("corrupt")
    offset = data.draw(st.integers(0, len(content)))
    content[offset : offset + len(noise)] = noise
    path.write_bytes(content)
    try:
        timestamps = get_timestamps(read_video(path)[0])
    except UnreadableImageError as error:
        assert str(error).startswith(f"{path}: ")
    else:
        assert timestamps[0] >= 0 and timestamps == sorted(set(timestamps))


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_video_applies_display_matrix(degrees, is_mirrored, tmp_path):
    path = write_video(tmp_path / "phone.mov", range(2), rotation=(degrees, is_mirrored))
    expected = np.rot90(draw_frame(1), degrees // 90)[:, :: -1 if is_mirrored else 1]
    assert np.abs(read_video(path)[0][1].pixels - expected.astype(int)).mean() < 4


@pytest.mark.parametrize(
    ("name", "rotation", "expected_shape"),
    [("a.mp4", None, (64, 192)), ("a.ts", None, (64, 192)), ("a.mov", (90,), (192, 64))],
)
def test_video_stretches_non_square_pixels(name, rotation, expected_shape, tmp_path):
    path = write_video(tmp_path / name, rotation=rotation, sample_aspect_ratio=2)
    assert {frame.pixels.shape[:2] for frame in read_video(path)[0]} == {expected_shape}


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p", "yuv420p10le"])
@pytest.mark.parametrize("color_range", [ColorRange.MPEG, ColorRange.JPEG])
@pytest.mark.parametrize("colorspace", [Colorspace.ITU601, Colorspace.ITU709])
def test_video_applies_color_tags(colorspace, color_range, pix_fmt, tmp_path):
    tags = {"colorspace": colorspace, "color_range": color_range, "pix_fmt": pix_fmt}
    (frame,), _ = read_video(write_video(tmp_path / "video.mp4", [0], **tags))
    np.testing.assert_allclose(frame.pixels[48, [24, 72]], [RED, BLUE], atol=4)


def test_video_continues_across_concatenated_streams_of_different_sizes(tmp_path):
    first = write_video(tmp_path / "first.ts", range(100, 110))
    second = write_video(tmp_path / "second.ts", size=(64, 128))
    frames, _ = read_video(concatenate_files(tmp_path / "both.ts", first, second))
    assert [frame.pixels.shape[:2] for frame in frames] == [(64, 96)] * 10 + [(128, 64)] * 10
    assert get_timestamps(frames) == pytest.approx(np.arange(20) / 25)


@pytest.mark.parametrize(
    ("name", "playlist"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile other.ts\n"),
        ("list.ts", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_video_does_not_follow_playlists(name, playlist, tmp_path):
    write_video(tmp_path / "other.ts")
    (path := tmp_path / name).write_text(playlist)
    if name != "list.ts":  # FFmpeg itself rejects that suffix for HLS, but follows the others.
        with av.open(path) as container:
            assert len(list(container.decode(video=0))) == 10
    with pytest.raises(UnreadableImageError, match=f"{name}: not a video"):
        Video(path)


def test_video_does_not_interpret_file_name_as_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.ts")
    path = write_video(tmp_path / "concat:other.ts|other.ts", range(5))
    assert len(read_video(path.relative_to(tmp_path))[0]) == 5


def test_video_names_the_cause_of_an_unreadable_file(tmp_path, monkeypatch):
    (tmp_path / "empty.mp4").touch()
    write_video(tmp_path / "audio.mp4", [], audio_seconds=1)
    zero_packet(write_video(tmp_path / "zeroed.mp4", [0]), 0)
    write_video(tmp_path / "large.mp4", size=(128, 64))
    monkeypatch.setattr("clipgap.data.demuxer.MAX_PIXELS", 8000)
    causes = {
        "absent": "No such file",
        "empty": "not a video",
        "audio": "no video stream",
        "zeroed": "no frame",
        "large": "over 8,000 pixels",
    }
    for stem, cause in causes.items():
        with pytest.raises(UnreadableImageError, match=rf"{stem}\.mp4: .*{cause}"):
            Video(tmp_path / f"{stem}.mp4")


def test_video_frees_frames_without_garbage_collection(tmp_path):
    path = write_video(tmp_path / "phone.mov", range(60), rotation=(90,))
    gc.disable()
    try:
        with Video(path) as video:
            assert sum(1 for _ in video) == 60
        assert sum(type(item) is av.VideoFrame for item in gc.get_objects(0)) < 10
    finally:
        gc.enable()


@pytest.mark.parametrize("size", [(96, 64), (97, 64), (95, 63)])
def test_written_video_is_playable_in_browsers(size, tmp_path):
    with open_video_writer(path := tmp_path / "video.mp4", size, 30) as write_frame:
        for index in range(3):
            write_frame(Image.fromarray(draw_frame(index, size)), index / 30, 1 / 30)
    content = path.read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    with av.open(path) as container:
        decoder, frame = container.streams.video[0].cctx, next(container.decode(video=0))
        assert (decoder.name, decoder.pix_fmt, container.duration) == ("h264", "yuv420p", 100_000)
        assert (frame.width, frame.height) == tuple(side + side % 2 for side in size)
        assert (frame.colorspace, frame.color_range) == (Colorspace.ITU709, ColorRange.MPEG)
        # The luma of Rec. ITU-R BT.709, in limited range.
        expected_luma = 16 + 219 / 255 * np.dot([RED, BLUE], [0.2126, 0.7152, 0.0722])
        np.testing.assert_allclose(frame.to_ndarray()[48, [24, 72]], expected_luma, atol=2)
    capture = cv2.VideoCapture(str(path))
    assert [read_index(capture.read()[1]) for _ in range(3)] == [0, 1, 2]


@pytest.mark.parametrize(("size", "fps"), [(SIZE, 1 / 86_400), (SIZE, 500_000), ((20_000, 8), 25)])
def test_video_writer_accepts_extreme_rates_and_sizes(size, fps, tmp_path):
    with open_video_writer(path := tmp_path / "video.mp4", size, fps) as write_frame:
        for index in range(4):
            write_frame(Image.fromarray(draw_frame(index, size)), index / fps, 1 / fps)
    assert get_indices(read_video(path)[0]) == [0, 1, 2, 3]
