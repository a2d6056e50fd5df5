"""A batched version of detectron2's RPN, and an RPN head that is safe in mixed precision."""

from itertools import accumulate
from typing import Any

import torch
from detectron2.modeling.proposal_generator.rpn import RPN, RPN_HEAD_REGISTRY, StandardRPNHead
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import batched_nms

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
from clipgap.precision import disable_autocast
from clipgap.utils.device import to_device

# Maximum boxes per NMS call, which covers at least one image. Each call synchronizes with the
# GPU, and its cost is quadratic in the number of boxes.
MAX_NMS_BOXES = {"cpu": 0, "cuda": 25_000}
PADDING_LOGIT = -1e30  # Finite, because tracing drops detectron2's check for infinite scores.


@RPN_HEAD_REGISTRY.register()
class MixedPrecisionRPNHead(StandardRPNHead):
    """Predict in fp32: half-precision objectness scores tie, which distorts proposal ranking."""

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Per level, map [N, C, H, W] to logits [N, A, H, W] and deltas [N, 4A, H, W].

        A is the number of anchors per cell.
        """
        hidden = [self.conv(level).float() for level in features]
        with disable_autocast(hidden[0]):
            logits = [self.objectness_logits(level) for level in hidden]
            return logits, [self.anchor_deltas(level) for level in hidden]


class BatchedRPN(RPN):
    """detectron2's RPN without per-image loops, except for NMS on CPU.

    N: images. A: anchors. K: top-scoring anchors.
    """

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        gt_instances: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if torch.jit.is_tracing():
            return super().forward(images, features)
        feature_maps = [features[name] for name in self.in_features]
        anchors_per_level = [level.tensor for level in self.anchor_generator(feature_maps)]
        anchors, outputs = torch.cat(anchors_per_level)[None], self.rpn_head(feature_maps)
        logits, deltas = (
            torch.cat([x.permute(0, 2, 3, 1).flatten(1) for x in per_level], dim=1)
            for per_level in outputs
        )
        deltas = deltas.unflatten(1, (-1, 4))
        image_bounds = torch.tensor([[width, height] * 2 for height, width in images.image_sizes])
        image_bounds = to_device(image_bounds.float()[:, None], logits.device)
        losses = {}
        if gt_instances is not None:
            ground_truth = gather_ground_truth(gt_instances, logits.device)
            losses = self._compute_losses(anchors, logits, deltas, ground_truth, image_bounds)
        with torch.no_grad():
            boxes, scores, counts = self._select_proposals(
                anchors, logits, deltas, list(map(len, anchors_per_level)), image_bounds
            )
        proposals = [
            Instances(
                size,
                proposal_boxes=Boxes(image_boxes[:count]),
                objectness_logits=image_scores[:count],
            )
            for size, image_boxes, image_scores, count in zip(
                images.image_sizes, boxes, scores, counts, strict=True
            )
        ]
        return proposals, losses

    def predict_proposals(
        self, anchors: list[Boxes], logits: list[Tensor], deltas: list[Tensor], sizes: list[Any]
    ) -> list[Instances]:
        """Select the traced image's proposals, from a constant number of anchors per level.

        detectron2 sorts all anchors, and OpenVINO can return nothing from a sort of dynamic length.
        """
        count, levels = self.pre_nms_topk[self.training], []
        for level_anchors, level_logits, level_deltas in zip(anchors, logits, deltas, strict=True):
            scores, indices = F.pad(level_logits, (0, count), value=PADDING_LOGIT).topk(count)
            # The padding decodes to empty boxes, which detectron2 removes.
            rows = F.pad(
                torch.cat([level_anchors.tensor, level_deltas[0]], dim=1), (0, 0, 0, count)
            )
            rows = rows[indices[0]]
            levels.append((Boxes(rows[:, :4]), scores, rows[None, :, 4:]))
        return super().predict_proposals(*map(list, zip(*levels, strict=True)), sizes)

    def _compute_losses(
        self,
        anchors: Tensor,
        logits: Tensor,
        deltas: Tensor,
        ground_truth: GroundTruth,
        image_bounds: Tensor,
    ) -> dict[str, Tensor]:
        matched_indices, labels = match_boxes(ground_truth, anchors, self.anchor_matcher)
        if (margin := self.anchor_boundary_thresh) >= 0:
            inside = (anchors[..., :2] >= -margin) & (
                anchors[..., 2:] < image_bounds[..., 2:] + margin
            )
            labels = labels.where(inside.all(dim=2), IGNORE_LABEL)
        sampled_indices, labels = sample_labels(
            labels, self.batch_size_per_image, self.positive_fraction
        )
        positive = labels == POSITIVE
        box_inputs = (
            gather_rows(deltas, sampled_indices),
            gather_rows(anchors, sampled_indices),
            gather_rows(ground_truth.boxes, matched_indices.gather(1, sampled_indices)),
        )
        loss_args = self.box2box_transform, self.box_reg_loss_type, self.smooth_l1_beta
        losses = {
            "loss_rpn_cls": F.binary_cross_entropy_with_logits(
                logits.gather(1, sampled_indices),
                positive.float(),
                (labels != IGNORE_LABEL).float(),
                reduction="sum",
            ),
            "loss_rpn_loc": compute_box_loss(*box_inputs, positive, *loss_args),
        }
        normalizer = self.batch_size_per_image * len(logits)
        return {
            name: loss * (self.loss_weight.get(name, 1.0) / normalizer)
            for name, loss in losses.items()
        }

    def _select_proposals(
        self,
        anchors: Tensor,
        logits: Tensor,
        deltas: Tensor,
        level_sizes: list[int],
        image_bounds: Tensor,
    ) -> tuple[Tensor, Tensor, list[int]]:
        """Return boxes [N, K, 4] and logits [N, K] by descending score, and each image's count.

        Entries beyond an image's count are padding.
        """
        pre_nms_topk = self.pre_nms_topk[self.training]
        level_starts = accumulate(level_sizes, initial=0)
        topk_per_level = [
            start + level.argsort(dim=1, descending=True, stable=True)[:, :pre_nms_topk]
            for start, level in zip(level_starts, logits.split(level_sizes, dim=1), strict=False)
        ]
        topk_indices = torch.cat(topk_per_level, dim=1)
        level_ids = torch.cat(
            [torch.full_like(top[0], level) for level, top in enumerate(topk_per_level)]
        )
        scores = logits.gather(1, topk_indices).float()
        box_inputs = (gather_rows(x, topk_indices).flatten(0, 1) for x in (deltas, anchors))
        boxes = self.box2box_transform.apply_deltas(*box_inputs).view(*topk_indices.shape, 4)
        valid = boxes.isfinite().all(dim=2) & scores.isfinite()
        boxes = boxes.clamp(min=0).minimum(image_bounds)
        valid &= (boxes[..., 2:] - boxes[..., :2] > self.min_box_size).all(dim=2)
        boxes, scores = boxes.where(valid[..., None], 0), scores.where(valid, -torch.inf)
        valid &= _compute_nms_mask(boxes, scores, level_ids, len(topk_per_level), self.nms_thresh)
        scores, order = scores.where(valid, -torch.inf).sort(dim=1, descending=True, stable=True)
        post_nms_topk = self.post_nms_topk[self.training]
        return (
            gather_rows(boxes, order[:, :post_nms_topk]),
            scores,
            valid.sum(dim=1).clamp(max=post_nms_topk).tolist(),
        )


def _compute_nms_mask(
    boxes: Tensor, scores: Tensor, level_ids: Tensor, num_levels: int, iou_threshold: float
) -> Tensor:
    """Return a mask [N, K] of the boxes that NMS keeps, per image and per level.

    `level_ids` [K] holds each box's feature level, from 0 to `num_levels` - 1.
    """
    keep = torch.zeros_like(scores, dtype=torch.bool)
    chunk_size = max(1, MAX_NMS_BOXES[boxes.device.type] // len(level_ids))
    chunks = (x.split(chunk_size) for x in (boxes, scores, keep))
    for chunk_boxes, chunk_scores, chunk_keep in zip(*chunks, strict=True):
        image_ids = torch.arange(len(chunk_boxes), device=level_ids.device)[:, None]
        group_ids = (level_ids + num_levels * image_ids).flatten()
        kept_indices = batched_nms(
            chunk_boxes.flatten(0, 1), chunk_scores.flatten(), group_ids, iou_threshold
        )
        chunk_keep.view(-1).index_fill_(0, kept_indices, True)
    return keep
