"""The stage that learns the semantic augmentations."""

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data.detection_utils import build_augmentation
from torch import Tensor, nn

from clipgap.clip.towers import get_architecture
from clipgap.data.loader import TrainingBatches
from clipgap.data.mappers import CropMapper
from clipgap.data.structures import Split
from clipgap.detection.config import DETECTOR_STAGE_KEYS, RESIZE_KEYS
from clipgap.detection.semantic_augmentation.learner import AugmentationLearner
from clipgap.detection.semantic_augmentation.report import report_augmentations
from clipgap.engine import serialization
from clipgap.engine.fingerprint import (
    MODEL_STAGE_KEYS,
    compute_config_fingerprint,
    compute_data_fingerprint,
)
from clipgap.engine.stages import TrainingStage
from clipgap.engine.trainer import Training, seed_torch
from clipgap.errors import UserError

# Also limited to a fifth of the images. The detector stage trains on the held-out images too.
MAX_HELD_OUT_IMAGES = 16


def build_crop_mapper(cfg: CfgNode, count: int) -> CropMapper:
    return CropMapper(
        resize=build_augmentation(cfg, is_train=True)[0],
        count=count,
        side=cfg.SEMANTIC_AUG.CROP_SIZE,
        size=get_architecture(cfg.MODEL.CLIP)["vision_cfg"]["image_size"],
    )


class AugmentationStage(TrainingStage):
    name = "augmentations"
    result_name = "augmentations.safetensors"
    result_kind = "augmentations"
    output_patterns = ("report.json", "pca.png")

    def __init__(self, cfg: CfgNode, splits: list[Split]) -> None:
        fingerprint = compute_config_fingerprint(
            cfg,
            exclude=(*MODEL_STAGE_KEYS, *DETECTOR_STAGE_KEYS, "PROMPTSTYLER."),
            include=("MODEL.CLIP.", *RESIZE_KEYS),
        )
        fingerprint |= compute_data_fingerprint("images", splits, labeled=False)
        super().__init__(cfg, fingerprint)
        samples = [sample for split in splits for sample in split.samples]
        if len(samples) < 2:
            raise UserError(
                "Semantic augmentation requires two or more images in DATASETS.TRAIN, but it has "
                f"{len(samples)}."
            )
        shuffled = [samples[i] for i in np.random.default_rng(cfg.SEED).permutation(len(samples))]
        held_out_count = max(1, min(MAX_HELD_OUT_IMAGES, len(samples) // 5))
        self.held_out, self.samples = shuffled[:held_out_count], shuffled[held_out_count:]
        self.mapper = build_crop_mapper(cfg, cfg.SEMANTIC_AUG.CROPS_PER_IMAGE)

    def build(self) -> Training:
        cfg, settings = self.cfg, self.cfg.SEMANTIC_AUG
        model = AugmentationLearner(cfg).to(cfg.MODEL.DEVICE)
        batches = TrainingBatches(
            self.samples, self.mapper, settings.IMS_PER_BATCH, cfg.SEED, cfg.DATALOADER.NUM_WORKERS
        )
        if settings.RANDOM_STD:
            nn.init.normal_(model.augmentations, std=settings.RANDOM_STD)
            return Training(model, batches, torch.optim.SGD([model.augmentations], lr=0), 1)
        optimizer = torch.optim.Adam([model.augmentations], settings.BASE_LR, fused=True)
        return Training(model, batches, optimizer, settings.MAX_ITER)

    def save(self, model: nn.Module) -> None:
        tensors = {"augmentations": model.get_parameter("augmentations")}
        prompts = list(self.cfg.SEMANTIC_AUG.TARGET_PROMPTS)
        serialization.save_tensors(
            self.result, self.result_kind, tensors, self.fingerprint, prompts=prompts
        )

    def load(self) -> Tensor:
        """Return the saved augmentations [prompts, C, H, W] on MODEL.DEVICE."""
        tensors = serialization.load_tensors(self.result, self.result_kind)
        return tensors["augmentations"].to(self.cfg.MODEL.DEVICE)

    def report(self) -> None:
        # Build a new encoder: training with batch statistics updates the running statistics.
        seed_torch(self.cfg.SEED)
        learner = AugmentationLearner(self.cfg).to(self.cfg.MODEL.DEVICE).eval()
        report_augmentations(
            self.cfg, learner, self.load(), self.held_out, self.mapper, self.directory
        )
