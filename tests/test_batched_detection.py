"""Batched RPN and sampling against detectron2, and GPU synchronizations per training step."""

from collections import Counter

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_model
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import Boxes, ImageList, Instances, pairwise_iou
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import clipgap
from benchmarks.stepping import build_step_function
from benchmarks.synchronizations import count_synchronizations
from clipgap import load_config
from clipgap.detection.modeling import rpn, targets
from clipgap.engine.trainer import Trainer
from tests.classification_data import (
    build_few_shot_config,
    build_linear_config,
    build_styler_config,
)
from tests.helpers import build_tiny_config
from tests.segmentation_data import build_proca_config
from tests.test_detector import TYPICAL_BOXES, generate_labeled_batch
from tests.test_robust_training import build_robust_config


def generate_boxes(*shape):
    corners = torch.randint(40, (*shape, 2)).float()
    return torch.cat([corners, corners + torch.randint(10, 40, (*shape, 2))], dim=-1)


@given(st.integers(0, 999), st.lists(st.integers(0, 5), min_size=1, max_size=4), st.booleans())
def test_match_boxes_equals_detectron2_matcher(seed, box_counts, is_batched):
    torch.manual_seed(seed)
    gt_instances = [
        Instances((9, 9), gt_boxes=Boxes(generate_boxes(n)), gt_classes=torch.arange(n))
        for n in box_counts
    ]
    anchors, matcher = generate_boxes(1, 200), Matcher([0.3, 0.5], [0, -1, 1], seed % 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(targets.MAX_PAIRS, "cpu", 10**6 * is_batched)
        actual = targets.match_boxes(
            targets.gather_ground_truth(gt_instances, anchors.device), anchors, matcher
        )
    for instances, matched_indices, labels in zip(gt_instances, *actual, strict=True):
        expected = matcher(pairwise_iou(instances.gt_boxes, Boxes(anchors[0])))
        assert matched_indices.equal(expected[0]) and labels.tolist() == expected[1].tolist()


@given(st.lists(st.integers(-1, 1), min_size=1, max_size=30), st.integers(1, 20), st.floats(0, 1))
def test_sample_labels_counts_match_detectron2(labels, sample_count, positive_fraction):
    labels = torch.tensor(labels)
    (indices,), (sampled_labels,) = targets.sample_labels(
        labels[None], sample_count, positive_fraction
    )
    positive_count, negative_count = map(
        len, subsample_labels(labels, sample_count, positive_fraction, 0)
    )
    valid_count = positive_count + negative_count
    padding = [-1] * (len(sampled_labels) - valid_count)
    assert sampled_labels.tolist() == [1] * positive_count + [0] * negative_count + padding
    assert labels[indices[:valid_count]].equal(sampled_labels[:valid_count])
    assert len(indices.unique()) == len(indices)


def test_sample_labels_is_uniform_over_candidates():
    torch.manual_seed(0)
    indices, _ = targets.sample_labels(torch.tensor([1] * 4 + [0] * 10).expand(4000, -1), 4, 0.5)
    frequencies = indices.flatten().bincount() / 4000
    torch.testing.assert_close(frequencies, torch.tensor([0.5] * 4 + [0.2] * 10), atol=0.03, rtol=0)


@pytest.mark.parametrize("max_nms_boxes", [0, 10**5])
@torch.no_grad()
def test_batched_rpn_proposals_match_detectron2(device, max_nms_boxes, monkeypatch):
    monkeypatch.setitem(rpn.MAX_NMS_BOXES, device, max_nms_boxes)
    torch.manual_seed(0)
    cfg = load_config("robust_mini", ["MODEL.RPN.PRE_NMS_TOPK_TEST", 90])
    shapes = {f"p{level}": ShapeSpec(channels=4, stride=2**level) for level in (3, 4, 5)}
    batched_rpn, reference_rpn = (
        rpn_class(cfg, shapes).to(device).eval() for rpn_class in (rpn.BatchedRPN, RPN)
    )
    reference_rpn.load_state_dict(batched_rpn.state_dict())
    features = {
        name: 500 * torch.randn(3, 4, 96 // shape.stride, 128 // shape.stride).to(device)
        for name, shape in shapes.items()
    }
    images = ImageList(torch.empty(3, 3, 96, 128), [(96, 128), (50, 128), (20, 30)])
    actual, expected = (model(images, features)[0] for model in (batched_rpn, reference_rpn))
    assert len({len(proposals) for proposals in expected}) > 1
    for actual_proposals, expected_proposals in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            actual_proposals.proposal_boxes.tensor, expected_proposals.proposal_boxes.tensor
        )
        torch.testing.assert_close(
            actual_proposals.objectness_logits, expected_proposals.objectness_logits
        )


class KernelCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[str(function)] += not function.is_view
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("config_name", ["ablation/4_attention_pooling", "robust_mini"])
def test_arithmetic_kernel_count_is_independent_of_batch_size(config_name, tmp_path, monkeypatch):
    monkeypatch.setitem(rpn.MAX_NMS_BOXES, "cpu", rpn.MAX_NMS_BOXES["cuda"])
    monkeypatch.setitem(targets.MAX_PAIRS, "cpu", targets.MAX_PAIRS["cuda"])
    overrides = ["MODEL.ENCODER.SOURCE", "clip", "MODEL.RPN.PRE_NMS_TOPK_TRAIN", 30]
    model, counts = build_model(build_tiny_config(tmp_path, *overrides, name=config_name)), []
    for batch_size in (2, 2, 6, 6):  # The first step per batch size packs the frozen weights.
        batch = generate_labeled_batch(TYPICAL_BOXES) * batch_size
        with KernelCounter() as counter:
            sum(model(batch).values()).backward()
        counts.append(counter.counts)
    # Only padding scales per image: twice for ground truth (on the host), once for proposals.
    assert counts[3] - counts[1] == {"aten.cat.default": 4 * 2, "aten.copy_.default": 4 * 3}


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("build_config", "max_synchronizations"),
    [
        (build_tiny_config, 12),
        (
            lambda output_directory, *overrides: build_robust_config(
                output_directory, "clip_vit", "", *overrides
            ),
            6,
        ),
        (build_proca_config, 0),
        (build_linear_config, 0),
        (build_few_shot_config, 0),
        (build_styler_config, 0),
    ],
)
def test_training_step_stays_within_gpu_synchronization_limit(
    build_config, max_synchronizations, tmp_path
):
    cfg = build_config(tmp_path, "MODEL.DEVICE", "cuda", "RUN.PRECISION", "auto")
    synchronization_counts = {}

    def measure_one_step(trainer, start, stop):
        step = build_step_function(trainer.training, cfg)
        step()
        synchronization_counts[len(synchronization_counts)] = count_synchronizations(step)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train", measure_one_step)
        clipgap.train(cfg)
    assert (
        synchronization_counts and max(synchronization_counts.values()) <= max_synchronizations
    ), synchronization_counts
