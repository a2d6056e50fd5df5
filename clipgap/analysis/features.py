"""Collecting a model's features or style statistics on test sets. D: channels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor
from torch.nn import functional as F

from clipgap.backbones.trunks import PATCH_SIZE
from clipgap.classification.data.datasets import ClassSample
from clipgap.data.formats.label_maps import IGNORE_INDEX
from clipgap.data.formats.masks import MaskSample
from clipgap.data.loader import load_samples
from clipgap.data.structures import BoxSample, Sample, Split
from clipgap.engine.model_file import build_trained_model
from clipgap.engine.task import get_task
from clipgap.errors import UserError
from clipgap.precision import autocast
from clipgap.tracing import round_to_multiple
from clipgap.utils.console import Progress, log_warnings
from clipgap.utils.device import normalize_images
from clipgap.utils.sequences import select_evenly
from clipgap.utils.sizes import MAX_STRIDE

CONTEXT_LAYER = "contexts"  # The prompt tokens that CoCoOp and APPLeNet derive from an image.
STYLE_LAYERS = ("res2", "block1")
MAX_BOXES_PER_IMAGE = 5


@dataclass(frozen=True, slots=True)
class FeaturePoint:
    vector: np.ndarray
    domain: str
    class_name: str  # Empty for a point that has no single class.


def collect_features(
    cfg: CfgNode, splits: Sequence[Split], image_count: int, layer: str = "", style: bool = False
) -> list[FeaturePoint]:
    """Return a point for each image, box or mask class, from `image_count` images per split.

    With `style`, a point is one image's channel means and standard deviations.
    """
    reader, mapper = _LayerReader(cfg, layer, style), get_task(cfg).build_test_mapper(cfg)
    points: list[FeaturePoint] = []
    for split in splits:
        samples = select_evenly(split.samples, image_count)
        domain = split.domain if sum(x.domain == split.domain for x in splits) == 1 else split.name
        loaded = load_samples(samples, mapper, cfg.DATALOADER.NUM_WORKERS)
        with Progress(f"Encoding {split.name}", len(samples)) as progress:
            for sample, (inputs, errors) in zip(samples, loaded, strict=True):
                log_warnings([f"Skipping {message}." for message in errors])
                if inputs:
                    output = reader.read(
                        inputs["image"], isinstance(sample, BoxSample | MaskSample)
                    )
                    vectors = _pool_features(output, sample, cfg.DATA.CLASSES, style)
                    points += (FeaturePoint(x.numpy(), domain, name) for x, name in vectors)
                progress.advance()
    return points


class _LayerReader:
    """Runs a model's backbone, and returns one of its outputs or that of one of its stages."""

    def __init__(self, cfg: CfgNode, layer: str, style: bool) -> None:
        self.cfg, self.style = cfg, style
        self.model: Any = build_trained_model(cfg)
        if not hasattr(self.model, "backbone"):
            raise UserError(
                f"{cfg.MODEL.WEIGHTS} has no single backbone. For a leave-one-out run, pass one of "
                "its without_DOMAIN.safetensors files."
            )
        self.outputs: dict[str, Tensor] = {}
        trunk: Any = getattr(self.model.backbone, "bottom_up", self.model.backbone)
        stages = {
            name: x for name, x in trunk.named_children() if name.startswith(("res", "block"))
        }
        for name, stage in stages.items():
            stage.register_forward_hook(lambda _, __, x, name=name: self.outputs.update({name: x}))
        self.layer = layer or next((name for name in STYLE_LAYERS if style and name in stages), "")

    @torch.no_grad()
    def read(self, image: Tensor, is_dense: bool) -> Tensor:
        """Map RGB [3, H, W] to [D] or [D, ...]. If `is_dense`, [D, h, w] covers the image."""
        model, outputs = self.model, self.outputs
        images = normalize_images([image], model.pixel_mean, model.pixel_std).tensor
        size = [round_to_multiple(side, MAX_STRIDE) for side in image.shape[1:]]
        images = F.interpolate(images, size, mode="bilinear") if is_dense else images
        with autocast(self.cfg.RUN.PRECISION, model.device):
            if hasattr(model, "encode_images"):
                features = model.encode_images(images)
                has_taps = bool(getattr(model, "feature_stages", ()))  # They follow the embedding.
                outputs["embedding"] = features[:, : model.backbone.width] if has_taps else features
                if hasattr(model, "compute_contexts"):
                    outputs[CONTEXT_LAYER] = model.compute_contexts(features).flatten(1)
            else:
                outputs |= model.backbone(images)
        default_layer = "embedding" if "embedding" in outputs else next(reversed(outputs))
        if (x := outputs.get(self.layer or default_layer)) is None:
            raise UserError(f"--layer is {self.layer}, but must be one of {', '.join(outputs)}.")
        if self.style and x.ndim < 3:
            raise UserError(f"--style needs a feature map, but the layer {self.layer} is a vector.")
        if x.ndim == 3:  # Tokens, of which the first is the class token.
            x = x[:, 1:].mT
            x = x.unflatten(2, [side // PATCH_SIZE for side in size]) if is_dense else x
        return x[0].float().cpu()


def _pool_features(
    x: Tensor, sample: Sample, classes: Sequence[str], style: bool
) -> Iterator[tuple[Tensor, str]]:
    """Yield vectors from a layer's output for `sample`, each with its class name."""
    if isinstance(sample, BoxSample | MaskSample) and not style:
        for weights, class_index in _list_regions(sample, (x.shape[1], x.shape[2])):
            yield x.flatten(1) @ weights.flatten() / weights.sum(), classes[class_index]
        return
    name = ""
    if isinstance(sample, ClassSample):
        name = sample.classes[sample.label] if sample.classes else str(sample.label)
    std, mean = torch.std_mean(x.reshape(len(x), -1), dim=1, correction=0)
    yield torch.cat([mean, std]) if style else mean, name


def _list_regions(
    sample: BoxSample | MaskSample, grid: tuple[int, int]
) -> Iterator[tuple[Tensor, int]]:
    """Yield each region's coverage [h, w] of the cells of `grid`, and its class index."""
    if isinstance(sample, MaskSample):
        labels = torch.tensor(sample.read_labels())
        for index in sorted(set(labels.unique().tolist()) - {IGNORE_INDEX}):
            yield F.adaptive_avg_pool2d((labels == index).float()[None], grid)[0], index
        return
    rows = torch.linspace(0, sample.height, grid[0] + 1)
    columns = torch.linspace(0, sample.width, grid[1] + 1)
    for index in select_evenly(range(len(sample.boxes)), MAX_BOXES_PER_IMAGE):
        x0, y0, x1, y1 = sample.boxes[index].tolist()
        weights = torch.outer(rows.clamp(y0, y1).diff(), columns.clamp(x0, x1).diff())
        if weights.any():
            yield weights, sample.classes[index]
