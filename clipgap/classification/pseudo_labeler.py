"""A classifier's pseudo-labels: the teacher's top class, where it is confident."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file

from clipgap.classification.data.datasets import ClassSample
from clipgap.data.structures import Sample
from clipgap.engine.pseudo_labeler import PseudoLabeler, count_labels, save_labels


class ClassificationPseudoLabeler(PseudoLabeler):
    def write_labels(
        self, output: Any, thresholds: np.ndarray, class_map: np.ndarray, path: Path
    ) -> np.ndarray:
        probability, index = (x.item() for x in output["probabilities"].max(dim=0))
        labels = class_map[[index]]
        labels = labels[(labels >= 0) & (probability > thresholds[index])]
        save_labels(path, labels=torch.from_numpy(labels))
        return count_labels(labels, class_map)

    def read_sample(self, classes: Sequence[str], sample: Sample, path: Path) -> Sample | None:
        if not len(labels := load_file(path)["labels"]):
            return None
        return sample.add_labels(ClassSample, label=labels.item(), classes=tuple(classes))
