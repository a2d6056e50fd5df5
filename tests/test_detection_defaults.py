"""The detector's defaults that follow the labels: limits, sizes, tiling and backgrounds."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from clipgap import config_for_data, config_for_scoring, load_config
from clipgap.cli import main
from clipgap.data.structures import BoxSample, Split
from clipgap.detection.data.batches import build_detector_batches
from clipgap.detection.evaluator import DetectionEvaluator
from clipgap.detection.input_sizes import set_anchor_sizes, set_input_sizes, set_tiling
from clipgap.detection.limits import raise_training_limits
from clipgap.detection.tiling import Tiling
from clipgap.evaluation import average_precision
from clipgap.evaluation.average_precision import Detections, rank_detections
from clipgap.evaluation.coco import compute_coco_metrics
from tests.detection_data import write_coco, write_voc, write_yolo
from tests.helpers import build_tiny_config

HD, FULL_HD, UHD, PANORAMA = (1280, 720), (1920, 1080), (3840, 2160), (6000, 300)


def generate_grid_boxes(count, side=8, pitch=12):
    corners = pitch * np.stack(np.divmod(np.arange(count), 20), axis=1)
    return np.hstack([corners, corners + side])


def build_sample(size, box_side, count=5, class_index=0):
    labels = generate_grid_boxes(count, box_side).astype(float), np.full(count, class_index)
    return BoxSample("a", Path("a.png"), *size, True, *labels, np.zeros(count, bool))


def write_dataset(root, box_counts, size=(256, 256), box_side=8, writer=write_yolo):
    """Write one training image for each of `box_counts`."""
    scenes = {
        str(index): (
            Image.new("L", size, (index + count) % 256),
            [("car", box) for box in generate_grid_boxes(count, box_side).tolist()],
        )
        for index, count in enumerate(box_counts)
    }
    labels = "train.json" if writer is write_coco else "labels/train"
    writer(root, scenes, images="images/train", labels=labels)
    return root


def get_test_limits(cfg):
    rpn = cfg.MODEL.RPN
    return cfg.TEST.DETECTIONS_PER_IMAGE, rpn.POST_NMS_TOPK_TEST, rpn.PRE_NMS_TOPK_TEST


@pytest.mark.parametrize("writer", [write_yolo, write_voc, write_coco])
def test_limits_follow_a_single_dense_image(tmp_path, writer):
    cfg = config_for_data({"a": write_dataset(tmp_path, [2, 2, 240, 2], writer=writer)})
    assert get_test_limits(cfg) == (500, 1000, 3000)


def test_standard_density_keeps_the_limits(tmp_path):
    cfg, base = config_for_data({"a": write_dataset(tmp_path, [100])}), load_config("robust_mini")
    assert cfg.MODEL.RPN == base.MODEL.RPN and cfg.MODEL.ROI_HEADS == base.MODEL.ROI_HEADS
    assert cfg.TEST.DETECTIONS_PER_IMAGE == 100


def test_limits_follow_dense_labels_with_weights_config_file_or_test(tmp_path, detector_path):
    dense, sparse = write_dataset(tmp_path / "dense", [150]), write_dataset(tmp_path / "b", [3])
    for cfg in (
        config_for_data({"a": dense}, weights=detector_path),
        config_for_data({"a": dense}, config_file="sdgod_mini"),
        config_for_data({"a": sparse}, test={"b": dense}),
        config_for_scoring(load_config(weights=detector_path), {"b": dense}),
    ):
        assert get_test_limits(cfg)[:2] == (300, 600)


def test_limit_that_the_user_sets_is_kept(tmp_path, detector_path):
    data, overrides = {"a": write_dataset(tmp_path, [150])}, ["TEST.DETECTIONS_PER_IMAGE", 120]
    for cfg in (
        config_for_data(data, overrides=overrides),
        config_for_scoring(load_config(overrides=overrides, weights=detector_path), data),
    ):
        assert get_test_limits(cfg)[:2] == (120, 600)


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "expected_count"), [(None, 125), (100, 100), (110, 110)])
def test_eval_counts_detections_up_to_the_limit_in_every_metric(
    tmp_path, detector_path, monkeypatch, capsys, limit, expected_count
):
    def run_inference(self, cfg, model, split):
        (sample,), rows = split.samples, slice(cfg.TEST.DETECTIONS_PER_IMAGE)
        scores = np.linspace(0.9, 0.8, 125)[rows]
        yield {"boxes": sample.boxes[rows], "scores": scores, "classes": sample.classes[rows]}, []

    monkeypatch.setattr(DetectionEvaluator, "run_inference", run_inference)
    args = f"--weights {detector_path} --data a={write_dataset(tmp_path / 'a', [125])} --coco"
    args += f" --output {tmp_path}/scores EVAL.AP_RULE area EVAL.RESAMPLES 0"
    main(f"eval {args} {f'TEST.DETECTIONS_PER_IMAGE {limit}' if limit else ''}".split())
    results = json.loads((tmp_path / "scores/results.json").read_text())
    scores = [results["domains"]["a"][key] for key in ("score", "COCO AP", "COCO AP50", "COCO APs")]
    assert scores == pytest.approx([100 * expected_count / 125] * 4, abs=1)
    assert results["threshold"]["domains"]["a"]["found"] == expected_count
    assert ("limits the recall on a" in capsys.readouterr().err) == bool(limit)


@pytest.mark.parametrize(("box_count", "is_counted"), [(100, False), (101, True)])
def test_coco_metrics_count_detection_101_only_for_dense_labels(box_count, is_counted):
    sample = build_sample(HD, 8, box_count)
    boxes = np.vstack([np.tile([500, 500, 520, 520], (100, 1)), sample.boxes[:1]])
    zeros = np.zeros(101, int)
    detections = Detections(zeros, boxes, np.linspace(1, 0.1, 101), zeros)
    assert (compute_coco_metrics([sample], detections, 1)["COCO AP50"] > 0) == is_counted


def test_matching_is_independent_of_the_chunk_size(monkeypatch):
    samples, rng = [build_sample(HD, 8, count) for count in (30, 7)], np.random.default_rng(0)
    boxes = np.vstack([sample.boxes for sample in samples]) + rng.uniform(-2, 2, (37, 4))
    detections = Detections(np.repeat([0, 1], [30, 7]), boxes, rng.random(37), np.zeros(37, int))
    expected = rank_detections(samples, detections, 1)
    monkeypatch.setattr(average_precision, "MAX_BOX_PAIRS", 130)
    np.testing.assert_equal(rank_detections(samples, detections, 1), expected)


@pytest.mark.parametrize("crop_size", [[192, 256], []])
def test_every_box_of_a_dense_training_input_can_be_a_positive_sample(crop_size):
    cfg = load_config("robust_mini", ["SAMPLING.CROP_SIZE", crop_size])
    size = 672, 378  # The test size. A crop has 16 of the 20 rows of the 15 columns of boxes.
    raise_training_limits(cfg, [build_sample(size, 8, 300), *[build_sample(size, 8)] * 20])
    min_count = 200 if crop_size else 300
    for node in (cfg.MODEL.RPN, cfg.MODEL.ROI_HEADS):
        assert min_count <= node.BATCH_SIZE_PER_IMAGE * node.POSITIVE_FRACTION <= 301
    assert min(cfg.MODEL.RPN.PRE_NMS_TOPK_TRAIN, cfg.MODEL.RPN.POST_NMS_TOPK_TRAIN) >= min_count


def derive_sizes(samples):
    cfg = load_config("robust_mini")
    set_input_sizes(cfg, samples, 0), set_tiling(cfg, samples, 0), set_anchor_sizes(cfg, samples)
    return cfg


def measure_test_scale(cfg, size):
    tiling = Tiling.from_config(cfg)
    return cfg.TILING.SCALE if tiling.is_tiled(*size) else tiling.compute_full_scale(*size)


@pytest.mark.parametrize(
    ("size", "box_side", "other_samples"),
    [
        (UHD, 10, []),
        (UHD, 20, []),
        (UHD[::-1], 9, []),
        (PANORAMA, 14, []),
        ((2400, 192), 9, []),
        ((2000, 2000), 10, []),
        (FULL_HD, 7, []),
        (UHD, 10, [build_sample(UHD, 90, 20)] * 100),  # A minority of the images.
        (HD, 9, [build_sample(HD, 90, 20)] * 100),
        (HD, 9, [build_sample((640, 360), 40)] * 100),
        (PANORAMA, 20, [build_sample(HD, 40)] * 500),
    ],
)
def test_small_boxes_reach_7_px_and_have_an_anchor(size, box_side, other_samples):
    cfg = derive_sizes([build_sample(size, box_side)] * 3 + other_samples)
    test_side = box_side * measure_test_scale(cfg, size)
    assert test_side >= 7 and max(cfg.INPUT.MAX_SIZE_TEST, cfg.INPUT.MIN_SIZE_TEST) <= 1512
    assert min(cfg.MODEL.ANCHOR_GENERATOR.SIZES[0]) <= 1.5 * test_side


@pytest.mark.parametrize(("box_side", "expected_scale"), [(10, 1), (20, 0.7)])
def test_tiling_gives_the_median_box_14_px_without_upscaling(box_side, expected_scale):
    cfg = derive_sizes([build_sample(UHD, box_side)])
    assert measure_test_scale(cfg, UHD) == expected_scale


def test_rare_class_of_small_objects_is_resolved():
    players = build_sample(UHD, 120, 23)
    boxes = np.vstack([players.boxes[1:], [0, 0, 12, 12]])
    cfg = derive_sizes([replace(players, boxes=boxes, classes=np.r_[[0] * 22, 1])] * 10)
    assert 12 * measure_test_scale(cfg, UHD) >= 7


@pytest.mark.parametrize(
    ("samples", "expected_size"),
    [
        ([build_sample(HD, 4)], 720),
        ([build_sample(HD, 12)], 420),
        ([build_sample(FULL_HD, 9)], 720),
        ([build_sample(UHD, 100)], 378),
        ([build_sample(UHD, 100)] * 30 + [build_sample(UHD, 3, count=1)], 378),  # A stray label.
    ],
)
def test_ordinary_data_is_not_tiled(samples, expected_size):
    cfg = derive_sizes(samples)
    actual = cfg.INPUT.MIN_SIZE_TEST, cfg.TILING.SCALE
    assert actual == (expected_size, 0)


def test_minority_of_large_images_does_not_slow_down_the_others():
    cfg = derive_sizes([build_sample(HD, 40)] * 50 + [build_sample(UHD, 8)] * 2)
    assert 8 * measure_test_scale(cfg, UHD) >= 7 and measure_test_scale(cfg, HD) == 378 / 720


def test_tiling_applies_to_weights_and_config_file_but_not_image_size(
    tmp_path, detector_path, capsys
):
    data = {"a": write_dataset(tmp_path, [4], size=(5000, 100))}
    for options in ({"weights": detector_path}, {"config_file": "robust_mini"}):
        assert 8 * config_for_data(data, **options).TILING.SCALE >= 7
    assert config_for_data(data, image_size=320).TILING.SCALE == 0
    assert "With --image-size 320, 1 of 1 images have a box under 7 px" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"config_file": "sdgod_mini"}])
def test_backgrounds_are_enabled_only_for_data_that_has_them(tmp_path, options):
    for box_counts, expected_fraction in ([2, 0], 0.25), ([2, 1], 0):
        root = write_dataset(tmp_path / str(box_counts), box_counts, writer=write_voc)
        cfg = config_for_data({"a": root}, **options)
        actual = cfg.SAMPLING.MAX_BACKGROUND_FRACTION, cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
        assert actual == (expected_fraction, not expected_fraction)


@pytest.mark.parametrize(
    "sampling", [[], ["SAMPLING.BALANCED", True, "SAMPLING.CROP_SIZE", [32, 32]]]
)
@pytest.mark.parametrize(("background_count", "expected_fraction"), [(2, 0.05), (400, 0.25)])
def test_fraction_of_backgrounds_follows_their_count_up_to_a_maximum(
    tmp_path, monkeypatch, caplog, sampling, background_count, expected_fraction
):
    read_counts = Counter()

    def read_and_count(sample):
        read_counts[sample.image_id] += 1
        return np.zeros((32, 32, 3), np.uint8)

    monkeypatch.setattr(BoxSample, "read", read_and_count)
    background = replace(build_sample((32, 32), 8, count=0), image_id="background")
    crowd = replace(background, image_id="crowd", crowds=(np.array([[0, 0, 9, 9]]), np.array([0])))
    samples = [build_sample((32, 32), 8, count=1)] * 38 + [background] * background_count + [crowd]
    overrides = ["DATALOADER.FILTER_EMPTY_ANNOTATIONS", False, "SOLVER.MAX_ITER", 100]
    overrides += ["SAMPLING.MAX_BACKGROUND_FRACTION", 0.25, *sampling]
    with caplog.at_level("INFO", "clipgap"):
        batches = build_detector_batches(
            build_tiny_config(tmp_path, *overrides), [Split("a", "a", samples)]
        )
    assert f"Training on {38 + background_count} images, {background_count} without" in caplog.text
    list(batches.iterate_steps(0, 100))
    assert read_counts["background"] / 200 == pytest.approx(expected_fraction, rel=0.45)
    assert not read_counts["crowd"]


def test_conditions_warn_unless_augmentations_are_learned_from_them(tmp_path, capsys):
    data = {"a": write_dataset(tmp_path, [2])}
    cfg = config_for_data(data, conditions=["in fog"], config_file="sdgod_mini")
    assert cfg.SEMANTIC_AUG.TARGET_PROMPTS == ["an image taken in fog"]
    assert "--conditions" not in capsys.readouterr().err
    config_for_data(data, conditions=["in fog"])
    assert "no measured effect" in capsys.readouterr().err
