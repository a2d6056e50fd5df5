"""Workloads that compute mAP from annotation files and 100 detections per image.

The dataset is one tenth the size of Diverse Weather's night split.
"""

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from detectron2.data import MetadataCatalog
from detectron2.evaluation import pascal_voc_evaluation as voc
from detectron2.structures import Boxes, Instances

from benchmarks.generated import CLASSES, generate_detections, write_detection_dataset
from clipgap import load_config
from clipgap.engine.task import get_task, load_split

NUM_IMAGES, SPLIT_NAME = 2600, "night_sunny_train"
_temporary_directory = tempfile.TemporaryDirectory()


def _create_inputs(overrides):
    root = write_detection_dataset(
        Path(_temporary_directory.name, "diverseWeather/night_sunny"), NUM_IMAGES
    )
    os.environ["DETECTRON2_DATASETS"] = _temporary_directory.name
    cfg = load_config("sdgod_day_clear", overrides)
    samples = load_split(cfg, SPLIT_NAME).samples
    return cfg, root, samples, generate_detections(samples)


def _load_and_score(cfg, columns, num_resamples):
    cfg.EVAL.RESAMPLES = num_resamples
    get_task(cfg).evaluator.compute_score(cfg, load_split(cfg, SPLIT_NAME), columns)


def build_scoring_workload(optimized, overrides):
    """Compute mAP with intervals. The baseline, detectron2, always uses ten IoU thresholds."""
    cfg, root, samples, columns = _create_inputs(overrides)
    if optimized:
        return partial(_load_and_score, cfg, columns, num_resamples=1000)
    MetadataCatalog.get(SPLIT_NAME).set(
        dirname=str(root), split="train", year=2007, thing_classes=CLASSES
    )
    evaluator = voc.PascalVOCDetectionEvaluator(SPLIT_NAME)
    keys = ("boxes", "scores", "classes")
    rows = zip(*(torch.from_numpy(columns[key]).split(100) for key in keys), strict=True)

    def to_output(boxes, scores, classes):
        instances = Instances(
            (1, 1), pred_boxes=Boxes(boxes.clone()), scores=scores, pred_classes=classes
        )
        return {"instances": instances}

    rows = list(rows)

    def run_workload():
        voc.parse_rec.cache_clear()
        evaluator.reset()
        evaluator.process(
            [{"image_id": sample.image_id} for sample in samples], [to_output(*row) for row in rows]
        )
        evaluator.evaluate()

    return run_workload


def build_scoring_ap50_workload(optimized, overrides):
    """Compute the same metric in both implementations: one IoU threshold and no intervals."""
    cfg, root, samples, columns = _create_inputs(overrides)
    if optimized:
        return partial(_load_and_score, cfg, columns, num_resamples=0)
    image_ids = np.array([sample.image_id for sample in samples])[columns["images"]]
    table = np.column_stack(
        [image_ids, columns["scores"], columns["boxes"] + np.float32([1, 1, 0, 0])]
    )
    for index, name in enumerate(CLASSES):
        np.savetxt(root / f"{name}.txt", table[columns["classes"] == index], "%s")
    paths = [
        str(root / path) for path in ("{}.txt", "Annotations/{}.xml", "ImageSets/Main/train.txt")
    ]

    def run_workload():
        voc.parse_rec.cache_clear()
        for name in CLASSES:
            voc.voc_eval(*paths, name, use_07_metric=True)

    return run_workload
