"""Time each task's exported files against PyTorch in fp32, from a 640×360 frame to its prediction.

python benchmarks/exports.py [MODEL...] [--trained MODEL FILE] [--repeats N] [--cpu-time]
    [--json FILE]

The models have random weights. Each graph is exported once, to ONNX, and loaded by both runtimes:
an OpenVINO file holds the same graph. OMP_NUM_THREADS limits the threads of all three runtimes.
A --trained model file is also timed in int8, which needs its training images for calibration.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

import clipgap  # isort: skip  # Sets PyTorch's environment variables.

import torch
from detectron2.modeling import build_model

from benchmarks.generated import generate_frame
from clipgap.engine.history import DataHistory
from clipgap.engine.model_file import save_model
from clipgap.precision import has_native_bf16

FRAME_SIZE = 640, 360
# By name: the config and its overrides. The segmenter's six views are slow, so its size is small.
MODELS = {
    "detector_nano": ("detector_nano", []),
    "detector_small": ("detector_small", []),
    "robust_mini": ("robust_mini", []),
    "sdgod_mini": ("sdgod_mini", []),
    "segmenter": ("proca/camvid_mini", ["SEGMENTER.TEST_SIZE", [480, 270]]),
    "classifier": ("applenet/class_folders", ["DATA.CLASSES", list("abcdefg")]),
}
DEFAULT_MODELS = [name for name in MODELS if name != "sdgod_mini"]
RUNTIMES = ("onnxruntime", "openvino")
PYTORCH_OVERRIDES = ["MODEL.DEVICE", "cpu", "RUN.PRECISION", "fp32"]


def write_random_model(name, directory):
    config, overrides = MODELS[name]
    cfg = clipgap.load_config(config, ["MODEL.DEVICE", "cpu", *overrides])
    torch.manual_seed(0)
    save_model(path := directory / "model.safetensors", cfg, build_model(cfg), {}, DataHistory())
    return path


def build_predictors(name, directory, trained_weights=None):
    """Return a `Predictor` for each way to run the model, by a label."""
    weights = trained_weights or write_random_model(name, directory)
    reference = clipgap.Predictor(weights, overrides=PYTORCH_OVERRIDES)
    predictors, input_sizes = {"pytorch": reference}, {"dynamic": None}
    if has_native_bf16():
        predictors["pytorch bf16"] = clipgap.Predictor(weights, overrides=["MODEL.DEVICE", "cpu"])
    if graph := reference.task.export_wrapper(reference.cfg, reference.model).build_static_graph():
        input_sizes["static"] = graph.get_default_size()
    for graph_name, size in input_sizes.items():
        path = clipgap.export(weights, directory / f"{graph_name}.onnx", input_size=size)
        for runtime in RUNTIMES:
            predictors[f"{runtime} {graph_name}"] = clipgap.Predictor(path, runtime=runtime)
    if trained_weights and graph:
        path = clipgap.export(weights, directory / "int8.xml", precision="int8")
        predictors["openvino int8"] = clipgap.Predictor(path)
    return predictors


def measure_latencies(predictors, repeats, clock):
    """Return each predictor's median milliseconds. They alternate, so they share any other load."""
    frame = np.array(generate_frame(np.random.default_rng(0), FRAME_SIZE))
    samples = {label: [] for label in predictors}
    for _ in range(1 + repeats):  # The first round is the warm-up.
        for label, predictor in predictors.items():
            time.sleep(0.05)  # The previous runtime's threads busy-wait briefly.
            start = clock()
            predictor(frame)
            samples[label].append(1000 * (clock() - start))
    return {label: statistics.median(values[1:]) for label, values in samples.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL", choices=list(MODELS))
    parser.add_argument(
        "--trained", nargs=2, action="append", default=[], metavar=("MODEL", "FILE")
    )
    parser.add_argument("--repeats", type=int, default=3, help="timed rounds after the warm-up")
    parser.add_argument("--cpu-time", action="store_true", help="for a loaded machine")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    clock, results = time.process_time if args.cpu_time else time.perf_counter, {}
    for name in args.names or DEFAULT_MODELS:
        with tempfile.TemporaryDirectory() as directory:
            predictors = build_predictors(name, Path(directory), dict(args.trained).get(name))
            results[name] = latencies = measure_latencies(predictors, args.repeats, clock)
        for label, latency in latencies.items():
            speedup = latencies["pytorch"] / latency
            print(f"{name:15} {label:20} {latency:7.1f} ms {speedup:5.2f}× PyTorch", flush=True)
    if {"detector_small", "robust_mini"} <= results.keys():
        (small, small_label), (robust, robust_label) = (
            min((latency, label) for label, latency in results[name].items())
            for name in ("detector_small", "robust_mini")
        )
        print(
            f"detector_small ({small_label}) is {robust / small:.2f}× as fast as "
            f"robust_mini ({robust_label})."
        )
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
