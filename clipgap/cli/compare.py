"""Compare the results of several evaluations, with paired confidence intervals."""

import argparse
from pathlib import Path

from clipgap.cli.options import parse_named_paths
from clipgap.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="[NAME=]DIR",
        help="output directories; the first is the baseline. Directories with the same NAME, and "
        "the seeds in a row of a sweep, form a group",
    )
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")


def run(args: argparse.Namespace) -> None:
    from clipgap.evaluation.compare import CAPTION, compare_runs
    from clipgap.evaluation.table_writers import list_table_files
    from clipgap.utils.output_directory import check_outputs, lock_directory

    runs: dict[str, list[Path]] = {}
    for token in args.runs:
        # The default name is the full path, because a/eval and b/eval have the same base name.
        ((name, path),) = parse_named_paths([token], get_default_name=str).items()
        if Path(path) in runs.setdefault(name, []):
            raise UserError(f"{token} is given twice. Each run needs a unique name or directory.")
        runs[name].append(Path(path))
    if len(runs) < 2:
        raise UserError(f"Pass two or more runs to compare, got {len(runs)}.")
    report_path = args.output / "comparison.html"
    with lock_directory(args.output):
        check_outputs([report_path, *list_table_files(report_path)])
        comparison = compare_runs(runs, args.output)
    comparison.print(f"{CAPTION}\nReport: {report_path}")
