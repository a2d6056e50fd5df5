"""Evaluation results and their conversion to tables and JSON."""

import math
import textwrap
from dataclasses import dataclass, field
from typing import Any

from clipgap.evaluation.error_analysis import Report
from clipgap.evaluation.scores import Score, average_scores, compute_interval
from clipgap.evaluation.table_writers import MISSING_VALUE, Cell, Table, format_cell
from clipgap.utils.console import create_table, print_table

MAX_CLASS_COLUMNS = 30


@dataclass
class DomainResult:
    name: str
    unseen: bool
    images: int
    skipped: list[str]
    score: Score
    pairing_key: str = ""  # Results with equal keys use the same bootstrap resamples.
    excluded: list[str] = field(default_factory=list)  # Ids of training images, not scored.
    training_images: int = 0  # How many of the scored images were used in training.
    adapted: bool = False  # The model trained on unlabeled images of this set or its domain.

    @property
    def title(self) -> str:
        if self.training_images:
            return f"{self.name} ({self.training_images} training images)"
        if self.adapted:
            return f"{self.name} (adapted{'' if self.unseen else ' to its images'})"
        return self.name if self.unseen else f"{self.name} (source)"


@dataclass
class Results:
    metric: str  # For example, "mAP@0.5".
    unit: str  # The unit of the label counts, for example "boxes".
    protocol: str
    domains: list[DomainResult]
    summaries: dict[str, Score] = field(default_factory=dict)  # Multi-domain aggregates, by name.
    simulated: list[DomainResult] = field(default_factory=list)  # Stress test results.
    report: Report = field(default_factory=Report)

    @property
    def unseen_mean(self) -> Score | None:
        scores = [domain.score for domain in self.domains if domain.unseen]
        return average_scores(scores) if scores else None

    @property
    def stress_mean(self) -> Score | None:
        return average_scores([row.score for row in self.simulated]) if self.simulated else None

    def to_json(self) -> dict[str, Any]:
        mean, stress = self.unseen_mean, self.stress_mean
        return {
            "metric": self.metric,
            "domains": {domain.name: self._serialize_domain(domain) for domain in self.domains},
            "unseen_mean": mean and _to_optional(mean.value),
            "unseen_interval": mean and compute_interval(mean),
            "simulated": {row.name: self._serialize_domain(row) for row in self.simulated},
            "stress_mean": stress and _to_optional(stress.value),
            "stress_interval": stress and compute_interval(stress),
            "summaries": {
                name: {"score": _to_optional(score.value), "interval": compute_interval(score)}
                for name, score in self.summaries.items()
            },
            "threshold": self._serialize_threshold(),
            "protocol": self.protocol,
        }

    def _serialize_threshold(self) -> dict[str, Any] | None:
        if (threshold := self.report.threshold) is None:
            return None
        keys = ("found", "misses", "false_alarms")
        counts = {name: dict(zip(keys, row, strict=True)) for name, row in threshold.counts.items()}
        return {"suggested": threshold.value, "chosen_on": threshold.chosen_on, "domains": counts}

    def _serialize_domain(self, domain: DomainResult) -> dict[str, Any]:
        score, analysis = domain.score, self.report.domains.get(domain.name)
        sizes = (
            {name: _to_optional(value) for name, value in analysis.sizes.items()}
            if analysis
            else {}
        )
        return {
            "score": _to_optional(score.value),
            "interval": compute_interval(score),
            **{name: _to_optional(value) for name, value in score.subsets.items()},
            **({"sizes": sizes} if sizes else {}),
            "unseen": domain.unseen,
            "adapted": domain.adapted,
            "images": domain.images,
            "training_images": domain.training_images,
            "excluded": domain.excluded,
            "skipped": domain.skipped,
            "classes": {
                name: {"score": _to_optional(value), self.unit: score.labels[name]}
                for name, value in score.per_class.items()
            },
        }

    def _get_titled_rows(self) -> list[tuple[DomainResult, str]]:
        """Return each domain result with its row title."""
        rows = [(row, row.title) for row in self.domains]
        return rows + [(row, f"{row.name} (simulated)") for row in self.simulated]

    def _compute_aggregates(self) -> dict[str, Score]:
        means = {"unseen mean": self.unseen_mean, "stress mean (synthetic)": self.stress_mean}
        return {name: score for name, score in (self.summaries | means).items() if score}

    def to_table(self) -> Table:
        """Return the results as a table with one column per class."""
        classes = list(dict.fromkeys(name for row in self.domains for name in row.score.per_class))
        subsets = list(self.domains[0].score.subsets)

        def build_row(name: str, num_images: Cell, score: Score) -> list[Cell]:
            values = [score.subsets.get(key, math.nan) for key in subsets]
            values += [score.per_class.get(key, math.nan) for key in classes]
            return [
                name,
                num_images,
                score.value,
                *(compute_interval(score) or [math.nan] * 2),
                *values,
            ]

        rows = [build_row(name, row.images, row.score) for row, name in self._get_titled_rows()]
        rows += [
            build_row(name, math.nan, score) for name, score in self._compute_aggregates().items()
        ]
        headings = ["domain", "images", self.metric, "95% low", "95% high", *subsets, *classes]
        return Table(headings, rows)

    def print(self) -> None:
        """Print the results table and the evaluation protocol."""
        first_score = self.domains[0].score
        classes = list(first_score.per_class)
        same_classes = all(list(domain.score.per_class) == classes for domain in self.domains)
        classes = classes if same_classes and len(classes) <= MAX_CLASS_COLUMNS else []
        headings = (self.metric, "95% interval", *first_score.subsets, *classes)
        table = create_table("domain", "images", *headings)
        for domain, title in self._get_titled_rows():
            score = domain.score
            table.add_row(
                title,
                str(domain.images),
                *_format_with_interval(score),
                *map(format_cell, score.subsets.values()),
                *(format_cell(score.per_class[name]) for name in classes),
            )
            if not classes and not domain.skipped:
                continue
            table.add_row(
                f"  {self.unit}",
                f"{len(domain.skipped)} skipped" if domain.skipped else "",
                str(sum(score.labels.values())),
                *[""] * (1 + len(score.subsets)),
                *(str(score.labels[name]) for name in classes),
                style="dim",
            )
        table.add_section()
        for name, summary in self._compute_aggregates().items():
            table.add_row(name, "", *_format_with_interval(summary), style="bold")
        footnote = (
            f"Classes with no {self.unit} ({MISSING_VALUE}) are excluded from the score."
            if classes
            else "Per-class scores are in results.json."
        )
        print_table(table, textwrap.fill(f"{self.protocol} {footnote}", 100))


def _to_optional(value: float) -> float | None:
    return None if math.isnan(value) else value


def _format_with_interval(score: Score) -> tuple[str, str]:
    interval = compute_interval(score)
    return format_cell(score.value), "{:.1f} to {:.1f}".format(*interval) if interval else ""
