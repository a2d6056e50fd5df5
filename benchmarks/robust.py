"""Workloads for robust_mini, with random weights, on a synthetic 640×360 JPEG."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from detectron2.modeling import build_model

from benchmarks import generated
from benchmarks.stepping import RepeatedBatches, build_step_function
from clipgap import load_config
from clipgap.data.structures import BoxSample, Split
from clipgap.detection.data.batches import build_detector_batches
from clipgap.detection.evaluator import to_columns
from clipgap.engine.solver import build_optimizer
from clipgap.engine.task import get_task
from clipgap.engine.trainer import Training
from clipgap.precision import autocast

WIDTH, HEIGHT, NUM_BOXES = 640, 360, 14
_temporary_directory = tempfile.TemporaryDirectory()


def generate_sample(cfg):
    rng, path = np.random.default_rng(0), Path(_temporary_directory.name, "frame.jpg")
    generated.generate_frame(rng, (WIDTH, HEIGHT)).save(path, quality=90)
    corners = rng.uniform((0, 130), (WIDTH - 60, 200), (NUM_BOXES, 2))
    boxes = np.hstack([corners, corners + rng.uniform(8, 60, (NUM_BOXES, 2))])
    classes = np.arange(NUM_BOXES) % len(cfg.DATA.CLASSES)
    return BoxSample("frame", path, WIDTH, HEIGHT, True, boxes, classes, classes < 0)


def build_detect_robust_workload(optimized, overrides):
    """Run inference from image file to detections on the host. The baseline is `sdgod_mini`."""
    cfg = load_config("robust_mini" if optimized else "sdgod_mini", overrides)
    torch.manual_seed(0)
    task, model, sample = get_task(cfg), build_model(cfg).eval(), generate_sample(cfg)
    mapper = task.build_test_mapper(cfg)

    def assert_proposal_count(module, inputs, output):
        assert len(output[0][0]) == cfg.MODEL.RPN.POST_NMS_TOPK_TEST

    model.proposal_generator.register_forward_hook(assert_proposal_count)

    def run_workload():
        with torch.no_grad(), autocast(cfg.RUN.PRECISION, model.device):
            to_columns(model([mapper(sample)])[0])

    return run_workload


def build_feed_robust_workload(optimized, overrides):
    """Load a batch with every image corrupted. The baseline is the training step on that batch."""
    cfg = load_config("robust_mini", ["DIVERSIFY.PROBABILITY", 1, *overrides])
    batches = build_detector_batches(cfg, [Split("frames", "day", [generate_sample(cfg)])])
    batch_iterator = batches.iterate_steps(0, cfg.SOLVER.MAX_ITER)
    if optimized:
        return lambda: next(batch_iterator) and None
    model = build_model(cfg)
    optimizer = build_optimizer(cfg, model, model.get_pretrained_parameters())
    training = Training(
        model, RepeatedBatches([next(batch_iterator)[0]]), optimizer, cfg.SOLVER.MAX_ITER
    )
    return build_step_function(training, cfg)
