"""The optimized detector against the reference implementation."""

import copy

import pytest
import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from benchmarks.model_pairs import build_optimized_model, build_reference_model
from clipgap import load_config
from clipgap.clip import attention_pool
from clipgap.detection.modeling import region_encoder
from clipgap.hooks.semantic import SemanticAugmentation
from clipgap.precision import autocast
from tests.helpers import TINY_CLIP, compute_relative_error

TYPICAL_BOXES = [[20, 30, 120, 90], [60.5, 10.25, 99.75, 140], [0, 0, 208, 144]]
BOXES_BY_CASE = {
    "typical": [TYPICAL_BOXES, TYPICAL_BOXES[:2]],
    "tiny": [[[50, 50, 50.01, 50.01], [16, 16, 16, 16]], [[8, 8, 9, 9], *TYPICAL_BOXES]],
    "huge": [[[-3000, -2000, 5000, 4000]], [[-100, 5, 2000, 60], *TYPICAL_BOXES]],
    "out_of_bounds": [
        [[-90, -90, -40, -40], [300, 10, 400, 90]],
        [[190, 130, 260, 200], *TYPICAL_BOXES],
    ],
    "one_image_without_boxes": [[], TYPICAL_BOXES],
}


def build_model_pair(device, batch_norm="batch", *overrides):
    size_overrides = ["MODEL.CLIP.CUSTOM.IMAGE_SIZE", 224, "MODEL.CLIP.CUSTOM.LAYERS", [1, 1, 2, 2]]
    settings = ["MODEL.DEVICE", device, "MODEL.ENCODER.BATCH_NORM", batch_norm]
    cfg = load_config(
        "ablation/4_attention_pooling", [*TINY_CLIP, *size_overrides, *settings, *overrides]
    )
    optimized, reference = build_optimized_model(cfg).train(), build_reference_model(cfg).train()
    for module in reference.modules():
        if batch_norm == "frozen" and isinstance(module, torch.nn.BatchNorm2d):
            module.requires_grad_(False).eval()
    return optimized, reference


def pair_head_parameters(optimized, reference):
    """Return (optimized, reference) pairs of corresponding trainable head parameters."""
    pairs = list(zip(optimized.encoder.parameters(), reference.layer4.parameters(), strict=True))
    pairs += zip(
        optimized.box_predictor.parameters(), reference.box_predictor.parameters(), strict=True
    )
    for name, parameter in optimized.attention_pool.named_parameters():
        pairs.append((parameter, reference.pool.get_parameter(name.replace("key_", "k_proj."))))
    assert len(pairs) == len(list(optimized.parameters()))
    assert all(a.requires_grad == b.requires_grad for a, b in pairs)
    return [pair for pair in pairs if pair[0].requires_grad]


@torch.no_grad()
def generate_features_with_relu_margin(reference, boxes):
    """Return features with no ReLU input near 0, where rounding error can flip the gradient."""
    probe, min_magnitudes = copy.deepcopy(reference), []
    for module in probe.modules():
        if isinstance(module, torch.nn.ReLU):
            module.register_forward_pre_hook(
                lambda _, x: min_magnitudes.append(x[0].abs().min().item())
            )
    for _ in range(2000):
        features = torch.randn(2, 128, 9, 13).relu().to(boxes[0].device)
        min_magnitudes.clear()
        probe.predict(features, boxes)
        if min(min_magnitudes) > 1e-5:
            return features
    raise AssertionError("All 2000 random feature maps gave a ReLU input within 1e-5 of 0.")


def assert_heads_match(optimized, reference, features, boxes):
    features.requires_grad_()
    actual = optimized.predict({"res4": features}, boxes)
    expected = reference.predict(features, boxes)
    grad_outputs = [torch.randn_like(x) for x in expected]
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert compute_relative_error(actual_tensor, expected_tensor) < 1e-4
    optimized_parameters, reference_parameters = zip(
        *pair_head_parameters(optimized, reference), strict=True
    )
    actual = torch.autograd.grad(actual, [features, *optimized_parameters], grad_outputs)
    expected = torch.autograd.grad(expected, [features, *reference_parameters], grad_outputs)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert compute_relative_error(actual_tensor, expected_tensor) < 1e-4


@pytest.mark.parametrize("batch_norm", ["batch", "frozen"])
@pytest.mark.parametrize("case", BOXES_BY_CASE)
def test_roi_heads_outputs_and_gradients_match_reference(device, batch_norm, case, monkeypatch):
    # Some cases fit in one chunk, and the others need several.
    monkeypatch.setattr(attention_pool, "CPU_CHUNK_NUMEL", 4 * 256 * 7 * 7)
    optimized, reference = build_model_pair(device, batch_norm)
    boxes = [
        torch.tensor(x, dtype=torch.float32, device=device).view(-1, 4) for x in BOXES_BY_CASE[case]
    ]
    features = generate_features_with_relu_margin(reference.roi_heads, boxes)
    assert_heads_match(optimized.roi_heads, reference.roi_heads, features, boxes)
    actual, expected = optimized.roi_heads.encoder.buffers(), reference.roi_heads.layer4.buffers()
    torch.testing.assert_close(list(actual), list(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("batch_norm", ["batch", "frozen"])
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_roi_heads_return_empty_outputs_and_zero_gradients_without_boxes(
    device, batch_norm, precision
):
    heads = build_model_pair(device, batch_norm)[0].roi_heads
    features = torch.randn(1, 128, 9, 13, device=device, requires_grad=True)
    with autocast(precision, features.device):
        logits, deltas = heads.predict({"res4": features}, [torch.empty(0, 4, device=device)])
    assert (logits.shape, deltas.shape) == ((0, 8), (0, 28))
    (logits.sum() + deltas.sum()).backward()
    assert not any(x.grad.any() for x in (features, *heads.parameters()) if x.requires_grad)


@torch.no_grad()
def test_chunked_inference_matches_reference_detections(device, monkeypatch):
    monkeypatch.setitem(region_encoder.BINS_PER_CHUNK, device, 7 * 14 * 14)
    optimized, reference = build_model_pair(device, "batch", "MODEL.RPN.POST_NMS_TOPK_TEST", 30)
    batch = [{"image": torch.randint(256, (3, 150, 203), dtype=torch.uint8), "height": 300}]
    actual, expected = (model.eval()(batch)[0]["instances"] for model in (optimized, reference))
    assert len(expected) > 10
    assert actual.pred_classes.tolist() == expected.pred_classes.tolist()
    assert compute_relative_error(actual.scores, expected.scores) < 1e-4
    assert compute_relative_error(actual.pred_boxes.tensor, expected.pred_boxes.tensor) < 1e-4


def generate_labeled_batch(boxes):
    boxes = Boxes(torch.tensor(boxes, dtype=torch.float32).view(-1, 4))
    instances = Instances((144, 208), gt_boxes=boxes, gt_classes=torch.arange(len(boxes)))
    return [{"image": torch.randint(256, (3, 144, 208), dtype=torch.uint8), "instances": instances}]


@pytest.mark.parametrize("batch_norm", ["batch", "frozen"])
@pytest.mark.parametrize(
    ("boxes", "loss_overrides"),
    [
        (TYPICAL_BOXES, ""),
        ([], ""),
        (
            TYPICAL_BOXES,
            "MODEL.RPN.BBOX_REG_LOSS_TYPE giou  MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE ciou",
        ),
        (TYPICAL_BOXES[:1], "MODEL.RPN.BOUNDARY_THRESH 9  MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA 0.5"),
    ],
)
def test_training_losses_match_reference_and_trainable_parameters_get_gradients(
    device, batch_norm, boxes, loss_overrides
):
    # The models sample differently, so BATCH_SIZE_PER_IMAGE covers every anchor and proposal.
    overrides = "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 99  MODEL.RPN.BATCH_SIZE_PER_IMAGE 9999"
    overrides += f" MODEL.RPN.POST_NMS_TOPK_TRAIN 8 {loss_overrides}"
    models = build_model_pair(device, batch_norm, *overrides.split())
    batch, losses = generate_labeled_batch(boxes) + generate_labeled_batch(boxes[1:]), []
    batch[1]["image"] = batch[1]["image"][:, :130]
    batch[1]["instances"]._image_size = 130, 208
    for model in models:
        torch.manual_seed(0)
        with EventStorage():
            losses.append(model(batch))
        sum(losses[-1].values()).backward()
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-5)
    optimized, reference = models
    actual = optimized.backbone.res4[0].conv3.conv
    expected = reference.backbone.tower.layer3[0].conv3
    # The tolerance allows for a few ReLU inputs that change sign through rounding error.
    assert compute_relative_error(actual.weight.grad, expected.weight.grad) < 0.02
    assert all(x.grad is None for x in optimized.backbone.res3.parameters())
    # DistributedDataParallel needs a gradient for every parameter with requires_grad=True.
    assert all(x.grad is not None for x in optimized.parameters() if x.requires_grad)


@pytest.mark.parametrize("batch_norm", ["batch", "frozen"])
@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_mixed_precision_logits_and_gradients_are_close_to_fp32(device, batch_norm, precision):
    heads = build_model_pair(device, batch_norm)[0].roi_heads
    features = torch.randn(1, 128, 9, 13).relu().to(device)
    results = []
    for setting in (precision, "fp32"):
        with autocast(setting, features.device):
            logits, _ = heads.predict(
                {"res4": features}, [torch.tensor(TYPICAL_BOXES, device=device)]
            )
        assert logits.dtype == torch.float32
        weight = heads.encoder.stage[0].conv3.conv.weight
        results.append((logits, *torch.autograd.grad(logits[:, 0].sum(), weight)))
    (logits, gradient), (fp32_logits, fp32_gradient) = results
    assert compute_relative_error(logits, fp32_logits) < 0.03
    # The tolerance allows for ReLU inputs that change sign in reduced precision.
    assert compute_relative_error(gradient, fp32_gradient) < 0.2


def test_semantic_augmentation_adds_spatial_means_to_half_of_batches():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Identity())
    hook = SemanticAugmentation(module_name="0", probability=0.5)
    hook.attach(network)
    augmentations = torch.arange(1.0, 25).view(3, 2, 2, 2)
    hook.set_augmentations(augmentations)
    features, means = torch.zeros(4, 2, 3, 5), augmentations.mean(dim=(2, 3)).tolist()
    shifted = [x for x in (network[0](features) for _ in range(400)) if x.any()]
    assert 160 < len(shifted) < 240
    for batch in shifted:
        assert (batch == batch[:, :, :1, :1]).all()
        assert all(shift in means for shift in batch[:, :, 0, 0].tolist())
    assert any(len(batch.unique(dim=0)) == 3 for batch in shifted)
    assert not any(network.eval()[0](features).any() for _ in range(20))
    assert not network.state_dict()


def test_roi_heads_parameter_order_matches_released_checkpoints():
    """A saved optimizer state is matched to the parameters by index."""
    heads = build_model_pair("cpu")[0].roi_heads
    expected = ["encoder", "attention_pool", "projection", "box_predictor"]
    assert [name for name, _ in heads.named_children()] == expected
