"""Train a model, running the stages that are not yet complete."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from clipgap.cli import evaluate
from clipgap.cli.options import (
    ExtendAction,
    add_dataset_options,
    add_task_option,
    add_training_options,
    collect_overrides,
    launch_job,
    parse_named_paths,
    parse_pairs,
    parse_positive_float,
    parse_positive_int,
)
from clipgap.errors import UserError

OPTIONS_REQUIRING_DATA = (
    "test",
    "unlabelled",
    "task",
    "model",
    "teacher",
    "rename",
    "void",
    "classes",
    "prompt",
    "template",
    "conditions",
    "image_size",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("custom datasets (no config file required)")
    add_dataset_options(group, "labeled datasets to train on; the format is detected")
    group.add_argument(
        "--test",
        action=ExtendAction,
        metavar="NAME=PATH",
        help="labeled datasets used only for evaluation",
    )
    group.add_argument(
        "--unlabelled",
        action=ExtendAction,
        metavar="PATH",
        help="videos, or directories of unlabeled images or videos, to adapt to",
    )
    add_task_option(group)
    group.add_argument(
        "--model",
        metavar="SIZE",
        help="a detector (nano, small, base or two-stage) or a segmenter (small or deeplab)",
    )
    group.add_argument(
        "--teacher",
        metavar="SIZE|MODEL",
        help="a model file, or a size or config to train first, that labels images for the model",
    )
    group.add_argument(
        "--classes",
        action=ExtendAction,
        metavar="NAME",
        help="the classes to keep, or names for the label ids",
    )
    group.add_argument(
        "--prompt",
        action=ExtendAction,
        metavar="CLASS=TEXT",
        help="a detector's prompt for a class",
    )
    group.add_argument(
        "--template",
        default="",
        metavar="TEXT",
        help="prompt template for the other classes, such as 'a photo of a {}'",
    )
    group.add_argument(
        "--conditions",
        action=ExtendAction,
        metavar="TEXT",
        help="conditions, such as 'at night', that a CLIP the Gap config learns augmentations "
        "from; no measured effect on the default detector",
    )
    group.add_argument(
        "--image-size",
        type=parse_positive_int,
        metavar="N",
        help="short side of the network input, in pixels",
    )
    parser.add_argument("--weights", metavar="MODEL", help="a model file to fine-tune")
    parser.add_argument(
        "--time-budget",
        type=parse_positive_float,
        metavar="MINUTES",
        help="set the number of steps so that training takes about this long",
    )
    add_training_options(parser, config_required=False)
    stage_group = parser.add_mutually_exclusive_group()
    stage_group.add_argument("--until", metavar="STAGE", help="stop after this stage")
    stage_group.add_argument(
        "--stage", metavar="STAGE", help="run only this stage, on the previous stages' results"
    )
    stage_group.add_argument("--eval-only", action="store_true", help="same as `clipgap eval`")
    parser.set_defaults(stress=False, coco=False, limit=None)


def run(args: argparse.Namespace) -> None:
    if args.eval_only:
        evaluate.run(args)
    else:
        run_training(args, _build_config(args), args.until, args.stage)


def _build_config(args: argparse.Namespace) -> Any:
    if not args.data:
        if not args.config_file:
            raise UserError(
                "Specify the training data with --data NAME=PATH or --config-file FILE."
            )
        for name in OPTIONS_REQUIRING_DATA:
            if getattr(args, name) not in (None, [], ""):
                raise UserError(f"--{name.replace('_', '-')} requires --data NAME=PATH.")
        from clipgap.api.workflows import load_config

        weights_override = ["MODEL.WEIGHTS", args.weights] * bool(args.weights)
        return load_config(args.config_file, weights_override + collect_overrides(args))

    from clipgap.api.autoconfig import config_for_data

    return config_for_data(
        parse_named_paths(args.data),
        test=parse_named_paths(args.test),
        unlabelled=args.unlabelled,
        task=args.task,
        model=args.model,
        teacher=args.teacher,
        weights=args.weights,
        config_file=args.config_file,
        rename=parse_pairs(args.rename, "OLD=NEW"),
        overrides=collect_overrides(args),
        overwrite=args.overwrite,
        classes=args.classes,
        prompts=parse_pairs(args.prompt, "CLASS=TEXT"),
        template=args.template,
        conditions=args.conditions,
        void=args.void,
        image_size=args.image_size or 0,
    )


def run_training(
    args: argparse.Namespace, cfg: Any, until: str | None, stage: str | None = None
) -> None:
    job = partial(
        _train_and_evaluate,
        cfg,
        resume=args.resume,
        overwrite=args.overwrite,
        until=until,
        stage=stage,
    )
    launch_job(args, job, cfg.MODEL.DEVICE)


def _train_and_evaluate(cfg: Any, **options: Any) -> None:
    from detectron2.utils import comm

    from clipgap.api.workflows import build_test_config, train
    from clipgap.engine.model_file import FILE_NAME
    from clipgap.engine.task import get_task
    from clipgap.evaluation.report import check_output_conflicts

    has_custom_data = any("path" in entry for entry in cfg.DATA.SETS)
    should_evaluate = has_custom_data or get_task(cfg).evaluator.should_evaluate_after_training(cfg)
    if cfg.DATASETS.TEST and should_evaluate:
        check_output_conflicts(Path(cfg.OUTPUT_DIR))
    result_path = train(cfg, **options)
    if comm.is_main_process():
        print(f"Result: {result_path}")
    if result_path.name == FILE_NAME and cfg.DATASETS.TEST and should_evaluate:
        evaluate.evaluate_and_print(
            build_test_config(result_path, cfg), None, is_training_report=True
        )
