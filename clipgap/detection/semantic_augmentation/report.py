"""Evaluation of the learned semantic augmentations on held-out crops.

N: number of crops. M: number of target prompts. E: embedding dimension.
"""

import logging
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from detectron2.config import CfgNode
from torch import Tensor

from clipgap.data.loader import load_samples
from clipgap.data.mappers import CropMapper
from clipgap.data.structures import Sample
from clipgap.detection.semantic_augmentation.learner import (
    AugmentationLearner,
    compute_target_embeddings,
)
from clipgap.detection.semantic_augmentation.plot import plot_embeddings
from clipgap.engine.task import get_domain, load_split
from clipgap.errors import UserError
from clipgap.precision import autocast
from clipgap.utils.console import create_table, log_warnings, print_table
from clipgap.utils.files import write_json
from clipgap.utils.log_filters import suppress_logs

logger = logging.getLogger(__name__)
CROPS_PER_IMAGE = 2
PLOT_IMAGES_PER_DOMAIN = 16  # Real images from each unseen test domain.


def report_augmentations(
    cfg: CfgNode,
    learner: AugmentationLearner,
    augmentations: Tensor,
    held_out: Sequence[Sample],
    mapper: CropMapper,
    output_directory: Path,
) -> None:
    """Print the cosine similarities, and write report.json and pca.png to `output_directory`."""
    mapper = replace(mapper, count=CROPS_PER_IMAGE)
    with torch.no_grad(), autocast(cfg.RUN.PRECISION, augmentations.device):
        try:
            projections, original = learner.encode(load_crops(held_out, mapper))
        except UserError as error:
            logger.warning(f"The augmentations are saved, but their report is skipped. {error}")
            return
        mean_augmented = learner.embed_each(projections, augmentations, spatial_mean=True)
        map_augmented = learner.embed_each(projections, augmentations, spatial_mean=False)
        real_embeddings = _embed_unseen_domains(cfg, learner, mapper)

    targets = compute_target_embeddings(original[None], learner.directions)
    base_cosine, mean_cosine, map_cosine = (
        (embeddings * targets).sum(dim=2).mean(dim=1)
        for embeddings in (original, mean_augmented, map_augmented)
    )
    gap_closed = (mean_cosine - base_cosine) / (1 - base_cosine)
    metrics = torch.stack([base_cosine, mean_cosine, map_cosine, gap_closed], dim=1)
    prompts = list(cfg.SEMANTIC_AUG.TARGET_PROMPTS)
    metric_names = ("unaugmented", "spatial_mean", "whole_map", "gap_closed")
    rows = [dict(zip(metric_names, row, strict=True)) for row in metrics.tolist()]
    report = {"crops": len(original), "prompts": dict(zip(prompts, rows, strict=True))}
    write_json(output_directory / "report.json", report)
    plot_path = output_directory / "pca.png"
    embeddings_by_prompt = dict(zip(prompts, mean_augmented.cpu(), strict=True))
    plot_embeddings(original.cpu(), embeddings_by_prompt, real_embeddings, plot_path)

    table = create_table("target prompt", *(name.replace("_", " ") for name in metric_names))
    for label, row in zip([*prompts, "mean"], [*metrics, metrics.mean(dim=0)], strict=True):
        table.add_row(label, *(f"{cosine:.3f}" for cosine in row[:3]), f"{row[3]:.0%}")
    caption = (
        f"Cosine similarity to the target embedding, on {len(original)} held-out crops. The "
        "detector trains with the spatial mean of each augmentation; gap closed is the fraction of "
        "the distance to a similarity of 1 that the spatial mean covers."
    )
    print_table(table, f"{textwrap.fill(caption, 100)}\nPlot: {plot_path}")


def load_crops(samples: Sequence[Sample], mapper: CropMapper) -> Tensor:
    loaded = list(load_samples(samples, mapper))
    skipped = [message for item in loaded for message in item.skipped]
    crops = [item.inputs["crops"] for item in loaded if item.inputs is not None]
    if not crops:
        raise UserError(f"None of the images can be read. First error: {skipped[0]}.")
    log_warnings([f"Skipping {message}." for message in skipped])
    return torch.cat(crops)


def _embed_unseen_domains(
    cfg: CfgNode, learner: AugmentationLearner, mapper: CropMapper
) -> dict[str, Tensor]:
    """Return embeddings [N, E] of crops from each unseen domain, used only in the plot."""
    source_domains = {get_domain(cfg, name) for name in cfg.DATASETS.TRAIN}
    embeddings = {}
    for name in cfg.DATASETS.TEST:
        try:
            if get_domain(cfg, name) not in source_domains:
                with suppress_logs():  # They would count only these few images.
                    split = load_split(cfg, name, PLOT_IMAGES_PER_DOMAIN)
                crops = load_crops(split.samples, mapper)
                embeddings[split.domain] = learner.encode(crops)[1].cpu()
        except UserError as error:
            logger.info(f"Dataset {name} is omitted from the plot.")
            logger.debug(error)
    return embeddings
