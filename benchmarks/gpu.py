"""Measure how busy a training run keeps the GPU, with its data loader, hooks and logging.

python benchmarks/gpu.py CONFIG [--steps N] [KEY VALUE ...]

The config must have a single stage, and its training set must be under $DETECTRON2_DATASETS.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from clipgap import get_task, load_config  # isort: skip  # It must precede detectron2.

import torch
from detectron2.engine import HookBase
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from clipgap.errors import exit_on_user_error

WARMUP_STEPS = 40  # More than the batches that the loader prefetches while the step is captured.
PROFILED_STEPS = 20


class UtilizationHook(HookBase):
    """Times `step_count` steps, then profiles more, since the profiler slows the host down."""

    def __init__(self, step_count):
        self.step_count, self.profiler = step_count, profile(activities=[ProfilerActivity.CUDA])
        self.timestamps = []

    def before_step(self):
        index = self.trainer.iter - WARMUP_STEPS
        if index in (0, self.step_count, self.step_count + PROFILED_STEPS):
            torch.cuda.synchronize()
            self.timestamps.append(time.perf_counter())
        if index == self.step_count:
            self.profiler.start()
        elif index == self.step_count + PROFILED_STEPS:
            self.profiler.stop()

    def compute_results(self):
        step_ms = 1e3 * (self.timestamps[1] - self.timestamps[0]) / self.step_count
        events = [x for x in self.profiler.events() if x.device_type == DeviceType.CUDA]
        kernels = [x.time_range for x in events if not x.name.startswith("Memcpy HtoD")]
        busy_ms = compute_union_length(kernels) / 1e3 / PROFILED_STEPS
        return {
            "step_ms": step_ms,
            "busy_ms": busy_ms,
            "busy_fraction": busy_ms / step_ms,
            "kernels": len(kernels) / PROFILED_STEPS,
            "peak_gb": torch.cuda.max_memory_allocated() / 1e9,
        }


def compute_union_length(intervals):
    """Return the time that at least one of `intervals` covers."""
    total, end = 0, 0
    for interval in sorted(intervals, key=lambda x: x.start):
        total += max(0, interval.end - max(interval.start, end))
        end = max(end, interval.end)
    return total


def measure_training(config_name, overrides, step_count):
    hook = UtilizationHook(step_count)
    with tempfile.TemporaryDirectory() as directory:
        max_iter = WARMUP_STEPS + step_count + PROFILED_STEPS + 1
        defaults = ["MODEL.DEVICE", "cuda", "SOLVER.MAX_ITER", max_iter, "OUTPUT_DIR", directory]
        cfg = load_config(config_name, [*defaults, *overrides])
        (stage,) = get_task(cfg).build_stages(cfg)
        stage.prepare()
        stage.training.hooks = [*stage.training.hooks, hook]
        stage.run()
    return hook


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config")
    parser.add_argument("--steps", type=int, default=200, help="timed steps after the warm-up")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    args = parser.parse_intermixed_args()
    with exit_on_user_error():
        results = measure_training(args.config, args.overrides, args.steps).compute_results()
    print(args.config, *(f"{key} {value:.3g}" for key, value in results.items()))


if __name__ == "__main__":
    main()
