"""Evaluate a model on each test domain."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from clipgap.cli.options import (
    add_dataset_options,
    add_run_options,
    add_runtime_option,
    collect_overrides,
    format_option,
    is_option_set,
    launch_job,
    parse_named_paths,
    parse_pairs,
    parse_positive_int,
)
from clipgap.errors import UserError

# The options of `train` that `train --eval-only` would ignore.
TRAINING_OPTIONS = (
    *("test", "unlabelled", "task", "classes", "prompt", "template", "conditions", "image_size"),
    *("model", "teacher", "time_budget", "resume", "overwrite"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights",
        metavar="MODEL",
        help="a model file or an exported file (default: the model in the config's OUTPUT_DIR)",
    )
    add_dataset_options(parser, "labeled datasets to evaluate on, instead of the model's test sets")
    parser.add_argument("--coco", action="store_true", help="also report COCO AP, from pycocotools")
    parser.add_argument(
        "--min-box-size",
        type=parse_positive_int,
        metavar="N",
        help="ignore boxes whose width or height is under N pixels, as some papers do at 32",
    )
    parser.add_argument(
        "--limit", type=parse_positive_int, metavar="N", help="maximum images per domain"
    )
    parser.add_argument(
        "--stress",
        action="store_true",
        help="also measure the sensitivity to synthetic night, rain, fog and snow corruptions, "
        "which does not predict the score in real weather",
    )
    add_runtime_option(parser)
    add_run_options(parser, config_required=False)


def run(args: argparse.Namespace) -> None:
    from clipgap.api.autoconfig import config_for_scoring
    from clipgap.api.report_directory import choose_report_directory, would_replace_training_report
    from clipgap.api.workflows import load_config, read_config
    from clipgap.config.loading import merge_overrides
    from clipgap.engine.model_file import FILE_NAME

    for name in TRAINING_OPTIONS:
        if is_option_set(args, name):
            raise UserError(f"{format_option(name)} has no effect with --eval-only. Remove it.")
    overrides = ["EVAL.STRESS", "True"] * args.stress + ["EVAL.COCO", "True"] * args.coco
    if args.void is not None:
        overrides += ["DATA.VOID_ID", str(args.void)]
    overrides += collect_overrides(args)
    override_values = dict(zip(overrides[::2], overrides[1::2], strict=False))
    if args.data and (keys := sorted({"DATASETS.TEST", "DATA.SETS"} & override_values.keys())):
        raise UserError(f"--data sets {keys[0]}, which is also among the overrides. Pass only one.")
    weights = args.weights or override_values.get("MODEL.WEIGHTS")
    if weights is None:
        if args.config_file is None:
            raise UserError("Specify the model to evaluate with --weights or --config-file.")
        run_cfg = read_config(args.config_file)
        merge_overrides(run_cfg, overrides)
        weights = Path(run_cfg.OUTPUT_DIR, FILE_NAME)
        if not weights.exists():
            raise UserError(f"{weights} does not exist. Train the model first, or pass --weights.")
    if args.config_file is None:
        overrides = ["OUTPUT_DIR", str(Path(weights).parent), *overrides]
    cfg = load_config(args.config_file, overrides, weights=weights)
    cfg = config_for_scoring(
        cfg, parse_named_paths(args.data), rename=parse_pairs(args.rename, "OLD=NEW")
    )
    if "OUTPUT_DIR" not in override_values and would_replace_training_report(cfg, args.limit):
        cfg.OUTPUT_DIR = str(choose_report_directory(cfg, args.limit))
    runtime = getattr(args, "runtime", "auto")  # `train --eval-only` has no such option.
    job = partial(evaluate_and_print, cfg, args.limit, runtime=runtime)
    launch_job(args, job, cfg.MODEL.DEVICE)


def evaluate_and_print(
    cfg: Any, limit: int | None, is_training_report: bool = False, runtime: str = "auto"
) -> None:
    from detectron2.utils import comm

    from clipgap.api.workflows import write_report
    from clipgap.evaluation.report import REPORT_FILE, RESULTS_FILE

    results = write_report(cfg, limit, is_training_report, runtime)
    if comm.is_main_process():
        results.print()
        print(f"Results: {Path(cfg.OUTPUT_DIR, RESULTS_FILE)}")
        print(f"Report: {Path(cfg.OUTPUT_DIR, REPORT_FILE)}")
