"""Convert a checkpoint from the original CLIP the Gap or ProCA code to a model file."""

import argparse
from pathlib import Path

from clipgap.cli.options import ExtendAction, add_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="the checkpoint; only tensors are loaded"
    )
    parser.add_argument("--output", required=True, type=Path, metavar="MODEL")
    parser.add_argument(
        "--classes",
        action=ExtendAction,
        metavar="NAME",
        help="class names in order, if they differ from the paper's",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace MODEL, if clipgap wrote it"
    )
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    from clipgap.deploy.import_weights import import_weights
    from clipgap.utils.console import log_to_directory

    with log_to_directory(None):
        import_weights(args.file, args.output, args.classes, args.overrides, args.overwrite)
    print(f"Result: {args.output}")
