"""Tiled inference and training crops, with a stand-in detector of painted rectangles."""

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from torchvision.ops import box_iou

from clipgap import Predictor, config_for_data, evaluate, export, get_task, load_config, train
from clipgap.data.structures import BoxSample, Split
from clipgap.detection.data.batches import build_detector_batches
from clipgap.detection.modeling.detector import Detector
from clipgap.detection.modeling.rcnn import ClipRCNN
from clipgap.detection.tiling import TileMapper, Tiling
from clipgap.errors import UserError
from tests.detection_data import write_yolo
from tests.helpers import TINY_DEMO, build_tiny_config, drop_unused_overrides

TILE_SIDES = 96, 160
TILE_OVERRIDES = ["INPUT.MAX_SIZE_TEST", 160, "TILING.SCALE", 1]


class RectangleDetector(Detector):
    """Detects regions of at least 4 px in the red and green channels. Fragments score highest."""

    compute_losses = load_pretrained = get_pretrained_parameters = None

    def __init__(self):
        super().__init__()
        self.input_sizes = []
        self.eval()

    def detect_objects(self, inputs, score_threshold=None):
        return [self.detect_rectangles(x["image"].numpy()) for x in inputs]

    def detect_rectangles(self, pixels):
        self.input_sizes.append(sorted(pixels.shape[1:]))
        regions = [
            (x.start, y.start, x.stop, y.stop, channel)
            for channel in (0, 1)
            for y, x in ndimage.find_objects(ndimage.label(pixels[channel] > 127)[0])
            if max(x.stop - x.start, y.stop - y.start) >= 4
        ]
        regions = torch.tensor(regions, dtype=torch.long).reshape(-1, 5)
        boxes = Boxes(regions[:, :4].float())
        scores = 0.5 + 1 / (2 + boxes.area())
        return Instances(
            pixels.shape[1:], pred_boxes=boxes, scores=scores, pred_classes=regions[:, 4]
        )


def paint_rectangles(size, boxes, classes):
    pixels = np.zeros((*size[::-1], 3), np.uint8)
    for (x0, y0, x1, y1), channel in zip(boxes, classes, strict=True):
        pixels[y0:y1, x0:x1, channel] = 255
    return pixels


def build_painted_sample(size, boxes, classes):
    class PaintedSample(BoxSample):
        def read(self):
            return paint_rectangles(size, boxes, classes)

    labels = np.array(boxes, float), np.array(classes), np.zeros(len(boxes), bool)
    return PaintedSample("painted", None, *size, True, *labels)


def generate_separate_boxes(size, rng):
    """Return boxes of 12 to 400 px that stay apart at every level. Some touch the image border."""
    boxes = []
    for side in np.geomspace(400, 12, 60):
        box_size = np.minimum(np.maximum(side * rng.uniform(0.6, 1, 2), 12).astype(int), size)
        corner = rng.integers(-20, size - box_size + 20).clip(0, size - box_size)
        box = np.r_[corner, corner + box_size]
        if all((np.r_[box[:2] - other[2:], other[:2] - box[2:]] > 30).any() for other in boxes):
            boxes.append(box)
    return np.array(boxes)


def detect_with_tiles(sample, scale, max_detections=-1):
    detector = RectangleDetector()
    mapper = TileMapper(None, Tiling(*TILE_SIDES, scale), 0.4, max_detections)
    return detector([mapper(sample)])[0]["instances"], detector.input_sizes


@given(
    long_side=st.integers(400, 900),
    short_side=st.integers(180, 500),
    is_portrait=st.booleans(),
    scale=st.floats(0.6, 1),
    seed=st.integers(0, 999),
)
def test_tiled_inference_finds_each_object_once_and_complete(
    long_side, short_side, is_portrait, scale, seed
):
    size = (short_side, long_side) if is_portrait else (long_side, short_side)
    rng = np.random.default_rng(seed)
    boxes = generate_separate_boxes(np.array(size), rng)
    classes = rng.integers(2, size=len(boxes))
    instances, input_sizes = detect_with_tiles(build_painted_sample(size, boxes, classes), scale)
    assert instances.image_size == size[::-1] and len(instances) == len(boxes)
    ious, matches = box_iou(torch.tensor(boxes).float(), instances.pred_boxes.tensor).max(dim=1)
    assert ious.min() > 0.7 and instances.pred_classes[matches].tolist() == classes.tolist()
    assert instances.scores.tolist() == sorted(instances.scores.tolist(), reverse=True)
    assert (np.array(input_sizes) <= TILE_SIDES).all()


@pytest.mark.parametrize("side", [5, 24])
def test_small_object_has_exact_box_at_every_offset_from_a_seam(side):
    for x in range(0, 300 - side + 1, 3):
        box = [x, 20, x + side, 20 + side]
        instances, _ = detect_with_tiles(build_painted_sample((300, 60), [box], [0]), scale=1)
        assert len(instances) == 1
        assert instances.pred_boxes.tensor[0].tolist() == pytest.approx(box, abs=2 * (side > 16))


def test_detection_limit_applies_to_the_full_image():
    boxes = [[x, 10, x + 6, 16] for x in range(0, 3000, 20)]
    sample = build_painted_sample((3000, 40), boxes, [0] * 150)
    assert [len(detect_with_tiles(sample, 1, limit)[0]) for limit in (30, 200)] == [30, 150]


def test_batch_keeps_order_of_tiled_and_untiled_images(tmp_path):
    cfg = build_tiny_config(tmp_path, *TILE_OVERRIDES, "TILING.MIN_SIZE", 400)
    mapper, boxes = get_task(cfg).build_test_mapper(cfg), [[40, 20, 100, 80], [300, 8, 306, 14]]
    inputs = [
        mapper(build_painted_sample((width, 192), boxes, [0, 1])) for width in (320, 400, 399)
    ]
    counts = [len(output["instances"]) for output in RectangleDetector()(inputs)]
    assert counts == [1, 2, 1]  # Only tiles resolve the small box.


@pytest.mark.parametrize("crop_size", [[64, 96], []])
def test_training_crops_show_each_object_at_the_scale_that_detects_it(tmp_path, crop_size):
    sample = build_painted_sample((1600, 960), [[90, 90, 98, 98], [900, 300, 1300, 700]], [0, 1])
    cfg = build_tiny_config(tmp_path, *TILE_OVERRIDES, "SAMPLING.CROP_SIZE", crop_size)
    batches = build_detector_batches(cfg, [Split("frames", "day", [sample])])
    complete_sides = [], []
    for inputs in (x for batch, _ in batches.iterate_steps(0, 15) for x in batch):
        pixels, instances = inputs["image"].numpy(), inputs["instances"]
        assert (np.array(pixels.shape[1:]) <= (crop_size or TILE_SIDES)).all()
        for box, channel in zip(instances.gt_boxes, instances.gt_classes, strict=True):
            rows, columns = (pixels[channel] > 127).nonzero()
            expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            assert box.tolist() == pytest.approx(expected, abs=1)
            complete_sides[channel].append((box[2:] - box[:2]).max().item())
    assert 8 <= np.median(complete_sides[0]) < 10 and 40 <= np.median(complete_sides[1]) < 48


def test_tile_size_enters_the_fingerprint_of_a_tiled_model(tmp_path):
    configs = (
        build_tiny_config(tmp_path, *TILE_OVERRIDES, "INPUT.MIN_SIZE_TEST", size)
        for size in (64, 96)
    )
    first, second = (get_task(cfg).build_stages(cfg)[-1].fingerprint for cfg in configs)
    assert first != second


def test_tiling_requires_a_tile_size(tmp_path):
    with pytest.raises(UserError, match=r"MIN_SIZE_TEST is 0.* with TILING.SCALE"):
        build_tiny_config(tmp_path, *TILE_OVERRIDES, "INPUT.MIN_SIZE_TEST", 0)


@pytest.mark.slow
def test_stored_tiling_applies_to_eval_and_predictor_and_is_rejected_by_export(
    tmp_path, monkeypatch
):
    boxes = [[x, 20, x + 8, 28] for x in range(100, 2700, 270)]
    image = Image.fromarray(paint_rectangles((2700, 64), boxes, [0] * len(boxes)))
    for split in ("train", "val"):
        scenes = {split: (image, [("buoy", box) for box in boxes])}
        write_yolo(tmp_path / "sea", scenes, f"images/{split}", f"labels/{split}")
    overrides = [*TINY_DEMO, "MODEL.ENCODER.SOURCE", "clip", "SOLVER.MAX_ITER", 2]
    overrides = [*drop_unused_overrides("robust_mini", overrides), "OUTPUT_DIR", tmp_path / "run"]
    weights = train(config_for_data({"sea": tmp_path / "sea"}, overrides=overrides))
    assert Predictor(weights, threshold=0)(image).boxes[:, 2].max() > 1000
    with pytest.raises(UserError, match=r"tiles large images \(TILING.SCALE=1"):
        export(weights, tmp_path / "model.onnx")

    monkeypatch.setattr(ClipRCNN, "detect_objects", RectangleDetector().detect_objects)
    cfg = load_config(overrides=["OUTPUT_DIR", tmp_path / "scores"], weights=weights)
    assert evaluate(cfg).domains[0].score.value == 100
    assert sorted(Predictor(weights)(image).boxes.tolist()) == boxes
