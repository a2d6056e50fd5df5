"""The captured training step, against the eager one. On CPU, the graphs are emulated."""

import pytest
import torch
from detectron2.modeling import build_model
from safetensors.torch import load_file
from torch import nn

from clipgap import train
from clipgap.data.loader import iterate_stacked_steps
from clipgap.detection.data.batches import build_detector_batches
from clipgap.engine.captured_step import CapturedStep, is_capturable
from clipgap.engine.task import load_split
from clipgap.precision import DerivedWeights, choose_precision
from tests.dense_data import build_dense_config
from tests.emulated_graphs import emulate_cuda_graphs
from tests.helpers import build_tiny_config, interrupt_training, record_step_losses

CLIP_RESNET = "MODEL.ENCODER.SOURCE clip"
NETWORKS = {
    "mobile": ("", "nano"),
    "frozen_vit": ("", "small"),
    "tuned_vit": ("MODEL.BACKBONE.FREEZE_AT 0  MODEL.VIT.WINDOW [3,4]", "small"),
    "clip_resnet": (f"{CLIP_RESNET}  MODEL.ENCODER.BATCH_NORM frozen", "nano"),
}


@pytest.fixture
def replays(device, monkeypatch):
    """Return a list that grows by one entry at each replay of a graph."""
    if device == "cpu":
        emulate_cuda_graphs(monkeypatch)
    entries, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: entries.append(replay(x)))
    return entries


def assert_run_matches_eager_run(directory, options, size, device, monkeypatch, stop_iter=None):
    """SGD with a low rate keeps the rounding of CUDA's nondeterministic kernels from growing."""
    options += f" MODEL.DEVICE {device}  OPTIMIZER.NAME sgd  SOLVER.BASE_LR 0.0002"
    losses, gradient_norms = record_step_losses(monkeypatch), []
    clip_fn = nn.utils.clip_grad_norm_
    monkeypatch.setattr(nn.utils, "clip_grad_norm_", lambda *x: gradient_norms.append(clip_fn(*x)))
    cfg = build_dense_config(directory / "eager", f"{options}  RUN.CUDA_GRAPHS False", size)
    expected_weights, expected_losses = load_file(train(cfg)), losses.copy()
    cfg = build_dense_config(directory / "captured", options, size)
    if stop_iter:
        interrupt_training(cfg, after=stop_iter)
    weights = load_file(train(cfg, resume=bool(stop_iter)))
    tolerance = 0 if device == "cpu" else 1e-3 if cfg.RUN.PRECISION == "fp32" else 2e-2
    torch.testing.assert_close(losses, expected_losses, rtol=tolerance, atol=0)
    expected_norms, norms = torch.stack(gradient_norms).chunk(2)
    torch.testing.assert_close(norms, expected_norms, rtol=5 * tolerance, atol=0, equal_nan=True)
    torch.testing.assert_close(weights, expected_weights, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("network", NETWORKS)
def test_captured_run_matches_eager_run(network, device, replays, tmp_path, monkeypatch):
    options, size = NETWORKS[network]
    options += " SOLVER.MAX_ITER 4  SOLVER.CHECKPOINT_PERIOD 9"
    assert_run_matches_eager_run(tmp_path, options, size, device, monkeypatch)
    assert len(replays) == 2


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("device", ["cuda"])
def test_captured_run_matches_eager_run_in_half_precision(
    precision, device, replays, tmp_path, monkeypatch
):
    options = f"MODEL.BACKBONE.FREEZE_AT 0  RUN.PRECISION {precision}"
    assert_run_matches_eager_run(tmp_path, options, "small", device, monkeypatch)
    assert len(replays) == 4


def test_validated_and_resumed_run_matches_eager_run(device, replays, tmp_path, monkeypatch):
    options = """SOLVER.MAX_ITER 12  SOLVER.CHECKPOINT_PERIOD 8  TEST.EVAL_PERIOD 4
        DATASETS.TEST [daytime_clear_test]"""
    assert_run_matches_eager_run(tmp_path, options, "small", device, monkeypatch, stop_iter=8)
    assert len(replays) == 6  # Each validation is followed by another warm-up.


@pytest.mark.cuda
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
def test_checkpoint_resumes_on_another_device(devices, tmp_path):
    options = "RUN.PRECISION auto  SOLVER.MAX_ITER 8  DATALOADER.NUM_WORKERS 2"
    first, second = (build_dense_config(tmp_path, f"{options} MODEL.DEVICE {x}") for x in devices)
    interrupt_training(first, after=4)
    assert train(second, resume=True).exists()


def test_replay_reads_new_inputs_and_new_shapes_are_captured_again(device, replays):
    model = nn.Linear(2, 1, bias=False).to(device)

    def compute_gradients(x):
        loss = (x @ model.weight.T).sum()
        loss.backward()
        return {"loss": loss.detach()}

    step, losses = CapturedStep(compute_gradients, model), []
    inputs = [torch.randn(row_count, 2) for row_count in [3] * 4 + [1] * 4]
    for x in inputs:
        model.zero_grad()
        losses.append(step([x.clone()])["loss"])
        torch.testing.assert_close(model.weight.grad.cpu(), x.sum(0, keepdim=True))
    torch.testing.assert_close(losses, [model(x.to(device)).sum() for x in inputs])
    assert len(replays) == 4


def test_derived_weights_are_recomputed_during_a_capture(monkeypatch):
    cache, source = DerivedWeights(), torch.ones(1)

    def get_weight():
        return cache.get(lambda: (2 * source,), [source], source.dtype)[0]

    cached_weight = get_weight()
    assert get_weight() is cached_weight
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert get_weight() is not cached_weight


@pytest.mark.parametrize("workers", [0, 1])
def test_stacking_in_the_loader_gives_the_same_batches(workers, tmp_path):
    cfg = build_dense_config(tmp_path, f"DATALOADER.NUM_WORKERS {workers}")
    batches = build_detector_batches(cfg, [load_split(cfg, "daytime_clear_train")])
    stack_fn = build_model(cfg).stack_inputs
    expected = [stack_fn(inputs) for inputs, _ in batches.iterate_steps(1, 3)]
    actual = [tensors for tensors, _ in iterate_stacked_steps(batches, 1, 3, stack_fn)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_plugin_modules_hooks_and_proposals_prevent_capture(tmp_path):
    class PluginLayer(nn.Identity):
        pass

    model = build_model(build_dense_config(tmp_path))
    assert is_capturable(model)
    model.backbone.add_module("plugin", PluginLayer())
    assert not is_capturable(model)
    hooked_cfg = build_dense_config(tmp_path, "MODEL.ENCODER.HOOKS [MixStyle]")
    assert not is_capturable(build_model(hooked_cfg))
    assert not is_capturable(build_model(build_tiny_config(tmp_path)))


@pytest.mark.parametrize(
    ("options", "has_bf16", "expected"),
    [("", True, "bf16"), ("", False, "fp16"), (CLIP_RESNET, True, "fp16")],
)
def test_gpu_training_uses_bf16_except_for_clip_resnets(
    options, has_bf16, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    model = build_model(build_dense_config(tmp_path, options))
    assert choose_precision("auto", torch.device("cuda"), model.prefers_bf16) == expected
