"""Sampling unlabeled images and videos."""

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clipgap.adaptation import footage
from clipgap.adaptation.footage import FootageSampler, hash_footage, list_footage
from clipgap.data.sampled_video import SampledVideo
from clipgap.errors import UserError
from clipgap.utils.sequences import select_evenly
from tests.video_data import read_index, write_video

FIXED_GOP = {"x264-params": "scenecut=0"}


def sample_indices(directory, path, interval, **options):
    samples = FootageSampler(directory, interval).sample_videos({"clip": path}, **options)
    return [read_index(sample.read()) for sample in samples]


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.h264"])
def test_frames_are_sampled_by_time(name, tmp_path):
    write_video(path := tmp_path / name, range(60))
    assert sample_indices(tmp_path / "frames", path, 0.6) == [0, 15, 30, 45]
    assert (tmp_path / "frames/clip_000000600.jpg").exists()


def test_variable_frame_rate_is_sampled_by_time_and_not_by_index(tmp_path):
    write_video(path := tmp_path / "a.mkv", [0, 1, 2, 25, 26, 80, 81, 105])
    assert sample_indices(tmp_path, path, 1) == [0, 3, 5, 7]


def test_frame_limit_widens_the_interval(tmp_path):
    write_video(path := tmp_path / "a.mp4", range(100))
    assert sample_indices(tmp_path, path, 0.04, max_count=4) == [0, 25, 50, 75]


@pytest.mark.parametrize(
    ("codec", "options"),
    [("libx264", {}), ("libx264", {"x264-params": "open-gop=1"}), ("libx265", {}), ("mpeg4", {})],
)
def test_keyframes_match_those_of_a_complete_decode(codec, options, tmp_path):
    write_video(path := tmp_path / "a.mkv", range(60), codec=codec, options=options)
    with av.open(path) as container:
        frames = [x.to_ndarray(format="rgb24") for x in container.decode(video=0) if x.key_frame]
    with SampledVideo(path, 0.01, keyframes_only=True) as video:
        np.testing.assert_array_equal([frame.pixels for frame in video], frames)
        assert len(frames) > 3 and not video.list_issues()


@pytest.mark.parametrize(("gop", "expected"), [(10, [0, 20, 40]), (999, [0, 15, 30, 45])])
def test_long_footage_uses_keyframes_if_it_has_any(gop, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(footage, "MAX_DECODED_SECONDS", 1)
    write_video(path := tmp_path / "a.mp4", range(60), options=FIXED_GOP | {"g": str(gop)})
    assert sample_indices(tmp_path, path, 0.6) == expected


def test_a_corrupt_keyframe_is_reported_and_the_others_keep_their_order(tmp_path):
    write_video(path := tmp_path / "a.mov", range(12), codec="png", pix_fmt="rgb24")
    with av.open(path) as container:
        packet = list(container.demux(video=0))[2]
    content = bytearray(path.read_bytes())
    content[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    path.write_bytes(content)
    with SampledVideo(path, 0.01, keyframes_only=True) as video:
        assert [read_index(frame.pixels) for frame in video] == [0, 1, *range(3, 12)]
        assert video.list_issues() == [f"{path}: 1 frame that cannot be decoded"]


def test_noise_is_a_duplicate_but_a_small_moving_object_is_not(tmp_path):
    rng, paths = np.random.default_rng(0), []
    for index, x in enumerate([100, 100, 300, 300, 100]):
        pixels = rng.normal(40, 6, (360, 640, 3)).clip(0, 255).astype(np.uint8)
        pixels[200:214, x : x + 8] = 120
        Image.fromarray(pixels).save(path := tmp_path / f"{index}.jpg")
        paths.append(path)
    (tmp_path / "bad.jpg").write_text("text")
    sampler = FootageSampler(tmp_path / "unused", 1)
    samples = list(sampler.sample_images([*paths, tmp_path / "bad.jpg"]))
    assert [sample.path for sample in samples] == paths[::2]
    assert sampler.duplicate_count == 2 and "bad.jpg: not an image" in sampler.skipped[0]


def test_list_footage_finds_each_file_once(tmp_path):
    for name in ("a/b.JPG", "a/c/d.MP4", "a/.e.jpg", "a/notes.txt", "empty/notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    files = list_footage([tmp_path / "a", tmp_path / "a/c/d.MP4"])
    assert [path.name for path in files] == ["b.JPG", "d.MP4"]
    for name, expected in (("empty", "has no image or video"), ("missing", "No such file")):
        with pytest.raises(UserError, match=expected):
            list_footage([tmp_path / name])


def test_digest_depends_on_content_and_not_on_location(tmp_path):
    for name, content in (("a", b"12"), ("b", b"12"), ("c", b"13")):
        (tmp_path / name).write_bytes(content)
    first, second, third = (hash_footage([tmp_path / name]) for name in "abc")
    assert first == second != third


@given(st.integers(0, 200), st.integers(1, 200))
def test_select_evenly_spans_the_items_with_equal_gaps(length, count):
    selected = select_evenly(range(length), count)
    gaps = np.diff([*selected, length])
    assert len(set(selected)) == min(length, count)
    assert not length or (selected[0] == 0 and np.ptp(gaps) <= 1)
