"""Export a model to ONNX or OpenVINO, and verify the file against PyTorch."""

import argparse
from pathlib import Path

from clipgap.cli.options import (
    ExtendAction,
    add_overrides,
    parse_fraction,
    parse_named_paths,
    parse_positive_int,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", required=True, metavar="MODEL", help="a model file")
    parser.add_argument(
        "--output",
        required=True,
        type=Path,
        metavar="FILE",
        help="FILE.onnx, or FILE.xml for OpenVINO",
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("onnx", "openvino"),
        help="(default: that of the suffix of --output)",
    )
    parser.add_argument(
        "--input-size",
        nargs=2,
        type=parse_positive_int,
        metavar=("HEIGHT", "WIDTH"),
        help="write a static graph, which takes a batch of images of this size",
    )
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=("fp32", "fp16", "int8"),
        default="fp32",
        help="(default: fp32)",
    )
    parser.add_argument(
        "--data",
        action=ExtendAction,
        metavar="NAME=PATH",
        help="labeled datasets to calibrate and validate int8 on (default: the model's)",
    )
    parser.add_argument(
        "--threshold",
        type=parse_fraction,
        metavar="SCORE",
        help="keep only the detections with a higher score",
    )
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    from clipgap.deploy.export import export
    from clipgap.utils.console import log_to_directory

    with log_to_directory(None):
        export(
            args.weights,
            args.output,
            format=args.format,
            input_size=args.input_size,
            precision=args.precision,
            data=parse_named_paths(args.data),
            threshold=args.threshold,
            overrides=args.overrides,
        )
    print(f"Result: {args.output}")
