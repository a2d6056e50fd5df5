"""`predict` converts a one-stage detector to OpenVINO for a long job."""

import numpy as np
import pytest
from PIL import Image

from benchmarks.random_nano import generate_frames, write_nano_model
from clipgap.deploy import conversion
from tests.helpers import TINY_CLIP
from tests.test_predict import run_predict
from tests.video_data import write_video

TINY_NANO = "MODEL.PYRAMID.CHANNELS 16  INPUT.MIN_SIZE_TEST 90  TEST.DETECTIONS_PER_IMAGE 20"
FP32_ON_CPU = ["MODEL.DEVICE", "cpu", "RUN.PRECISION", "fp32"]


@pytest.fixture(scope="module")
def nano_path(tmp_path_factory):
    frames, overrides = generate_frames(2)[:, ::4, ::4].copy(), [*TINY_CLIP, *TINY_NANO.split()]
    return write_nano_model(tmp_path_factory.mktemp("nano"), frames, overrides)[0]


@pytest.fixture
def predict_frames(nano_path, tmp_path, monkeypatch):
    """Return a function that predicts on three images, which count as a long job."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(conversion, "MIN_FRAME_COUNT", 3)
    (tmp_path / "in").mkdir()
    for index, frame in enumerate(generate_frames(3)):
        Image.fromarray(frame).save(tmp_path / f"in/{index}.jpg")

    def run_command(*args):
        args = tmp_path / "in", *FP32_ON_CPU, "--threshold", 0, "--no-visualization", *args
        return run_predict(nano_path, tmp_path / "out", *args)

    return run_command


@pytest.mark.slow
def test_long_job_runs_from_the_cache_with_the_same_results(predict_frames, tmp_path, capsys):
    expected = predict_frames("--runtime", "pytorch")
    assert not (tmp_path / "cache").exists()
    (cache := tmp_path / "cache/clipgap/exports").mkdir(parents=True)
    for index in range(conversion.MAX_CACHED_MODELS):
        (cache / f"{index:016}.xml").touch()
    actual = predict_frames()
    assert predict_frames() == actual
    log = capsys.readouterr().err
    assert log.count("Running in OpenVINO") == 2 and log.count("Exporting") == 1
    assert len(list(cache.glob("*.xml"))) == conversion.MAX_CACHED_MODELS
    for records in zip(actual["images"], expected["images"], strict=True):
        actual_rows, expected_rows = (
            [[actual["classes"].index(x["class"]), 100 * x["score"], *x["box"]] for x in detections]
            for detections in (record["detections"] for record in records)
        )
        assert len(expected_rows) > 10
        np.testing.assert_allclose(sorted(actual_rows), sorted(expected_rows), atol=0.05)


def test_short_job_stays_in_pytorch(predict_frames, tmp_path, capsys):
    (tmp_path / "in/0.jpg").write_text("not an image")
    assert len(predict_frames()["images"]) == 2
    assert not (tmp_path / "cache").exists() and "export" not in capsys.readouterr().err


def test_mixed_aspect_ratios_stay_in_pytorch_with_a_hint(predict_frames, tmp_path, capsys):
    write_video(tmp_path / "in/square.mp4", range(2), size=(64, 64))
    predict_frames()
    assert not (tmp_path / "cache").exists()
    assert capsys.readouterr().err.count("`clipgap export`") == 1


def test_unwritable_cache_falls_back_to_pytorch(predict_frames, tmp_path, capsys):
    (tmp_path / "cache").write_text("a file")
    assert len(predict_frames()["images"]) == 3
    assert "Running in PyTorch" in capsys.readouterr().err
