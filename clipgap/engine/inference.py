"""Running a model over a split, and storing its predictions."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import batched, groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import nn

from clipgap.data.loader import LoadedSample, load_samples
from clipgap.data.structures import Sample, Split
from clipgap.engine import serialization
from clipgap.engine.evaluator import Columns, SampleOutput
from clipgap.engine.exported import run_exported_model
from clipgap.engine.fingerprint import Fingerprint
from clipgap.engine.task import get_task
from clipgap.errors import UserError
from clipgap.evaluation.scores import Score
from clipgap.precision import autocast
from clipgap.runtimes.exported_model import ExportedModel
from clipgap.utils.console import Progress

KIND = "predictions"


@dataclass
class SplitPredictions:
    image_ids: list[str]  # Of the readable images. The "images" column indexes this list.
    columns: Columns
    skipped: list[str]

    def save(self, path: Path, fingerprint: Fingerprint) -> None:
        tensors = {name: torch.from_numpy(column) for name, column in self.columns.items()}
        serialization.save_tensors(
            path, KIND, tensors, fingerprint, image_ids=self.image_ids, skipped=self.skipped
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        columns = {name: x.numpy() for name, x in serialization.load_tensors(path, KIND).items()}
        image_ids = serialization.read_field(path, KIND, "image_ids")
        return cls(image_ids, columns, serialization.read_field(path, KIND, "skipped"))

    def select_samples(self, split: Split) -> list[Sample]:
        samples_by_id = {sample.image_id: sample for sample in split.samples}
        return [samples_by_id[image_id] for image_id in self.image_ids]


def run_in_batches(
    model: nn.Module, loaded: Iterable[LoadedSample], batch_size: int
) -> Iterator[tuple[Any, list[str]]]:
    """Yield each input's output, or None if it has no input, with its loading errors.

    Only images of equal shape are batched, as padding would make a result depend on other images.
    """
    for chunk in batched(loaded, batch_size, strict=False):
        inputs = (sample.inputs for sample in chunk if sample.inputs is not None)
        batches = groupby(inputs, lambda x: x["image"].shape if "image" in x else None)
        outputs = iter([output for _, batch in batches for output in model(list(batch))])
        yield from ((None if x is None else next(outputs), errors) for x, errors in chunk)


def load_test_samples(cfg: CfgNode, split: Split) -> Iterator[LoadedSample]:
    """Yield the model's input for each sample, from the task's test mapper."""
    mapper = get_task(cfg).build_test_mapper(cfg)
    return load_samples(split.samples, mapper, cfg.DATALOADER.NUM_WORKERS)


def run_model(
    cfg: CfgNode,
    model: nn.Module,
    loaded: Iterable[LoadedSample],
    to_columns: Callable[[Any], Columns],
) -> Iterator[SampleOutput]:
    """Implement `Evaluator.run_inference`, given the inputs and a conversion of one output."""
    batch_size = get_task(cfg).batch_sizes[cfg.MODEL.DEVICE]
    for output, errors in run_in_batches(model, loaded, batch_size):
        yield None if output is None else to_columns(output), errors


def predict_split(cfg: CfgNode, model: nn.Module | ExportedModel, split: Split) -> SplitPredictions:
    """Run a model in eval mode. Each process predicts a shard and receives the full result."""
    indices = range(comm.get_rank(), len(split.samples), comm.get_world_size())
    shard = replace(split, samples=[split.samples[index] for index in indices])
    outputs: dict[int, Columns] = {}
    skipped: list[str] = []
    with (
        Progress(f"Predicting {split.name}", len(indices)) as progress,
        torch.no_grad(),
        autocast(cfg.RUN.PRECISION, torch.device(cfg.MODEL.DEVICE)),
    ):
        if isinstance(model, ExportedModel):
            results = run_exported_model(cfg, model, shard)
        else:
            results = get_task(cfg).evaluator.run_inference(cfg, model, shard)
        for index, (output, errors) in zip(indices, results, strict=True):
            skipped += errors
            if output is not None:
                outputs[index] = output
            progress.advance()

    shards = comm.all_gather((outputs, skipped))
    outputs = {index: rows for rank_outputs, _ in shards for index, rows in rank_outputs.items()}
    skipped = sorted(error for _, errors in shards for error in errors)
    if not outputs:
        raise UserError(f"{split.name} has no readable image. The first error: {skipped[0]}.")
    order = sorted(outputs)
    names = list(outputs[order[0]])
    columns = {name: np.concatenate([outputs[index][name] for index in order]) for name in names}
    row_counts = [len(outputs[index][names[0]]) for index in order]
    columns["images"] = np.repeat(np.arange(len(order)), row_counts)
    return SplitPredictions([split.samples[index].image_id for index in order], columns, skipped)


def score_predictions(cfg: CfgNode, split: Split, predictions: SplitPredictions) -> Score:
    readable = replace(split, samples=predictions.select_samples(split))
    return get_task(cfg).evaluator.compute_score(cfg, readable, predictions.columns)
