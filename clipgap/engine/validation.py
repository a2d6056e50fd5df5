"""Scoring a model during training, and selecting its best weights on source-domain data."""

import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext
from statistics import fmean
from typing import Any

import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import Tensor, nn

from clipgap.config.roles import KeyRole
from clipgap.config.schema import get_role_keys
from clipgap.data.structures import Split
from clipgap.engine.ema import EMAHook
from clipgap.engine.evaluator import SplitResult
from clipgap.engine.fingerprint import Fingerprint, select_settings
from clipgap.engine.inference import predict_split, score_predictions
from clipgap.engine.task import get_task
from clipgap.evaluation.table import DomainResult

logger = logging.getLogger(__name__)


def evaluate_split(
    cfg: CfgNode, model: nn.Module, split: Split, unseen: bool = False
) -> SplitResult:
    predictions = predict_split(cfg, model, split)
    score, samples = score_predictions(cfg, split, predictions), predictions.select_samples(split)
    row = DomainResult(split.name, unseen, len(samples), [], score)
    return SplitResult(row, samples, predictions.columns)


class ValidationHook(HookBase):
    """Logs the scores of `splits` every TEST.EVAL_PERIOD steps, and after the last step."""

    def __init__(
        self, cfg: CfgNode, splits: Sequence[Split], sources: set[str], ema: EMAHook | None = None
    ) -> None:
        """With `ema`, which must run before this hook, the averaged weights are scored.

        Only the splits of the domains in `sources` are used to tune settings.
        """
        self.cfg, self.splits, self.sources, self.ema = cfg.clone(), splits, sources, ema
        self.cfg.EVAL["RESAMPLES"] = 0
        self.tuned_settings: dict[str, Any] = {}  # For the weights that the run ends with.

    def after_step(self) -> None:
        trainer, model = self.trainer, self.trainer.model
        if not trainer.is_due(self.cfg.TEST.EVAL_PERIOD):
            return
        trainer.check_finite()
        if comm.get_world_size() > 1:  # Running statistics differ between processes.
            for buffer in model.buffers():
                dist.broadcast(buffer, src=0)
        with self.ema.swap_in() if self.ema else nullcontext():
            results = [self._evaluate_split(model.eval(), split) for split in self.splits]
            model.train()
            scores = [result.row.score.value for result in results]
            score = fmean([value for value in scores if not math.isnan(value)] or [math.nan])
            trainer.storage.put_scalar("validation", score, smoothing_hint=False)
            self._record(model, score, [result for result in results if not result.row.unseen])

    def _evaluate_split(self, model: nn.Module, split: Split) -> SplitResult:
        result = evaluate_split(self.cfg, model, split, unseen=split.domain not in self.sources)
        score = result.row.score
        step_count, metric = self.trainer.iter + 1, get_task(self.cfg).evaluator.metric
        logger.info(f"After {step_count} steps, {split.name} has {metric} {score.value:.1f}.")
        return result

    def _record(self, model: nn.Module, score: float, results: Sequence[SplitResult]) -> None:
        if results:
            self.tuned_settings = get_task(self.cfg).evaluator.tune_settings(self.cfg, results)

    def state_dict(self) -> dict[str, Any]:
        return {"settings": self.tuned_settings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tuned_settings = state["settings"]


class BestWeightsHook(ValidationHook):
    """Also loads the weights with the best mean score after the last step."""

    best_score = -math.inf
    best_weights: dict[str, Tensor] | None = None

    def compute_fingerprint(self) -> Fingerprint:
        """Return the settings and data that the selection depends on."""
        keys = get_role_keys(self.cfg, KeyRole.INFERENCE, KeyRole.EVALUATION)
        digests = " ".join(split.hash_labels() for split in self.splits)
        return select_settings(self.cfg, keys) | {"validation images": digests}

    def after_step(self) -> None:
        super().after_step()
        if self.trainer.iter + 1 == self.trainer.max_iter:
            self.trainer.model.load_state_dict(self.best_weights)
            logger.info(f"Keeping the weights that scored {self.best_score:.1f}.")

    def _record(self, model: nn.Module, score: float, results: Sequence[SplitResult]) -> None:
        if not score < self.best_score:
            super()._record(model, score, results)
            self.best_score = score
            self.best_weights = {k: v.to("cpu", copy=True) for k, v in model.state_dict().items()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"score": self.best_score, "weights": self.best_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.best_score, self.best_weights = state["score"], state["weights"]
