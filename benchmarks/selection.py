"""Simulate a labeling round: does `clipgap label --select` pick better frames than chance?

python benchmarks/selection.py --weights MODEL --output DIR [--count N] [--steps N] [--seeds N...]

Each seed divides Diverse Weather's night_sunny into a pool and a test half. The model is fine-tuned
on its training set and the true labels of N frames of the pool, either selected or random.
"""

import argparse
from pathlib import Path

import numpy as np

from clipgap import Predictor, evaluate, load_config, train
from clipgap.data.catalog import get_dataset_root
from clipgap.deploy.label import label_files
from clipgap.engine.autoconfig import FINE_TUNING_LR_FACTOR
from clipgap.evaluation.table_writers import Spread, format_cell


def link_frames(images, directory):
    """Return an entry of DATA.SETS for a VOC directory of links to `images` and their labels."""
    for image in images:
        for source in image, image.parents[1] / "Annotations" / f"{image.stem}.xml":
            (path := directory / source.parent.name / source.name).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.symlink_to(source)
    return {"name": directory.name, "path": str(directory), "domain": "night"}


def score_model(weights, test_set, directory):
    overrides = ["DATA.SETS", [test_set], "DATASETS.TEST", "test", "EVAL.AP_RULE", "area"]
    cfg = load_config(overrides=[*overrides, "OUTPUT_DIR", directory], weights=weights)
    return evaluate(cfg).domains[0].score.value


def fine_tune(args, frames, seed, directory):
    cfg = load_config(weights=args.weights)
    cfg.DATA.SETS, cfg.DATASETS.TRAIN = [frames], (*cfg.DATASETS.TRAIN, frames["name"])
    cfg.DATALOADER.BALANCE_DATASETS, cfg.DATA.VALIDATION, cfg.TEST.EVAL_PERIOD = True, "", 0
    cfg.SOLVER.MAX_ITER, cfg.SOLVER.WARMUP_ITERS = args.steps, args.steps // 10
    cfg.SOLVER.BASE_LR *= FINE_TUNING_LR_FACTOR
    cfg.SEED, cfg.OUTPUT_DIR, cfg.DATALOADER.NUM_WORKERS = seed, str(directory), 0
    return train(cfg)


def run_seed(args, images, seed):
    directory = args.output.absolute() / f"seed_{seed}"
    pool, test_images = np.array_split(np.random.default_rng(seed).permutation(images), 2)
    test_set = link_frames(test_images, directory / "test")
    label_files(
        Predictor(args.weights), list(pool), directory / "labeled", "coco", select=args.count
    )
    names = {path.name for path in (directory / "labeled/images/train").iterdir()}
    choices = {"random": pool[: args.count], "selected": [x for x in pool if x.name in names]}
    scores = {"before": score_model(args.weights, test_set, directory / "before")}
    for name, chosen_images in choices.items():
        frames = link_frames(chosen_images, directory / f"{name}_frames")
        weights = fine_tune(args, frames, seed, directory / name)
        scores[name] = score_model(weights, test_set, directory / name)
    return scores | {"selected - random": scores["selected"] - scores["random"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", type=Path, required=True, help="a detector trained by day")
    parser.add_argument("--output", type=Path, required=True, help="a new directory")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    images = sorted((get_dataset_root() / "diverseWeather/night_sunny").rglob("*.jpg"))
    runs = [run_seed(args, images, seed) for seed in args.seeds]
    for name in runs[0]:
        values = [run[name] for run in runs]
        print(f"{name}: {format_cell(Spread.from_values(values))}, from {np.round(values, 1)}")


if __name__ == "__main__":
    main()
