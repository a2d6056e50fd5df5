"""The command-line interface. Commands import torch lazily, so that --help is fast."""

import argparse
import atexit
import gc
import importlib.util
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from clipgap.cli import (
    check_data,
    compare,
    demo,
    evaluate,
    export,
    import_weights,
    label,
    optimize_augment,
    plot_features,
    predict,
    sweep,
    train,
)
from clipgap.errors import UserError, exit_on_user_error
from clipgap.runtimes.files import is_exported_file
from clipgap.utils.log_filters import deduplicate_warnings
from clipgap.utils.signals import exit_on_interrupt

COMMANDS = {
    "check-data": check_data,
    "train": train,
    "eval": evaluate,
    "compare": compare,
    "sweep": sweep,
    "plot-features": plot_features,
    "predict": predict,
    "label": label,
    "export": export,
    "import-weights": import_weights,
    "optimize-augment": optimize_augment,
    "demo": demo,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="clipgap", description="Vision models that keep working when the domain changes."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, module in COMMANDS.items():
        command = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(trailing_overrides=[])
        module.add_arguments(command)
        command.add_argument(
            "--plugin",
            action="append",
            default=[],
            metavar="MODULE",
            help="a Python file or module that registers components; may be repeated",
        )
    # Overrides may also precede options, which argparse does not support in a subcommand.
    args, extra_args = parser.parse_known_args(argv)
    if unknown := [arg for arg in extra_args if arg.startswith("--") or "overrides" not in args]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if "overrides" in args:
        args.overrides += args.trailing_overrides + extra_args

    # A non-ASCII name in a table must not raise UnicodeEncodeError in an ASCII locale.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    hint = " --resume continues from the last checkpoint." if "resume" in args else ""
    with exit_on_interrupt(f"Interrupted.{hint}"), exit_on_user_error():
        needs_torch = args.plugin or not _predicts_with_exported_file(args)
        if needs_torch and importlib.util.find_spec("detectron2") is None:
            raise UserError(
                "detectron2 is not installed, and PyPI has no wheel for it. Run `make env` in "
                "a checkout, or build it from https://github.com/facebookresearch/detectron2."
            )
        if needs_torch and argv is None:
            _import_libraries()
        if args.plugin:
            importlib.import_module("clipgap.api.plugins").load_plugins(args.plugin)
        with deduplicate_warnings():
            COMMANDS[args.command].run(args)


def _predicts_with_exported_file(args: argparse.Namespace) -> bool:
    return args.command == "predict" and is_exported_file(Path(args.weights))


def _import_libraries() -> None:
    """Import the libraries with garbage collection disabled, then freeze their objects.

    They create a million long-lived objects, and scanning those would take a second.
    """
    gc.disable()
    importlib.import_module("clipgap.api.workflows")
    gc.freeze()
    atexit.register(gc.unfreeze)  # Triton's extension reports frozen objects as leaks at exit.
    gc.enable()
