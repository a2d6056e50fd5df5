"""Sampling equally often from datasets of different sizes."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipgap import config_for_data, get_task
from clipgap.data.loader import TrainingBatches
from clipgap.data.samplers import BalancedBatches, balance_datasets
from clipgap.data.structures import Sample, Split
from tests.classification_data import VIT, build_tiny_overrides, write_classes
from tests.detection_data import generate_scenes, write_voc
from tests.helpers import TINY_CLIP, drop_unused_overrides
from tests.segmentation_data import generate_scene, save_image


def build_splits(sizes):
    return [
        Split("", "", [Sample(f"{i}", Path(f"{d}/{i}"), 9, 9, True) for i in range(size)])
        for d, size in enumerate(sizes)
    ]


def build_batches(splits, batch_size):
    samples = [sample for split in splits for sample in split.samples]
    return TrainingBatches(samples, lambda sample: {"path": sample.path}, batch_size, seed=3)


def load_paths(batches, start, stop):
    return [[x["path"] for x in inputs] for inputs, _ in batches.iterate_steps(start, stop)]


@given(st.lists(st.integers(1, 20), min_size=2, max_size=4), st.integers(1, 6))
def test_epoch_draws_equally_from_datasets_and_covers_every_image(sizes, batch_size):
    splits = build_splits(sizes)
    batches = balance_datasets(build_batches(splits, batch_size), splits)
    epoch = batches.sample_epoch(2)
    assert set(epoch.flat) == set(range(sum(sizes)))
    for indices in (epoch.ravel(), *epoch):
        counts = Counter(batches.samples[index].path.parent.name for index in indices)
        assert np.ptp([counts[str(dataset)] for dataset in range(len(sizes))]) <= 1


def test_batches_are_independent_of_the_start_step():
    splits = build_splits([7, 2])
    batches = balance_datasets(build_batches(splits, 3), splits)
    assert load_paths(batches, 7, 14) == load_paths(batches, 0, 14)[7:]


def test_single_dataset_keeps_its_batches():
    splits = build_splits([9, 0])
    batches = build_batches(splits, 4)
    assert load_paths(balance_datasets(batches, splits), 0, 6) == load_paths(batches, 0, 6)


def test_classes_are_balanced_within_each_dataset():
    splits = build_splits([100, 10])
    classes = [[int(sample.image_id == "0")] for split in splits for sample in split.samples]
    batches = BalancedBatches(**vars(build_batches(splits, 4)), classes=classes, steps=200)
    counts = np.bincount(balance_datasets(batches, splits).sample_epoch(0).ravel())
    assert counts[:100].sum() == counts[100:].sum() == 400
    assert counts[[0, 100]] == pytest.approx([200, 200], abs=30)


def write_masks(root, count, first):
    for index in range(first, first + count):
        image, labels = generate_scene([0, 1, 2], index)
        save_image(image, root / f"images/{index}.png")
        save_image(labels, root / f"masks/{index}.png")


def write_boxes(root, count, first):
    write_voc(root, dict(list(generate_scenes(first + count + 1).items())[first:-1]))


@pytest.mark.parametrize(
    ("write_dataset", "overrides"),
    [
        (write_boxes, [*TINY_CLIP, "MODEL.ENCODER.SOURCE", "clip"]),
        (write_masks, ["MODEL.TIMM.WEIGHTS", "random"]),
        (lambda root, count, first: write_classes(root, count, "ab", first=first), None),
    ],
    ids=["detection", "segmentation", "classification"],
)
def test_train_balances_several_data_directories(tmp_path, write_dataset, overrides):
    write_dataset(tmp_path / "small", 2, 0)
    write_dataset(tmp_path / "large", 10, 2)
    data = {name: f"{tmp_path / name}:all" for name in ("large", "small")}
    overrides = [
        *(overrides or drop_unused_overrides("applenet/class_folders", build_tiny_overrides(*VIT))),
        "OUTPUT_DIR",
        tmp_path,
    ]
    cfg = config_for_data(data, overrides=overrides)
    (stage,) = get_task(cfg).build_stages(cfg)
    stage.prepare()
    batches = stage.training.batches
    paths = [batches.samples[index].path for index in batches.sample_epoch(0).flat]
    assert np.mean([path.is_relative_to(tmp_path / "small") for path in paths]) == 0.5
