"""Scoring a segmenter with mIoU."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image
from torch import nn

from clipgap.data.formats.label_maps import IGNORE_INDEX
from clipgap.data.formats.masks import MaskSample
from clipgap.data.structures import Sample, Split
from clipgap.engine.evaluator import Columns, Evaluator, SampleOutput, SplitResult
from clipgap.engine.inference import load_test_samples, run_model
from clipgap.evaluation.error_analysis import (
    GALLERY_IMAGE_SIZE,
    DomainAnalysis,
    Report,
    build_gallery,
)
from clipgap.evaluation.iou import compute_iou, compute_overlaps, count_confusion
from clipgap.evaluation.scores import Score, compute_nanmean, score_classes
from clipgap.utils.drawing import create_thumbnail
from clipgap.utils.strings import normalize_name
from proca_seg.config import get_inference_size
from proca_seg.data.datasets import SYNTHIA_13, SYNTHIA_16

ERROR_COLOR = (255, 60, 60)


class SegmentationEvaluator(Evaluator):
    metric = "mIoU"
    unit = "pixels"

    def run_inference(self, cfg: CfgNode, model: nn.Module, split: Split) -> Iterator[SampleOutput]:
        return run_model(cfg, model, load_test_samples(cfg, split), _encode_runs)

    def build_output_converter(self, cfg: CfgNode, split: Split) -> Callable[[Columns], Columns]:
        return lambda outputs: _encode_runs({"labels": torch.from_numpy(outputs["labels"])})

    def compute_score(self, cfg: CfgNode, split: Split, columns: Columns) -> Score:
        names, samples = cfg.DATA.CLASSES, split.samples
        confusion = np.zeros((len(names), len(names)), np.int64)
        overlaps = np.empty((len(samples), 3, len(names)), np.int64)

        def count_image(index: int) -> np.ndarray:
            return count_confusion(*_decode_maps(samples, columns, index), len(names))

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for index, image_confusion in enumerate(pool.map(count_image, range(len(samples)))):
                confusion += image_confusion
                overlaps[index] = compute_overlaps(image_confusion)
        gt_counts = dict(zip(names, overlaps[:, 1].sum(axis=0).tolist(), strict=True))
        score = score_classes(
            partial(compute_iou, overlaps), gt_counts, len(samples), cfg.EVAL.RESAMPLES, split.name
        )
        if set(map(normalize_name, names)) == SYNTHIA_16:
            ious = [x for name, x in score.per_class.items() if normalize_name(name) in SYNTHIA_13]
            score.subsets["mIoU-13"] = compute_nanmean(np.array(ious)).item()
        score.details = confusion, overlaps
        return score

    def build_report(self, cfg: CfgNode, results: Sequence[SplitResult]) -> Report:
        analyses = {result.row.name: _analyze_errors(cfg, result) for result in results}
        return Report(analyses, "Red: misclassified pixels.")

    def describe_protocol(self, cfg: CfgNode) -> str:
        size, settings, proca = get_inference_size(cfg), cfg.SEGMENTER, cfg.PROCA
        formats = {1: "a short side of {} px" if size[0] else "its original size", 2: "{}×{}"}
        protocol = (
            "IoU over all labeled pixels of a domain, at each image's original size. The network's "
            f"input is the image at {formats[len(size)].format(*size)}, times "
            f"{', '.join(f'{scale:g}' for scale in settings.TEST_SCALES)}"
            f"{', and mirrored' if settings.TEST_MIRROR else ''}."
        )
        if settings.TILE_SIZE:
            protocol += " Larger inputs than {}×{} run in tiles.".format(*settings.TILE_SIZE)
        is_adapted = proca.ADAPT.ENABLED and not proca.ADAPT.CONTROL
        if proca.TARGET and (is_adapted or proca.SELF_TRAIN.ENABLED):
            protocol += f" It trained on the images of {', '.join(proca.TARGET)}, without labels."
        return protocol


def _encode_runs(output: Any) -> Columns:
    """Run-length encode the predicted label map, in row-major order."""
    classes, lengths = output["labels"].flatten().unique_consecutive(return_counts=True)
    return {"classes": classes.cpu().numpy(), "lengths": lengths.int().cpu().numpy()}


def _decode_maps(
    samples: Sequence[Sample], columns: Columns, index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ground truth and the prediction of one sample, each [H, W]."""
    sample, runs = samples[index], slice(*columns["images"].searchsorted([index, index + 1]))
    assert isinstance(sample, MaskSample)
    labels = sample.read_labels()
    return labels, columns["classes"][runs].repeat(columns["lengths"][runs]).reshape(labels.shape)


def _analyze_errors(cfg: CfgNode, result: SplitResult) -> DomainAnalysis:
    confusion, overlaps = result.row.score.details
    error_counts = overlaps[:, 1] - overlaps[:, 0]  # [images, classes]
    error_rates = error_counts.sum(axis=1) / overlaps[:, 1].sum(axis=1).clip(min=1)

    def draw_errors(index: int) -> tuple[str, Image.Image]:
        labels, predicted = _decode_maps(result.samples, result.columns, index)
        pixels = result.samples[index].read()
        is_error = (labels != predicted) & (labels != IGNORE_INDEX)
        pixels[is_error] = (pixels[is_error] + np.array(ERROR_COLOR)) // 2
        worst_class = cfg.DATA.CLASSES[error_counts[index].argmax()]
        caption = f"{error_rates[index]:.0%} misclassified, mostly {worst_class}"
        return caption, create_thumbnail(Image.fromarray(pixels), GALLERY_IMAGE_SIZE)

    gallery = build_gallery(result.samples, error_rates, draw_errors)
    return DomainAnalysis(gallery, confusion=confusion)
