"""Benchmark clipgap against reference implementations of the same workloads.

python benchmarks/run.py [NAME...] [--json FILE] [--set KEY VALUE ...]

Benchmark NAME is defined by `build_NAME_workload(optimized, overrides)`, which returns the
function to time: clipgap's implementation if `optimized` is True, and the baseline otherwise.
`detect_realtime` has several baselines, and is defined in realtime.py.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

# Importing clipgap enables huge pages, while the baseline keeps PyTorch's default.
# Set the environment variable to use the same value for both.
HUGE_PAGES_VARIABLE = "THP_MEM_ALLOC_ENABLE"
BASELINE_HUGE_PAGES = os.environ.get(HUGE_PAGES_VARIABLE, "0")
CLIPGAP_BASELINES = ("detect_robust", "feed_robust")  # Baselines that also run clipgap.
STAGE1_BASELINE_STEPS, STAGE1_MAX_STEPS = 10, 100
_workload = None  # The function to time. Set only in a worker process.


class BenchmarkWorker:
    """Run one implementation in a separate process, to isolate its peak memory usage."""

    def __init__(self, name, optimized, overrides):
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        uses_clipgap = optimized or name in CLIPGAP_BASELINES
        huge_pages = os.environ[HUGE_PAGES_VARIABLE] if uses_clipgap else BASELINE_HUGE_PAGES
        self._executor.submit(_init_worker, name, optimized, overrides, huge_pages).result()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._executor.shutdown()

    def run(self, *args):
        """Run the workload once and return (elapsed seconds, result)."""
        time.sleep(0.3)  # The other worker's threads busy-wait briefly after its run.
        return self._executor.submit(_run_workload, *args).result()

    def count_flops(self):
        return self._executor.submit(_count_workload_flops).result()

    def get_peak_memory_gb(self):
        return self._executor.submit(_get_peak_memory_bytes).result() / 1e9


def _init_worker(name, optimized, overrides, huge_pages):
    global _workload
    os.environ[HUGE_PAGES_VARIABLE] = huge_pages
    from benchmarks import detection, limit, proca, prompts, robust, scoring

    modules = proca, prompts, detection, robust, scoring, limit
    builder_name = f"build_{name}_workload"
    module = next(module for module in modules if hasattr(module, builder_name))
    _workload = getattr(module, builder_name)(optimized, overrides)


def _run_workload(*args):
    import torch

    start = time.perf_counter()
    result = _workload(*args)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return seconds, None if result is None else result.detach().cpu().numpy()


def _count_workload_flops():
    from benchmarks.limit import count_flops

    return count_flops(_workload)


def _get_peak_memory_bytes():
    import torch

    if torch.cuda.is_initialized() and torch.cuda.max_memory_allocated():
        return torch.cuda.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def measure_median_times(optimized, baseline, args, repeat_multiplier=1):
    rounds = [
        (optimized.run()[0], baseline.run()[0]) for _ in range(1 + repeat_multiplier * args.repeats)
    ]
    optimized_s, baseline_s = map(statistics.median, zip(*rounds[1:], strict=True))
    return {"ours_s": optimized_s, "baseline_s": baseline_s}


def measure_utilization(optimized, baseline, args, precision="auto"):
    """Return median times and the fraction of the hardware limit, remeasured in every round."""
    with BenchmarkWorker("convolution_limit", True, args.set) as limit_worker:
        rounds = [
            (optimized.run()[0], baseline.run()[0], float(limit_worker.run(precision)[1]))
            for _ in range(1 + args.repeats)
        ]
    optimized_s, baseline_s, peak_flops = map(statistics.median, zip(*rounds[1:], strict=True))
    result = {
        "ours_s": optimized_s,
        "baseline_s": baseline_s,
        "ours_peak_gb": optimized.get_peak_memory_gb(),
    }
    flops = optimized.count_flops()
    flop_stats = {"tflop": flops / 1e12, "limit_gflops": peak_flops / 1e9}
    return result | flop_stats | {"share_of_limit": flops / optimized_s / peak_flops}


def measure_time_to_loss(optimized, baseline, args):
    """Return the time that each implementation takes to reach the baseline's final loss."""
    with BenchmarkWorker("stage1_loss", True, args.set) as loss_worker:
        steps = [baseline.run() for _ in range(STAGE1_BASELINE_STEPS)]
        baseline_s = sum(seconds for seconds, _ in steps)
        target_loss = float(loss_worker.run(steps[-1][1])[1])
        optimized_s = 0
        for step in range(1, STAGE1_MAX_STEPS + 1):
            seconds, augmentations = optimized.run()
            optimized_s += seconds
            if loss_worker.run(augmentations)[1] <= target_loss:
                return {
                    "ours_s": optimized_s,
                    "baseline_s": baseline_s,
                    "loss": target_loss,
                    "steps": step,
                }
    raise SystemExit(
        f"stage1 did not reach a loss of {target_loss:.4f} in {STAGE1_MAX_STEPS} steps."
    )


BENCHMARKS = {
    "detect_fp32": partial(measure_utilization, precision="fp32"),
    "detect": measure_utilization,
    "train_step": measure_utilization,
    "stage1": measure_time_to_loss,
    "detect_robust": partial(measure_median_times, repeat_multiplier=10),
    "feed_robust": partial(measure_median_times, repeat_multiplier=10),
    "proca_loss": measure_median_times,
    "proca_step": measure_median_times,
    "promptstyler": measure_median_times,
    "applenet": measure_median_times,
    "scoring": measure_median_times,
    "scoring_ap50": measure_median_times,
}
REALTIME = "detect_realtime"  # It needs ultralytics, so it runs only when it is named.


def run_benchmark(name, args):
    if name == REALTIME:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            return executor.submit(_run_realtime, args.repeats, args.set).result()
    with (
        BenchmarkWorker(name, True, args.set) as optimized,
        BenchmarkWorker(name, False, args.set) as baseline,
    ):
        result = BENCHMARKS[name](optimized, baseline, args)
        result["speedup"] = result["baseline_s"] / result["ours_s"]
        result.setdefault("ours_peak_gb", optimized.get_peak_memory_gb())
        result["baseline_peak_gb"] = baseline.get_peak_memory_gb()
    return result


def _run_realtime(round_count, overrides):
    from benchmarks.realtime import measure_detect_realtime

    return measure_detect_realtime(round_count, overrides)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*BENCHMARKS, REALTIME]))
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--repeats", type=int, default=3, help="timed rounds after the warm-up")
    parser.add_argument(
        "--set",
        nargs="+",
        default=[],
        metavar="KEY VALUE",
        help="config overrides for both implementations",
    )
    args = parser.parse_args()
    if unknown := set(args.names) - {*BENCHMARKS, REALTIME}:
        parser.error(f"unknown benchmark: {', '.join(unknown)}")

    from clipgap.errors import exit_on_user_error

    results = {}
    for name in args.names or BENCHMARKS:
        with exit_on_user_error():
            result = run_benchmark(name, args)
        print(f"{name:14}", *(f"{key} {value:.3g}" for key, value in result.items()), flush=True)
        results[name] = result
        if args.json:
            args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
