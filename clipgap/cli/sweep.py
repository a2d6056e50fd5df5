"""Train and evaluate variants of a config over several seeds, and tabulate the scores."""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import Any

from clipgap.cli.options import ExtendAction, is_config_key, parse_positive_int
from clipgap.errors import UserError, format_names

CAPTION = "The mean ± the sample standard deviation over seeds. A change is paired by seed."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="[SWEEP] [KEY VALUE]",
        help="a sweep file or the name of a shipped one, then overrides for every row",
    )
    parser.add_argument("--config-file", metavar="FILE", help="the config that the rows vary")
    parser.add_argument("--seeds", action=ExtendAction, metavar="N", help="default: 0 1 2")
    parser.add_argument(
        "--grid",
        nargs=2,
        action="append",
        default=[],
        metavar=("KEY", "LIST"),
        help="the values of a key, as in --grid SOLVER.BASE_LR '[0.001, 0.01]'; may be repeated",
    )
    parser.add_argument("--rows", action=ExtendAction, metavar="NAME", help="run only these rows")
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: output/sweep_NAME")
    parser.add_argument(
        "--num-gpus",
        type=parse_positive_int,
        metavar="N",
        help="concurrent runs, each on its own GPU or share of the CPU (default: one per GPU)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace results from a different config or data"
    )


def run(args: argparse.Namespace) -> None:
    from clipgap.api.plugins import load_plugins
    from clipgap.evaluation.table_writers import list_table_files
    from clipgap.sweep.runs import plan_runs
    from clipgap.sweep.scheduler import execute_in_parallel, execute_serially
    from clipgap.sweep.summary import summarize_runs
    from clipgap.utils.console import log_to_directory
    from clipgap.utils.log_filters import suppress_logs
    from clipgap.utils.output_directory import check_outputs, lock_directory

    sweep = _build_sweep(args)
    directory = args.output or Path("output", f"sweep_{sweep.name}")
    with log_to_directory(None), suppress_logs(logging.INFO):
        runs = plan_runs(sweep.list_variants(args.rows), sweep.seeds, directory)
    process_count = _choose_process_count(args.num_gpus, runs)
    with lock_directory(directory):
        check_outputs(paths := list_table_files(directory / "sweep"))
        if process_count == 1:
            finished = execute_serially(runs, args.overwrite)
        else:
            initialize = partial(load_plugins, args.plugin)
            finished = execute_in_parallel(runs, args.overwrite, process_count, initialize)
        if finished:
            table = summarize_runs(finished, sweep.score)
            table.write(directory / "sweep")
            table.print(f"{CAPTION}\nTables: {', '.join(map(str, paths))}")
    finished_titles = {run.title for run in finished}
    if failed := [f"({run.title})" for run in runs if run.title not in finished_titles]:
        raise UserError(f"{len(failed)} of {len(runs)} runs failed: {format_names(failed)}.")


def _build_sweep(args: argparse.Namespace) -> Any:
    import yaml

    from clipgap.sweep.definition import Sweep, list_shipped_sweeps, read_sweep
    from clipgap.utils.files import read_yaml

    tokens = list(args.overrides)
    if tokens and not is_config_key(tokens[0]):
        sweep = read_sweep(tokens.pop(0))
    elif args.config_file:
        sweep = Sweep(Path(args.config_file).stem)
    else:
        names = ", ".join(list_shipped_sweeps())
        raise UserError(f"Pass a sweep file or --config-file. Shipped sweeps: {names}.")
    if len(tokens) % 2:
        raise UserError(f"Overrides must be KEY VALUE pairs, got: {' '.join(tokens)}")
    if args.config_file and all(row.config for row in sweep.rows.values()):
        raise UserError(
            f"--config-file has no effect: each row of {sweep.name} has its own config."
        )
    sweep.config = args.config_file or sweep.config
    sweep.overrides |= zip(tokens[::2], tokens[1::2], strict=True)
    try:
        sweep.seeds = list(map(int, args.seeds)) or sweep.seeds
        sweep.grid |= {key: read_yaml(text) for key, text in args.grid}
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"--seeds takes integers, and --grid a YAML list: {error}") from error
    for key in sweep.grid.keys() & set(tokens[::2]):
        raise UserError(f"{key} is in both the grid and the overrides. Remove one.")
    return sweep


def _choose_process_count(requested_count: int | None, runs: list[Any]) -> int:
    import torch

    if all(run.cfg.MODEL.DEVICE == "cpu" for run in runs):
        return min(requested_count or 1, len(runs))
    gpu_count = torch.cuda.device_count()
    if (requested_count or 0) > gpu_count:
        raise UserError(f"--num-gpus is {requested_count}, but PyTorch detects {gpu_count} GPUs.")
    return min(requested_count or gpu_count, len(runs))
