"""The interface through which a task derives its config and statistics from custom datasets."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np
from detectron2.config import CfgNode
from PIL import Image

from clipgap.data.class_names import ClassNames, normalize_class_name
from clipgap.data.formats.file_index import DatasetIndex, ImageRecord
from clipgap.engine import model_file
from clipgap.engine.new_classes import append_new_classes
from clipgap.errors import UserError, format_names

logger = logging.getLogger(__name__)
# Relative to the iterations and learning rate for training from the pretrained weights.
FINE_TUNING_ITER_FACTOR, FINE_TUNING_LR_FACTOR = 0.5, 0.3


@dataclass
class AutoConfigOptions:
    """The custom datasets of a run, and the `clipgap train` options that apply to them."""

    datasets: list[DatasetIndex]
    auto_scale: bool  # Whether to scale the base config's image sizes and schedule to the data.
    classes: Sequence[str] = ()
    prompts: Mapping[str, str] = field(default_factory=dict)
    template: str = ""
    conditions: Sequence[str] = ()
    unlabelled: Sequence[str] = ()  # Names in DATA.SETS.
    void: int | None = None
    image_size: int = 0

    def require_unset(self, reason: str, *option_names: str) -> None:
        """Raise `UserError`, citing `reason`, if any option in `option_names` is set."""
        for option in option_names:
            value = getattr(self, option)
            if value or (option == "void" and value is not None):
                flag = {"prompts": "prompt"}.get(option, option).replace("_", "-")
                raise UserError(f"--{flag} has no effect here: {reason}.")

    def choose_classes(self, cfg: CfgNode, labels: Sequence[str]) -> list[str]:
        """Return `self.classes`, else all renamed `labels`, after the classes of MODEL.WEIGHTS."""
        dataset_classes = ClassNames(cfg).get_classes(labels)
        model_classes = model_file.read_initial_classes(cfg)
        known_classes = append_new_classes(cfg, model_classes, dataset_classes)
        require_known_classes("--classes", self.classes, known_classes)
        classes = append_new_classes(cfg, model_classes, self.classes or dataset_classes)
        if model_classes and (new_classes := classes[len(model_classes) :]):
            logger.info(
                f"Adding classes to the model: {format_names(new_classes, 30)}. Use --rename "
                "OLD=NEW if it has one under another name, or --classes to select them."
            )
        return classes

    def build_prompts(self, classes: Sequence[str], template: str) -> list[str]:
        """Return the prompt of each class: its entry in `self.prompts`, or else `template`."""
        require_known_classes("--prompt", list(self.prompts), classes)
        prompts = {normalize_class_name(name): prompt for name, prompt in self.prompts.items()}
        return [
            prompts.get(normalize_class_name(name))
            or template.replace("{}", name.replace("_", " "))
            for name in classes
        ]

    def compute_max_iter(self, cfg: CfgNode, scale: float) -> int:
        """Return `scale` * sqrt(training image count), so that a small dataset gets more epochs."""
        image_count = sum(
            record.split == "train" for dataset in self.datasets for record in dataset.records
        )
        factor = FINE_TUNING_ITER_FACTOR if cfg.MODEL.WEIGHTS else 1
        return max(50, int(round(scale * factor * image_count**0.5, -1)))

    def compute_base_lr(self, cfg: CfgNode) -> float:
        """Return SOLVER.BASE_LR, reduced for fine-tuning unless the model is already fine-tuned."""
        if not cfg.MODEL.WEIGHTS:
            return cfg.SOLVER.BASE_LR
        fingerprint = model_file.read_fingerprint(Path(cfg.MODEL.WEIGHTS))
        return cfg.SOLVER.BASE_LR * (1 if "MODEL.WEIGHTS" in fingerprint else FINE_TUNING_LR_FACTOR)


def require_known_classes(flag: str, names: Sequence[str], classes: Sequence[str]) -> None:
    known = set(map(normalize_class_name, classes))
    if unknown := [name for name in names if normalize_class_name(name) not in known]:
        raise UserError(
            f"{flag} has unknown classes: {format_names(unknown)}. The classes are "
            f"{format_names(list(classes), 30)}."
        )


@dataclass
class LabelStatistics:
    """Statistics over all labels of a dataset. Label errors are in `DatasetIndex.issues`."""

    label_counts: Counter[str]  # Per class, in the task's unit.
    image_counts: Counter[str]  # The number of images that contain each class.
    # Returns the image with its labels drawn, or None if they are unreadable.
    draw_labels: Callable[[ImageRecord], Image.Image | None]
    box_sizes: np.ndarray | None = None  # The square root of each box's area, in pixels.


class AutoConfig(Protocol):
    """Derives a task's config from the datasets that `train --data` is given."""

    base_config: str  # The path or shipped name of the config to start from.
    model_configs: ClassVar[Mapping[str, str]] = {}  # Its alternatives, by the value of `--model`.
    # By MODEL.META_ARCHITECTURE, the base config of a run that started with an earlier default.
    earlier_base_configs: ClassVar[Mapping[str, str]] = {}
    # If True, `--unlabelled` selects self-training, and never reaches `update_config`.
    self_trains: ClassVar[bool] = False
    # For `--unlabelled`: the teacher's size, for each size that is too weak to teach itself.
    default_teachers: ClassVar[Mapping[str, str]] = {}

    def compute_statistics(self, dataset: DatasetIndex) -> LabelStatistics:
        """Read all labels, for `check-data`. Label errors are added to `dataset.issues`."""

    def update_config(self, cfg: CfgNode, options: AutoConfigOptions) -> None:
        """Set the classes, prompts, image sizes and schedule for the datasets in `options`."""

    def can_validate(self, cfg: CfgNode) -> bool:
        """Return True if `cfg` trains on all of DATASETS.TRAIN for SOLVER.MAX_ITER steps."""
        return True

    def update_test_config(
        self, cfg: CfgNode, dataset: DatasetIndex, records: Sequence[ImageRecord]
    ) -> None:
        """Adapt inference keys to the `records` to evaluate on. By default, do nothing."""
        return
