import json

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.optimize import linear_sum_assignment

from clipgap import Predictor, export, load_config, train
from clipgap.classification.prediction import ClassificationPrediction
from clipgap.data.images import resize_image
from clipgap.detection.export_wrapper import DetectorExportWrapper
from clipgap.detection.prediction import DetectionPrediction
from clipgap.tracing import resize_pixels
from proca_seg.prediction import SegmentationPrediction
from tests.classification_data import (
    VIT,
    build_classifier_config,
    build_few_shot_config,
    build_linear_config,
    build_styler_config,
)
from tests.helpers import build_tiny_config, get_error_message
from tests.test_robust_training import build_robust_config

SIDE_LENGTHS = st.integers(1, 90)
RESAMPLING_FILTERS = [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC]


@given(
    SIDE_LENGTHS,
    SIDE_LENGTHS,
    SIDE_LENGTHS,
    SIDE_LENGTHS,
    st.sampled_from(RESAMPLING_FILTERS),
    st.booleans(),
)
def test_resize_pixels_matches_resize_image(
    width, height, output_width, output_height, resampling, use_box
):
    pixels = np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8)
    box = (width / 4, height / 8, width * 0.75, height) if use_box else None
    expected = np.array(
        resize_image(Image.fromarray(pixels), (output_width, output_height), resampling, box)
    )
    actual = resize_pixels(torch.from_numpy(pixels), (output_width, output_height), resampling, box)
    assert np.array_equal(actual.permute(1, 2, 0).numpy(), expected)


@pytest.mark.parametrize("resampling", RESAMPLING_FILTERS)
@pytest.mark.parametrize(
    ("input_size", "output_size", "box"),
    [
        ((64, 48), (100, 75), None),
        ((128, 96), (64, 48), None),
        ((1280, 720), (1067, 600), None),
        ((200, 40), (50, 80), None),
        ((300, 200), (64, 64), (50, 0, 250, 200)),
        ((600, 200), (48, 64), (0, 60.5, 600, 140.5)),
        ((301, 507), (40, 120), (10.3, 170.7, 290.1, 333.3)),
    ],
)
def test_resize_image_matches_pillow(input_size, output_size, box, resampling):
    """For these sizes, `Image.resize` also runs the horizontal pass first."""
    image = Image.fromarray(generate_noise_image(*input_size))
    actual = resize_image(image, output_size, resampling, box)
    np.testing.assert_array_equal(actual, image.resize(output_size, resampling, box))


def generate_noise_image(width, height):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def assert_same_detections(expected, boxes, scores, classes):
    """Match one-to-one in any order: rounding can swap detections with near-equal scores."""
    assert len(scores) == len(expected.scores) > 0
    distances = np.abs(expected.boxes[:, None] - boxes).max(axis=2)
    distances += expected.classes[:, None] != classes
    _, order = linear_sum_assignment(distances)
    np.testing.assert_array_equal(classes[order], expected.classes)
    np.testing.assert_allclose(boxes[order], expected.boxes, rtol=0, atol=0.02)
    np.testing.assert_allclose(scores[order], expected.scores, rtol=0, atol=1e-4)


def assert_same_label_map(expected, labels, scores):
    assert labels.shape == scores.shape == expected.labels.shape
    assert len(np.unique(expected.labels)) > 1
    # Rounding can change the argmax of a pixel whose top two scores are almost equal.
    assert (labels != expected.labels).sum() <= max(1, 1e-4 * labels.size)


def assert_same_probabilities(expected, probabilities):
    assert probabilities.shape == (len(expected.class_names),)
    np.testing.assert_allclose(probabilities, expected.probabilities, rtol=0, atol=1e-4)


OUTPUT_ASSERTIONS = {
    DetectionPrediction: assert_same_detections,
    SegmentationPrediction: assert_same_label_map,
    ClassificationPrediction: assert_same_probabilities,
}


def assert_export_matches_predictor(model, output_directory):
    """Compare onnxruntime with `Predictor`, on image sizes that `export` does not verify."""
    # At its default threshold, a barely trained detector can return no detections.
    threshold = 0 if load_config(weights=model).RUN.TASK == "detection" else None
    path = export(model, output_directory / "model.onnx", threshold=threshold)
    session = onnxruntime.InferenceSession(path)
    predictor = Predictor(
        model, threshold=threshold, overrides=["RUN.PRECISION", "fp32", "MODEL.DEVICE", "cpu"]
    )
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == predictor.class_names
    output_names = [output.name for output in session.get_outputs()]
    for width, height in [(67, 50), (201, 700), (301, 301)]:
        image = generate_noise_image(width, height)
        expected = predictor(image)
        actual = dict(zip(output_names, session.run(None, {"image": image}), strict=True))
        OUTPUT_ASSERTIONS[type(expected)](expected, **actual)


def test_export_matches_predictor_for_clip_the_gap(detector_path, tmp_path):
    assert_export_matches_predictor(detector_path, tmp_path)


def test_export_matches_predictor_for_segmenter_with_multiscale_and_flip(segmenter_path, tmp_path):
    assert_export_matches_predictor(segmenter_path, tmp_path)


def test_export_matches_predictor_for_windowed_vit_detector(tmp_path):
    overrides = (
        "MODEL.CLASSIFIER.TYPE text_projection  MODEL.VIT.LORA_RANK 2  MODEL.BACKBONE.FREEZE_AT 2"
    )
    assert_export_matches_predictor(
        train(build_robust_config(tmp_path, "clip_vit", overrides)), tmp_path
    )


def test_export_matches_predictor_for_coop(tmp_path):
    assert_export_matches_predictor(
        train(build_few_shot_config(tmp_path, name="applenet/ucmerced_coop")), tmp_path
    )


OTHER_CONFIG_BUILDERS = {
    "published": lambda output_directory: build_tiny_config(
        output_directory, name="sdgod_day_clear"
    ),
    "imagenet": lambda output_directory: build_tiny_config(
        output_directory,
        "MODEL.TIMM.NAME",
        "resnet26",
        "MODEL.TIMM.WEIGHTS",
        "random",
        name="ablation/1_imagenet",
    ),
    "pyramid_on_a_resnet": lambda output_directory: build_tiny_config(
        output_directory, "MODEL.ENCODER.SOURCE", "clip", name="robust_mini"
    ),
    "mixstyle": build_linear_config,
    "leave_one_out": lambda output_directory: build_classifier_config(
        "mixstyle/pacs", output_directory, "DATASETS.TRAIN", ["shapes"], "DATASETS.TEST", ["shapes"]
    ),
    "promptstyler": build_styler_config,
    "applenet": build_few_shot_config,
    "cocoop": lambda output_directory: build_few_shot_config(
        output_directory, name="applenet/ucmerced_cocoop"
    ),
    "zero_shot": lambda output_directory: build_few_shot_config(
        output_directory, *VIT, name="applenet/ucmerced_zero_shot"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_CONFIG_BUILDERS)
def test_export_matches_predictor_for_other_architectures(name, tmp_path):
    assert_export_matches_predictor(train(OTHER_CONFIG_BUILDERS[name](tmp_path)), tmp_path)


def test_export_writes_no_file_when_outputs_differ_from_pytorch(
    detector_path, tmp_path, capsys, monkeypatch
):
    forward = DetectorExportWrapper.forward

    def forward_with_shifted_boxes(wrapper, image):
        boxes, *other_outputs = forward(wrapper, image)
        return boxes + 2, *other_outputs

    monkeypatch.setattr(DetectorExportWrapper, "forward", forward_with_shifted_boxes)
    args = ["export", "--weights", detector_path, "--output", tmp_path / "model.onnx"]
    assert "differs from PyTorch" in get_error_message(capsys, args)
    assert not list(tmp_path.iterdir())


def test_export_rejects_weights_file_as_output(detector_path, capsys):
    assert ".onnx" in get_error_message(
        capsys, ["export", "--weights", detector_path, "--output", detector_path]
    )
