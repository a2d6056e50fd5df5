"""`predict` and `Predictor` on video files."""

import logging
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from clipgap import Predictor
from clipgap.errors import UserError
from tests.test_predict import run_predict
from tests.video_data import concatenate_files, draw_frame, read_index, write_video, zero_packet


def read_output(path):
    """Return the frames of a video, and its duration in seconds."""
    with av.open(path) as container:
        return list(container.decode(video=0)), container.duration / av.time_base


def test_predict_keeps_timestamps_at_any_frame_rate(detector_path, tmp_path):
    fps, variable_times = Fraction(240_007, 1003), [0, 20, 700, 1500]
    write_video(tmp_path / "in/fractional.mp4", range(3), fps=fps)
    write_video(tmp_path / "in/offset.ts", range(900, 908))
    write_video(tmp_path / "in/variable.mkv", variable_times, time_base=Fraction(1, 1000))
    expected_times = [np.arange(3) / float(fps), np.arange(8) / 25, np.divide(variable_times, 1000)]
    report = run_predict(detector_path, tmp_path / "out", tmp_path / "in")
    assert not report["skipped"] and report["videos"][0]["fps"] == pytest.approx(float(fps))
    for video, expected in zip(report["videos"], expected_times, strict=True):
        frames, duration = read_output(tmp_path / "out" / video["video"])
        assert [x["timestamp"] for x in video["frames"]] == pytest.approx(expected, abs=1e-6)
        assert [frame.time for frame in frames] == pytest.approx(expected, abs=1e-5)
        assert duration == pytest.approx(expected[-1] + 1 / video["fps"], abs=1e-3)


def test_predict_continues_after_bad_files_and_reports_each(detector_path, tmp_path, capsys):
    directory = tmp_path / "in"
    zero_packet(write_video(directory / "a_corrupt.mp4", range(4), options={"g": "1"}), 1)
    (directory / "b_text.ts").write_text("export {}")
    write_video(directory / "c_narrow.mp4", size=(4000, 8))
    write_video(directory / "d_intact.mp4", range(2))
    for name in ("e_notes.txt", "f_video.unknown", ".hidden"):
        (directory / name).write_text("text")
    report = run_predict(detector_path, tmp_path / "out", directory)
    assert [len(video["frames"]) for video in report["videos"]] == [3, 2]
    assert len(list((tmp_path / "out/pictures").iterdir())) == 2
    names = ["a_corrupt.mp4", "b_text.ts", "c_narrow.mp4", "e_notes.txt", "f_video.unknown"]
    assert [x.partition(": ")[0] for x in report["skipped"]] == [str(directory / x) for x in names]
    stderr = capsys.readouterr().err
    assert all(name in stderr for name in names)
    assert "1 frame that cannot be decoded" in stderr and "2 of 6 files" in stderr


def test_predict_uses_the_size_of_each_frame(segmenter_path, tmp_path):
    sizes = [(96, 64), (64, 128)]
    parts = [write_video(tmp_path / f"{size}.ts", range(2), size=size) for size in sizes]
    path = concatenate_files(tmp_path / "both.ts", *parts)
    (video,) = run_predict(segmenter_path, tmp_path / "out", path)["videos"]
    for frame, size in zip(video["frames"], [sizes[0]] * 2 + [sizes[1]] * 2, strict=True):
        label_map = Image.open(tmp_path / "out" / frame["label_map"])
        assert (frame["width"], frame["height"]) == label_map.size == size
    pixels = read_output(tmp_path / "out" / video["video"])[0][-1].to_ndarray(format="rgb24")
    assert pixels.shape == (64, 96, 3) and pixels[:, :24].max() < 16 < pixels[:, 40:56].mean()


def test_predictor_accepts_a_video_or_image_path(detector_path, tmp_path, monkeypatch):
    predictor = Predictor(detector_path, threshold=0, colour_order="bgr")
    path = write_video(tmp_path / "drive.mp4", [0, 1, 5])
    with av.open(path) as container:
        expected = [predictor(frame.to_image()).facts() for frame in container.decode(video=0)]
    for predictions in (predictor.stream(path), predictor.stream(str(path)), predictor(path)):
        actual = [(x.facts(), x.timestamp, read_index(np.array(x.image))) for x in predictions]
        assert actual == list(zip(expected, [0, 0.04, 0.2], range(3), strict=True))

    Image.fromarray(draw_frame(7)).save(image_path := tmp_path / "image.png")
    for source in (image_path, str(image_path), draw_frame(7)[..., ::-1]):
        (prediction,) = predictor.stream(source)
        assert prediction.timestamp is None and np.array_equal(prediction.image, draw_frame(7))

    with pytest.raises(UserError, match=r"absent\.mp4: No such file"):
        next(predictor.stream(tmp_path / "absent.mp4"))
    with pytest.raises(UserError, match=r"drive\.mp4 is a video"):
        predictor([image_path, path])
    monkeypatch.setattr("clipgap.deploy.predictor.MAX_LISTED_PIXELS", 10_000)
    with pytest.raises(UserError, match=r"predictor\.stream"):
        predictor(path)


def test_predictor_stream_warns_about_corrupt_frames(detector_path, tmp_path, caplog):
    path = zero_packet(write_video(tmp_path / "drive.mp4", range(3), options={"g": "1"}), 1)
    with caplog.at_level(logging.WARNING):
        assert [x.timestamp for x in Predictor(detector_path).stream(path)] == [0, 0.08]
    assert "drive.mp4: 1 frame that cannot be decoded" in caplog.text
