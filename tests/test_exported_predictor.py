"""`Predictor` and `predict` with exported files."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data.transforms import ResizeShortestEdge
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import nms

from clipgap import Predictor
from clipgap.data.resizing import compute_detector_size
from clipgap.data.video import Video
from clipgap.detection.prediction import DetectionPrediction
from clipgap.errors import UserError
from clipgap.runtimes.metadata import ClassificationSettings
from clipgap.runtimes.suppression import suppress_boxes
from tests.exported_data import DETECTION_SETTINGS, draw_white_box, write_graph
from tests.test_predict import run_predict
from tests.video_data import draw_frame, read_index, write_video

FORMATS = [("a.onnx", "onnxruntime"), ("a.onnx", "openvino"), ("a.xml", "auto")]
IMAGE = draw_white_box(96, 54, (10, 20, 50, 40))


@pytest.fixture(autouse=True)
def _use_two_streams(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")


@given(st.integers(0, 2**32), st.integers(0, 80), st.sampled_from([-1, 0, 1, 7, 100]))
def test_suppress_boxes_matches_torchvision(seed, box_count, max_count):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-20, 10, (box_count, 2))
    sizes = rng.uniform(1, 40, (box_count, 2)) * (rng.random((box_count, 1)) > 0.1)
    boxes = np.hstack([corners, corners + sizes]).astype(np.float32)
    classes, iou_threshold = rng.integers(3, size=box_count), rng.uniform(0, 0.8)
    expected = []
    for indices in (np.flatnonzero(classes == index) for index in range(3)):
        keep = nms(torch.tensor(boxes[indices]), -torch.tensor(indices).float(), iou_threshold)
        expected += indices[keep.numpy()].tolist()
    actual = suppress_boxes(boxes, classes, iou_threshold, max_count)
    assert actual.tolist() == sorted(expected)[: None if max_count < 0 else max_count]


@given(*[st.integers(1, 3000)] * 4)
def test_compute_detector_size_matches_detectron2(width, height, min_size, max_size):
    expected = ResizeShortestEdge.get_output_shape(height, width, min_size, max_size)
    assert compute_detector_size((width, height), min_size, max_size) == expected[::-1]


@pytest.mark.parametrize(("name", "runtime"), FORMATS)
def test_static_detector_returns_boxes_in_original_pixels(name, runtime, tmp_path):
    predictor = Predictor(write_graph(tmp_path / name), runtime=runtime)
    sizes = [(96, 54), (960, 540), (48, 27), (300, 300), (200, 500), (900, 200)]
    boxes = [(width // 4, height // 3, width // 2, height) for width, height in sizes]
    images = [draw_white_box(*size, box) for size, box in zip(sizes, boxes, strict=True)]
    for prediction, size, box in zip(predictor(images), sizes, boxes, strict=True):
        assert isinstance(prediction, DetectionPrediction) and prediction.image.size == size
        assert prediction.names == ["red", "green"] and prediction.suggested_threshold == 0.7
        assert prediction.scores.tolist() == pytest.approx([0.9, 0.6])
        np.testing.assert_allclose(prediction.boxes, [box, box], atol=max(size) / 64)
    assert predictor(IMAGE).boxes[0].tolist() == [10, 20, 50, 40]


@pytest.mark.parametrize(
    ("test_sides", "expected_size"),
    [((40, 90), (60, 40)), ((0, 90), (30, 20)), ((32, 90), (96, 64)), ((800, 1333), (96, 64))],
)
def test_static_detector_uses_test_size_unless_input_size_differs(
    test_sides, expected_size, tmp_path
):
    settings = replace(DETECTION_SETTINGS, min_size=test_sides[0], max_size=test_sides[1])
    predictor = Predictor(write_graph(tmp_path / "a.onnx", settings=settings))
    (canvas,) = predictor.prepare(np.full((20, 30, 3), 255, np.uint8))[1]["source"].pixels
    expected_mask = draw_white_box(96, 64, (0, 0, *expected_size))
    np.testing.assert_array_equal(canvas, np.where(expected_mask, 255, 114))


@pytest.mark.parametrize("graph", ["static", "dynamic"])
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_threshold_can_be_raised_and_lowered(graph, runtime, tmp_path):
    predictor = Predictor(write_graph(tmp_path / "a.onnx", graph=graph), runtime=runtime)
    for threshold, expected_count in [(0.7, 1), (0, 3), (None, 2), (1, 0), (0.05, 3), (0.3, 2)]:
        predictor.threshold = threshold
        assert predictor(IMAGE).boxes.shape == (expected_count, 4)


def test_static_classifier_takes_center_crop_or_full_image(tmp_path):
    pixels = np.full((40, 200, 3), (0, 0, 200), np.uint8)
    pixels[:, 70:130] = 0, 200, 0
    full_image = ClassificationSettings(resampling=2, full_image=True)
    cropping_path = write_graph(tmp_path / "crop.xml", "classification")
    stretching_path = write_graph(tmp_path / "full.xml", "classification", settings=full_image)
    assert Predictor(cropping_path)(pixels).probabilities == pytest.approx([0, 1, 0])
    assert Predictor(stretching_path)(pixels).probabilities == pytest.approx([0, 0.3, 0.7], 0.01)
    with pytest.raises(UserError, match="only to a detector"):
        Predictor(cropping_path, threshold=0.5)


@pytest.mark.parametrize("size", [(96, 54), (200, 400), (31, 17)])
def test_static_segmenter_returns_labels_at_original_size(size, tmp_path):
    rows, columns = np.indices(size[::-1])
    expected = (rows > size[1] // 3).astype(int) + (columns > size[0] // 2)
    predictor = Predictor(write_graph(tmp_path / "a.onnx", "segmentation"))
    labels = predictor(255 * np.eye(3, dtype=np.uint8)[expected]).labels
    assert labels.dtype == np.uint8 and (labels == expected).mean() > 0.97


def test_stream_keeps_order_and_copies_a_reused_buffer(tmp_path):
    predictor, buffer, read_count = Predictor(write_graph(tmp_path / "a.xml")), IMAGE.copy(), 0

    def capture_frames():
        nonlocal read_count
        for read_count in range(1, 31):
            buffer[:] = draw_white_box(96, 54, (0, 0, read_count, 9))
            yield buffer

    for batch_size in (predictor.batch_size, 1):
        predictor.batch_size, predictions = batch_size, []
        for prediction in predictor.stream(capture_frames()):
            assert read_count - len(predictions) <= predictor.batch_size
            predictions.append(prediction)
        assert [x.boxes[0, 2] for x in predictions] == list(range(1, 31))
        assert [x.image.getbbox()[2] for x in predictions] == list(range(1, 31))


def test_predict_writes_video_or_only_json(tmp_path):
    weights = write_graph(tmp_path / "a.onnx")
    write_video(tmp_path / "in/drive.mp4", range(20))
    Image.fromarray(draw_frame(3)).save(tmp_path / "in/photo.png")
    Image.new("RGB", (900, 9)).save(tmp_path / "in/strip.png")
    report = run_predict(weights, tmp_path / "drawn", tmp_path / "in")
    assert "strip.png: shorter side" in report["skipped"][0]
    (video,), (image,) = report["videos"], report["images"]
    assert [frame["timestamp"] for frame in video["frames"]] == [i / 25 for i in range(20)]
    with Video(tmp_path / "drawn" / video.pop("video")) as frames:
        assert [read_index(frame.pixels) >> 4 for frame in frames] == [i >> 4 for i in range(20)]
    assert (tmp_path / "drawn" / image.pop("picture")).is_file()
    assert run_predict(weights, tmp_path / "json", tmp_path / "in", "--no-visualization") == report
    assert not (tmp_path / "json/pictures").exists()


def test_settings_that_an_exported_file_lacks_raise(tmp_path, detector_path):
    path = write_graph(tmp_path / "a.xml")
    with pytest.raises(UserError, match=r"INPUT\.MIN_SIZE_TEST has no effect"):
        Predictor(path, overrides=["INPUT.MIN_SIZE_TEST", 64])
    with pytest.raises(UserError, match="must be openvino"):
        Predictor(path, runtime="onnxruntime")
    with pytest.raises(UserError, match="runs in pytorch"):
        Predictor(detector_path, runtime="onnxruntime")
    with pytest.raises(AttributeError, match="exported file"):
        _ = Predictor(path, overrides=["MODEL.DEVICE", "cpu"]).cfg


ISOLATED_SCRIPT = """
import sys

def record_socket_use(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print("network access:", args)
        raise OSError(event)

sys.addaudithook(record_socket_use)
from clipgap import Predictor
from clipgap.cli import main

for name in ("detection.onnx", "dynamic.onnx", "classification.xml", "segmentation.xml"):
    predictor = Predictor(name)
    assert predictor("photo.png").draw() and len(predictor("drive.mp4")) == 10
    sys.argv[1:] = ["predict", "--weights", name, "photo.png", "drive.mp4", "--output", name + "_"]
    main()
print("imported:", sorted({"torch", "detectron2"} & sys.modules.keys()))
"""


def test_exported_files_run_without_torch_network_or_home_directory(tmp_path):
    for name in ("detection.onnx", "classification.xml", "segmentation.xml"):
        write_graph(tmp_path / name, Path(name).stem)
    write_graph(tmp_path / "dynamic.onnx", graph="dynamic")
    write_video(tmp_path / "drive.mp4")
    Image.fromarray(IMAGE).save(tmp_path / "photo.png")
    (home := tmp_path / "home").mkdir()
    # Omit the opt-out variables of this process, and those by which the libraries detect CI.
    environment = {"HOME": home, "PYTHONPATH": Path(__file__).parents[1], "PATH": os.defpath}
    command = [sys.executable, "-c", ISOLATED_SCRIPT]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout.endswith("imported: []\n"), result.stderr
    assert "network access" not in result.stdout and not list(home.iterdir())
    report = json.loads((tmp_path / "segmentation.xml_/predictions.json").read_text())
    assert len(report["videos"][0]["frames"]) == 10
