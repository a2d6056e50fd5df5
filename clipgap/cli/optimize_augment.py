"""Learn semantic augmentations from text: stage 1 of CLIP the Gap."""

import argparse

from clipgap.cli.options import add_training_options, collect_overrides
from clipgap.cli.train import run_training

add_arguments = add_training_options


def run(args: argparse.Namespace) -> None:
    from clipgap.api.workflows import load_config

    cfg = load_config(args.config_file, collect_overrides(args))
    run_training(args, cfg, until="augmentations")
