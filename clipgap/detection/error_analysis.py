"""Detection error analysis: AP by size, precision-recall curves, threshold and worst images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from clipgap.data.structures import BoxSample
from clipgap.detection.failure_crops import choose_window, draw_window
from clipgap.engine.evaluator import SplitResult
from clipgap.evaluation.average_precision import Ranking, compute_average_precision
from clipgap.evaluation.error_analysis import (
    DomainAnalysis,
    Report,
    Threshold,
    build_gallery,
)
from clipgap.evaluation.scores import compute_nanmean

# COCO's box area ranges, in pixels of the original image.
AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
SCORE_THRESHOLDS = np.arange(1, 100) / 100
PRIOR_BOX_COUNT = 20  # With this many boxes, a class's threshold is halfway to the common one.
RECALL_LEVELS = np.linspace(0, 1, 101)
TRUE_POSITIVE_COLOR = (60, 200, 110)
FALSE_NEGATIVE_COLOR = (255, 90, 90)
FALSE_POSITIVE_COLOR = (255, 200, 40)
LEGEND = (
    "Green: true positives. Red: false negatives. Amber: false positives. "
    "All at the suggested threshold. Each view is enlarged around the densest errors of its image, "
    "and omits the class names that would cover a small box."
)


class _DomainAnalyzer:
    """Error analysis of one domain. G: ground-truth boxes in all images. D: detections."""

    def __init__(self, result: SplitResult, classes: Sequence[str]) -> None:
        self.rankings: list[Ranking] = result.row.score.details[0]
        self.samples: list[BoxSample] = result.row.score.details[1]  # As they were scored.
        self.detections, self.classes = result.columns, classes
        self.ground_truth = {
            key: np.concatenate([getattr(sample, key) for sample in self.samples])
            for key in ("boxes", "classes", "difficult")
        }
        box_counts = [len(sample.boxes) for sample in self.samples]
        self.ground_truth["images"] = np.arange(len(self.samples)).repeat(box_counts)
        scores = self.detections["scores"]
        self.is_false_positive = np.zeros(len(scores), bool)  # [D]
        # [G]: the score of the detection that matches each ground-truth box.
        self.matched_scores = np.full(len(self.ground_truth["boxes"]), -np.inf)
        for ranking in self.rankings:
            is_true_positive = ranking.is_true_positive
            self.is_false_positive[ranking.order[~is_true_positive]] = True
            gt_indices = ranking.matched_gt_indices[is_true_positive]
            self.matched_scores[gt_indices] = scores[ranking.order[is_true_positive]]

    def count_outcomes(self, thresholds: np.ndarray, class_index: int | None = None) -> np.ndarray:
        """Return true positives, false negatives and false positives [3, T] at each threshold."""
        is_counted, is_false_positive = ~self.ground_truth["difficult"], self.is_false_positive
        if class_index is not None:
            is_counted &= self.ground_truth["classes"] == class_index
            is_false_positive = is_false_positive & (self.detections["classes"] == class_index)
        gt_scores = self.matched_scores[is_counted]
        false_positive_scores = self.detections["scores"][is_false_positive]
        true_positives, false_positives = (
            len(scores) - np.sort(scores).searchsorted(thresholds, "right")
            for scores in (gt_scores, false_positive_scores)
        )
        return np.stack([true_positives, len(gt_scores) - true_positives, false_positives])

    def compute_map_by_size(self, rule: str) -> dict[str, float]:
        """Return the mAP of each area range. A matched detection uses its ground truth's area."""
        ground_truth = self.ground_truth
        detection_areas = _compute_areas(self.detections["boxes"])
        gt_areas = _compute_areas(ground_truth["boxes"])
        image_weights = np.ones((len(self.samples), 1), np.int64)
        scores = {}
        for name, (min_area, max_area) in AREA_RANGES.items():
            is_counted = (min_area <= gt_areas) & (gt_areas < max_area) & ~ground_truth["difficult"]
            class_aps = []
            for class_index, ranking in enumerate(self.rankings):
                areas = detection_areas[ranking.order]
                is_matched = ranking.matched_gt_indices >= 0
                areas[is_matched] = gt_areas[ranking.matched_gt_indices[is_matched]]
                in_range = (min_area <= areas) & (areas < max_area)
                is_class = ground_truth["classes"] == class_index
                gt_images = ground_truth["images"][is_counted & is_class]
                filtered_ranking = ranking._replace(
                    images=ranking.images[in_range],
                    is_true_positive=ranking.is_true_positive[in_range],
                    gt_counts=np.bincount(gt_images, minlength=len(self.samples)),
                )
                class_aps.append(compute_average_precision(filtered_ranking, image_weights, rule))
            scores[name] = compute_nanmean(np.stack(class_aps)).item()
        return scores

    def compute_precision_curves(self) -> dict[str, np.ndarray]:
        """Return the interpolated precision at RECALL_LEVELS for each class with ground truth."""
        curves = {}
        for name, ranking in zip(self.classes, self.rankings, strict=True):
            if gt_count := ranking.gt_counts.sum():
                true_positives = ranking.is_true_positive.cumsum()
                precision = np.r_[true_positives / np.arange(1, len(true_positives) + 1), 0]
                envelope = np.maximum.accumulate(precision[::-1])[::-1]
                curves[name] = envelope[(true_positives / gt_count).searchsorted(RECALL_LEVELS)]
        return curves

    def build_analysis(self, threshold: float, rule: str) -> DomainAnalysis:
        ground_truth, detections = self.ground_truth, self.detections
        is_true_positive = self.matched_scores > threshold
        is_false_negative = (self.matched_scores <= threshold) & ~ground_truth["difficult"]
        is_false_positive = self.is_false_positive & (detections["scores"] > threshold)
        false_negatives, false_positives = (
            np.bincount(columns["images"][mask], minlength=len(self.samples))
            for columns, mask in (
                (ground_truth, is_false_negative),
                (detections, is_false_positive),
            )
        )
        layers = (
            (ground_truth, is_true_positive, TRUE_POSITIVE_COLOR),
            (detections, is_false_positive, FALSE_POSITIVE_COLOR),
            (ground_truth, is_false_negative, FALSE_NEGATIVE_COLOR),
        )

        def render_sample(index: int) -> tuple[str, Image.Image]:
            annotations = []
            for columns, mask, color in layers:
                for row in np.flatnonzero(mask & (columns["images"] == index)):
                    is_error = color != TRUE_POSITIVE_COLOR
                    label = self.classes[columns["classes"][row]] if is_error else ""
                    annotations.append((columns["boxes"][row], label, color))
            image = Image.fromarray(self.samples[index].read())
            window = choose_window(image.size, np.array([box for box, x, _ in annotations if x]))
            caption = (
                f"false negatives: {false_negatives[index]}, false positives: "
                f"{false_positives[index]}. Showing x {window[0]} to {window[2]}, "
                f"y {window[1]} to {window[3]}"
            )
            return caption, draw_window(image, window, annotations)

        failures = build_gallery(self.samples, false_negatives + false_positives, render_sample)
        return DomainAnalysis(
            failures, self.compute_map_by_size(rule), self.compute_precision_curves()
        )


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).astype(np.float64).prod(axis=1)


def choose_threshold(results: Sequence[SplitResult], classes: Sequence[str]) -> float:
    """Return the score threshold that maximizes F1, or 0 if no detection is correct."""
    counts = [_DomainAnalyzer(r, classes).count_outcomes(SCORE_THRESHOLDS) for r in results]
    return _maximize_f1(np.sum(counts, axis=0))


def choose_class_thresholds(results: Sequence[SplitResult], classes: Sequence[str]) -> np.ndarray:
    """Return each class's `choose_threshold` [C], shrunk toward the common one if it is rare."""
    analyzers = [_DomainAnalyzer(result, classes) for result in results]
    counts = np.sum(
        [[x.count_outcomes(SCORE_THRESHOLDS, i) for i in range(len(classes))] for x in analyzers], 0
    )
    thresholds, common_threshold = np.array([*map(_maximize_f1, counts)]), _maximize_f1(sum(counts))
    box_counts = counts[:, :2, 0].sum(axis=1) * (thresholds > 0)
    weights = box_counts / (box_counts + PRIOR_BOX_COUNT)
    return weights * thresholds + (1 - weights) * common_threshold


def _maximize_f1(counts: Any) -> float:
    """Select from SCORE_THRESHOLDS, given the result of `count_outcomes` for them."""
    true_positives, false_negatives, false_positives = counts
    f1 = 2 * true_positives / np.maximum(2 * true_positives + false_negatives + false_positives, 1)
    best_thresholds = SCORE_THRESHOLDS[f1 == f1.max()]
    # The middle of a tie is the furthest from the scores of both correct and wrong detections.
    return best_thresholds[len(best_thresholds) // 2].item() if f1.any() else 0.0


def analyze_detections(
    results: Sequence[SplitResult], classes: Sequence[str], rule: str, threshold: float = 0.0
) -> Report:
    """Build the report. If `threshold` is 0, choose it on the source domains, or else on all."""
    tuning_results = [] if threshold else [r for r in results if not r.row.unseen] or results
    threshold = threshold or choose_threshold(tuning_results, classes) or SCORE_THRESHOLDS[0].item()
    analyzers = {result.row.name: _DomainAnalyzer(result, classes) for result in results}
    counts = {
        name: analyzer.count_outcomes(np.array([threshold])).ravel().tolist()
        for name, analyzer in analyzers.items()
    }
    analyses = {
        name: analyzer.build_analysis(threshold, rule) for name, analyzer in analyzers.items()
    }
    tuning_names = [result.row.name for result in tuning_results]
    return Report(analyses, LEGEND, Threshold(threshold, tuning_names, counts))
