"""The one-stage detector's assignment, losses and inference, against plain implementations."""

import math
from collections import Counter

import pytest
import timm
import torch
from detectron2.modeling import build_model
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import box_iou, generalized_box_iou_loss, nms

from clipgap.backbones.mobile import MOBILE_NETWORKS
from clipgap.data.transforms.batched import augment_batch, build_mosaics
from clipgap.detection.data.batches import build_detector_batches
from clipgap.detection.modeling.dense.head import DenseOutput, FoldedTextClassifier, decode_boxes
from clipgap.detection.modeling.dense.losses import assign_points, compute_dense_losses
from clipgap.engine.task import load_split
from tests.dense_data import build_dense_config, generate_input
from tests.helpers import compute_relative_error

HEIGHT, WIDTH, CLASS_COUNT = 64, 96, 3
POINTS = torch.tensor(
    [
        (x + stride / 2, y + stride / 2, stride)
        for stride in (8, 16, 32)
        for y in range(0, HEIGHT, stride)
        for x in range(0, WIDTH, stride)
    ]
)


def generate_case(seed, box_counts):
    """Return a head output, and boxes padded with rows that would match if they were used."""
    torch.manual_seed(seed)
    count, shape = len(box_counts), (len(box_counts), max(box_counts) + 1, 2)
    logits, deltas = (torch.randn(count, n, len(POINTS)) for n in (CLASS_COUNT, 4))
    corners = torch.rand(shape) * torch.tensor([WIDTH - 3, HEIGHT - 3])
    ends = (corners + 2 * 40 ** torch.rand(shape)).minimum(torch.tensor([WIDTH, HEIGHT]))
    classes = torch.randint(CLASS_COUNT, shape[:2])
    classes[torch.arange(shape[1]) >= torch.tensor(box_counts)[:, None]] = -1
    return DenseOutput(logits, deltas / 3, POINTS), torch.cat([corners, ends], dim=2), classes


def assign_with_loops(scores, boxes, gt_boxes, gt_classes):
    """Return {point: (box index, quality)} for one image."""
    ious, claims = box_iou(gt_boxes, boxes), {}
    for index, (x0, y0, x1, y1) in enumerate(gt_boxes[gt_classes >= 0].tolist()):
        center_x, center_y, candidates = (x0 + x1) / 2, (y0 + y1) / 2, []
        for point, (x, y, stride) in enumerate(POINTS.tolist()):
            cells = abs(x // stride - center_x // stride), abs(y // stride - center_y // stride)
            is_inside = abs(x - center_x) < max(x1 - x0, 12) / 2
            is_inside &= abs(y - center_y) < max(y1 - y0, 12) / 2
            if is_inside and max(cells) <= 2:
                iou, score = ious[index, point].item(), scores[gt_classes[index], point].item()
                candidates.append((score**0.5 * (iou + 1e-7) ** 4, iou, point))
        for alignment, iou, point in sorted(candidates, reverse=True)[:10]:
            claims[point] = max(claims.get(point, ()), (iou, index, alignment))
    assignment = {}
    for point, (_, index, alignment) in claims.items():
        ious_of_box, _, alignments = zip(
            *(c for c in claims.values() if c[1] == index), strict=True
        )
        assignment[point] = index, alignment / max(alignments) * max(ious_of_box)
    return assignment


@given(st.integers(0, 10**6), st.lists(st.integers(0, 8), min_size=1, max_size=2))
def test_losses_match_per_image_loops(seed, box_counts):
    output, gt_boxes, gt_classes = generate_case(seed, box_counts)
    scores, boxes = output.logits.sigmoid(), decode_boxes(output.deltas.mT, POINTS)
    counts = Counter(gt_classes[gt_classes >= 0].tolist())
    mean_weight = sum(count**0.5 for count in counts.values()) / max(counts.total(), 1)
    targets, weights = torch.zeros_like(scores), torch.ones_like(scores)
    box_loss = softmax_loss = 0
    for image in range(len(box_counts)):
        args = scores[image], boxes[image], gt_boxes[image], gt_classes[image]
        for point, (index, quality) in assign_with_loops(*args).items():
            if not quality:  # No selected point overlaps the box, so they remain background.
                continue
            label = gt_classes[image, index]
            weight = counts[label.item()] ** -0.5 / mean_weight
            targets[image, label, point], weights[image, :, point] = quality, weight
            giou_loss = generalized_box_iou_loss(boxes[image, point], gt_boxes[image, index])
            box_loss += weight * quality * giou_loss
            softmax_loss += (
                weight * quality * F.cross_entropy(output.logits[image, :, point], label)
            )
    cross_entropy = -targets * scores.log() - (1 - targets) * (1 - scores).log()
    sums = {
        "loss_cls": (weights * (targets - scores) ** 2 * cross_entropy).sum(),
        "loss_softmax": 0.5 * softmax_loss,
        "loss_box_reg": 2 * box_loss,
    }
    expected = {name: float(x / max((weights * targets).sum(), 1)) for name, x in sums.items()}
    losses = compute_dense_losses(output, gt_boxes, gt_classes, (HEIGHT, WIDTH), 0.5)
    assert {name: x.item() for name, x in losses.items()} == pytest.approx(expected, 1e-4, 1e-4)


@pytest.mark.parametrize("box", [(0, 0, 2, 2), (15, 15, 17, 17), (94, 62, 96, 64), (0, 0, 96, 64)])
def test_tiny_and_duplicate_boxes_get_positive_points(box):
    gt_boxes, scores = torch.tensor([[box, box]]).float(), torch.full((1, 1, len(POINTS)), 0.01)
    boxes = decode_boxes(torch.zeros(1, len(POINTS), 4), POINTS)
    classes = torch.zeros(1, 2, dtype=torch.long)
    _, qualities = assign_points(scores, boxes, POINTS, gt_boxes, classes, (HEIGHT, WIDTH))
    assert 0 < qualities.count_nonzero() <= 10


def test_decode_boxes_offsets_center_and_scales_sides():
    box = decode_boxes(torch.tensor([1, -0.5, math.log(2), 0]), torch.tensor([40.0, 24, 16]))
    assert box.tolist() == pytest.approx([56 - 48, 16 - 24, 56 + 48, 16 + 24])


def test_folded_text_classifier_equals_projection_then_dot_product():
    classifier, x = FoldedTextClassifier(8, 2, 32, offsets=[0.0, -3.0]), torch.randn(5, 8)
    expected = 0.25 * classifier.projection(x) @ classifier.embeddings.T + torch.tensor([0, -3])
    assert compute_relative_error(classifier(x), expected) < 1e-5


@pytest.mark.parametrize("limit", [7, 300, 10**6])
@torch.no_grad()
def test_detections_match_sorting_all_pairs_and_class_wise_nms(limit, tmp_path):
    torch.manual_seed(0)
    overrides = f"MODEL.DENSE.PRE_NMS_TOPK_TEST {limit}  TEST.DETECTIONS_PER_IMAGE -1"
    overrides += "  MODEL.DENSE.REFINE False"  # test_refiner.py covers the refined candidates.
    model = build_model(build_dense_config(tmp_path, overrides, "small")).eval()
    model.head.regressor.weight.normal_(0, 0.1)
    model.head.classifier.projection.weight.normal_(0, 1)
    outputs = []
    model.head.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    for size in [(50, 70), (64, 96)]:
        (actual,) = model.detect_objects([generate_input(size, 0)])
        logits, deltas, points, _ = outputs.pop()
        assert torch.equal(points, POINTS)
        scores, boxes = logits[0].sigmoid(), decode_boxes(deltas[0].T, points)
        is_kept = (scores > 0.01) & (scores >= scores.flatten().sort().values[-limit:][0])
        expected = [
            (scores[c][mask][i].item(), c, *boxes[mask][i].tolist())
            for c, mask in enumerate(is_kept)
            for i in nms(boxes[mask], scores[c][mask], 0.5)
        ]
        columns = actual.scores, actual.pred_classes, actual.pred_boxes.tensor
        assert len(expected) > 2
        torch.testing.assert_close(
            torch.column_stack(columns), torch.tensor(sorted(expected, reverse=True))
        )


@torch.no_grad()
def test_detections_do_not_depend_on_the_rest_of_the_batch(tmp_path):
    torch.manual_seed(0)
    model = build_model(build_dense_config(tmp_path, size="small")).eval()
    inputs = [generate_input(size, 0) for size in [(50, 70), (50, 70), (96, 128)]]
    for batch in (inputs[:2], inputs):
        for x, output in zip(batch, model(batch), strict=True):
            expected = model([x])[0]["instances"].scores
            assert len(expected)
            torch.testing.assert_close(output["instances"].scores, expected)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        self.calls.append((operator, getattr(output, "shape", None)))
        return output


@pytest.mark.parametrize("size", ["nano", "small"])
def test_training_step_has_static_shapes_and_no_host_read(size, tmp_path):
    cfg = build_dense_config(tmp_path, "MODEL.BACKBONE.FREEZE_AT 0", size)
    model = build_model(cfg).train()
    batches = build_detector_batches(cfg, [load_split(cfg, "daytime_clear_train")])
    steps = [inputs for inputs, _ in batches.iterate_steps(0, 2)]
    padded_shape = steps[0][0]["padded_shape"]
    steps.append([generate_input((40, 50), 0, padded_shape=padded_shape)] * 2)
    traces = []
    for inputs in steps:
        tensors = model.stack_inputs(inputs)
        model.zero_grad()
        with OperatorRecorder() as recorder:
            sum(model.compute_batch_losses(*tensors).values()).backward()
        traces.append(recorder.calls)
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    assert len({sum(len(x["instances"]) for x in inputs) for inputs in steps}) > 1
    assert traces[0] == traces[1] == traces[2]

    # A meta tensor has no values, so reading one, or deriving a shape from it, raises an error.
    model.to("meta").zero_grad()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())  # Not on meta.
        patch.setattr(torch, "is_autocast_enabled", lambda *_: False)
        losses = model.compute_batch_losses(*(x.to("meta") for x in tensors))
        sum(losses.values()).backward()
    assert model.head.regressor.weight.grad.is_meta


@pytest.mark.parametrize("name", MOBILE_NETWORKS)
@torch.no_grad()
def test_mobile_trunk_matches_timm(name, tmp_path):
    network = timm.create_model(name).train()
    network(torch.randn(4, 3, 64, 64))  # Moves the running statistics from their initial values.
    save_file(network.eval().state_dict(), tmp_path / "weights.safetensors")
    overrides = f"MODEL.TIMM.NAME {name}  MODEL.TIMM.WEIGHTS {tmp_path}/weights.safetensors"
    cfg = build_dense_config(tmp_path, f"{overrides}  MODEL.ENCODER.BATCH_NORM frozen")
    model, images = build_model(cfg), torch.randn(2, 3, 64, 96)
    model.load_pretrained(cfg)
    x, expected = network.bn1(network.conv_stem(images)), {}
    for block in network.blocks[:-1]:
        x = block(x)
        expected[64 // x.shape[2]] = x
    actual = model.train().backbone.bottom_up(images)
    assert compute_relative_error(actual["p5"], expected[32]) < 1e-5
    assert [actual[level].shape[1:] for level in ("p3", "p4", "p5")] == [
        (width, 64 // stride, 96 // stride)
        for width, stride in zip(model.backbone.bottom_up.widths, (8, 16, 32), strict=True)
    ]


def test_augment_batch_at_rate_0_is_the_identity(device):
    images = torch.randint(256, (4, 3, 16, 24), dtype=torch.uint8, device=device)
    assert torch.equal(augment_batch(images, 0.0), images.float())


def test_augment_batch_darkens_only_bright_images():
    torch.manual_seed(0)
    day, night = (augment_batch(torch.full((200, 3, 8, 8), level)) / level for level in (128, 30))
    assert day.mean(dim=(1, 2, 3)).min() < 0.3 and night.mean(dim=(1, 2, 3)).min() > 0.6


def test_augment_batch_varies_images_independently_and_keeps_their_geometry():
    torch.manual_seed(0)
    image = F.pad(torch.full((3, 8, 8), 220), (8, 16, 4, 20), value=30).byte()
    outputs = augment_batch(image.expand(200, -1, -1, -1))
    assert outputs.min() >= 0 and outputs.max() <= 255
    inside, outside = outputs[:, :, 5:11, 9:15].mean((1, 2, 3)), outputs[:, :, 14:].mean((1, 2, 3))
    assert (inside > outside).all()
    assert 0.2 < (inside < 130).float().mean() < 0.5  # Low light.
    assert 0.05 < (outside > 50).float().mean() < 0.3  # Haze.


@pytest.mark.parametrize(
    ("count", "expected_shape"), [(8, (2, 16, 24)), (6, (3, 8, 24)), (3, (3, 8, 12))]
)
def test_mosaic_boxes_enclose_the_same_pixels(count, expected_shape):
    images, classes = torch.rand(count, 3, 8, 12), torch.arange(2 * count).view(count, 2)
    boxes = torch.tensor([[1.0, 2, 5, 7], [0, 0, 12, 8]]).repeat(count, 1, 1)

    def cut_objects(images, boxes, classes):
        return {
            label: image[:, y0:y1, x0:x1].tolist()
            for image, rows, labels in zip(images, boxes.long(), classes, strict=True)
            for (x0, y0, x1, y1), label in zip(rows, labels.tolist(), strict=True)
        }

    mosaics = build_mosaics(images, boxes, classes)
    assert mosaics[0][:, 0].shape == expected_shape
    assert cut_objects(*mosaics) == cut_objects(images, boxes, classes)
