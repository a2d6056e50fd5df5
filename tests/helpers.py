import math
import shutil
from dataclasses import replace
from itertools import batched

import open_clip
import pytest
import torch
from safetensors.torch import load_file

from clipgap import evaluate, load_config, train
from clipgap.api.workflows import read_config
from clipgap.cli import main
from clipgap.config.loading import merge_values
from clipgap.config.schema import find_unused_keys, validate_config
from clipgap.engine import validation
from clipgap.engine.task import load_split
from clipgap.engine.trainer import Trainer
from clipgap.utils.hub import fetch_weights

TINY_CLIP = ["MODEL.CLIP.NAME", "custom", "MODEL.CLIP.WEIGHTS", "random"]
TINY_RUN = """
    MODEL.DEVICE cpu  DATALOADER.NUM_WORKERS 0  EVAL.RESAMPLES 20
    SOLVER.MAX_ITER 6  SOLVER.WARMUP_ITERS 2  SOLVER.CHECKPOINT_PERIOD 2  SOLVER.IMS_PER_BATCH 2
    SEMANTIC_AUG.MAX_ITER 4  SEMANTIC_AUG.IMS_PER_BATCH 2  SEMANTIC_AUG.CROPS_PER_IMAGE 2
    INPUT.MIN_SIZE_TRAIN [96,112]  INPUT.MIN_SIZE_TEST 96
    MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 8  MODEL.RPN.POST_NMS_TOPK_TEST 10
"""
TINY_DEMO = TINY_CLIP + TINY_RUN.split()


def load_config_with_defaults(name, defaults):
    """Like `load_config`, but the KEY VALUE `defaults` are inherited, so they may be unused."""
    cfg = read_config(name)
    merge_values(cfg, dict(batched(defaults, 2, strict=True)), "the defaults")
    validate_config(cfg)
    return cfg


def drop_unused_overrides(name, overrides):
    """Return the KEY VALUE `overrides` that have an effect on the config `name`."""
    unused_keys = find_unused_keys(load_config_with_defaults(name, overrides))
    pairs = batched(overrides, 2, strict=True)
    return [str(token) for pair in pairs if pair[0] not in unused_keys for token in pair]


def build_tiny_config(output_directory, *overrides, name="demo"):
    return load_config_with_defaults(name, [*TINY_DEMO, "OUTPUT_DIR", output_directory, *overrides])


def build_tiny_command(command, output_directory, *args, defaults=()):
    return [
        command,
        "--config-file",
        "demo",
        "--output",
        str(output_directory),
        *drop_unused_overrides("demo", [*TINY_DEMO, *defaults]),
        *map(str, args),
    ]


def interrupt_training(cfg, after, **options):
    """Run `train`, and raise KeyboardInterrupt once `after` steps have completed."""
    run_step, remaining_steps = Trainer.run_step, iter(range(after))

    def run_step_or_interrupt(trainer):
        if next(remaining_steps, None) is None:
            raise KeyboardInterrupt
        run_step(trainer)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run_step", run_step_or_interrupt)
        train(cfg, **options)


def get_error_message(capsys, args):
    """Run the CLI, assert that it exits with status 2 and one error, and return that error."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(word) for word in args])
    stderr = capsys.readouterr().err
    assert exit_info.value.code == 2
    assert stderr.count("error: ") == 1 and "Traceback" not in stderr
    return stderr[stderr.index("error: ") :]


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.norm().clamp(min=1e-12)).item()


def assert_same_tensors(first_path, second_path):
    torch.testing.assert_close(load_file(first_path), load_file(second_path), rtol=0, atol=0)


def truncate_image(path):
    """Truncate an image after its header, so that opening succeeds and decoding fails."""
    path.write_bytes(path.read_bytes()[:2000])


def copy_run(model_path, directory):
    return shutil.copytree(model_path.parent, directory / "run")


def load_boxes(name, classes):
    return load_split(load_config("demo", ["DATA.CLASSES", classes]), name)


OVERFIT_OVERRIDES = """
    SOLVER.MAX_ITER 250  SOLVER.CHECKPOINT_PERIOD 999  SOLVER.WARMUP_ITERS 20
    MODEL.BACKBONE.FREEZE_AT 0  MODEL.ENCODER.BATCH_NORM batch  OPTIMIZER.PRETRAINED_LR_FACTOR 1
    SOLVER.BASE_LR 0.002  MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 32  OPTIMIZER.MAX_GRAD_NORM 5
    INPUT.MIN_SIZE_TRAIN 128  INPUT.MIN_SIZE_TEST 128  MODEL.RPN.POST_NMS_TOPK_TEST 30
"""


def record_step_losses(monkeypatch):
    """Return a list that holds the total loss of each step of the most recent training stage."""
    losses, run_step = [], Trainer.run_step

    def run_step_and_record_loss(trainer):
        if trainer.iter == 0:
            losses.clear()
        run_step(trainer)
        trainer.collect_losses()
        losses.append(trainer.storage.latest()["total_loss"][0])

    monkeypatch.setattr(Trainer, "run_step", run_step_and_record_loss)
    return losses


def mock_validation_scores(monkeypatch, *scores):
    """Replace the value of each successive validation score."""
    remaining_scores, score_predictions = iter(scores), validation.score_predictions
    monkeypatch.setattr(
        validation,
        "score_predictions",
        lambda *args: replace(score_predictions(*args), value=next(remaining_scores)),
    )


def get_device_overrides(device):
    """Force fp32 on CPU, where results are pinned: "auto" selects bf16 on some CPUs."""
    return ["MODEL.DEVICE", device, "RUN.PRECISION", "fp32" if device == "cpu" else "auto"]


def assert_detector_results(losses, results, expected_first_loss, device):
    """Only the first step's loss is pinned: later, rounding can change the sampled proposals."""
    assert all(0 < loss < math.inf for loss in losses)
    assert 0 <= results.unseen_mean.value <= 100
    if device == "cpu":  # CUDA's random number generator samples other anchors and proposals.
        assert losses[0] == pytest.approx(expected_first_loss, rel=1e-3), losses[0]
        assert results.unseen_mean.value == pytest.approx(0, abs=1)


def evaluate_on_training_set(model):
    overrides = ["DATASETS.TEST", "daytime_clear_train", "OUTPUT_DIR", model.parent]
    return evaluate(load_config(overrides=overrides, weights=model)).domains[0].score.value


def load_open_clip_model(name):
    """Return open_clip's own model with OpenAI's weights, downloaded with our bounded timeouts."""
    repository = open_clip.get_pretrained_cfg(name, "openai")["hf_hub"].rstrip("/")
    path = fetch_weights(repository, "open_clip_model.safetensors", "MODEL.CLIP.WEIGHTS")
    return open_clip.create_model(name, pretrained=str(path)).eval()
