"""The interface through which a task turns a teacher's outputs into a student's labels."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from detectron2.config import CfgNode
from torch import Tensor

from clipgap.data.structures import Sample
from clipgap.engine import serialization
from clipgap.engine.evaluator import SplitResult

DEFAULT_THRESHOLD = 0.7  # For a softmax probability.


class PseudoLabeler(Protocol):
    """Subclass it to inherit the default methods. C is the number of the student's classes."""

    suffix: str = ".safetensors"  # Of the file that holds one image's labels.

    def choose_thresholds(
        self, teacher_cfg: CfgNode, validate: Callable[[], Sequence[SplitResult]]
    ) -> np.ndarray:
        """Return the minimum score of a pseudo-label, for each of the teacher's classes.

        `validate` returns the teacher's results on the source validation sets, if there are any.
        """
        return np.full(len(teacher_cfg.DATA.CLASSES), DEFAULT_THRESHOLD)

    def prepare_input(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return the teacher's input, given that of its test mapper."""
        return inputs

    @abstractmethod
    def write_labels(
        self, output: Any, thresholds: np.ndarray, class_map: np.ndarray, path: Path
    ) -> np.ndarray:
        """Save the labels of the teacher's `output` for one image, and return their counts [C].

        `class_map` has the student's index of each of the teacher's classes, or -1.
        """

    @abstractmethod
    def read_sample(self, classes: Sequence[str], sample: Sample, path: Path) -> Sample | None:
        """Return `sample` with the labels in `path`, or None if there are none to train on."""

    def update_student_config(self, cfg: CfgNode) -> None:
        """Modify the student's config, which is a copy. By default, do nothing."""
        return


def save_labels(path: Path, **tensors: Tensor) -> None:
    serialization.save_tensors(path, "image labels", tensors, {})


def count_labels(classes: np.ndarray, class_map: np.ndarray) -> np.ndarray:
    """Return the counts [C] of the student's class indices `classes`."""
    return np.bincount(classes.ravel(), minlength=class_map.max() + 1)
