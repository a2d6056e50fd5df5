"""Comparison of several evaluation runs, with paired bootstrap confidence intervals."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from clipgap.errors import UserError
from clipgap.evaluation.report import RESAMPLES_FILE, RESULTS_FILE, write_html
from clipgap.evaluation.scores import Score, average_scores, compute_interval, subtract_scores
from clipgap.evaluation.table_writers import Cell, Spread, Table

UNSEEN_MEAN = "unseen mean"
CAPTION = (
    "Each change is relative to the first run. Its confidence interval is paired: both runs are "
    "evaluated on the same bootstrap resamples of the same images. It is omitted if the images "
    "differ. The intervals cover the variation across training seeds only for a group of seeds."
)


@dataclass
class RunResults:
    metric: str
    protocol: str
    scores: dict[str, Score]
    pairing_keys: dict[str, object]  # Per domain. Runs with equal keys have paired resamples.
    unseen_domains: list[str] = field(default_factory=list)
    seed_scores: dict[str, list[float]] = field(default_factory=dict)  # For a group of seeds.


def load_run_results(path: Path) -> RunResults:
    """Load the results in an evaluation output directory, given it or any file in it."""
    directory = path.parent if path.is_file() else path
    try:
        results, resamples = (
            json.loads((directory / name).read_bytes()) for name in (RESULTS_FILE, RESAMPLES_FILE)
        )
        if results["model"] != resamples["model"]:
            raise ValueError(f"{RESAMPLES_FILE} and {RESULTS_FILE} are from different models")
        run = RunResults(results["metric"], results["protocol"], {}, {})
        for name, row in results["domains"].items():
            resampled = np.array(resamples["domains"][name]["scores"], float)
            value = math.nan if row["score"] is None else float(row["score"])
            run.scores[name] = Score(value, np.where(resampled < 0, np.nan, resampled), {}, {})
            run.pairing_keys[name] = resamples["domains"][name]["images"], len(resampled)
            run.unseen_domains += [name] * row["unseen"]
        summaries = {name: row["score"] for name, row in results.get("summaries", {}).items()}
        for name, value in (summaries | {"stress mean": results.get("stress_mean")}).items():
            if value is not None:  # Their resamples are not stored.
                run.scores[name] = Score(float(value), np.empty(0), {}, {})
                run.pairing_keys[name] = dict(run.pairing_keys)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{directory} has no results to compare ({error}). "
            f"Run `clipgap eval` with --output {directory}."
        ) from error
    if unseen_domains := run.unseen_domains:
        run.scores[UNSEEN_MEAN] = average_scores([run.scores[name] for name in unseen_domains])
        run.pairing_keys[UNSEEN_MEAN] = {name: run.pairing_keys[name] for name in unseen_domains}
    return run


def load_group_results(paths: Sequence[Path], rng: np.random.Generator) -> RunResults:
    """Load one run, or the mean of several seeds. A row of a sweep stands for its seeds.

    Each resample of the mean also gets a draw from Student's t distribution of the seeds' mean.
    """
    directories = [directory for path in paths for directory in _list_seed_directories(path)]
    group, *others = runs = list(map(load_run_results, directories))
    for directory, run in zip(directories, runs, strict=True):
        if (run.metric, run.scores.keys()) != (group.metric, group.scores.keys()):
            raise UserError(
                f"{directory} and {directories[0]} are in one group, but differ in their metric "
                "or test sets. Compare them as separate runs."
            )
    for name in group.scores if others else ():
        group.seed_scores[name] = values = [run.scores[name].value for run in runs]
        pairing_keys = [run.pairing_keys[name] for run in runs]
        if any(key != pairing_keys[0] for key in pairing_keys):  # Such as each seed's own shots.
            group.scores[name] = Score(Spread.from_values(values).mean, np.empty(0), {}, {})
            group.pairing_keys[name] = pairing_keys
            continue
        group.scores[name] = mean = average_scores([run.scores[name] for run in runs])
        standard_error = Spread.from_values(values).deviation / len(runs) ** 0.5
        mean.resampled += standard_error * rng.standard_t(len(others), len(mean.resampled))
    return group


def _list_seed_directories(path: Path) -> list[Path]:
    return [path] if (path / RESULTS_FILE).exists() else sorted(path.glob("seed_*/")) or [path]


def compare_runs(run_directories: Mapping[str, Sequence[Path]], output_directory: Path) -> Table:
    """Write comparison.html, .csv, .md and .tex, and return the comparison table.

    `run_directories` has the evaluation output directories of each run's seeds. The first run is
    the baseline.
    """
    rng = np.random.default_rng(0)
    runs = {name: load_group_results(paths, rng) for name, paths in run_directories.items()}
    has_groups = any(run.seed_scores for run in runs.values())
    baseline, *_ = runs.values()
    if len({run.metric for run in runs.values()}) > 1:
        metrics = ", ".join(f"{name} has {run.metric}" for name, run in runs.items())
        raise UserError(f"Cannot compare runs of different tasks: {metrics}.")
    domains = sorted(
        dict.fromkeys(domain for run in runs.values() for domain in run.scores),
        key=UNSEEN_MEAN.__eq__,
    )
    rows: list[list[Cell]] = []
    for domain in domains:
        for name, run in runs.items():
            if (score := run.scores.get(domain)) is None:
                continue
            change = Score(math.nan, np.empty(0), {}, {})
            if run is not baseline and domain in baseline.scores:
                if run.pairing_keys[domain] == baseline.pairing_keys[domain]:
                    change = subtract_scores(score, baseline.scores[domain])
                elif domain != UNSEEN_MEAN:  # Means over different domains are not comparable.
                    change.value = score.value - baseline.scores[domain].value
            values = (
                value
                for estimate in (score, change)
                for value in (estimate.value, *(compute_interval(estimate) or [math.nan] * 2))
            )
            seed_scores = run.seed_scores.get(domain, [score.value])
            seed_cells = [len(seed_scores), Spread.from_values(seed_scores).deviation]
            rows.append([domain, name, *values, *seed_cells * has_groups])
    headings = ["domain", "run", baseline.metric, "95% low", "95% high"]
    headings += ["change", "change low", "change high", *["seeds", "seed std"] * has_groups]
    table = Table(headings, rows, num_text_columns=2)
    table.write(output_directory / "comparison")
    html_path = output_directory / "comparison.html"
    write_html(html_path, "comparison.html", table=table, runs=runs, caption=CAPTION)
    return table
