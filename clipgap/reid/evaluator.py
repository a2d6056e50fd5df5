"""The single-query protocol of Market-1501 (Zheng et al., ICCV 2015). Q: queries."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from torch import nn

from clipgap.data.structures import Split
from clipgap.engine.evaluator import Columns, Evaluator, SampleOutput
from clipgap.engine.inference import load_test_samples, run_model
from clipgap.errors import UserError
from clipgap.evaluation.scores import Score, resample_metric
from clipgap.reid.datasets import PersonSample

RANKS = (1, 5, 10)
QUERIES_PER_CHUNK = 256  # Bounds the size of the similarity matrix.


def rank_gallery(
    samples: Sequence[PersonSample], embeddings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the AP [Q] and the first match's rank [Q] of each query that has a match.

    `embeddings` [samples, E] have unit norm. A query ignores its identity in its own camera.
    """
    identities, cameras, is_query = np.array([x.serialize_labels() for x in samples]).T
    gallery = np.flatnonzero(is_query == 0)
    gallery_embeddings, results = embeddings[gallery], []
    for queries in batched(np.flatnonzero(is_query), QUERIES_PER_CHUNK, strict=False):
        distances = -embeddings[list(queries)] @ gallery_embeddings.T
        for query, order in zip(queries, gallery[distances.argsort(stable=True)], strict=True):
            is_match = identities[order] == identities[query]
            is_match = is_match[~is_match | (cameras[order] != cameras[query])]
            if len(ranks := 1 + np.flatnonzero(is_match)):
                results.append((np.mean(np.arange(1, len(ranks) + 1) / ranks), ranks[0]))
    precisions, first_ranks = np.reshape(results, (-1, 2)).T
    return precisions, first_ranks


class ReidEvaluator(Evaluator):
    metric = "mAP"
    unit = "queries"

    def run_inference(self, cfg: CfgNode, model: nn.Module, split: Split) -> Iterator[SampleOutput]:
        return run_model(cfg, model, load_test_samples(cfg, split), _to_columns)

    def compute_score(self, cfg: CfgNode, split: Split, columns: Columns) -> Score:
        samples = [sample for sample in split.samples if isinstance(sample, PersonSample)]
        precisions, first_ranks = rank_gallery(samples, columns["embeddings"])
        if not (count := len(precisions)):
            raise UserError(f"No query of {split.name} has a gallery image from another camera.")
        resampled = resample_metric(
            lambda weights: 100 * precisions @ weights / count,
            count,
            cfg.EVAL.RESAMPLES,
            split.name,
        )
        subsets = {f"rank-{k}": 100 * np.mean(first_ranks <= k).item() for k in RANKS}
        return Score(100 * precisions.mean().item(), resampled, {}, {}, subsets)

    def describe_protocol(self, cfg: CfgNode) -> str:
        return (
            "Single-query retrieval by cosine distance, without re-ranking, at {}×{} px. Gallery "
            "images of a query's identity from its own camera are ignored, as are junk images. "
            "Only the queries are resampled."
        ).format(*cfg.REID.INPUT_SIZE)

    def should_evaluate_after_training(self, cfg: CfgNode) -> bool:
        return True


def _to_columns(output: Any) -> Columns:
    return {"embeddings": output["embedding"][None].cpu().numpy()}
