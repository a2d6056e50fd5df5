"""The base class of the RoI heads: RoI sampling, classification, box regression and losses.

R: number of RoIs. Boxes are (x0, y0, x1, y1) in pixels, in one [R, 4] tensor per image.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import FastRCNNOutputLayers, ROIHeads
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from clipgap.clip.towers import get_architecture
from clipgap.detection.modeling.alignment import compute_alignment_losses
from clipgap.detection.modeling.targets import (
    IGNORE_LABEL,
    POSITIVE,
    GroundTruth,
    compute_box_loss,
    gather_ground_truth,
    gather_rows,
    match_boxes,
    sample_labels,
)
from clipgap.detection.modeling.text_classifier import TextClassifier
from clipgap.precision import disable_autocast
from clipgap.tracing import lower_threshold


class BoxHeads(ROIHeads, ABC):
    """Base class for RoI heads. Subclasses implement `describe`.

    If `align_weight` is nonzero, the second half of a training batch is another view of the first.
    """

    # Assigned by each subclass: module order determines the order of checkpointed optimizer state.
    box_predictor: FastRCNNOutputLayers

    def __init__(self, *, in_feature: str, align_weight: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.in_feature, self.align_weight = in_feature, align_weight

    @staticmethod
    def get_shared_arguments(cfg: CfgNode, channels: int) -> dict[str, Any]:
        """Return the common constructor arguments, for a box regressor with `channels` inputs."""
        num_classes = len(cfg.DATA.CLASSES)
        predictor = FastRCNNOutputLayers(cfg, ShapeSpec(channels=channels), num_classes=num_classes)
        if cfg.MODEL.CLASSIFIER.TYPE != "linear":
            text_dim = get_architecture(cfg.MODEL.CLIP)["embed_dim"]
            predictor.cls_score = TextClassifier(
                num_classes, text_dim, cfg.MODEL.CLASSIFIER.OFFSETS
            )
        return ROIHeads.from_config(cfg) | {
            "num_classes": num_classes,
            "in_feature": cfg.MODEL.ROI_HEADS.IN_FEATURES[0],
            "box_predictor": predictor,
            "align_weight": cfg.DIVERSIFY.ALIGN_WEIGHT,
        }

    def load_pretrained(self, modules: Any) -> None:
        """Copy weights from the pretrained network's `modules`. By default, do nothing."""

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        return []

    @abstractmethod
    def describe(self, features: dict[str, Tensor], boxes: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the input features of the classifier and the box regressor, one row per RoI."""

    def predict(self, features: dict[str, Tensor], boxes: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return logits [R, classes + 1] and box deltas [R, 4 or 4 × classes], in fp32."""
        class_features, box_features = self.describe(features, boxes)
        # Cosine similarities are scaled by 100, so half precision would produce tied scores.
        with disable_autocast(box_features):
            logits = self.box_predictor.cls_score(class_features.float())
            return logits, self.box_predictor.bbox_pred(box_features.float())

    def detect_objects(
        self,
        features: dict[str, Tensor],
        proposals: list[Instances],
        score_threshold: Tensor | float,
    ) -> list[Instances]:
        """Return each image's detections above `score_threshold`, after NMS."""
        predictor = self.box_predictor
        outputs = self.predict(features, [x.proposal_boxes.tensor for x in proposals])
        probabilities = predictor.predict_probs(outputs, proposals)
        return fast_rcnn_inference(
            predictor.predict_boxes(outputs, proposals),
            probabilities,
            [x.image_size for x in proposals],
            lower_threshold(score_threshold, probabilities[0][:, :-1]),
            predictor.test_nms_thresh,
            predictor.test_topk_per_image,
        )[0]

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if targets is None:
            threshold = self.box_predictor.test_score_thresh
            return self.detect_objects(features, proposals, threshold), {}
        boxes = [x.proposal_boxes.tensor for x in proposals]
        view_count = 2 if self.align_weight else 1
        image_count = len(boxes) // view_count
        ground_truth = gather_ground_truth(targets[:image_count], boxes[0].device)
        boxes, classes, gt_boxes = self._sample_rois(boxes[:image_count], ground_truth)
        logits, deltas = self.predict(features, boxes * view_count)
        losses = self._compute_losses(
            logits,
            deltas,
            torch.cat(boxes * view_count),
            classes.repeat(view_count),
            gt_boxes.repeat(view_count, 1),
        )
        if self.align_weight:
            alignment_losses = compute_alignment_losses(logits, deltas, classes)
            losses |= {name: self.align_weight * loss for name, loss in alignment_losses.items()}
        return [], losses

    @torch.no_grad()
    def _sample_rois(
        self, proposals: list[Tensor], ground_truth: GroundTruth
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return per-image RoIs, and their concatenated classes [R] and gt boxes [R, 4]."""
        boxes = pad_sequence([*proposals, proposals[0].new_zeros(1, 4)], batch_first=True)[:-1]
        if self.proposal_append_gt:
            boxes = torch.cat([boxes, ground_truth.boxes], dim=1)
        gt_indices, labels = match_boxes(ground_truth, boxes, self.proposal_matcher)
        is_nonempty = (boxes[..., 2:] > boxes[..., :2]).all(dim=2)  # False for padding.
        labels = labels.where(is_nonempty, IGNORE_LABEL)
        sampled_indices, labels = sample_labels(
            labels, self.batch_size_per_image, self.positive_fraction
        )
        gt_indices = gt_indices.gather(1, sampled_indices)
        classes = ground_truth.classes.gather(1, gt_indices).where(
            labels == POSITIVE, self.num_classes
        )
        # Remove the padding, which would affect batch statistics. The synchronization is cheap,
        # because the GPU has just been synchronized.
        counts = (labels != IGNORE_LABEL).sum(dim=1).tolist()
        padded = (
            gather_rows(boxes, sampled_indices),
            classes,
            gather_rows(ground_truth.boxes, gt_indices),
        )
        rois, gt_classes, gt_boxes = (
            [row[:count] for row, count in zip(tensor, counts, strict=True)] for tensor in padded
        )
        return rois, torch.cat(gt_classes), torch.cat(gt_boxes)

    def _compute_losses(
        self, logits: Tensor, deltas: Tensor, boxes: Tensor, classes: Tensor, gt_boxes: Tensor
    ) -> dict[str, Tensor]:
        predictor, per_class_deltas = self.box_predictor, deltas.unflatten(1, (-1, 4))
        gt_class_deltas = gather_rows(
            per_class_deltas, classes.clamp(max=per_class_deltas.shape[1] - 1)[:, None]
        )
        box_loss_args = (
            predictor.box2box_transform,
            predictor.box_reg_loss_type,
            predictor.smooth_l1_beta,
        )
        losses = {
            "loss_cls": F.cross_entropy(logits, classes, reduction="sum"),
            "loss_box_reg": compute_box_loss(
                gt_class_deltas, boxes, gt_boxes, classes < self.num_classes, *box_loss_args
            ),
        }
        roi_count = max(len(classes), 1)
        return {
            name: loss * (predictor.loss_weight.get(name, 1.0) / roi_count)
            for name, loss in losses.items()
        }
