"""ProCA's network, losses, prototypes and thresholds against the reference implementation."""

import pytest
import torch
from detectron2.modeling import SemanticSegmentor, build_model
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from benchmarks import reference_proca as reference
from benchmarks.proca import (
    CONFIG,
    build_optimized_segmenter,
    build_reference_segmenters,
    generate_labels,
)
from clipgap import load_config
from clipgap.precision import autocast
from proca_seg.modeling import segmenter
from proca_seg.modeling.head import DeepLabV2Head
from proca_seg.modeling.losses import compute_lovasz_loss, compute_segmentation_losses
from proca_seg.modeling.objectives import SelfTraining, mix_classes
from proca_seg.modeling.prototypes import Prototypes, compute_class_totals, select_confident_labels
from proca_seg.modeling.pseudo_labels import (
    NUM_BINS,
    compute_class_thresholds,
    compute_pseudo_labels,
    predict_classes,
    update_confidence_histogram,
)
from tests.helpers import compute_relative_error
from tests.segmentation_data import build_proca_config

IGNORE_INDEX = reference.IGNORE_INDEX
SEEDS = st.integers(0, 2**16)


def generate_random_labels(shape, class_count):
    labels = torch.randint(class_count + 1, shape)
    return labels.masked_fill(labels == class_count, IGNORE_INDEX)


def assert_values_and_gradients_close(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    grad_output = torch.randn_like(expected)
    gradients = (torch.autograd.grad(x, inputs, grad_output, True) for x in (actual, expected))
    torch.testing.assert_close(*gradients)


@given(SEEDS, st.integers(1, 30), st.integers(1, 30), st.sampled_from([8, 16]))
def test_deeplab_head_equals_sum_of_four_dilated_convolutions(seed, height, width, stride):
    torch.manual_seed(seed)
    head = DeepLabV2Head(channels=5, stride=stride, classes=3, lovasz_weight=0).double()
    torch.nn.init.normal_(head.bias)
    x = torch.randn(2, 5, height, width, dtype=torch.float64, requires_grad=True)
    rates = (6, 12, 18, 24) if stride == 8 else (3, 6, 9, 12)
    convs = zip(head.weight, head.bias, rates, strict=True)
    expected = sum(F.conv2d(x, weight, bias, 1, rate, rate) for weight, bias, rate in convs)
    assert_values_and_gradients_close(head.layers(x), expected, [x, head.weight, head.bias])


def test_deeplab_head_works_in_detectron2_semantic_segmentor(tmp_path):
    model = build_model(build_proca_config(tmp_path, "SEGMENTER.OUTPUT_STRIDE", 8))
    modules = {"backbone": model.backbone, "sem_seg_head": model.sem_seg_head}
    detectron2_model = SemanticSegmentor(**modules, pixel_mean=[0] * 3, pixel_std=[1] * 3)
    batch = [{"image": torch.randn(3, 40, 56), "sem_seg": generate_random_labels((40, 56), 11)}]
    assert set(detectron2_model(batch)) == {"loss_ce", "loss_lovasz"}
    assert detectron2_model.eval()(batch)[0]["sem_seg"].shape == (11, 40, 56)


@given(SEEDS, st.integers(1, 3), st.integers(1, 5), st.integers(0, 3))
def test_segmentation_losses_match_reference(
    seed, batch_size, present_class_count, absent_class_count
):
    torch.manual_seed(seed)
    logits = torch.randn(
        batch_size, present_class_count + absent_class_count + 1, 3, 4, dtype=torch.float64
    ).requires_grad_()
    labels = generate_random_labels((batch_size, 9, 11), present_class_count)
    actual = sum(compute_segmentation_losses(logits, labels, 0.75).values())
    assert_values_and_gradients_close(
        actual, reference.compute_segmentation_loss(logits, labels), logits
    )


def test_lovasz_loss_of_one_hot_predictions_equals_one_minus_mean_iou(device):
    torch.manual_seed(0)
    labels, predictions = generate_random_labels((2, 300, 400), 3), torch.randint(3, (2, 300, 400))
    predictions = predictions.where(
        (torch.rand(predictions.shape) < 0.5) | (labels == IGNORE_INDEX), labels
    )
    mask_pairs = [(labels == c, (predictions == c) & (labels != IGNORE_INDEX)) for c in range(3)]
    expected = 1 - sum((a & b).sum() / (a | b).sum() for a, b in mask_pairs) / 3
    actual = compute_lovasz_loss(
        F.one_hot(predictions).permute(0, 3, 1, 2).float().to(device), labels.to(device)
    )
    assert actual.item() == pytest.approx(expected.item(), abs=1e-4)


def test_losses_and_gradients_are_zero_when_all_pixels_are_ignored(device):
    logits = torch.randn(1, 3, 4, 4, device=device, requires_grad=True)
    labels = torch.full((1, 4, 4), IGNORE_INDEX, device=device)
    losses = list(compute_segmentation_losses(logits, labels, 0.75).values())
    for total in (0, 1):  # 0: no class has a prototype; 1: every class has one.
        prototypes = Prototypes(3, 3, "cumulative").to(device)
        prototypes.totals += total
        losses.append(
            prototypes.compute_contrast_loss(logits.reshape(16, 3), labels.flatten(), 0.1)
        )
    sum(losses).backward()
    assert not torch.stack(losses).any() and not logits.grad.any()


@given(SEEDS, st.sampled_from([0.1, 50]))
def test_cumulative_prototypes_and_contrast_loss_match_reference(seed, temperature):
    torch.manual_seed(seed)
    initial_batch = torch.randn(8, 6, dtype=torch.float64), torch.arange(8) % 4
    prototypes = Prototypes(4, 6, "cumulative")
    prototypes.initialize(compute_class_totals(*initial_batch, 4))
    reference_prototypes = reference.ReferencePrototypes(
        torch.zeros(4, 6).double(), torch.zeros(4).double()
    )
    reference_prototypes.update(*initial_batch)
    for _ in range(3):
        batches = [(torch.randn(n, 6).double(), generate_random_labels((n,), 3)) for n in (40, 5)]
        prototypes.add(*batches)
        for batch in batches:
            reference_prototypes.update(*batch)
    torch.testing.assert_close(prototypes.compute_means()[0], reference_prototypes.means)
    pixels, labels = batches[0][0].requires_grad_(), batches[0][1]
    actual, expected = (
        bank.compute_contrast_loss(pixels, labels, temperature)
        for bank in (prototypes, reference_prototypes)
    )
    assert_values_and_gradients_close(actual, expected, pixels)


@pytest.mark.parametrize(
    ("update_mode", "source_weight", "expected"),
    [
        ("fixed", 0.5, [2, 4, 0]),
        ("cumulative", 0.5, [(2 + 4 + 3 * 10) / 5, 4, 7]),
        ("mixed", 0.8, [0.8 * 3 + 0.2 * 10, 4, 7]),
        ("mixed", 1.0, [3, 4, 7]),
    ],
)
def test_prototype_update_mode_gives_expected_means(update_mode, source_weight, expected):
    def build_pixel_batch(values, labels):
        return torch.tensor(values, dtype=torch.float64)[:, None], torch.tensor(labels)

    prototypes = Prototypes(4, 1, update_mode, source_weight)
    prototypes.initialize(compute_class_totals(*build_pixel_batch([2, 4], [0, 1]), 4))
    prototypes.add(
        build_pixel_batch([4, 99], [0, IGNORE_INDEX]),
        build_pixel_batch([10, 10, 10, 7], [0, 0, 0, 2]),
    )
    means, has_prototype = prototypes.compute_means()
    assert means.flatten().tolist() == pytest.approx([*expected, 0])
    assert has_prototype.tolist() == [True, True, update_mode != "fixed", False]


def test_prototype_counts_stay_exact_beyond_fp32_precision():
    prototypes, pixel = Prototypes(1, 1, "cumulative"), (torch.ones(1, 1), torch.tensor([0]))
    prototypes.initialize(torch.tensor([[0, 2.0**30]]))
    prototypes.add(pixel, pixel)
    assert prototypes.totals[..., -1].sum() == 2**30 + 2


def test_contrast_loss_handles_missing_prototype_and_zero_feature_vector():
    torch.manual_seed(0)
    pixels, labels = torch.randn(9, 5), torch.arange(9) % 3
    pixels[0], has_prototype = 0, labels < 2
    prototypes = Prototypes(3, 5, "fixed")
    prototypes.initialize(compute_class_totals(pixels[has_prototype], labels[has_prototype], 3))
    actual = prototypes.compute_contrast_loss(pixels.requires_grad_(), labels, 0.2)
    two_class_reference = reference.ReferencePrototypes(
        prototypes.compute_means()[0][:2].float(), None
    )
    torch.testing.assert_close(
        actual,
        two_class_reference.compute_contrast_loss(
            pixels[has_prototype], labels[has_prototype], 0.2
        ),
    )
    (gradient,) = torch.autograd.grad(actual, pixels)
    assert gradient.isfinite().all() and not gradient[0].any()


def test_select_confident_labels_thresholds_logit_or_probability():
    logits = torch.tensor([[5.0, 4.9], [-9, 0.5]]).T[None, :, None]
    labels = select_confident_labels(logits, "logit", 0.9)
    assert labels.flatten().tolist() == [0, IGNORE_INDEX]
    labels = select_confident_labels(logits, "probability", 0.9)
    assert labels.flatten().tolist() == [IGNORE_INDEX, 1]


@given(SEEDS, st.sampled_from([0, 0.5, 0.6, 1]), st.sampled_from([0.5, 0.9, 1]), st.integers(1, 12))
def test_histogram_thresholds_match_sort_based_reference(seed, quantile, cap, image_size):
    torch.manual_seed(seed)
    logits = torch.randn(3, 5, 4, 4) * torch.tensor([20, 3, 1, 0.1, 0])[:, None, None]
    logits[:, 4] = -1000  # A class that is never predicted.
    histogram = torch.zeros(5, NUM_BINS, dtype=torch.int64)
    for image_logits in logits:
        update_confidence_histogram(
            histogram, *predict_classes(image_logits[None], (image_size, image_size))
        )
    thresholds = compute_class_thresholds(histogram, quantile, cap)
    confidences, classes = (
        reference.upsample(logits, (image_size, image_size)).softmax(dim=1).max(dim=1)
    )
    expected = reference.compute_class_thresholds(confidences, classes, 5, quantile, cap)
    torch.testing.assert_close(thresholds, expected, rtol=0, atol=1.01 / NUM_BINS)
    labels = compute_pseudo_labels(logits, (image_size, image_size), thresholds)
    assert labels.equal(classes.masked_fill(confidences < thresholds[classes], IGNORE_INDEX))
    assert (labels[confidences >= expected[classes] + 1e-6] != IGNORE_INDEX).all()


def test_adaptation_step_matches_torchvision_resnet_reference(device):
    overrides = ["MODEL.TIMM.NAME", "resnet50", "PROCA.ADAPT.TEMPERATURE", 0.5]
    cfg = load_config(CONFIG, [*overrides, "MODEL.DEVICE", device])
    objective = build_optimized_segmenter(cfg).double()
    network, banks = build_reference_segmenters(cfg)
    # Use identical normalization constants: a random network amplifies any rounding difference.
    objective.segmenter.pixel_mean.copy_(255 * reference.MEAN.double())
    objective.segmenter.pixel_std.copy_(255 * reference.STD.double())
    for bank in banks.values():
        bank.means, bank.counts = bank.means.double(), bank.counts.double()
    source, target = (255 * torch.rand(1, 3, *size).double() for size in ((43, 58), (33, 40)))
    labels = generate_labels((43, 58), 19, 9)
    batch = {
        "source": [{"image": source[0], "sem_seg": labels[0]}],
        "target": [{"image": target[0]}],
    }
    actual = sum(objective(batch).values())
    inputs = (x.to(device) for x in (source, labels, target))
    expected = reference.compute_adaptation_loss(network.double(), banks, *inputs, temperature=0.5)
    (actual + expected).backward()
    stem, resnet = objective.segmenter.backbone.stem[0], network.resnet
    assert compute_relative_error(actual, expected) < 1e-6
    assert compute_relative_error(stem.conv.weight.grad, resnet.conv1.weight.grad) < 1e-4
    assert compute_relative_error(stem.norm.running_var, resnet.bn1.running_var) < 1e-6
    for level, bank in banks.items():
        assert (
            compute_relative_error(objective.prototypes[level].compute_means()[0], bank.means)
            < 1e-5
        )


def test_adaptation_excludes_padding_from_target_prototypes():
    overrides = ["MODEL.TIMM.NAME", "resnet50", "PROCA.ADAPT.THRESHOLD", -1e9]
    objective = build_optimized_segmenter(load_config(CONFIG, [*overrides, "MODEL.DEVICE", "cpu"]))
    source = [{"image": torch.rand(3, 32, 32), "sem_seg": generate_random_labels((32, 32), 19)}]
    target = [{"image": torch.rand(3, 32, 64)}, {"image": torch.rand(3, 48, 32)}]
    with autocast("bf16", torch.device("cpu")):
        losses = objective({"source": source, "target": target})
    assert {loss.dtype for loss in losses.values()} == {torch.float32}
    assert objective.prototypes["feature"].totals[1, :, -1].sum() == 4 * 8 + 6 * 4


@torch.no_grad()
def test_multi_scale_inference_averages_probabilities():
    cfg = load_config(CONFIG, ["MODEL.TIMM.NAME", "resnet50", "MODEL.DEVICE", "cpu"])
    model = build_optimized_segmenter(cfg).eval()
    network = build_reference_segmenters(cfg)[0].eval()
    image, probability_maps = 255 * torch.rand(1, 3, 24, 36), []
    for scale in (0.5, 0.75, 1, 1.25, 1.5, 1.75):
        scaled = reference.upsample(image, (int(24 * scale), int(36 * scale)))
        for logits in (network(scaled)[1], network(scaled.flip(3))[1].flip(3)):
            probability_maps.append(reference.upsample(logits, (50, 70)).softmax(dim=1))
    actual = model([{"image": image[0], "height": 50, "width": 70}])[0]["sem_seg"]
    assert compute_relative_error(actual, torch.cat(probability_maps).mean(dim=0)) < 1e-3


@given(SEEDS, st.integers(0, 6), st.integers(5, 12))
def test_mix_classes_pastes_all_pixels_of_half_of_source_classes(seed, class_count, height):
    torch.manual_seed(seed)
    labels = generate_random_labels((2, height, 8), class_count)
    source = labels[:, None].expand(-1, 3, -1, -1).float(), labels
    target = torch.full((2, 3, 8, 10), 7.0), torch.full((2, 8, 10), 7)
    images, mixed = mix_classes(source, target, 8)
    assert images.equal(mixed[:, None].expand_as(images).float())
    for source_labels, mixed_labels in zip(labels[:, :8], mixed, strict=True):
        pasted_classes = mixed_labels[mixed_labels != 7].unique()
        assert (
            len(pasted_classes)
            == (len(source_labels[source_labels != IGNORE_INDEX].unique()) + 1) // 2
        )
        assert torch.isin(source_labels, pasted_classes).equal(
            mixed_labels[: len(source_labels), :8] != 7
        )


def test_self_training_teacher_is_ema_and_labels_unaugmented_image(tmp_path):
    cfg = build_proca_config(tmp_path, "PROCA.SELF_TRAIN.TEACHER_DECAY", 0.75)
    objective = SelfTraining(cfg, build_model(cfg)).train()
    target = [{"image": 255 * torch.rand(3, 40, 40), "original_image": 255 * torch.rand(3, 40, 40)}]
    objective({"target": target})  # Populate the teacher's cache of folded weights.
    for parameter in objective.segmenter.parameters():
        parameter.data.mul_(1.5)
    teacher_state, student_state = objective.teacher.state_dict(), objective.segmenter.state_dict()
    ema_model = build_model(cfg).eval()
    ema_model.load_state_dict(
        {key: 0.75 * teacher_state[key] + 0.25 * student_state[key] for key in teacher_state}
    )
    actual = objective({"target": target})["loss_ce"]
    logits = ema_model.encode(ema_model.preprocess_images(target, "original_image"))[1]
    labels = reference.upsample(logits, (40, 40)).argmax(dim=1)
    logits = objective.segmenter.encode(ema_model.preprocess_images(target))[1]
    expected = F.cross_entropy(reference.upsample(logits, (40, 40)), labels)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
    assert objective.result is objective.teacher


SIDE_LENGTHS = st.integers(1, 40)


@given(
    st.lists(st.tuples(SIDE_LENGTHS, SIDE_LENGTHS), min_size=1, max_size=3),
    SIDE_LENGTHS,
    SIDE_LENGTHS,
    st.integers(1, 999),
)
def test_chunked_predict_label_map_matches_argmax_of_full_probabilities(
    grid_sizes, height, width, chunk_size
):
    torch.manual_seed(chunk_size)
    views = [torch.randn(1, 5, *grid_size, dtype=torch.float32) for grid_size in grid_sizes]
    probabilities = sum(reference.upsample(x, (height, width))[0].softmax(dim=0) for x in views)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(segmenter.ELEMENTS_PER_CHUNK, "cpu", chunk_size)
        labels = segmenter.predict_label_map(views, (height, width))
    torch.testing.assert_close(
        probabilities.gather(0, labels[None].long())[0], probabilities.amax(dim=0)
    )
