"""Scoring a classifier with top-1 accuracy."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image
from torch import nn
from torch.nn import functional as F

from clipgap.classification.config import build_square_mapper
from clipgap.classification.data.datasets import ClassSample, ClassSplit
from clipgap.classification.data.feature_cache import FeatureCache
from clipgap.classification.modeling.classifiers import FrozenClip
from clipgap.classification.modeling.prompted import PromptedClip
from clipgap.data.class_names import get_class_prompt_names
from clipgap.data.loader import LoadedSample
from clipgap.data.structures import Split
from clipgap.engine.evaluator import Columns, Evaluator, SampleOutput, SplitResult
from clipgap.engine.inference import load_test_samples, run_model
from clipgap.engine.task import get_task
from clipgap.errors import UserError, format_names
from clipgap.evaluation.accuracy import score_accuracy
from clipgap.evaluation.error_analysis import (
    GALLERY_IMAGE_SIZE,
    DomainAnalysis,
    Report,
    build_gallery,
)
from clipgap.evaluation.iou import count_confusion
from clipgap.evaluation.scores import Score, compute_harmonic_mean
from clipgap.evaluation.table import DomainResult
from clipgap.utils.drawing import create_thumbnail


class ClassificationEvaluator(Evaluator):
    metric = "top-1"
    unit = "images"

    def run_inference(self, cfg: CfgNode, model: nn.Module, split: Split) -> Iterator[SampleOutput]:
        assert isinstance(split, ClassSplit)
        if isinstance(model, FrozenClip):
            loaded = _load_features(cfg, model, split)
        else:
            loaded = load_test_samples(cfg, split)
        if isinstance(model, PromptedClip):
            model.set_classes(split.prompt_names)
        inputs = (LoadedSample(x and x | {"domain": split.domain}, errors) for x, errors in loaded)
        yield from run_model(cfg, model, inputs, _to_columns)
        if isinstance(model, PromptedClip):
            model.set_classes(get_class_prompt_names(cfg))

    def build_output_converter(self, cfg: CfgNode, split: Split) -> Callable[[Columns], Columns]:
        assert isinstance(split, ClassSplit)
        path, classes = cfg.MODEL.WEIGHTS, cfg.DATA.CLASSES
        if split.domain in cfg.CLASSIFIER.HELD_OUT:
            raise UserError(
                f"{path} averages all leave-one-out members, including those that were trained on "
                f"{split.domain}. Evaluate its model file."
            )
        if unknown := [name for name in split.classes if name not in classes]:
            raise UserError(
                f"The classes of {path} are fixed, and lack these of {split.name}: "
                f"{format_names(unknown)}. Evaluate its model file."
            )
        indices = [classes.index(name) for name in split.classes]

        def to_columns(outputs: Columns) -> Columns:
            probabilities = torch.from_numpy(outputs["probabilities"][indices])
            return _to_columns({"probabilities": F.normalize(probabilities, p=1, dim=0)})

        return to_columns

    def compute_score(self, cfg: CfgNode, split: Split, columns: Columns) -> Score:
        assert isinstance(split, ClassSplit)
        labels = np.array([s.label for s in split.samples if isinstance(s, ClassSample)])
        resamples = cfg.EVAL.RESAMPLES
        return score_accuracy(labels, columns["classes"], split.classes, resamples, split.name)

    def build_report(self, cfg: CfgNode, results: Sequence[SplitResult]) -> Report:
        legend = "The misclassified images with the highest confidence."
        return Report({result.row.name: _analyze_errors(result) for result in results}, legend)

    def compute_summaries(self, domains: Sequence[DomainResult]) -> dict[str, Score]:
        """Return the harmonic mean of each dataset's base and new classes."""
        scores = {domain.name: domain.score for domain in domains}
        prefixes = [n.removesuffix("base") for n in scores if n.rpartition(":")[2] == "base"]
        return {
            f"{p}harmonic mean": compute_harmonic_mean(scores[f"{p}base"], scores[f"{p}new"])
            for p in prefixes
            if f"{p}new" in scores
        }

    def describe_protocol(self, cfg: CfgNode) -> str:
        settings, size = cfg.CLASSIFIER, build_square_mapper(cfg, training=False).size
        is_per_dataset = settings.TEST_CLASSES == "own"
        classes = "each dataset's own" if is_per_dataset else f"the {len(cfg.DATA.CLASSES)}"
        region = "full image" if settings.FULL_IMAGE else "center crop"
        protocol = (
            f"Top-1 accuracy among {classes} classes, on the {region} at {size} px. "
            f"Datasets: {', '.join(cfg.DATASETS.TEST)}."
        )
        if cfg.DATA.SHOTS:
            protocol += f" The {cfg.DATA.SHOTS} shots of each class are excluded."
        if settings.LEAVE_ONE_OUT:
            protocol += " A held-out domain is scored by the model that was trained without it."
        return protocol

    def should_evaluate_after_training(self, cfg: CfgNode) -> bool:
        return cfg.CLASSIFIER.LEAVE_ONE_OUT


def _load_features(cfg: CfgNode, model: FrozenClip, split: Split) -> Iterator[LoadedSample]:
    cache = FeatureCache(cfg, model, get_task(cfg).build_test_mapper(cfg))
    return (
        LoadedSample(None, [row]) if isinstance(row, str) else LoadedSample({"features": row}, [])
        for row in cache.load_features(split.samples)
    )


def _to_columns(output: Any) -> Columns:
    scores, classes = output["probabilities"].cpu().topk(1)
    return {"classes": classes.numpy(), "scores": scores.numpy()}


def _analyze_errors(result: SplitResult) -> DomainAnalysis:
    samples = [sample for sample in result.samples if isinstance(sample, ClassSample)]
    names, labels = samples[0].classes, np.array([sample.label for sample in samples])
    predicted, scores = result.columns["classes"], result.columns["scores"]

    def draw_error(index: int) -> tuple[str, Image.Image]:
        actual, prediction = names[labels[index]], names[predicted[index]]
        image = create_thumbnail(Image.fromarray(samples[index].read()), GALLERY_IMAGE_SIZE)
        return f"{actual}, predicted as {prediction} ({scores[index]:.2f})", image

    gallery = build_gallery(samples, scores * (labels != predicted), draw_error)
    return DomainAnalysis(gallery, confusion=count_confusion(labels, predicted, len(names)))
