"""Run a model on images, directories and videos, and write visualizations and predictions.json."""

import argparse
from itertools import takewhile
from pathlib import Path

from clipgap.cli.options import add_runtime_option, is_config_key, parse_fraction
from clipgap.errors import UserError


def add_predictor_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", required=True, metavar="MODEL", help="a model file or an exported file"
    )
    parser.add_argument("--output", required=True, metavar="DIR")
    add_runtime_option(parser)
    parser.add_argument(
        "overrides",
        nargs="+",
        metavar="INPUT",
        help="files and directories, then KEY VALUE overrides",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_predictor_options(parser)
    parser.add_argument(
        "--threshold",
        type=parse_fraction,
        metavar="SCORE",
        help="keep and draw only the detections with a higher score",
    )
    parser.add_argument(
        "--no-visualization",
        dest="visualize",
        action="store_false",
        help="write only predictions.json, and a segmenter's label maps",
    )


def split_inputs(tokens: list[str]) -> tuple[list[Path], list[str]]:
    """Return the input paths, and the KEY VALUE overrides after them."""
    inputs = list(map(Path, takewhile(lambda token: not is_config_key(token), tokens)))
    if not inputs:
        raise UserError("Pass the input images, videos or directories before any overrides.")
    return inputs, tokens[len(inputs) :]


def run(args: argparse.Namespace) -> None:
    from clipgap.deploy.inputs import find_inputs
    from clipgap.deploy.predict import predict_files
    from clipgap.deploy.predictor import Predictor
    from clipgap.utils.console import log_to_directory

    (inputs, overrides), output_directory = split_inputs(args.overrides), Path(args.output)
    files, other_files = find_inputs(inputs, output_directory)
    predictor = Predictor(
        args.weights, threshold=args.threshold, overrides=overrides, runtime=args.runtime
    )
    if args.runtime == "auto" and predictor.runtime == "pytorch":
        from clipgap.deploy.conversion import accelerate_predictor

        with log_to_directory(None):
            predictor = accelerate_predictor(predictor, [file.path for file in files], overrides)
    path = predict_files(predictor, files, output_directory, other_files, args.visualize)
    print(f"Results: {path}")
