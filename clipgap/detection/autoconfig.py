"""Automatic detector configuration for custom datasets with box labels."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from detectron2.config import CfgNode
from PIL import Image

from clipgap.data.class_names import ClassMatcher, ClassNames
from clipgap.data.formats.discovery import raise_first_error
from clipgap.data.formats.file_index import DatasetIndex, ImageRecord
from clipgap.data.structures import BoxSample
from clipgap.detection.compatibility import is_dense, uses_semantic_augmentation
from clipgap.detection.data.backgrounds import is_background
from clipgap.detection.data.custom import build_box_samples, list_class_names, read_annotations
from clipgap.detection.fine_tuning import add_new_offsets, add_new_prompts
from clipgap.detection.input_sizes import (
    compute_box_sizes,
    scale_input_sizes,
    set_anchor_sizes,
    set_input_sizes,
    set_tiling,
)
from clipgap.detection.limits import raise_test_limits, raise_training_limits
from clipgap.detection.prediction import draw_boxes, get_class_colors
from clipgap.detection.schedules import apply_schedule
from clipgap.engine.autoconfig import AutoConfig, AutoConfigOptions, LabelStatistics
from clipgap.errors import UserError, format_names
from clipgap.runtimes.files import is_exported_file

logger = logging.getLogger(__name__)
# Multiplies sqrt(image count): 7,700 iterations for the 1,500 that the base config was tuned on.
ITER_SCALE = 200
MAX_BACKGROUND_FRACTION = 0.25  # Of the training samples. Most crops must still show an object.


class DetectionAutoConfig(AutoConfig):
    base_config = "robust_mini"
    model_configs: ClassVar = {
        **{size: f"detector_{size}" for size in ("nano", "small", "base")},
        "two-stage": "robust_mini",
    }
    self_trains = True
    default_teachers: ClassVar = {"nano": "two-stage"}

    def update_config(self, cfg: CfgNode, options: AutoConfigOptions) -> None:
        options.require_unset("it applies only to segmentation", "void")
        labels = []
        for dataset in options.datasets:
            read_annotations(dataset, dataset.records)
            raise_first_error(dataset)
            labels += list_class_names(dataset, dataset.records)
        cfg.DATA.CLASSES = options.choose_classes(cfg, labels)
        matcher = ClassMatcher(cfg.DATA.CLASSES, ClassNames(cfg))
        if not (matcher.match(labels) >= 0).any():
            raise UserError(
                f"{options.datasets[0].directory} has no box to train on. "
                f"Dataset classes: {format_names(labels) or 'none'}. "
                f"Model classes: {format_names(cfg.DATA.CLASSES) or 'none'}."
            )
        _set_prompts(cfg, options)
        cfg.EVAL.THRESHOLD = 0.0  # That of MODEL.WEIGHTS does not suit the new weights.
        add_new_offsets(cfg)
        if options.auto_scale:
            iter_scale = apply_schedule(cfg) if is_dense(cfg) else ITER_SCALE
            cfg.SOLVER.MAX_ITER = options.compute_max_iter(cfg, iter_scale)
            cfg.SOLVER.BASE_LR = options.compute_base_lr(cfg)
            cfg.SOLVER.WARMUP_ITERS = min(cfg.SOLVER.WARMUP_ITERS, cfg.SOLVER.MAX_ITER // 5)
            # The benchmarks' 11-point interpolation is unstable on small datasets.
            cfg.EVAL.AP_RULE = "area"
        samples = []
        for dataset in options.datasets:
            training_records = [record for record in dataset.records if record.split == "train"]
            samples += build_box_samples(dataset, training_records or dataset.records, matcher)
            self.update_test_config(cfg, dataset, dataset.records)
        _set_sizes_and_sampling(cfg, options, samples)

    def update_test_config(
        self, cfg: CfgNode, dataset: DatasetIndex, records: Sequence[ImageRecord]
    ) -> None:
        if is_exported_file(Path(cfg.MODEL.WEIGHTS)):  # Its limits are fixed.
            return
        read_annotations(dataset, records)
        annotations = (record.annotation for record in records if record.annotation)
        raise_test_limits(cfg, max((len(x.names) for x in annotations), default=0))

    def compute_statistics(self, dataset: DatasetIndex) -> LabelStatistics:
        read_annotations(dataset, dataset.records)
        classes = ClassNames().deduplicate(
            [*list_class_names(dataset, dataset.records), *dataset.classes.values()]
        )
        samples_by_path = {
            sample.path: sample
            for sample in build_box_samples(dataset, dataset.records, ClassMatcher(classes))
        }
        samples = samples_by_path.values()
        label_counts = Counter(dict.fromkeys(classes, 0))
        label_counts.update(classes[i] for sample in samples for i in sample.classes)
        image_counts = Counter(classes[i] for sample in samples for i in set(sample.classes))
        colors = get_class_colors(classes)

        def draw_labels(record: ImageRecord) -> Image.Image | None:
            if (sample := samples_by_path.get(record.image)) is None:
                return None
            instances = zip(sample.boxes, sample.classes, strict=True)
            image = Image.fromarray(sample.read())
            labeled_boxes = [(box, classes[i], colors[i]) for box, i in instances]
            return draw_boxes(image, labeled_boxes, max_size=480)

        box_sizes = np.concatenate([[], *map(compute_box_sizes, samples)])
        return LabelStatistics(label_counts, image_counts, draw_labels, box_sizes)


def _set_prompts(cfg: CfgNode, options: AutoConfigOptions) -> None:
    classifier = cfg.MODEL.CLASSIFIER
    prompt_options = ["prompts", "template"]
    if uses_semantic_augmentation(cfg):
        target_prompts = [f"an image taken {condition}" for condition in options.conditions]
        cfg.SEMANTIC_AUG.TARGET_PROMPTS = target_prompts or cfg.SEMANTIC_AUG.TARGET_PROMPTS
    else:
        prompt_options.append("conditions")
    if classifier.TYPE == "linear" or classifier.STYLED:
        options.require_unset("this config's classifier has no class prompts", *prompt_options)
    elif cfg.MODEL.WEIGHTS:
        add_new_prompts(cfg, options)
    else:
        classifier.TEMPLATE = options.template or classifier.TEMPLATE
        classifier.PROMPTS = options.build_prompts(cfg.DATA.CLASSES, classifier.TEMPLATE)
        classifier.CONDITIONS = list(options.conditions) if "conditions" in prompt_options else []
        if classifier.CONDITIONS:
            logger.warning(
                "--conditions has no measured effect on this detector: it only extends the class "
                "prompts. Add labeled images of those conditions to --data, or learn augmentations "
                "from them with --config-file sdgod_mini."
            )


def _set_sizes_and_sampling(
    cfg: CfgNode, options: AutoConfigOptions, samples: list[BoxSample]
) -> None:
    if any(map(is_background, samples)):
        cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False
        cfg.SAMPLING.MAX_BACKGROUND_FRACTION = (
            cfg.SAMPLING.MAX_BACKGROUND_FRACTION or MAX_BACKGROUND_FRACTION
        )
    samples = [sample for sample in samples if len(sample.boxes)]
    derives_sizes = samples and options.auto_scale and not cfg.MODEL.WEIGHTS
    if derives_sizes:
        set_input_sizes(cfg, samples, options.image_size)
    else:
        scale_input_sizes(cfg, options.image_size or cfg.INPUT.MIN_SIZE_TEST)
    set_tiling(cfg, samples, options.image_size)
    if is_dense(cfg):  # It has no anchors, and trains on every box.
        return
    if derives_sizes:
        set_anchor_sizes(cfg, samples)
    raise_training_limits(cfg, samples)
