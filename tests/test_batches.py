"""Training batch sampling and the dataset mappers."""

from pathlib import Path

import numpy as np
import torch
from detectron2.data import transforms as T
from detectron2.utils import comm
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clipgap.data.loader import TrainingBatches
from clipgap.data.mappers import BoxMapper, CropMapper
from clipgap.data.structures import BoxSample, Sample


def build_samples(count):
    return [Sample(str(i), Path(), 10, 5 if i % 3 else 20, True) for i in range(count)]


def map_sample(sample):
    return {"id": sample.image_id, "noise": np.random.rand()}


def load_batches(start, stop, workers=0):
    loader = TrainingBatches(build_samples(7), map_sample, 4, seed=1, workers=workers)
    return [inputs for inputs, _ in loader.iterate_steps(start, stop)]


@given(sample_count=st.integers(1, 40), batch_size=st.integers(1, 8), group_by_shape=st.booleans())
def test_sample_epoch_covers_every_image(sample_count, batch_size, group_by_shape):
    epoch = TrainingBatches(
        build_samples(sample_count), map_sample, batch_size, 0, group_by_shape=group_by_shape
    ).sample_epoch(3)
    assert set(epoch.flat) == set(range(sample_count))
    assert epoch.shape[1] == batch_size and epoch.size < sample_count + batch_size
    if group_by_shape:
        assert sum(len(set(batch % 3 == 0)) > 1 for batch in epoch) <= 2


def test_iterate_steps_is_independent_of_start_step_workers_and_world_size(monkeypatch):
    expected = load_batches(0, 7)
    assert len({item["noise"] for batch in expected for item in batch}) == 28
    assert load_batches(3, 7, workers=2) == expected[3:]
    monkeypatch.setattr(comm, "get_world_size", lambda: 2)
    monkeypatch.setattr(comm, "get_rank", lambda: 1)
    assert load_batches(0, 7) == [batch[1::2] for batch in expected]


def test_box_mapper_resizes_and_flips_boxes_with_image(tmp_path):
    pixels = np.zeros((40, 60, 3), np.uint8)
    pixels[10:20, 5:25, 0] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    boxes = np.array([[5.0, 10, 25, 20], [70, 0, 80, 9]])  # The second is out of bounds.
    sample = BoxSample(
        "a", tmp_path / "a.png", 60, 40, True, boxes, np.arange(2), np.zeros(2, bool)
    )
    inputs = BoxMapper([T.ResizeShortestEdge(80, 999), T.RandomFlip(1.0)], True)(sample)
    assert inputs["instances"].gt_boxes.tensor.tolist() == [[70, 20, 110, 40]]
    red_pixels = (inputs["image"][0] > 127).nonzero()
    assert (red_pixels.amin(dim=0).tolist(), red_pixels.amax(dim=0).tolist()) == (
        [20, 70],
        [39, 109],
    )
    assert boxes[0].tolist() == [5, 10, 25, 20]


def test_crop_mapper_measures_crop_size_at_training_scale(tmp_path):
    ramp = np.broadcast_to(np.arange(200, dtype=np.uint8), (100, 200))
    Image.fromarray(ramp.copy()).save(tmp_path / "a.png")
    sample = Sample("a", tmp_path / "a.png", 200, 100, True)
    for crop_size, expected_span in [(100, 50), (900, 100)]:
        crops = CropMapper(T.ResizeShortestEdge(200, 999), 6, crop_size, 128)(sample)["crops"]
        assert (crops.shape, crops.dtype) == ((6, 3, 128, 128), torch.uint8)
        spans = crops[:, 0, 0, -1].int() - crops[:, 0, 0, 0].int()
        assert (spans - expected_span).abs().max() <= 1
