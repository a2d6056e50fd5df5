"""ProCA's two dataset passes: prototype initialization and pseudo-label generation."""

import logging
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from safetensors.torch import save_file
from torch import Tensor

from clipgap.data.formats.label_maps import IGNORE_INDEX
from clipgap.data.formats.masks import MaskSample
from clipgap.data.structures import Sample, Split
from clipgap.engine import model_file, serialization
from clipgap.engine.checkpoint import read_checkpoint
from clipgap.engine.fingerprint import (
    Fingerprint,
    compute_data_fingerprint,
    find_changes,
    select_settings,
)
from clipgap.engine.migrations import FINGERPRINT_FIELD
from clipgap.engine.passes import PassStage, Totals
from clipgap.engine.stages import Stage
from clipgap.errors import UserError, format_names
from clipgap.utils.console import create_table, print_table
from clipgap.utils.files import hash_json, read_tensors, write_atomically
from clipgap.utils.palette import get_mask_palette, to_palette_image
from proca_seg.data.mappers import FullImageMapper
from proca_seg.modeling.prototypes import LEVELS, compute_class_totals, flatten_pixels
from proca_seg.modeling.pseudo_labels import (
    NUM_BINS,
    compute_class_thresholds,
    compute_pseudo_labels,
    predict_classes,
    update_confidence_histogram,
)
from proca_seg.modeling.segmenter import Segmenter
from proca_seg.pseudo_labeler import build_index_format

logger = logging.getLogger(f"clipgap.{__name__}")


class SegmenterPass(PassStage):
    """A dataset pass that runs the segmenter saved by `previous_stage`."""

    def __init__(
        self, cfg: CfgNode, fingerprint: Fingerprint, previous_stage: Stage, splits: list[Split]
    ) -> None:
        super().__init__(cfg, previous_stage.fingerprint | fingerprint)
        self.previous_stage, self.splits = previous_stage, splits
        self.samples = [sample for split in splits for sample in split.samples]

    def prepare(self) -> None:
        """Do nothing: the splits were validated on loading, and the model is not trained yet."""

    def load_segmenter(self) -> Segmenter:
        cfg = self.cfg.clone()
        cfg.MODEL.WEIGHTS = str(self.previous_stage.result)
        segmenter = model_file.build_trained_model(cfg)
        assert isinstance(segmenter, Segmenter)
        return segmenter

    def load(self) -> dict[str, Tensor]:
        return serialization.load_tensors(self.result, self.result_kind)


class PrototypeStage(SegmenterPass):
    """Save the `compute_class_totals` of the source domain at each level."""

    name = "prototypes"
    result_name = "prototypes.safetensors"
    result_kind = "prototypes"

    def run(self) -> None:
        segmenter, classes = self.load_segmenter(), self.cfg.DATA.CLASSES

        def accumulate_totals(totals: Totals, index: int, inputs: dict[str, Any]) -> None:
            labels = segmenter.downsample_labels(segmenter.preprocess_labels([inputs])).flatten()
            outputs = segmenter.encode(segmenter.preprocess_images([inputs]))
            for level, output in zip(LEVELS, outputs, strict=True):
                totals[level] += compute_class_totals(flatten_pixels(output), labels, len(classes))

        level_channels = segmenter.feature_channels, len(classes)
        initial_totals = {
            level: torch.zeros(len(classes), channels + 1, dtype=torch.float64)
            for level, channels in zip(LEVELS, level_channels, strict=True)
        }
        mapper = FullImageMapper(self.cfg.PROCA.SOURCE_SIZE, with_labels=True)
        totals = self.run_pass(
            "prototypes",
            "Computing the prototypes",
            self.samples,
            mapper,
            initial_totals,
            accumulate_totals,
        )
        counts = totals["output"][:, -1].tolist()
        if missing := [name for name, count in zip(classes, counts, strict=True) if not count]:
            logger.warning(
                f"No initial prototype for {format_names(missing)}: no source pixels to average."
            )
        if comm.is_main_process():
            serialization.save_tensors(
                self.result, self.result_kind, totals, self.fingerprint, classes=classes
            )


class PseudoLabelStage(SegmenterPass):
    """Save per-class thresholds, and a palette PNG of class indices for each target image."""

    name = "pseudo_labels"
    result_name = "pseudo_labels.safetensors"
    output_patterns = ("logits/**", "maps-*/**")
    result_kind = "pseudo-labels"

    def __init__(self, cfg: CfgNode, previous_stage: Stage, targets: list[Split]) -> None:
        settings = select_settings(cfg, ("PROCA.PSEUDO_LABELS.",))
        fingerprint = settings | compute_target_fingerprint(cfg, targets)
        super().__init__(cfg, fingerprint, previous_stage, targets)
        self.maps_directory = self.directory / self._choose_maps_directory()
        self.map_names = [
            f"{split_index}/{sample.image_id}.png"
            for split_index, split in enumerate(targets)
            for sample in split.samples
        ]

    def _choose_maps_directory(self) -> str:
        """Return the directory of a matching result or checkpoint, or else a new one.

        A name for each fingerprint lets a stale result keep its maps until it is replaced.
        """
        candidates = []
        with suppress(UserError):
            stored = serialization.read_fingerprint(self.result, self.result_kind)
            name = serialization.read_field(self.result, self.result_kind, "maps_directory")
            candidates.append((stored, name))
        with suppress(UserError, KeyError):  # Only a migrated checkpoint names a directory.
            content = read_checkpoint(self.checkpoint)
            candidates.append((content[FINGERPRINT_FIELD], content["sweeps"]["maps"]["directory"]))
        for stored, name in candidates:
            if not find_changes(stored, self.fingerprint) and re.fullmatch(r"maps-\w+", name):
                return name
        return f"maps-{hash_json(sorted(self.fingerprint.items()))}"

    def build_labeled_samples(self) -> list[Sample]:
        """Return the target samples, paired with the label maps that `run` writes."""
        label_format = build_index_format(len(self.cfg.DATA.CLASSES))
        map_paths = [self.maps_directory / name for name in self.map_names]
        return [
            sample.add_labels(MaskSample, label_path=map_path, label_format=label_format)
            for sample, map_path in zip(self.samples, map_paths, strict=True)
        ]

    def has_all_outputs(self) -> bool:
        names = serialization.read_field(self.result, self.result_kind, "maps")
        return all((self.maps_directory / name).exists() for name in names)

    def run(self) -> None:
        settings = self.cfg.PROCA.PSEUDO_LABELS
        histogram = self._predict_logits()
        thresholds = compute_class_thresholds(histogram, settings.QUANTILE, settings.CAP)
        tensors = self._write_maps(thresholds) | {"thresholds": thresholds}
        if comm.is_main_process():
            written_names = [
                name for name in self.map_names if (self.maps_directory / name).exists()
            ]
            serialization.save_tensors(
                self.result,
                self.result_kind,
                tensors,
                self.fingerprint,
                classes=self.cfg.DATA.CLASSES,
                maps=written_names,
                maps_directory=self.maps_directory.name,
            )
            self.checkpoint.unlink()  # The checkpoint refers to the logits, so delete it first.
            directories = {self.directory / "logits", *self.directory.glob("maps-*")}
            for directory in directories - {self.maps_directory}:
                shutil.rmtree(directory)

    def report(self) -> None:
        result = self.load()
        table = create_table("class", "threshold", "pixels kept")
        rows = zip(self.cfg.DATA.CLASSES, result["thresholds"], result["kept"], strict=True)
        for name, threshold, kept_count in rows:
            table.add_row(name, f"{threshold:.3f}", f"{kept_count / result['pixels']:.2%}")
        print_table(table, f"Pseudo-labels: {self.maps_directory}")

    def _predict_logits(self) -> Tensor:
        """Save each image's low-resolution logits, and return the confidence histogram."""
        segmenter = self.load_segmenter()
        if not self.checkpoint.exists() and comm.is_main_process():
            if self.maps_directory.exists():  # The maps are about to be overwritten.
                self.result.unlink(missing_ok=True)
            shutil.rmtree(self.directory / "logits", ignore_errors=True)
        comm.synchronize()

        def process_image(totals: Totals, index: int, inputs: dict[str, Any]) -> None:
            images = segmenter.preprocess_images([inputs])
            logits = segmenter.encode(images)[1]
            predictions = predict_classes(logits, images.shape[2:])
            update_confidence_histogram(totals["histogram"], *predictions)
            with write_atomically(self._get_logits_path(index)) as temporary_path:
                save_file({"logits": logits.contiguous().cpu()}, temporary_path)

        initial_totals = {
            "histogram": torch.zeros(len(self.cfg.DATA.CLASSES), NUM_BINS, dtype=torch.int64)
        }
        mapper = FullImageMapper(self.cfg.PROCA.TARGET_SIZE)
        totals = self.run_pass(
            "logits", "Predicting the target", self.samples, mapper, initial_totals, process_image
        )
        return totals["histogram"]

    def _write_maps(self, thresholds: Tensor) -> Totals:
        palette = get_mask_palette(self.cfg.DATA.CLASSES)

        def write_map(totals: Totals, index: int, size: dict[str, Any]) -> None:
            logits_path = self._get_logits_path(index)
            if not logits_path.exists():  # The image could not be read.
                return
            logits = read_tensors(logits_path)["logits"].to(thresholds.device)
            output_size = size["height"], size["width"]
            labels = compute_pseudo_labels(logits, output_size, thresholds)[0].byte()
            totals["kept"] += labels.flatten().bincount(minlength=IGNORE_INDEX)[: len(palette)]
            totals["pixels"] += labels.numel()
            with write_atomically(self.maps_directory / self.map_names[index]) as temporary_path:
                to_palette_image(labels.cpu().numpy(), palette).save(temporary_path)

        initial_totals = {
            "kept": torch.zeros(len(palette), dtype=torch.int64),
            "pixels": torch.tensor(0),
        }
        return self.run_pass(
            "maps",
            "Writing pseudo-labels",
            self.samples,
            _get_image_size,
            initial_totals,
            write_map,
        )

    def _get_logits_path(self, index: int) -> Path:
        return self.directory / "logits" / f"{index}.safetensors"


def _get_image_size(sample: Sample) -> dict[str, Any]:
    return {"height": sample.height, "width": sample.width}


def compute_target_fingerprint(cfg: CfgNode, targets: list[Split]) -> Fingerprint:
    images = compute_data_fingerprint("target images", targets, labeled=False)
    return select_settings(cfg, ("PROCA.TARGET_SIZE",)) | images
