"""Options and argument parsers shared by several commands."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from clipgap.errors import UserError

# The options that are short for a config key. An override of that key would cancel the option.
KEYS_BY_OPTION = {
    "output": "OUTPUT_DIR",
    "weights": "MODEL.WEIGHTS",
    "void": "DATA.VOID_ID",
    "time_budget": "RUN.TIME_BUDGET",
    "stress": "EVAL.STRESS",
    "coco": "EVAL.COCO",
    "min_box_size": "EVAL.MIN_BOX_SIZE",
}


def is_config_key(token: str) -> bool:
    """Return True if `token` is a config key, which starts the KEY VALUE overrides."""
    pattern = r"[A-Z_]+(\.[A-Z0-9_]+)+|SEED|OUTPUT_DIR|CUDNN_BENCHMARK|VERSION"
    return bool(re.fullmatch(pattern, token)) and not os.path.exists(token)  # noqa: PTH110


class ExtendAction(argparse.Action):
    """A repeatable option with one or more values. Overrides after the values are set aside."""

    def __init__(self, option_strings: Sequence[str], dest: str, **options: Any) -> None:
        super().__init__(option_strings, dest, nargs="+", default=[], **options)

    def __call__(self, parser: Any, args: Any, tokens: Any, option: str | None = None) -> None:
        values = list(takewhile(lambda token: not is_config_key(token), tokens))
        setattr(args, self.dest, getattr(args, self.dest) + values)
        args.trailing_overrides = args.trailing_overrides + tokens[len(values) :]


def get_directory_name(path: str) -> str:
    resolved = Path(path).expanduser().resolve()
    return (resolved.parent if resolved.is_file() else resolved).name


def parse_named_paths(
    tokens: Sequence[str], get_default_name: Callable[[str], str] = get_directory_name
) -> dict[str, str]:
    """Parse NAME=PATH tokens. A bare path is named by `get_default_name`."""
    paths: dict[str, str] = {}
    for token in tokens:
        name, separator, path = token.partition("=")
        if not separator or os.path.exists(token):  # noqa: PTH110
            name, path = get_default_name(token), token
        if not name.strip() or not path or name in paths:
            raise UserError(f"Expected NAME=PATH with a unique, non-empty name, got {token}.")
        paths[name] = path
    return paths


def parse_pairs(tokens: Sequence[str], metavar: str) -> dict[str, str]:
    """Parse OLD=NEW tokens. OLD may itself start with an equals sign."""
    matches = [re.fullmatch(r"(.+?)=(.*\S.*)", token) for token in tokens]
    if None in matches:
        raise UserError(f"{tokens[matches.index(None)]!r} must have the form {metavar}.")
    return {match[1]: match[2] for match in matches if match}


def parse_fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, got {text}")
    return float(text)


def add_dataset_options(group: Any, data_help: str) -> None:
    group.add_argument("--data", action=ExtendAction, metavar="NAME=PATH", help=data_help)
    group.add_argument(
        "--rename",
        action=ExtendAction,
        metavar="OLD=NEW",
        help="rename classes; classes with the same new name are merged",
    )
    group.add_argument(
        "--void", type=int, metavar="ID", help="the id to ignore in label maps (default: 255)"
    )


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)


def parse_positive_float(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")


def add_runtime_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runtime",
        choices=("auto", "openvino", "onnxruntime", "pytorch"),
        default="auto",
        help="the library that runs the model (default: the fastest one that is installed)",
    )


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="config overrides")


def add_run_options(parser: argparse.ArgumentParser, config_required: bool) -> None:
    parser.add_argument(
        "--config-file",
        required=config_required,
        metavar="FILE",
        help="a YAML file, or the name of a shipped config such as sdgod_mini",
    )
    parser.add_argument("--output", metavar="DIR", help="short for OUTPUT_DIR DIR")
    add_overrides(parser)
    group = parser.add_argument_group("distributed runs (torchrun is also supported)")
    group.add_argument(
        "--num-gpus", type=parse_positive_int, default=1, metavar="N", help="GPUs per machine"
    )
    group.add_argument("--num-machines", type=parse_positive_int, default=1, metavar="N")
    group.add_argument(
        "--machine-rank", type=int, default=0, metavar="N", help="rank of this machine, from 0"
    )
    group.add_argument(
        "--dist-url", default="auto", metavar="tcp://HOST:PORT", help="URL of machine 0"
    )


def add_training_options(parser: argparse.ArgumentParser, config_required: bool = True) -> None:
    add_run_options(parser, config_required)
    parser.add_argument("--resume", action="store_true", help="continue from the last checkpoint")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace an unfinished run, or results from a different config or data",
    )


def collect_overrides(args: argparse.Namespace) -> list[str]:
    """Return the KEY VALUE overrides, after those that options stand for."""
    for option, key in KEYS_BY_OPTION.items():
        if is_option_set(args, option) and key in args.overrides[::2]:
            flag = format_option(option)
            raise UserError(f"{flag} sets {key}, which is also among the overrides. Pass only one.")
    options = filter(partial(is_option_set, args), ("output", "time_budget", "min_box_size"))
    pairs = ((KEYS_BY_OPTION[option], str(getattr(args, option))) for option in options)
    return [*chain(*pairs), *args.overrides]


def is_option_set(args: argparse.Namespace, name: str) -> bool:
    value = getattr(args, name, None)
    return value is not False and value not in (None, [], "")


def format_option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def launch_job(args: argparse.Namespace, job: Callable[[], object], device: str) -> None:
    from clipgap.engine.launch import Cluster, launch

    cluster = Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ and cluster != Cluster():
        raise UserError(
            "--num-gpus, --num-machines, --machine-rank and --dist-url have no effect under "
            "torchrun, which starts the processes."
        )
    if cluster.processes_per_machine * cluster.machine_count == 1 and cluster != Cluster():
        raise UserError(
            "--machine-rank and --dist-url have no effect on one process. Pass --num-machines too."
        )
    launch(partial(_run_with_plugins, args.plugin, job), cluster, device)


def _run_with_plugins(plugins: Sequence[str], job: Callable[[], object]) -> None:
    """Load the plug-ins, which a spawned process does not inherit, then run `job`."""
    from clipgap.api.plugins import load_plugins

    load_plugins(plugins)
    job()


def add_task_option(group: Any) -> None:
    group.add_argument(
        "--task",
        metavar="TASK",
        help="detection, segmentation, classification or a plug-in task, for ambiguous labels",
    )
