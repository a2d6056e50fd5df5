"""Scoring a detector with mAP@0.5."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from torch import nn

from clipgap.data.structures import BoxSample, Split
from clipgap.detection.compatibility import is_dense
from clipgap.detection.config import get_head_config
from clipgap.detection.error_analysis import analyze_detections, choose_threshold
from clipgap.detection.limits import get_candidate_limit
from clipgap.engine.evaluator import Columns, Evaluator, SampleOutput, SplitResult
from clipgap.engine.inference import load_test_samples, run_model
from clipgap.evaluation.average_precision import (
    AP_RULES,
    Detections,
    compute_average_precision,
    ignore_small_boxes,
    rank_detections,
)
from clipgap.evaluation.coco import STANDARD_MAX_DETECTIONS, compute_coco_metrics
from clipgap.evaluation.error_analysis import Report
from clipgap.evaluation.scores import Score, score_classes

logger = logging.getLogger(__name__)


def to_columns(output: Any) -> Columns:
    """Return "boxes" [D, 4], "scores" [D] and "classes" [D] of the model's output for one image."""
    instances = output["instances"].to("cpu")
    return {
        "boxes": instances.pred_boxes.tensor.numpy(),
        "scores": instances.scores.numpy(),
        "classes": instances.pred_classes.numpy(),
    }


class DetectionEvaluator(Evaluator):
    metric = "mAP@0.5"
    unit = "boxes"

    def run_inference(self, cfg: CfgNode, model: nn.Module, split: Split) -> Iterator[SampleOutput]:
        return run_model(cfg, model, load_test_samples(cfg, split), to_columns)

    def build_output_converter(self, cfg: CfgNode, split: Split) -> Callable[[Columns], Columns]:
        return dict

    def compute_score(self, cfg: CfgNode, split: Split, columns: Columns) -> Score:
        classes, detections = cfg.DATA.CLASSES, Detections(**columns)
        labeled_samples = [sample for sample in split.samples if isinstance(sample, BoxSample)]
        samples = ignore_small_boxes(labeled_samples, cfg.EVAL.MIN_BOX_SIZE)
        rankings = rank_detections(samples, detections, len(classes), cfg.EVAL.MIN_BOX_SIZE)
        gt_counts = {c: int(r.gt_counts.sum()) for c, r in zip(classes, rankings, strict=True)}

        def compute_class_scores(weights: np.ndarray) -> np.ndarray:
            rule = cfg.EVAL.AP_RULE
            return np.stack([compute_average_precision(r, weights, rule) for r in rankings])

        score = score_classes(
            compute_class_scores, gt_counts, len(samples), cfg.EVAL.RESAMPLES, split.name
        )
        score.details = rankings, samples
        if cfg.EVAL.COCO:  # COCO has its own size ranges.
            score.subsets = compute_coco_metrics(labeled_samples, detections, len(classes))
        return score

    def build_report(self, cfg: CfgNode, results: Sequence[SplitResult]) -> Report:
        for result in results:
            _warn_if_limited(cfg, result)
        return analyze_detections(results, cfg.DATA.CLASSES, cfg.EVAL.AP_RULE, cfg.EVAL.THRESHOLD)

    def tune_settings(self, cfg: CfgNode, results: Sequence[SplitResult]) -> dict[str, Any]:
        return {"EVAL.THRESHOLD": cfg.EVAL.THRESHOLD or choose_threshold(results, cfg.DATA.CLASSES)}

    def describe_protocol(self, cfg: CfgNode) -> str:
        heads, short_side = get_head_config(cfg), cfg.INPUT.MIN_SIZE_TEST
        size = f"Short side {short_side} px, long side at most {cfg.INPUT.MAX_SIZE_TEST}"
        if cfg.TILING.SCALE:
            size += f", with large images also in tiles of that size at scale {cfg.TILING.SCALE}"
        _, count = get_candidate_limit(cfg)
        candidates = f"{count} candidates" if is_dense(cfg) else f"{count} proposals"
        min_size = cfg.EVAL.MIN_BOX_SIZE
        sizes = f"at least {min_size} px in width and height" if min_size else "every size"
        protocol = (
            f"AP at IoU 0.5 by the {AP_RULES[cfg.EVAL.AP_RULE]}. Boxes of {sizes} count, except "
            f"those marked difficult. {size if short_side else 'Images at their original size'}; "
            f"{candidates}; scores above "
            f"{heads.SCORE_THRESH_TEST}; NMS at {heads.NMS_THRESH_TEST}; at most "
            f"{cfg.TEST.DETECTIONS_PER_IMAGE} detections per image."
        )
        if cfg.EVAL.COCO and cfg.TEST.DETECTIONS_PER_IMAGE != STANDARD_MAX_DETECTIONS:
            protocol += (
                f" COCO's maxDets is that limit if an image has over {STANDARD_MAX_DETECTIONS} "
                f"boxes, and otherwise {STANDARD_MAX_DETECTIONS}."
            )
        return protocol


def _warn_if_limited(cfg: CfgNode, result: SplitResult) -> None:
    box_count = np.sum([ranking.gt_counts for ranking in result.row.score.details[0]], axis=0).max()
    limits = [("TEST.DETECTIONS_PER_IMAGE", cfg.TEST.DETECTIONS_PER_IMAGE)]
    if not cfg.TILING.SCALE:  # Candidates and proposals are limited per tile.
        limits.append(get_candidate_limit(cfg))
    for key, limit in limits:
        if 0 <= limit < box_count:
            logger.warning(
                f"{key}={limit} limits the recall on {result.row.name}, which has an image with "
                f"{box_count} boxes."
            )
