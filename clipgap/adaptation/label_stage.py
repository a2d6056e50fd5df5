"""The stage in which the teacher labels each image once."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import nn

from clipgap.adaptation.frame_stage import FrameStage
from clipgap.adaptation.teacher import Teacher
from clipgap.data.structures import Sample, Split
from clipgap.engine import model_file, serialization
from clipgap.engine.evaluator import SplitResult
from clipgap.engine.fingerprint import LABELED_IMAGES, compute_data_fingerprint, select_settings
from clipgap.engine.model_stage import ModelStage
from clipgap.engine.passes import PassStage, Totals
from clipgap.engine.task import get_task, load_split
from clipgap.engine.validation import evaluate_split
from clipgap.errors import UserError
from clipgap.utils.console import create_table, print_table


class LabelStage(PassStage):
    """Save a label file for each unlabeled frame or, without any, for each training image."""

    name = "labels"
    result_name = "labels.safetensors"
    result_kind = "teacher labels"

    def __init__(
        self, cfg: CfgNode, teacher: Teacher, frames: FrameStage | None, student: ModelStage
    ) -> None:
        labeler = get_task(cfg).pseudo_labeler
        assert labeler is not None
        self.teacher, self.frames, self.student, self.labeler = teacher, frames, student, labeler
        self.classes: list[str] = list(student.cfg.DATA.CLASSES)
        self.class_map = teacher.map_classes(self.classes)
        self.output_patterns = (f"*{labeler.suffix}",)
        fingerprint = teacher.fingerprint | select_settings(cfg, ("ADAPTATION.THRESHOLD",))
        fingerprint |= compute_data_fingerprint("calibration images", student.validation_splits)
        fingerprint["pseudo-label classes"] = self.classes
        if frames is None:
            fingerprint |= compute_data_fingerprint(LABELED_IMAGES, student.sources)
        super().__init__(cfg, fingerprint | (frames.fingerprint if frames else {}))

    def prepare(self) -> None:
        """Do nothing: the teacher may not be trained yet."""

    def list_samples(self) -> list[Sample]:
        if self.frames:
            return self.frames.load()
        return [sample.strip_labels() for split in self.student.sources for sample in split.samples]

    def run(self) -> None:
        teacher_cfg, samples = self.teacher.load_config(self.cfg), self.list_samples()
        model = model_file.build_trained_model(teacher_cfg)
        thresholds = self._choose_thresholds(teacher_cfg, model)
        if not self.checkpoint.exists() and comm.is_main_process():
            for path in (self.result, *self.directory.glob(self.output_patterns[0])):
                path.unlink(missing_ok=True)
        comm.synchronize()

        def label_image(totals: Totals, index: int, inputs: dict[str, Any]) -> None:
            (output,) = model([self.labeler.prepare_input(inputs)])
            path = self._get_label_path(index)
            counts = self.labeler.write_labels(output, thresholds, self.class_map, path)
            totals["counts"] += torch.from_numpy(counts).to(totals["counts"])

        mapper = get_task(teacher_cfg).build_test_mapper(teacher_cfg)
        initial_totals = {"counts": torch.zeros(len(self.classes), dtype=torch.int64)}
        totals = self.run_pass("labels", "Labeling", samples, mapper, initial_totals, label_image)
        if not totals["counts"].any():
            raise UserError(
                f"The teacher {self.teacher.path} finds no confident label in {len(samples)} "
                "images. Check that they show its classes, or set a lower ADAPTATION.THRESHOLD."
            )
        if comm.is_main_process():
            # The teacher's classes that the student lacks sort first.
            order = self.class_map.argsort()[-len(self.classes) :]
            tensors = totals | {"thresholds": torch.from_numpy(thresholds[order])}
            indices = [i for i in range(len(samples)) if self._get_label_path(i).exists()]
            serialization.save_tensors(
                self.result, self.result_kind, tensors, self.fingerprint, indices=indices
            )

    def load(self) -> Split:
        """Return the images that have pseudo-labels."""
        samples = self.list_samples()
        labeled_samples = (
            self.labeler.read_sample(self.classes, samples[index], self._get_label_path(index))
            for index in self._read_indices()
        )
        return Split("pseudo-labels", "pseudo-labels", list(filter(None, labeled_samples)))

    def has_all_outputs(self) -> bool:
        return all(self._get_label_path(index).exists() for index in self._read_indices())

    def report(self) -> None:
        result = serialization.load_tensors(self.result, self.result_kind)
        table = create_table("class", "threshold", get_task(self.cfg).evaluator.unit)
        for row in zip(self.classes, result["thresholds"], result["counts"], strict=True):
            table.add_row(row[0], f"{row[1]:.2f}", f"{row[2]:,}")
        print_table(table, f"Pseudo-labels of {len(self._read_indices())} images")

    def _choose_thresholds(self, teacher_cfg: CfgNode, model: nn.Module) -> np.ndarray:
        def validate() -> list[SplitResult]:
            # Loaded again, as the teacher may number the classes differently.
            splits = (load_split(teacher_cfg, x.name) for x in self.student.validation_splits)
            return [evaluate_split(teacher_cfg, model, split) for split in splits]

        if threshold := self.cfg.ADAPTATION.THRESHOLD:
            return np.full(len(self.class_map), threshold)
        return self.labeler.choose_thresholds(teacher_cfg, validate)

    def _get_label_path(self, index: int) -> Path:
        return self.directory / f"{index}{self.labeler.suffix}"

    def _read_indices(self) -> list[int]:
        return serialization.read_field(self.result, self.result_kind, "indices")
