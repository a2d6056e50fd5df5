"""Generate synthetic street scenes in five weather conditions, and run all three steps on them."""

import argparse
import os
import tempfile
from pathlib import Path

from clipgap.cli.options import add_overrides, collect_overrides

CONFIG = "demo"
NEXT_STEPS = """
These scenes are synthetic, so the metrics show only that the pipeline works, not how it performs
in real weather. For your own images, with labels in COCO, VOC, YOLO or BDD100K format:

  clipgap check-data DIR
  clipgap train --data day=DIR

See docs/own_data.md for the next steps, and datasets/README.md for the benchmarks."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", metavar="DIR", help="default: output/demo")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a previous run that differs"
    )
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    from clipgap.api.workflows import build_test_config, load_config, train, write_report
    from clipgap.data.catalog import ROOT_VARIABLE
    from clipgap.evaluation.report import REPORT_FILE, check_output_conflicts
    from clipgap.utils.output_directory import lock_directory

    cfg = load_config(CONFIG, collect_overrides(args))
    check_output_conflicts(Path(cfg.OUTPUT_DIR))
    # A dedicated directory, so that the scenes are never written among real images.
    dataset_root = Path(cfg.OUTPUT_DIR, "synthetic_scenes")
    resume = dataset_root.exists()
    print(f"Generating synthetic street scenes in {dataset_root}.", flush=True)
    with lock_directory(dataset_root.parent):
        _write_missing_scenes(dataset_root)
    os.environ[ROOT_VARIABLE] = str(dataset_root)

    print("\nStep 1 of 3: learn weather augmentations from text.", flush=True)
    train(cfg, resume=resume, overwrite=args.overwrite, until="augmentations")
    print("\nStep 2 of 3: train the detector on clear daytime images only.", flush=True)
    weights = train(cfg, resume=resume, overwrite=args.overwrite)
    print("\nStep 3 of 3: evaluate it in five weather conditions.", flush=True)
    write_report(build_test_config(weights, cfg), limit=None, is_training_report=True).print()
    print(f"Report: {Path(cfg.OUTPUT_DIR, REPORT_FILE)}\n{NEXT_STEPS}")


def _write_missing_scenes(root: Path) -> None:
    """Add the files of the synthetic dataset to `root`, keeping any file that exists."""
    from clipgap.demo.dataset import write_scenes
    from clipgap.utils.files import write_atomically

    with tempfile.TemporaryDirectory() as directory:
        write_scenes(Path(directory))
        for source in filter(Path.is_file, Path(directory).rglob("*")):
            if not os.path.lexists(path := root / source.relative_to(directory)):
                with write_atomically(path, durable=False) as partial_path:
                    source.copy(partial_path)
