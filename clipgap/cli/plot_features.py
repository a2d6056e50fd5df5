"""Plot a 2-D projection of a model's features, colored by domain and by class."""

import argparse
from pathlib import Path

from clipgap.cli.options import (
    add_dataset_options,
    add_overrides,
    parse_named_paths,
    parse_pairs,
    parse_positive_int,
)
from clipgap.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", required=True, metavar="MODEL", help="a model file")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE.png")
    add_dataset_options(parser, "labeled datasets to plot, instead of the model's test sets")
    parser.add_argument(
        "--layer",
        default="",
        metavar="NAME",
        help="a backbone stage or output, such as res3, block6 or p3 (default: the last output)",
    )
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--style",
        action="store_true",
        help="plot each channel's mean and standard deviation, by default at the first stage",
    )
    group.add_argument(
        "--augmented",
        action="store_true",
        help="plot CLIP the Gap's augmented embeddings beside real ones",
    )
    parser.add_argument("--method", choices=("tsne", "pca"), default="tsne")
    parser.add_argument(
        "--limit",
        type=parse_positive_int,
        default=200,
        metavar="N",
        help="images per domain, evenly spaced (default: 200)",
    )
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from clipgap.analysis.augmentations import collect_augmented_features
    from clipgap.analysis.features import collect_features
    from clipgap.api.autoconfig import config_for_scoring
    from clipgap.api.workflows import load_config
    from clipgap.data.catalog import cache_scans
    from clipgap.engine.task import get_task
    from clipgap.evaluation.projection import MIN_POINTS, plot_points, project_features
    from clipgap.runtimes.files import reject_exported_file
    from clipgap.utils.console import log_to_directory
    from clipgap.utils.output_directory import check_outputs

    if args.output.suffix.lower() != ".png":
        raise UserError(f"--output is {args.output}, but must end in .png.")
    if args.augmented and args.layer:
        raise UserError("--layer has no effect with --augmented, which plots CLIP's embeddings.")
    check_outputs([args.output])
    reject_exported_file(Path(args.weights))
    overrides = ["DATA.VOID_ID", args.void] * (args.void is not None) + args.overrides
    cfg = config_for_scoring(
        load_config(overrides=overrides, weights=args.weights),
        parse_named_paths(args.data),
        rename=parse_pairs(args.rename, "OLD=NEW"),
    )
    with log_to_directory(None), cache_scans():
        splits = get_task(cfg).datasets.load_test_splits(cfg, None)
        if args.augmented:
            points = collect_augmented_features(cfg, splits, args.limit)
        else:
            points = collect_features(cfg, splits, args.limit, args.layer, args.style)
    vectors = np.array([point.vector for point in points])
    if (count := len(np.unique(vectors, axis=0))) < MIN_POINTS:
        raise UserError(
            f"A plot needs {MIN_POINTS} distinct points, but has {count}. Pass more --data."
        )
    labels = {"By domain": [point.domain for point in points]}
    if any(names := [point.class_name for point in points]):
        labels["Real or augmented" if args.augmented else "By class"] = names
    plot_points(project_features(vectors, args.method), labels, args.output)
    print(f"Plot of {len(points)} points: {args.output}")
