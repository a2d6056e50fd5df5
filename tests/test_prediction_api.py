"""Predictions as sequences, and `Predictor`'s class filter, stride and device."""

import io

import numpy as np
import pytest
import supervision as sv
import torch
from PIL import Image

from clipgap import Predictor
from clipgap.classification.prediction import ClassificationPrediction
from clipgap.detection.prediction import DetectionPrediction
from clipgap.errors import UserError
from proca_seg.prediction import SegmentationPrediction
from tests.detection_data import generate_scenes
from tests.video_data import read_index, write_video

PIXELS = np.zeros((60, 100, 3), np.uint8)


def build_prediction(offset=0):
    boxes = np.array([[0, 0, 10, 10], [20, 0, 30, 20], [60, 30, 90, 50]], np.float32) + offset
    scores, classes = np.array([0.75, 0.5, 0.125], np.float32), np.array([1, 1, 0])
    return DetectionPrediction(PIXELS, ["bus", "car"], boxes, scores, classes)


def test_detections_are_a_sequence():
    prediction = build_prediction()
    prediction.timestamp = 1.5
    assert len(prediction) == 3 and [x.name for x in prediction] == ["car", "car", "bus"]
    assert prediction[-1] == prediction[np.int64(2)] == ("bus", 0.125, (60, 30, 90, 50), 0)
    subset = prediction[prediction.scores < 0.6]
    assert list(subset) == list(prediction[1:]) == list(prediction)[1:]
    assert subset.timestamp == 1.5 and subset.draw().size == (100, 60) and len(prediction) == 3
    with pytest.raises(IndexError):
        prediction[3]


def test_repr_summarizes_and_notebooks_display_the_drawing():
    detections, classes = build_prediction(), ["road", "sky"]
    labels = (np.arange(6000) < 1500).reshape(60, 100).astype(np.uint8)
    expected_summaries = [
        (detections, "2 car, and 1 below 0.30"),
        (detections[2:], "1 below 0.30"),
        (detections[:0], "no detections"),
        (ClassificationPrediction(PIXELS, classes, np.array([0.25, 0.75])), "sky 0.75"),
        (SegmentationPrediction(PIXELS, classes, labels), "road 75%, sky 25%"),
    ]
    for prediction, summary in expected_summaries:
        assert repr(prediction) == f"<{type(prediction).__name__} 100×60: {summary}>"
        image = Image.open(io.BytesIO(prediction._repr_jpeg_()))
        assert np.abs(np.array(image, float) - np.array(prediction.draw())).mean() < 5


def test_supervision_counts_detections_in_a_zone():
    zone = sv.PolygonZone(np.array([[15, 0], [100, 0], [100, 60], [15, 60]]))
    detections = build_prediction().to_supervision()
    assert detections[zone.trigger(detections)]["class_name"].tolist() == ["car", "bus"]
    assert detections.confidence.tolist() == [0.75, 0.5, 0.125]
    assert len(build_prediction()[:0].to_supervision()) == 0


def test_classes_filters_the_detections(fitted_path):
    image, predictor = next(iter(generate_scenes(1).values()))[0], Predictor(fitted_path)
    everything = predictor(image)
    predictor.classes = everything[0].name.upper()
    expected = [detection for detection in everything if detection.name == everything[0].name]
    assert list(predictor(image)) == expected and len(expected) < len(everything)
    assert predictor.classes == [everything[0].name]


def test_stride_skips_frames_and_keeps_their_timestamps(fitted_path, tmp_path):
    write_video(path := tmp_path / "a.mp4")
    predictions = Predictor(fitted_path, stride=4, device=torch.device("cpu"))(path)
    assert [read_index(np.array(x.image)) for x in predictions] == [0, 4, 8]
    assert [x.timestamp for x in predictions] == pytest.approx([0, 0.16, 0.32])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"classes": ["tram"]}, "must name some of"),
        ({"classes": []}, "must name some of"),
        ({"stride": 0}, "stride is 0"),
        ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ({"device": "cpu", "overrides": ["MODEL.DEVICE", "cpu"]}, "not both"),
    ],
)
def test_predictor_names_invalid_options(options, expected, fitted_path):
    with pytest.raises(UserError, match=expected):
        Predictor(fitted_path, **options)
