"""Label images and videos with a detector, as a dataset to correct or to train on."""

import argparse
from pathlib import Path

from clipgap.cli.options import parse_fraction, parse_positive_float, parse_positive_int
from clipgap.cli.predict import add_predictor_options, split_inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_predictor_options(parser)
    parser.add_argument("--format", choices=("coco", "yolo"), default="coco", help="default: coco")
    parser.add_argument(
        "--select",
        type=parse_positive_int,
        metavar="N",
        help="keep only the N images that are most worth correcting, by uncertainty and diversity",
    )
    parser.add_argument(
        "--threshold",
        type=parse_fraction,
        metavar="SCORE",
        help="write the detections with a higher score (default: the model's suggested threshold)",
    )
    parser.add_argument(
        "--frame-interval",
        type=parse_positive_float,
        default=1.0,
        metavar="SECONDS",
        help="the minimum time between two frames of a video (default: 1)",
    )


def run(args: argparse.Namespace) -> None:
    from clipgap.deploy.label import label_files
    from clipgap.deploy.predictor import Predictor
    from clipgap.utils.console import log_to_directory

    inputs, overrides = split_inputs(args.overrides)
    predictor = Predictor(args.weights, overrides=overrides, runtime=args.runtime)
    if predictor.is_detector and args.threshold is not None:
        predictor.threshold = args.threshold / 4  # The selection also uses lower scores.
    with log_to_directory(None):
        label_files(
            predictor,
            inputs,
            Path(args.output),
            args.format,
            threshold=args.threshold,
            select=args.select,
            frame_interval=args.frame_interval,
        )
    print(f"Dataset: {args.output}")
