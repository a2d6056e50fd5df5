"""Training objectives of the adaptation and self-training stages. N: images. C: classes."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.data.formats.label_maps import IGNORE_INDEX
from clipgap.engine.ema import ModelEMA
from proca_seg.modeling.losses import compute_segmentation_losses
from proca_seg.modeling.prototypes import (
    DOMAINS,
    LEVELS,
    Prototypes,
    flatten_pixels,
    select_confident_labels,
)
from proca_seg.modeling.pseudo_labels import compute_pseudo_labels
from proca_seg.modeling.segmenter import Inputs, Segmenter


class Objective(nn.Module, ABC):
    """Map one batch per domain to losses in training mode; run `result` in eval mode."""

    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__()
        self.segmenter = segmenter

    @property
    def result(self) -> Segmenter:
        return self.segmenter

    def forward(self, inputs: Any) -> Any:
        if not self.training:
            return self.result(inputs)
        return self.compute_losses(inputs.get("source", []), inputs.get("target", []))

    @abstractmethod
    def compute_losses(self, source: Inputs, target: Inputs) -> dict[str, Tensor]: ...


class ContrastAdaptation(Objective):
    """The source segmentation loss, plus prototype contrastive losses on both domains."""

    @configurable
    def __init__(
        self,
        *,
        segmenter: Segmenter,
        weights: Mapping[str, float],
        lovasz_weight: float,
        update: str,
        source_weight: float,
        temperature: float,
        confidence: str,
        threshold: float,
        normalize: bool = True,
    ) -> None:
        """`weights` has a key such as "feature_target" for each level and domain."""
        super().__init__(segmenter)
        self.weights, self.lovasz_weight = weights, lovasz_weight
        self.temperature, self.confidence, self.threshold = temperature, confidence, threshold
        self.normalize = normalize
        num_classes, feature_dim = segmenter.class_count, segmenter.feature_channels
        self.prototypes = nn.ModuleDict()
        for level, dim in zip(LEVELS, (feature_dim, num_classes), strict=True):
            if any(weights[f"{level}_{domain}"] for domain in DOMAINS):
                self.prototypes[level] = Prototypes(num_classes, dim, update, source_weight)

    @classmethod
    def from_config(cls, cfg: CfgNode, segmenter: Segmenter) -> dict[str, Any]:
        adapt = cfg.PROCA.ADAPT
        return {
            "segmenter": segmenter,
            "weights": {key.lower(): weight for key, weight in adapt.CONTRAST.items()},
            "lovasz_weight": adapt.LOVASZ_WEIGHT,
            "update": adapt.PROTOTYPE_UPDATE,
            "source_weight": adapt.SOURCE_SHARE,
            "temperature": adapt.TEMPERATURE,
            "confidence": adapt.CONFIDENCE,
            "threshold": adapt.THRESHOLD,
            "normalize": adapt.SIMILARITY == "cosine",
        }

    def compute_losses(self, source: Inputs, target: Inputs) -> dict[str, Tensor]:
        segmenter = self.segmenter
        source_labels = segmenter.preprocess_labels(source)
        # Each domain uses separate batch statistics. The target batch updates the running
        # statistics even if it has no loss.
        source_outputs = segmenter.encode(segmenter.preprocess_images(source))
        losses = compute_segmentation_losses(source_outputs[1], source_labels, self.lovasz_weight)
        if not target:
            return losses
        with torch.set_grad_enabled(any(self.weights[f"{level}_target"] for level in LEVELS)):
            target_outputs = segmenter.encode(segmenter.preprocess_images(target))
        target_logits = target_outputs[1].detach()
        pseudo_labels = select_confident_labels(target_logits, self.confidence, self.threshold)
        is_valid = segmenter.downsample_labels(segmenter.preprocess_labels(target)) != IGNORE_INDEX
        pseudo_labels = pseudo_labels.where(is_valid, IGNORE_INDEX)
        return losses | self.compute_contrast_losses(
            (*source_outputs, segmenter.downsample_labels(source_labels)),
            (*target_outputs, pseudo_labels),
        )

    def compute_contrast_losses(
        self, source: tuple[Tensor, ...], target: tuple[Tensor, ...]
    ) -> dict[str, Tensor]:
        """Update the prototypes and return the contrastive losses.

        `source` and `target` are each (features, logits, downsampled labels).
        """
        losses = {}
        for level, prototypes in self.prototypes.items():
            assert isinstance(prototypes, Prototypes)
            pixels = [
                (flatten_pixels(x[LEVELS.index(level)]), x[2].flatten()) for x in (source, target)
            ]
            prototypes.add(*pixels)
            for domain, domain_pixels in zip(DOMAINS, pixels, strict=True):
                if weight := self.weights[term := f"{level}_{domain}"]:
                    loss = prototypes.compute_contrast_loss(
                        *domain_pixels, self.temperature, self.normalize
                    )
                    losses[f"loss_{term}"] = weight * loss
        return losses


class SelfTraining(Objective):
    """The loss on target pseudo-labels, with three optional extensions to ProCA.

    The extensions are a supervised source loss, cross-domain ClassMix (Tranheden et al., WACV 2021)
    and an EMA teacher (Tarvainen and Valpola, NeurIPS 2017).
    """

    thresholds: Tensor  # [C]: confidence thresholds for the teacher's pseudo-labels.

    @configurable
    def __init__(
        self,
        *,
        segmenter: Segmenter,
        lovasz_weight: float,
        source_weight: float,
        class_mix: bool,
        teacher_decay: float,
    ) -> None:
        super().__init__(segmenter)
        self.lovasz_weight, self.source_weight = lovasz_weight, source_weight
        self.class_mix, self.ema = class_mix, ModelEMA(teacher_decay)
        self.teacher = copy.deepcopy(segmenter).requires_grad_(False) if teacher_decay else None
        self.register_buffer("thresholds", torch.zeros(segmenter.class_count))

    @classmethod
    def from_config(cls, cfg: CfgNode, segmenter: Segmenter) -> dict[str, Any]:
        settings = cfg.PROCA.SELF_TRAIN
        return {
            "segmenter": segmenter,
            "lovasz_weight": settings.LOVASZ_WEIGHT,
            "source_weight": settings.SOURCE_WEIGHT,
            "class_mix": settings.CLASS_MIX,
            "teacher_decay": settings.TEACHER_DECAY,
        }

    @property
    def result(self) -> Segmenter:
        return self.segmenter if self.teacher is None else self.teacher

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.teacher is not None:
            self.teacher.eval()
        return self

    def compute_losses(self, source: Inputs, target: Inputs) -> dict[str, Tensor]:
        segmenter = self.segmenter
        images, labels = segmenter.preprocess_images(target), segmenter.preprocess_labels(target)
        if self.teacher is not None:
            teacher_labels = self._run_teacher(self.teacher, target)
            labels = teacher_labels.where(labels != IGNORE_INDEX, IGNORE_INDEX)
        losses = {}
        if source:
            source_batch = segmenter.preprocess_images(source), segmenter.preprocess_labels(source)
            if self.source_weight:
                for name, loss in self._compute_supervised_losses(*source_batch).items():
                    losses[f"{name}_source"] = self.source_weight * loss
            if self.class_mix:
                images, labels = mix_classes(source_batch, (images, labels), len(self.thresholds))
        return losses | self._compute_supervised_losses(images, labels)

    def _compute_supervised_losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.segmenter.encode(images)[1]
        return compute_segmentation_losses(logits, labels, self.lovasz_weight)

    @torch.no_grad()
    def _run_teacher(self, teacher: Segmenter, target: Inputs) -> Tensor:
        """Update the EMA teacher, and label the images as they were before color augmentation."""
        teacher_state, student_state = (
            [x for x in model.state_dict().values() if x.is_floating_point()]
            for model in (teacher, self.segmenter)
        )
        self.ema.update(teacher_state, student_state)
        images = teacher.preprocess_images(target, "original_image")
        return compute_pseudo_labels(teacher.encode(images)[1], images.shape[2:], self.thresholds)


def mix_classes(
    source: tuple[Tensor, Tensor], target: tuple[Tensor, Tensor], num_classes: int
) -> tuple[Tensor, Tensor]:
    """Paste a random half of each source image's classes onto its target image.

    `source` and `target` are (images [N, 3, H, W], labels [N, H, W]). The result has the size of
    `target`.
    """
    (images, labels), (height, width) = source, target[1].shape[1:]
    padding = 0, width - labels.shape[2], 0, height - labels.shape[1]  # Negative padding crops.
    images, labels = F.pad(images, padding), F.pad(labels, padding, value=IGNORE_INDEX)
    flat_labels = labels.flatten(1).clamp(max=num_classes)  # IGNORE_INDEX maps to the last column.
    is_present = flat_labels.new_zeros(len(labels), num_classes + 1, dtype=torch.bool)
    is_present.scatter_(1, flat_labels, True)
    is_present[:, num_classes] = False
    sort_keys = torch.rand(is_present.shape, device=labels.device) - is_present.float()
    ranks = sort_keys.argsort().argsort()
    is_selected = ranks < (is_present.sum(dim=1, keepdim=True) + 1) // 2
    paste_mask = is_selected.gather(1, flat_labels).view_as(labels)
    return images.where(paste_mask[:, None], target[0]), labels.where(paste_mask, target[1])
