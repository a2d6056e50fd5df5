"""The table of a sweep: each variant's mean and standard deviation over its seeds."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from clipgap.evaluation.compare import UNSEEN_MEAN, load_run_results
from clipgap.evaluation.table_writers import Cell, Spread, Table
from clipgap.sweep.runs import Run

logger = logging.getLogger(__name__)


def summarize_runs(runs: Sequence[Run], score_name: str = "") -> Table:
    """Return one row per variant. Its change in `score_name` is paired by seed."""
    # By variant, column and seed.
    values: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    unseen_domain_sets = set()
    for run in runs:
        results = load_run_results(run.directory)
        if results.unseen_domains:
            unseen_domain_sets.add(frozenset(results.unseen_domains))
        for column, score in results.scores.items():
            values[run.variant.name][column][run.cfg.SEED] = score.value
    columns = list(dict.fromkeys(column for row in values.values() for column in row))
    columns.sort(key=UNSEEN_MEAN.__eq__)
    if len(unseen_domain_sets) > 1:
        logger.warning(f"The table omits the {UNSEEN_MEAN}, as the rows' unseen domains differ.")
        columns.remove(UNSEEN_MEAN)
    if score_name not in columns:
        if score_name:
            logger.warning(f"score is {score_name}, which is not one of {', '.join(columns)}.")
        score_name = columns[-1]
    rows: list[list[Cell]] = []
    for name, baseline in {run.variant.name: run.variant.baseline for run in runs}.items():
        baseline = baseline if baseline != name and baseline in values else ""
        scores, baseline_scores = (
            values[name][score_name],
            values[baseline][score_name] if baseline else {},
        )
        changes = [scores[seed] - x for seed, x in baseline_scores.items() if seed in scores]
        cells = (Spread.from_values(list(values[name][column].values())) for column in columns)
        seed_count = sum(run.variant.name == name for run in runs)
        rows.append([name, baseline, seed_count, *cells, Spread.from_values(changes)])
    headings = ["row", "baseline", "seeds", *columns, f"change in {score_name}"]
    return Table(headings, rows, num_text_columns=2)
