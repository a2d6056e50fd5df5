"""Pseudo-label thresholds, ignored boxes and the mixed batches of a student."""

from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, Instances
from PIL import Image

from clipgap import load_config
from clipgap.data.loader import TrainingBatches
from clipgap.data.mappers import BoxMapper
from clipgap.data.samplers import mix_datasets
from clipgap.data.structures import IGNORED_CLASS, BoxSample, Sample, Split
from clipgap.detection.data.batches import build_detector_batches
from clipgap.detection.data.object_crops import ObjectCrop
from clipgap.detection.error_analysis import choose_class_thresholds
from clipgap.detection.evaluator import DetectionEvaluator
from clipgap.detection.modeling.dense.head import DenseOutput, _build_points
from clipgap.detection.modeling.dense.losses import PADDING_CLASS, compute_dense_losses
from clipgap.detection.modeling.targets import GroundTruth, match_boxes
from clipgap.detection.pseudo_labeler import DetectionPseudoLabeler
from clipgap.engine.evaluator import SplitResult
from clipgap.evaluation.table import DomainResult
from tests.helpers import build_tiny_config


def test_detections_become_confident_and_ignored_boxes(tmp_path):
    # The teacher's classes are (tram, bus, car), and the student's (car, bus).
    rows = [
        ([0, 0, 10, 10], 0.9, 0),  # A class that the student lacks.
        ([20, 0, 30, 10], 0.5, 1),  # Confident.
        ([20, 0, 30, 10], 0.7, 2),  # The same object, with a higher score but a lower ratio.
        ([20, 0, 30, 16], 0.4, 2),  # An uncertain second box of that object.
        ([40, 0, 50, 10], 0.5, 2),  # Uncertain.
        ([60, 0, 70, 10], 0.2, 2),  # Background.
    ]
    boxes, scores, classes = map(torch.tensor, zip(*rows, strict=True))
    instances = Instances((20, 80), pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
    labeler, path = DetectionPseudoLabeler(), tmp_path / "0.safetensors"
    thresholds, class_map = np.array([0.5, 0.3, 0.6]), np.array([-1, 1, 0])
    counts = labeler.write_labels({"instances": instances}, thresholds, class_map, path)
    assert counts.tolist() == [0, 1]
    Image.new("RGB", (80, 20)).save(tmp_path / "a.png")
    sample = labeler.read_sample(["car", "bus"], Sample("", tmp_path / "a.png", 80, 20, True), path)
    targets = BoxMapper([], with_labels=True)(sample)["instances"]
    assert targets.gt_boxes.tensor.tolist() == [[20, 0, 30, 10], [40, 0, 50, 10]]
    assert targets.gt_classes.tolist() == [1, IGNORED_CLASS]


def test_class_thresholds_separate_correct_from_wrong_detections():
    # Per class: the count of correct detections, their score, and the score of as many wrong ones.
    specs = [(400, 0.8, 0.6), (400, 0.3, 0.1), (1, 0.05, 0.02)]
    classes = np.arange(3).repeat([count for count, _, _ in specs])
    boxes = 20.0 * np.arange(len(classes))[:, None] + [0, 0, 9, 9]
    sample = BoxSample("", Path(), 1, 1, True, boxes, classes, np.zeros(len(classes), bool))
    columns = {
        "images": np.zeros(2 * len(classes), int),
        "boxes": np.r_[boxes, boxes + 10],
        "scores": np.array(specs)[classes, 1:].T.ravel(),
        "classes": np.tile(classes, 2),
    }
    cfg = build_tiny_config("unused", "DATA.CLASSES", ["a", "b", "c"], "EVAL.RESAMPLES", 0)
    score = DetectionEvaluator().compute_score(cfg, Split("", "", [sample]), columns)
    result = SplitResult(DomainResult("", False, 1, [], score), [sample], columns)
    first, second, rare = choose_class_thresholds([result], cfg.DATA.CLASSES)
    assert 0.6 < first < 0.8 and 0.1 < second < 0.3
    assert rare == pytest.approx(0.2, abs=0.02)  # One box is no reason to leave the common value.


def test_matches_of_an_ignored_box_are_neither_positive_nor_negative():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]]])
    ground_truth = GroundTruth(boxes[:, :2], torch.tensor([[3, IGNORED_CLASS]]), [2])
    assert match_boxes(ground_truth, boxes, Matcher([0.5], [0, 1]))[1].tolist() == [[1, -1, 0]]


def test_dense_loss_has_no_gradient_on_an_ignored_box():
    points = torch.cat([_build_points(torch.empty(1, 1, 64 // s, 64 // s), s) for s in (8, 16, 32)])
    boxes = torch.tensor([[[0.0, 0, 24, 24], [32, 32, 56, 56]]])

    def compute_gradient(second_class):
        logits = torch.zeros(1, 2, len(points), requires_grad=True)
        output = DenseOutput(logits, torch.zeros(1, 4, len(points)), points)
        losses = compute_dense_losses(output, boxes, torch.tensor([[1, second_class]]), (64, 64), 0)
        return torch.autograd.grad(sum(losses.values()), logits)[0][0]

    ignored, background = compute_gradient(IGNORED_CLASS), compute_gradient(PADDING_CLASS)
    is_zero = (ignored == 0).all(dim=0)
    assert is_zero[5 * 8 + 5] and (points[is_zero, :2] > 32).all() and (background != 0).all()
    torch.testing.assert_close(ignored[:, ~is_zero], background[:, ~is_zero])


@pytest.mark.parametrize(("balance", "expected"), [(False, [9, 3, 12]), (True, [6, 6, 12])])
def test_half_of_each_batch_is_pseudo_labeled(balance, expected):
    # Distillation on the source images gives both splits the same paths.
    splits = [
        Split("", "", [Sample(str(index), Path(f"{i}.png"), 1, 1, True) for i in range(count)])
        for index, count in enumerate([9, 3, 12])
    ]
    samples = [sample for split in splits for sample in split.samples]
    batches = TrainingBatches(samples, lambda sample: {"split": int(sample.image_id)}, 4, seed=0)
    steps = mix_datasets(batches, splits[:2], balance, splits[2]).iterate_steps(0, 6)
    indices = np.array([[inputs["split"] for inputs in batch] for batch, _ in steps])
    assert ((indices == 2).sum(axis=1) == 2).all()
    assert np.bincount(indices.ravel()).tolist() == expected


@pytest.mark.parametrize(("is_pseudo_labeled", "expected"), [(False, 0.5), (True, 0.1)])
def test_class_balancing_skips_pseudo_labels(is_pseudo_labeled, expected, tmp_path):
    def create_sample(classes, **options):
        boxes = np.array([[index, 0, 20 + index, 20.0] for index in classes])
        labels = boxes, np.array(classes), np.zeros(len(classes), bool)
        return BoxSample("", tmp_path, 99, 99, True, *labels, **options)

    cfg = load_config("robust_mini", ["SOLVER.MAX_ITER", 500])
    frames = [create_sample([int(i == 0)], is_pseudo_labeled=is_pseudo_labeled) for i in range(10)]
    source, target = Split("", "", [create_sample([0, 1])]), Split("", "", frames)
    counts = np.bincount(build_detector_batches(cfg, [source], target).sample_epoch(0).ravel())
    assert counts[1] / counts[1:].sum() == pytest.approx(expected, abs=0.05)

    np.random.seed(0)
    crop = ObjectCrop(None, (32, 32), class_weights=np.array([1, 9]))
    sample = create_sample([0] * 9 + [1], is_pseudo_labeled=is_pseudo_labeled)
    boxes = [x for _ in range(999) if (x := crop._sample_box(sample)) is not None]
    assert np.mean(boxes, axis=0)[0] == pytest.approx(expected, abs=0.05)
