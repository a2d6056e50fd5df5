"""Measure indexing and scoring time and memory by dataset size, and data loader throughput.

python benchmarks/scale.py [IMAGES...]
python benchmarks/scale.py --growth [IMAGES...]
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

from clipgap.engine.evaluator import SplitResult
from clipgap.engine.task import load_split

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch

from benchmarks import generated
from clipgap import config_for_data, load_config
from clipgap.engine.task import get_task
from clipgap.evaluation.table import DomainResult

BENCHMARK_SPLIT = "night_sunny_train"
GROWTH_IMAGE_SIZE = (160, 90)


def time_call(function, *args):
    """Call `function` and return (result, elapsed seconds)."""
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def get_peak_memory_gb():
    """Return the peak RSS in GB. Unlike `getrusage`, VmHWM is not inherited from the parent."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def load_custom_config(directory):
    sets = [{"name": "custom", "path": str(directory)}]
    return load_config("sdgod_day_clear", ["DATA.SETS", sets])


def index_and_score(root, name, directory):
    os.environ["DETECTRON2_DATASETS"] = str(root)
    cfg = load_custom_config(directory)
    task, initial_peak_gb = get_task(cfg), get_peak_memory_gb()
    split, seconds = time_call(load_split, cfg, name)
    summary = f"index {seconds:.1f} s, {get_peak_memory_gb() - initial_peak_gb:.2f} GB"
    if name == BENCHMARK_SPLIT:
        columns = generated.generate_detections(split.samples)
        score, seconds = time_call(task.evaluator.compute_score, cfg, split, columns)
        result = SplitResult(DomainResult(name, True, 0, [], score), split.samples, columns)
        report_seconds = time_call(task.evaluator.build_report, cfg, [result])[1]
        summary += f"; score {seconds:.1f} s, report {report_seconds:.1f} s"
        summary += f", {get_peak_memory_gb() - initial_peak_gb:.2f} GB"
    return summary


def run_in_subprocess(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *args).result()


def time_indexing(directory, image_count):
    """Return the wall and CPU seconds from the dataset path to the loaded samples."""
    cfg = load_custom_config(directory)
    get_task(cfg)
    start = time.process_time()
    split, seconds = time_call(load_split, cfg, "custom")
    assert len(split.samples) == image_count and not split.skipped
    return seconds, time.process_time() - start


def measure_growth(sizes):
    """Print the indexing time of each format on frames whose names repeat in every video."""
    with tempfile.TemporaryDirectory() as root:
        directories = {count: Path(root, str(count), "dataset") for count in sizes}
        names = {
            count: generated.write_video_frames(directory, count, GROWTH_IMAGE_SIZE)
            for count, directory in directories.items()
        }
        for annotation_format in ("voc", "yolo", "coco"):
            timings = []
            for count, directory in directories.items():
                generated.write_annotations(
                    directory, names[count], GROWTH_IMAGE_SIZE, annotation_format, link_files=True
                )
                os.sync()
                timings.append(run_in_subprocess(time_indexing, directory, count))
                print(f"{annotation_format}, {count} images: {timings[-1][0]:.1f} s", flush=True)
                for name in ("Annotations", "ImageSets"):
                    shutil.rmtree(directory / name, ignore_errors=True)
            wall_ratio, cpu_ratio = np.divide(timings[-1], timings[0])
            print(f"{annotation_format}: ratio {wall_ratio:.1f} ({cpu_ratio:.1f} in CPU time)")


def measure_loader_throughput(root):
    """Print each training loader's single-threaded throughput in images/s at 640×360."""
    torch.set_num_threads(1)
    detection = generated.write_detection_dataset(root / "boxes", 64)
    segmentation = generated.write_segmentation_dataset(root / "maps", 64)
    classification = generated.write_classification_dataset(root / "classes", 64)
    datasets = {
        "robust_mini": detection,
        "robust_day_clear": detection,
        "sdgod_day_clear": detection,
        "proca/camvid_mini": segmentation,
        "mixstyle/pacs": classification,
    }
    for name, directory in datasets.items():
        overrides = ["OUTPUT_DIR", root / "run", "DATALOADER.NUM_WORKERS", 0]
        cfg = config_for_data({"custom": directory}, config_file=name, overrides=overrides)
        cfg.MODEL.CLIP.WEIGHTS = cfg.MODEL.TIMM.WEIGHTS = "random"
        (root / "run").mkdir(exist_ok=True)
        stage = get_task(cfg).build_stages(cfg)[-1]
        stage.prepare()
        batches = stage.training.batches
        batch_iterator, steps = batches.iterate_steps(0, 10**4), -(-256 // batches.batch_size)
        next(batch_iterator)
        seconds = time_call(lambda: sum(1 for _ in islice(batch_iterator, steps)))[1]  # noqa: B023
        print(f"loader of {name}: {steps * batches.batch_size / seconds:.0f} images/s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="*", type=int, default=[26_000, 260_000], metavar="IMAGES")
    parser.add_argument(
        "--growth", action="store_true", help="only compare the indexing time between the sizes"
    )
    args = parser.parse_args()
    if args.growth:
        measure_growth(args.sizes)
        return
    for index, num_images in enumerate(args.sizes):
        for annotation_format in ("voc",) if index else ("voc", "coco", "yolo", "bdd"):
            with tempfile.TemporaryDirectory() as root:
                directory = generated.write_detection_dataset(
                    Path(root, "diverseWeather/night_sunny"),
                    num_images,
                    annotation_format=annotation_format,
                )
                os.sync()  # Flush the new files so that writeback does not affect the timings.
                for name in [BENCHMARK_SPLIT] * (annotation_format == "voc") + ["custom"]:
                    title = (
                        "benchmark split"
                        if name == BENCHMARK_SPLIT
                        else f"--data, {annotation_format}"
                    )
                    result = run_in_subprocess(index_and_score, root, name, directory)
                    print(f"{num_images} images, {title}: {result}", flush=True)
    with tempfile.TemporaryDirectory() as root:
        run_in_subprocess(measure_loader_throughput, Path(root))


if __name__ == "__main__":
    main()
