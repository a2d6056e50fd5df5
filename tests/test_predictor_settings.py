"""Each setting of `Predictor` takes effect or raises."""

import math

import numpy as np
import pytest

from clipgap import Predictor
from clipgap.errors import UserError

IMAGE = np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype=np.uint8)
THRESHOLD_KEY = "MODEL.ROI_HEADS.SCORE_THRESH_TEST"


def test_assigned_threshold_matches_constructor_argument(detector_path):
    scores = Predictor(detector_path, threshold=0)(IMAGE).scores
    high, median = scores[2], np.median(scores)
    assert high > median > scores[-1]
    predictor = Predictor(detector_path, threshold=median)
    for threshold in (high, 0, median, None, 1):
        predictor.threshold = threshold
        assert predictor.threshold == threshold
        expected = Predictor(detector_path, threshold=threshold)(IMAGE)
        assert predictor(IMAGE).facts() == expected.facts()


def test_assigned_colour_order_takes_effect(detector_path):
    predictor = Predictor(detector_path)
    predictor.colour_order = "bgr"
    assert np.array_equal(predictor(IMAGE).image, IMAGE[..., ::-1])


def test_invalid_assignment_raises_and_keeps_the_value(detector_path):
    predictor = Predictor(detector_path, threshold=0.5)
    invalid_values = {
        "threshold": (50, -0.1, math.nan, "0.5"),
        "colour_order": ("BGR", None),
        "batch_size": (0, 1.5, None),
    }
    for name, values in invalid_values.items():
        original_value = getattr(predictor, name)
        for value in values:
            with pytest.raises(UserError, match=name):
                setattr(predictor, name, value)
        assert getattr(predictor, name) == original_value
    for name in ("class_names", "cfg", "model", "task", "threshold_key", "color_order"):
        with pytest.raises(AttributeError, match=name):
            setattr(predictor, name, None)
    with pytest.raises(AttributeError, match="immutable"):
        predictor.cfg.INPUT.MIN_SIZE_TEST = 64


def test_threshold_raises_for_a_segmenter(segmenter_path):
    with pytest.raises(UserError, match="only to a detector"):
        Predictor(segmenter_path).threshold = 0.5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("SOLVER.MAX_ITER", 9),
        ("OUTPUT_DIR", "elsewhere"),
        ("MODEL.WEIGHTS", "other.safetensors"),
        ("EVAL.COCO", True),
        (THRESHOLD_KEY, 0.2),
    ],
)
def test_override_without_effect_raises(detector_path, key, value):
    with pytest.raises(UserError, match=key):
        Predictor(detector_path, threshold=0.5, overrides=[key, value])
