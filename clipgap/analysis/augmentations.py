"""CLIP's embeddings of real crops, and of source crops with each semantic augmentation."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import torch
from detectron2.config import CfgNode

from clipgap.analysis.features import FeaturePoint
from clipgap.data.structures import Split
from clipgap.detection.compatibility import uses_semantic_augmentation
from clipgap.detection.semantic_augmentation.learner import AugmentationLearner
from clipgap.detection.semantic_augmentation.report import load_crops
from clipgap.detection.semantic_augmentation.stage import AugmentationStage, build_crop_mapper
from clipgap.engine import model_file, serialization
from clipgap.engine.trainer import seed_torch
from clipgap.errors import UserError
from clipgap.precision import autocast
from clipgap.utils.sequences import select_evenly

BATCH_SIZE = 16
AUGMENTED_IMAGE_COUNT = 16  # For each prompt.


def collect_augmented_features(
    cfg: CfgNode, splits: Sequence[Split], image_count: int
) -> list[FeaturePoint]:
    """Return one point per image. The class of a point is "real" or "augmented"."""
    weights = Path(cfg.MODEL.WEIGHTS)
    path = weights.with_name(AugmentationStage.result_name)
    if not (uses_semantic_augmentation(cfg) and path.exists()):
        raise UserError(f"--augmented needs a run with SemanticAugmentation, and its {path}.")
    source_domains = model_file.read_source_domains(weights)
    if not (source := next((x for x in splits if x.domain in source_domains), None)):
        raise UserError(f"--augmented needs a test set of {', '.join(sorted(source_domains))}.")
    seed_torch(cfg.SEED)
    learner = AugmentationLearner(cfg).to(cfg.MODEL.DEVICE).eval()
    kind, mapper = AugmentationStage.result_kind, build_crop_mapper(cfg, count=1)
    maps = serialization.load_tensors(path, kind)["augmentations"].to(cfg.MODEL.DEVICE)
    points: list[FeaturePoint] = []
    with torch.no_grad(), autocast(cfg.RUN.PRECISION, maps.device):
        for split in splits:
            for samples in batched(
                select_evenly(split.samples, image_count), BATCH_SIZE, strict=False
            ):
                embeddings = learner.encode(load_crops(samples, mapper))[1].cpu().numpy()
                points += (FeaturePoint(x, split.domain, "real") for x in embeddings)
        crops = load_crops(select_evenly(source.samples, AUGMENTED_IMAGE_COUNT), mapper)
        augmented = learner.embed_each(learner.encode(crops)[0], maps, spatial_mean=True)
    prompts = serialization.read_field(path, kind, "prompts")
    for prompt, embeddings in zip(prompts, augmented.cpu().numpy(), strict=True):
        points += (FeaturePoint(x, prompt, "augmented") for x in embeddings)
    return points
