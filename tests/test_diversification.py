"""The detector's training inputs: crops, corruptions and class-balanced batches."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from detectron2.data import transforms as T
from hypothesis import given
from hypothesis import strategies as st

from clipgap.data.structures import BoxSample
from clipgap.data.transforms.corruptions import CORRUPTION_FAMILIES, Diversify
from clipgap.detection.data import object_crops
from clipgap.detection.data.batches import build_detector_batches
from clipgap.detection.data.object_crops import ObjectCrop
from tests.helpers import build_tiny_config, load_boxes

CORRUPTIONS = [corruption for family in CORRUPTION_FAMILIES.values() for corruption in family]


def build_box_sample(width, height, boxes, classes):
    boxes, classes = np.array(boxes, float).reshape(-1, 4), np.array(classes, int)
    return BoxSample("a", Path("a.png"), width, height, True, boxes, classes, classes < 0)


@given(
    width=st.integers(60, 300),
    height=st.integers(60, 300),
    short_side=st.integers(64, 200),
    relative_position=st.tuples(st.floats(0, 1), st.floats(0, 1)),
    seed=st.integers(0, 99),
)
def test_object_crop_contains_box_at_training_scale(
    width, height, short_side, relative_position, seed
):
    box_size = min(width, height) // 6
    x = round(relative_position[0] * (width - box_size))
    y = round(relative_position[1] * (height - box_size))
    sample = build_box_sample(width, height, [x, y, x + box_size, y + box_size], [0])
    image = np.zeros((height, width, 3), np.uint8)
    image[y : y + box_size, x : x + box_size] = 255
    np.random.seed(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(object_crops, "UNIFORM_CROP_PROBABILITY", 0)
        crop = ObjectCrop(T.ResizeShortestEdge(short_side, 9999), (48, 64), np.ones(1))
        transform = crop.get_transform(image, sample)
    pixels, (box,) = transform.apply_image(image), transform.apply_box(sample.boxes.copy())
    assert pixels.shape == (48, 64, 3)
    rows, columns = (pixels[:, :, 0] > 127).nonzero()
    assert box == pytest.approx(
        [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1
    )
    assert box[2:] - box[:2] == pytest.approx(box_size * short_side / min(width, height), rel=0.05)


def test_object_crop_is_clipped_to_image_and_accepts_sample_without_boxes():
    image, crop = np.zeros((40, 300, 3), np.uint8), ObjectCrop(T.Resize((80, 600)), (96, 64), [])
    transform = crop.get_transform(image, build_box_sample(300, 40, [], []))
    assert transform.apply_image(image).shape == (80, 64, 3)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("severity", [0.0, 0.5, 1.0])
def test_corruption_changes_pixel_values_and_preserves_geometry(corruption, severity):
    image = np.full((61, 90, 3), (40, 20, 30), np.uint8)
    image[20:44, 15:51] = 220, 160, 90
    image.flags.writeable = False
    changed = False
    for seed in range(5):
        np.random.seed(seed)
        # A horizontal flip passes a view with a negative stride.
        result = corruption(image[:, ::-1], severity)[:, ::-1]
        assert (result.shape, result.dtype) == (image.shape, image.dtype)
        changed |= (result != image).any()
        grayscale = result.mean(axis=2)
        rows, columns = (abs(grayscale - np.median(grayscale)) > np.ptp(grayscale) / 2).nonzero()
        assert rows.min() >= 18 and rows.max() < 46 and columns.min() >= 13 and columns.max() < 53
    assert changed or not severity


def test_diversify_respects_probability_and_corruption_families():
    np.random.seed(0)
    uniform_image = np.full((32, 32, 3), 100, np.uint8)
    results = [Diversify(["colour", "noise"], 0.3, 1)(uniform_image) for _ in range(400)]
    assert 90 < sum(result is not uniform_image for result in results) < 150
    assert all((Diversify(["blur"], 1, 1)(uniform_image) == uniform_image).all() for _ in range(20))


def load_training_inputs(tmp_path, *overrides, transform_samples=lambda samples: samples):
    cfg = build_tiny_config(tmp_path, *overrides)
    split = load_boxes("daytime_clear_train", cfg.DATA.CLASSES)
    batches = build_detector_batches(
        cfg, [replace(split, samples=transform_samples(split.samples))]
    )
    return [x for batch, _ in batches.iterate_steps(0, cfg.SOLVER.MAX_ITER) for x in batch]


def test_paired_views_equal_clean_image_and_single_corrupted_view(tmp_path):
    clean_inputs = load_training_inputs(tmp_path)
    single_view_inputs = load_training_inputs(tmp_path, "DIVERSIFY.PROBABILITY", 1)
    paired_inputs = load_training_inputs(
        tmp_path, "DIVERSIFY.PROBABILITY", 1, "DIVERSIFY.ALIGN_WEIGHT", 1
    )
    for clean, single, paired in zip(clean_inputs, single_view_inputs, paired_inputs, strict=True):
        assert paired["image"].equal(clean["image"])
        assert paired["second_view"].equal(single["image"])
        assert "second_view" not in single
    assert any(not paired["image"].equal(paired["second_view"]) for paired in paired_inputs)


def test_balanced_sampling_increases_rare_class_frequency(tmp_path):
    def assign_one_rare_box(samples):
        boxes = np.array([[x, 80, x + 20, 100] for x in range(0, 300, 30)], float)
        classes = [np.array([index == 0] + [0] * 9) for index in range(len(samples))]
        return [
            replace(sample, boxes=boxes, classes=labels)
            for sample, labels in zip(samples, classes, strict=True)
        ]

    def measure_rare_class_frequency(balanced):
        overrides = [
            "SAMPLING.BALANCED",
            balanced,
            "SAMPLING.CROP_SIZE",
            [32, 32],
            "SOLVER.MAX_ITER",
            60,
        ]
        crops = [
            x["instances"]
            for x in load_training_inputs(
                tmp_path, *overrides, transform_samples=assign_one_rare_box
            )
        ]
        areas = np.concatenate([crop.gt_boxes.area() for crop in crops])
        # Boxes with less than MIN_VISIBLE_FRACTION of their area in the crop are dropped.
        assert areas.min() >= 0.9 * object_crops.MIN_VISIBLE_FRACTION * 10 * 10
        return np.mean([(crop.gt_classes == 1).any() for crop in crops])

    assert measure_rare_class_frequency(False) < 0.06 and measure_rare_class_frequency(True) > 0.3


def test_crop_size_increases_for_class_of_large_objects(tmp_path):
    def assign_one_large_box(samples):
        boxes, classes = np.array([[10.0, 60, 290, 100]]), np.array([1])
        return [replace(sample, boxes=boxes, classes=classes) for sample in samples]

    overrides = ["SAMPLING.CROP_SIZE", [40, 32], "INPUT.MIN_SIZE_TRAIN", 96]
    crops = load_training_inputs(tmp_path, *overrides, transform_samples=assign_one_large_box)
    assert {crop["image"].shape for crop in crops} == {(3, 40, 160)}
    assert sum(len(crop["instances"]) for crop in crops) > len(crops) / 2
