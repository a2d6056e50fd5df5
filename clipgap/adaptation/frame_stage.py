"""The stage that selects the unlabeled images and video frames."""

import logging
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from clipgap.adaptation.config import FRAME_KEYS
from clipgap.adaptation.footage import FootageSampler, hash_footage, list_footage
from clipgap.data.structures import Sample
from clipgap.data.video import is_video_path
from clipgap.engine import serialization
from clipgap.engine.fingerprint import select_settings
from clipgap.engine.stages import Stage
from clipgap.errors import UserError
from clipgap.utils.console import log_warnings
from clipgap.utils.output_directory import check_outside_inputs
from clipgap.utils.sequences import select_evenly

logger = logging.getLogger(__name__)


class FrameStage(Stage):
    """Save the list of selected images. Video frames are extracted into the stage's directory."""

    name = result_kind = "frames"
    result_name = "frames.safetensors"
    output_patterns = ("*.jpg",)

    def __init__(self, cfg: CfgNode) -> None:
        self.paths = [Path(path).expanduser().absolute() for path in cfg.ADAPTATION.UNLABELED]
        check_outside_inputs(Path(cfg.OUTPUT_DIR), self.paths, "unlabeled data")
        self.files = list_footage(self.paths)
        digest = {"unlabeled footage": hash_footage(self.files)}
        super().__init__(cfg, select_settings(cfg, FRAME_KEYS) | digest)

    def prepare(self) -> None:
        """Do nothing: this is the first stage, so it fails before any training."""

    def run(self) -> None:
        if comm.is_main_process():
            self._save(self._select_samples())
        comm.synchronize()

    def load(self) -> list[Sample]:
        sizes = serialization.load_tensors(self.result, self.result_kind)["sizes"].tolist()
        sources = serialization.read_field(self.result, self.result_kind, "sources")
        paths = (self.files[x] if isinstance(x, int) else self.directory / x for x in sources)
        return [
            Sample(str(index), path, width, height, apply_exif=True)
            for index, (path, (width, height)) in enumerate(zip(paths, sizes, strict=True))
        ]

    def has_all_outputs(self) -> bool:
        return all(sample.path.exists() for sample in self.load())

    def list_domains(self) -> set[str]:
        """Return the names of the given paths and their subdirectories, such as "night"."""
        return {path.stem if path.is_file() else path.name for path in self.paths} | {
            name
            for path in self.paths
            for file in self.files
            if file.is_relative_to(path)
            for name in file.relative_to(path).parts[:-1][:1]
        }

    def _select_samples(self) -> list[Sample]:
        self.result.unlink(missing_ok=True)
        self._remove_frames(keep=set())
        max_count = self.cfg.ADAPTATION.MAX_FRAMES
        sampler = FootageSampler(self.directory, self.cfg.ADAPTATION.FRAME_INTERVAL)
        images = [path for path in self.files if not is_video_path(path)]
        videos = {str(index): x for index, x in enumerate(filter(is_video_path, self.files))}
        samples = list(sampler.sample_images(select_evenly(images, max_count))) if images else []
        samples += sampler.sample_videos(videos, max_count) if videos else ()
        if not samples:
            raise UserError(f"No unlabeled image can be read, such as {sampler.skipped[0]}.")
        log_warnings([f"Skipping {message}." for message in sampler.skipped])
        samples = select_evenly(samples, max_count)
        self._remove_frames(keep={sample.path for sample in samples})
        logger.info(
            f"Selected {len(samples)} unlabeled frames from {len(images)} images and "
            f"{len(videos)} videos, without {sampler.duplicate_count} near-duplicates."
        )
        return samples

    def _remove_frames(self, keep: set[Path]) -> None:
        for path in set(self.directory.glob("*.jpg")) - keep:
            path.unlink()

    def _save(self, samples: list[Sample]) -> None:
        """Store an index into `files`, or a frame's file name, so that all paths can change."""
        indices = {path: index for index, path in enumerate(self.files)}
        serialization.save_tensors(
            self.result,
            self.result_kind,
            {"sizes": torch.tensor([(sample.width, sample.height) for sample in samples])},
            self.fingerprint,
            sources=[indices.get(sample.path, sample.path.name) for sample in samples],
        )
