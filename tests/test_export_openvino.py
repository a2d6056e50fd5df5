"""Dynamic graphs in OpenVINO, which computes sizes in 32 bits and fuses their arithmetic."""

from fractions import Fraction

import numpy as np
import openvino
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from PIL import Image

from clipgap import Predictor, export, train
from clipgap.deploy.exporting.dynamic_graph import trace_dynamic_graph
from clipgap.detection.export_wrapper import DetectorExportWrapper
from clipgap.runtimes.files import read_metadata
from clipgap.runtimes.sessions import SessionOptions, open_session
from clipgap.tracing import as_size, resize_pixels
from tests.test_export import OUTPUT_ASSERTIONS, generate_noise_image
from tests.test_export_static import FP32, write_random_detector
from tests.test_robust_training import build_robust_config


class ResizeOnly(DetectorExportWrapper):
    output_axes = {"pixels": (3, "rows", "columns")}  # noqa: RUF012

    def forward(self, image):
        size = self._compute_input_size(as_size(image.shape[1]), as_size(image.shape[0]))
        return (resize_pixels(image, size, Image.Resampling.BILINEAR),)


@pytest.fixture(scope="module")
def resize_functions(detector_path):
    """Return the detector's test resize in `Predictor`, and in OpenVINO."""
    predictor = Predictor(detector_path, overrides=["INPUT.MAX_SIZE_TEST", 168])
    model = trace_dynamic_graph(
        ResizeOnly(predictor.cfg, predictor.model), generate_noise_image(64, 48)
    )
    core = openvino.Core()
    compiled = core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    return lambda x: predictor.prepare(x)[1]["image"], lambda x: compiled([x])[0]


@given(st.integers(100, 700), st.integers(100, 500))
@example(160, 90)  # A factor of 21/20, at which many sums are ties.
@example(4000, 3000)
def test_openvino_resizes_to_the_same_pixels_as_predictor(resize_functions, width, height):
    short_side, long_side = sorted((width, height))
    scale = min(Fraction(96, short_side), Fraction(168, long_side))
    # detectron2 rounds a side of exactly n + 1/2 either way, by its rounding errors in fp64.
    assume(all((scale * side).denominator != 2 for side in (width, height)))
    expected, actual = (resize(generate_noise_image(width, height)) for resize in resize_functions)
    np.testing.assert_array_equal(actual, expected)


def assert_openvino_matches_predictor(weights, path, threshold=None):
    assert read_metadata(path).graph == "dynamic"
    session = open_session(path, "openvino")
    predictor = Predictor(weights, threshold=threshold, overrides=FP32)
    for size in [(67, 50), (201, 700), (301, 301)]:
        expected = predictor(image := generate_noise_image(*size))
        OUTPUT_ASSERTIONS[type(expected)](expected, **session.run(image))


def test_two_stage_detector_with_padding_matches_predictor(tmp_path):
    weights = train(build_robust_config(tmp_path, "clip_vit", ""))
    path = export(weights, tmp_path / "model.xml", threshold=0)
    assert_openvino_matches_predictor(weights, path, threshold=0)
    session = open_session(path, options=SessionOptions(score_threshold=1))
    assert session.run(generate_noise_image(67, 50))["boxes"].shape == (0, 4)


@pytest.mark.slow
def test_clip_the_gap_matches_predictor(detector_path, tmp_path):
    path = export(detector_path, tmp_path / "model.xml", threshold=0)
    assert_openvino_matches_predictor(detector_path, path, threshold=0)


@pytest.mark.slow
def test_one_stage_detector_matches_predictor(tmp_path):
    weights = write_random_detector(tmp_path, "nano")
    path = export(weights, tmp_path / "model.onnx", threshold=0)
    assert_openvino_matches_predictor(weights, path, threshold=0)
    assert not Predictor(path, threshold=1, runtime="openvino")(generate_noise_image(64, 48)).names


@pytest.mark.slow
def test_segmenter_without_a_fixed_size_matches_predictor(segmenter_path, tmp_path):
    assert_openvino_matches_predictor(segmenter_path, export(segmenter_path, tmp_path / "a.xml"))
