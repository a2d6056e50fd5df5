"""The robust detector's config options, tested through the trainer and the CLI."""

import json

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from safetensors.torch import load_file

from clipgap import evaluate, load_config, train
from clipgap.engine.trainer import Trainer
from clipgap.errors import UserError
from clipgap.precision import autocast
from tests.helpers import (
    TINY_DEMO,
    assert_detector_results,
    assert_same_tensors,
    build_tiny_config,
    get_device_overrides,
    interrupt_training,
    load_config_with_defaults,
    mock_validation_scores,
    record_step_losses,
)
from tests.test_detector import TYPICAL_BOXES, generate_labeled_batch

NETWORKS = {
    "clip_resnet": "MODEL.ENCODER.SOURCE clip",
    "clip_vit": "MODEL.ENCODER.SOURCE clip  MODEL.CLIP.CUSTOM.LAYERS [3]",
    "imagenet": "MODEL.TIMM.NAME resnet18",
    "dinov2": "",
}
BASE_OVERRIDES = """
    MODEL.TIMM.WEIGHTS random  MODEL.CLASSIFIER.TYPE linear  SAMPLING.CROP_SIZE [64,96]
    MODEL.VIT.WINDOW [4,6]  MODEL.VIT.CANVAS [6,10]  MODEL.PYRAMID.CHANNELS 16
    MODEL.ROI_BOX_HEAD.FC_DIM 64  DATA.CLASSES [bus,car,person,truck]
"""
COMMON_OPTIONS = """DIVERSIFY.PROBABILITY 0.8  DIVERSIFY.ALIGN_WEIGHT 1  MODEL.AVERAGE_DECAY 0.9
    MODEL.CLASSIFIER.TYPE text_projection  MODEL.BACKBONE.FREEZE_AT 2"""
VIT_OPTIONS = "MODEL.VIT.LORA_RANK 2  MODEL.ENCODER.HOOKS [MixStyle]  MIXSTYLE.STAGES [block1]"
NETWORK_OPTIONS = {
    "clip_resnet": "MODEL.ENCODER.HOOKS [MixStyle,SemanticAugmentation]",
    "clip_vit": VIT_OPTIONS,
    "imagenet": "MODEL.ENCODER.HOOKS [MixStyle]  MODEL.ENCODER.BATCH_NORM batch",
    "dinov2": f"{VIT_OPTIONS}  MODEL.BACKBONE.FREEZE_AT 12",
}
# The detector's total loss at the first step with all options, in fp32 on CPU.
EXPECTED_FIRST_LOSSES = {
    "clip_resnet": 6.1758,
    "clip_vit": 12.0841,
    "imagenet": 5.7773,
    "dinov2": 13.2824,
}


def build_robust_config(output_directory, network, overrides="", *extra_overrides):
    tokens = f"{BASE_OVERRIDES} {NETWORKS[network]} {overrides}".split()
    return build_tiny_config(output_directory, *tokens, *extra_overrides, name="robust_mini")


@pytest.mark.parametrize("network", NETWORKS)
def test_train_with_all_options_reproduces_seeded_loss_and_score(
    network, device, tmp_path, monkeypatch
):
    losses, device_overrides = record_step_losses(monkeypatch), get_device_overrides(device)
    overrides = f"{COMMON_OPTIONS} {NETWORK_OPTIONS[network]}  SOLVER.MAX_ITER 3"
    model = train(build_robust_config(tmp_path, network, overrides, *device_overrides))
    metrics = json.loads((tmp_path / "detector/metrics.json").read_text().splitlines()[-1])
    assert metrics["loss_align_cls"] > 0 and metrics["loss_align_box"] > 0
    cfg = load_config(overrides=["OUTPUT_DIR", tmp_path, *device_overrides], weights=model)
    assert len(losses) == 3
    assert_detector_results(losses, evaluate(cfg, limit=1), EXPECTED_FIRST_LOSSES[network], device)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("boxes", [TYPICAL_BOXES, []])
def test_backward_gives_every_trainable_parameter_a_finite_gradient(
    network, boxes, device, tmp_path
):
    """DistributedDataParallel requires a gradient for every trainable parameter."""
    overrides = f"MODEL.BACKBONE.FREEZE_AT 0  MODEL.DEVICE {device}"
    model = build_model(build_robust_config(tmp_path, network, overrides)).train()
    with EventStorage(), autocast("auto", model.device):
        loss = sum(model(generate_labeled_batch(boxes)).values())
    loss.backward()
    assert all(
        parameter.grad.isfinite().all()
        for parameter in model.parameters()
        if parameter.requires_grad
    )
    assert set(model.get_pretrained_parameters()) <= set(model.backbone.bottom_up.parameters())


def test_train_on_crops_fits_tiny_detector_to_training_set(device, tmp_path):
    overrides = f"""SOLVER.MAX_ITER 400  SOLVER.CHECKPOINT_PERIOD 999  SOLVER.WARMUP_ITERS 20
        SOLVER.BASE_LR 0.003  SOLVER.IMS_PER_BATCH 4  MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 32
        INPUT.MIN_SIZE_TRAIN [128,128]  INPUT.MIN_SIZE_TEST 128  MODEL.RPN.POST_NMS_TOPK_TEST 30
        MODEL.CLIP.CUSTOM.LAYERS [1]  MODEL.PYRAMID.CHANNELS 32  MODEL.DEVICE {device}"""
    model = train(build_robust_config(tmp_path, "clip_vit", overrides))
    evaluation_overrides = ["DATASETS.TEST", "daytime_clear_train", "OUTPUT_DIR", tmp_path]
    # The threshold is low because the ViT is randomly initialized and frozen.
    assert (
        evaluate(load_config(overrides=evaluation_overrides, weights=model)).domains[0].score.value
        > 30
    )


def test_resume_with_all_options_matches_uninterrupted_run(tmp_path):
    overrides = (
        f"{COMMON_OPTIONS} {VIT_OPTIONS}  DATA.VALIDATION daytime_clear_test  TEST.EVAL_PERIOD 3"
    )
    expected_model = train(build_robust_config(tmp_path / "uninterrupted", "clip_vit", overrides))
    cfg = build_robust_config(tmp_path / "resumed", "clip_vit", overrides)
    interrupt_training(cfg, after=5)
    cfg.DATALOADER.NUM_WORKERS = 2
    assert_same_tensors(expected_model, train(cfg, resume=True))
    for change in ("SAMPLING.BALANCED False", "DIVERSIFY.STRENGTH 0.1", "MODEL.AVERAGE_DECAY 0.5"):
        with pytest.raises(UserError, match=change.split()[0]):
            train(
                build_robust_config(tmp_path / "uninterrupted", "clip_vit", f"{overrides} {change}")
            )


@pytest.mark.parametrize("best_step", [None, 3])
def test_train_saves_ema_weights_without_affecting_optimization(best_step, tmp_path, monkeypatch):
    key, history, run_step = "roi_heads.read_grid.weight", [], Trainer.run_step

    def run_step_and_record_weight(trainer):
        run_step(trainer)
        history.append(trainer.model.get_parameter(key).detach().clone())

    monkeypatch.setattr(Trainer, "run_step", run_step_and_record_weight)
    unaveraged_weight = load_file(train(build_robust_config(tmp_path / "unaveraged", "clip_vit")))[
        key
    ]
    overrides = "MODEL.AVERAGE_DECAY 0.2"
    if best_step:
        overrides += "  DATA.VALIDATION daytime_clear_test  TEST.EVAL_PERIOD 3"
        mock_validation_scores(monkeypatch, 50, 10)
    actual = load_file(train(build_robust_config(tmp_path / "averaged", "clip_vit", overrides)))[
        key
    ]
    assert history[-1].equal(unaveraged_weight)
    expected = 0
    for step, weight in enumerate(history[: best_step or 6]):
        decay = min(0.2, step / (step + 10))
        expected = decay * expected + (1 - decay) * weight
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-7)
    assert not actual.equal(history[(best_step or 6) - 1])


@pytest.mark.parametrize("name", ["robust_mini", "sdgod_mini"])
def test_alignment_losses_are_near_zero_for_identical_views(name, tmp_path):
    overrides = ["MODEL.ENCODER.SOURCE", "clip", "MODEL.ENCODER.HOOKS", []]
    overrides += ["DIVERSIFY.PROBABILITY", 1, "DIVERSIFY.ALIGN_WEIGHT", 1]
    model = build_model(build_tiny_config(tmp_path, *overrides, name=name)).train()
    batch = generate_labeled_batch(TYPICAL_BOXES) + generate_labeled_batch(TYPICAL_BOXES[1:])
    with EventStorage():
        identical_view_losses = model(
            [sample | {"second_view": sample["image"]} for sample in batch]
        )
        different_view_losses = model(
            [sample | {"second_view": sample["image"] // 4} for sample in batch]
        )
    for loss in ("loss_align_cls", "loss_align_box"):
        assert abs(identical_view_losses[loss]) < 1e-3 * different_view_losses[loss]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("MODEL.ENCODER.HOOKS [SemanticAugmentation]", "SemanticAugmentation.*vit_small_patch14"),
        (f"{NETWORKS['clip_vit']} MODEL.ENCODER.HOOKS [SemanticAugmentation]", "CLIP.NAME custom"),
        ("MODEL.ENCODER.HOOKS [MixStyle]", "MixStyle attaches to 'res2'"),
        ("MODEL.ENCODER.BATCH_NORM batch", "BATCH_NORM.*vit_small_patch14"),
        ("MODEL.CLASSIFIER.TYPE text_attention", "text_attention.*FeaturePyramid"),
        ("MODEL.ROI_HEADS.NAME ClipROIHeads", "ClipROIHeads.*FeaturePyramid"),
        ("MODEL.BACKBONE.NAME ResNetEncoder", "vit_small_patch14.*ResNetEncoder"),
        ("MODEL.TIMM.NAME resnet18 MODEL.VIT.LORA_RANK 4", "LORA_RANK.*resnet18"),
        ("MODEL.TIMM.NAME convnext_tiny", "convnext_tiny.*vit_base_patch14_dinov2"),
        ("MODEL.RPN.IN_FEATURES [res4]", "p3, p4, p5"),
        ("MODEL.RPN.IN_FEATURES [p3,p4]", "ANCHOR_GENERATOR.SIZES"),
        ("MODEL.ANCHOR_GENERATOR.SIZES [[8],[16,32],[64]]", "ANCHOR_GENERATOR.SIZES"),
        ("MODEL.ROI_HEADS.IN_FEATURES [p3,p4]", "one of p3"),
        ("DIVERSIFY.ALIGN_WEIGHT 1", "DIVERSIFY.PROBABILITY"),
        ("DIVERSIFY.FAMILIES [fog]", "blur"),
        ("SAMPLING.CROP_SIZE [200]", "a height and a width"),
    ],
)
def test_train_rejects_incompatible_options(overrides, message, tmp_path):
    settings = [*TINY_DEMO, *BASE_OVERRIDES.split(), *overrides.split(), "OUTPUT_DIR", tmp_path]
    with pytest.raises(UserError, match=message):
        train(load_config_with_defaults("robust_mini", settings))
