"""Time every command, and the Python API, for each task on a small and on a large input.

python benchmarks/commands.py [TASK...] [--set KEY VALUE ...]

The models are the `train --data` defaults, with random weights.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
from PIL import Image

from benchmarks import generated
from clipgap import Predictor
from clipgap.deploy.video_writer import open_video_writer

DATASET_WRITERS = {
    "detection": generated.write_detection_dataset,
    "segmentation": generated.write_segmentation_dataset,
    "classification": generated.write_classification_dataset,
}
# (number of images, (width, height), training iterations)
WORKLOADS = {"small": (8, (500, 375), 5), "large": (100, (1920, 1080), 50)}
RANDOM_CLIP, RANDOM_TIMM = ["MODEL.CLIP.WEIGHTS", "random"], ["MODEL.TIMM.WEIGHTS", "random"]
RANDOM_WEIGHTS = {
    "detection": RANDOM_CLIP + RANDOM_TIMM,
    "segmentation": RANDOM_TIMM,
    "classification": RANDOM_CLIP,
}


def time_command(*args):
    """Run `clipgap` with `args` in a subprocess and return the formatted wall time."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "clipgap", *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    return f"{time.perf_counter() - start:.2f} s"


def write_video(path, frame_paths, size):
    with open_video_writer(path, size, 25) as write_frame:
        for index, frame_path in enumerate(frame_paths):
            write_frame(Image.open(frame_path), index / 25, 1 / 25)


def time_task(task, root, num_images, size, max_iter, overrides):
    dataset, model_path = (
        DATASET_WRITERS[task](root / "data", num_images, size),
        root / "run/model.safetensors",
    )
    frames = generated.write_frames(root / "frames", num_images, size)
    write_video(root / "video.mp4", frames, size)
    model_args, output_args = ["--weights", model_path, *overrides], ["--output", root / "out"]
    train_args = [
        "--output",
        root / "run",
        *RANDOM_WEIGHTS[task],
        "SOLVER.MAX_ITER",
        max_iter,
        *overrides,
    ]
    timings = {
        "check-data": time_command("check-data", dataset, *output_args),
        "train": time_command("train", "--data", dataset, *train_args),
        "eval": time_command("eval", "--data", f"all={dataset}:all", *output_args, *model_args),
        "eval, again": time_command(
            "eval", "--data", f"all={dataset}:all", *output_args, *model_args
        ),
        "compare": time_command("compare", root / "run", root / "out", *output_args),
        "predict, one image": time_command(
            "predict", *output_args, *model_args[:2], frames[0], *overrides
        ),
        "predict, a directory": time_command(
            "predict", *output_args, *model_args[:2], root / "frames", *overrides
        ),
        "predict, a video": time_command(
            "predict", *output_args, *model_args[:2], root / "video.mp4", *overrides
        ),
        "export": time_command("export", "--output", root / "model.onnx", *model_args),
    }
    predictor = Predictor(model_path, overrides=overrides)
    image, latencies = np.array(Image.open(frames[0])), []
    for _ in range(12):
        start = time.perf_counter()
        predictor(image)
        latencies.append(time.perf_counter() - start)
    return timings | {"Predictor, each call": f"{1000 * statistics.median(latencies[2:]):.0f} ms"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(DATASET_WRITERS))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE")
    args, columns = parser.parse_args(), {}
    print("--help:", time_command("--help"))
    for task in args.tasks or DATASET_WRITERS:
        for name, workload in WORKLOADS.items():
            with tempfile.TemporaryDirectory() as root:
                columns[f"{task}, {name}"] = time_task(task, Path(root), *workload, args.set)
    print("| |", " | ".join(columns), "|\n" + "|---" * (1 + len(columns)) + "|")
    for row in next(iter(columns.values())):
        print(f"| {row} |", " | ".join(column[row] for column in columns.values()), "|")


if __name__ == "__main__":
    main()
