"""A segmenter's pseudo-labels for distillation: a label map without the uncertain pixels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from PIL import Image

from clipgap.data.formats.label_maps import IGNORE_INDEX, LabelFormat
from clipgap.data.formats.masks import MaskSample
from clipgap.data.structures import Sample
from clipgap.engine.pseudo_labeler import PseudoLabeler, count_labels
from clipgap.utils.output_directory import save_image


def build_index_format(class_count: int) -> LabelFormat:
    ids = {index: index for index in (*range(class_count), IGNORE_INDEX)}
    return LabelFormat(ids, f"pseudo-labels are class indices, or {IGNORE_INDEX}")


class SegmentationPseudoLabeler(PseudoLabeler):
    suffix = ".png"

    def prepare_input(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs | {"labels_only": False}

    def write_labels(
        self, output: Any, thresholds: np.ndarray, class_map: np.ndarray, path: Path
    ) -> np.ndarray:
        probabilities, indices = (x.cpu().numpy() for x in output["sem_seg"].float().max(dim=0))
        labels = class_map[indices]
        is_confident = (labels >= 0) & (probabilities > thresholds[indices])
        label_map = np.where(is_confident, labels, IGNORE_INDEX).astype(np.uint8)
        save_image(Image.fromarray(label_map), path)
        return count_labels(labels[is_confident], class_map)

    def read_sample(self, classes: Sequence[str], sample: Sample, path: Path) -> Sample | None:
        label_format = build_index_format(len(classes))
        indices = tuple(np.setdiff1d(label_format.read(path), IGNORE_INDEX).tolist())
        if not indices:
            return None
        return sample.add_labels(
            MaskSample, label_path=path, label_format=label_format, classes=indices
        )

    def update_student_config(self, cfg: CfgNode) -> None:
        """Move the source stage's schedule to SOLVER, where a warm start scales it."""
        solver, source = cfg.SOLVER, cfg.PROCA.SOURCE
        solver.MAX_ITER = min(source.MAX_ITER or solver.MAX_ITER, solver.MAX_ITER)
        solver.BASE_LR = source.BASE_LR or solver.BASE_LR
        source.update(MAX_ITER=0, BASE_LR=0.0)
