"""The interface through which the engine scores a task's models."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from detectron2.config import CfgNode
from torch import nn

from clipgap.data.structures import Sample, Split
from clipgap.errors import UserError
from clipgap.evaluation.error_analysis import Report
from clipgap.evaluation.scores import Score
from clipgap.evaluation.table import DomainResult

# Predicted rows, as named arrays of equal length. For a split, "images" is each row's sample index.
Columns = dict[str, np.ndarray]
# One sample's rows, or None if its image is unreadable; and the errors that loading it raised.
SampleOutput = tuple[Columns | None, list[str]]


@dataclass
class SplitResult:
    """A row of the results table, with the samples and predictions that it was computed from."""

    row: DomainResult
    samples: Sequence[Sample]
    columns: Columns


class Evaluator(Protocol):
    """Scores a task's predictions. Subclass it to inherit the default methods."""

    metric: str  # Such as "mAP@0.5".
    unit: str  # What the labels are counted in, such as "boxes".

    @abstractmethod
    def run_inference(self, cfg: CfgNode, model: nn.Module, split: Split) -> Iterator[SampleOutput]:
        """Yield the output for each sample in order. `split` holds this process's shard."""

    @abstractmethod
    def compute_score(self, cfg: CfgNode, split: Split, columns: Columns) -> Score:
        """Score `columns` against the labels of `split`, with EVAL.RESAMPLES bootstrap samples."""

    def build_output_converter(self, cfg: CfgNode, split: Split) -> Callable[[Columns], Columns]:
        """Return the function that maps an exported file's outputs for an image to its rows."""
        raise UserError(f"The task {cfg.RUN.TASK} cannot evaluate exported files.")

    def build_report(self, cfg: CfgNode, results: Sequence[SplitResult]) -> Report:
        """Return the error analysis that the report shows below the table."""
        return Report()

    def tune_settings(self, cfg: CfgNode, results: Sequence[SplitResult]) -> dict[str, Any]:
        """Return dotted config values, chosen on validation `results`, for the model file."""
        return {}

    def describe_protocol(self, cfg: CfgNode) -> str:
        """Return the settings that a reader needs to compare the scores with published ones."""
        return f"The metric is {self.metric}."

    def compute_summaries(self, domains: Sequence[DomainResult]) -> dict[str, Score]:
        """Return named aggregates over domains, in addition to the unseen mean."""
        return {}

    def should_evaluate_after_training(self, cfg: CfgNode) -> bool:
        """Return True if `clipgap train` should print the results table for this config."""
        return False
