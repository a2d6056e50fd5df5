"""Report the statistics and issues of a labeled dataset, without modifying it."""

import argparse
from pathlib import Path

from clipgap.cli.options import add_task_option
from clipgap.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH")
    add_task_option(parser)
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="directory for the contact sheet (default: output/check-data)",
    )


def run(args: argparse.Namespace) -> None:
    from clipgap.api.check_data import CONTACT_SHEET_FILE, check_data
    from clipgap.utils.console import log_to_directory
    from clipgap.utils.output_directory import check_outputs

    if args.output:
        check_outputs([args.output / CONTACT_SHEET_FILE])
    with log_to_directory(None):
        check = check_data(args.path, args.task)
    check.print()
    print(f"Contact sheet: {check.write_contact_sheet(args.output)}", flush=True)
    if error_count := len(check.errors):
        raise UserError(
            f"{args.path} has {error_count} error{'s' * (error_count > 1)}, listed above."
        )
    print("No errors.")
