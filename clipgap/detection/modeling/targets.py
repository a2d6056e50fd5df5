"""Batched versions of detectron2's box matching, label sampling and box regression loss.

All tensor sizes are known on the host, so nothing here synchronizes with the GPU.
N: images. G: ground-truth boxes, padded with empty boxes. A: anchors or proposals. S: sampled
anchors or proposals.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torchvision import ops

from clipgap.data.structures import IGNORED_CLASS
from clipgap.utils.device import to_device

IGNORE_LABEL, NEGATIVE, POSITIVE = -1, 0, 1
# Box pairs per IoU chunk, sized to fit the CPU cache or a fraction of GPU memory.
MAX_PAIRS = {"cpu": 2**19, "cuda": 2**26}
IOU_LOSSES = {
    "giou": ops.generalized_box_iou_loss,
    "diou": ops.distance_box_iou_loss,
    "ciou": ops.complete_box_iou_loss,
}


class GroundTruth(NamedTuple):
    boxes: Tensor  # [N, G, 4]
    classes: Tensor  # [N, G]
    counts: list[int]  # Number of boxes per image, excluding padding.


def gather_ground_truth(targets: Sequence[Instances], device: torch.device) -> GroundTruth:
    """Pad each image's `gt_boxes` and `gt_classes` into one batch on `device`."""
    rows = [
        torch.cat([target.gt_boxes.tensor, target.gt_classes[:, None]], dim=1) for target in targets
    ]
    padded = to_device(
        pad_sequence([*rows, rows[0].new_zeros(1, 5)], batch_first=True)[:-1], device
    )
    return GroundTruth(padded[..., :4], padded[..., 4].long(), list(map(len, rows)))


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Select `indices` [N, S] from `values` [N or 1, A, D] and return [N, S, D]."""
    indices = indices[..., None].expand(-1, -1, int(values.shape[2]))
    return values.expand(indices.shape[0], -1, -1).gather(1, indices)


def match_boxes(
    ground_truth: GroundTruth, boxes: Tensor, matcher: Matcher
) -> tuple[Tensor, Tensor]:
    """Match `boxes` [N or 1, A, 4] to the ground truth by IoU.

    Return the index of each box's best ground-truth box and its matcher label, both [N, A].
    """
    boxes = boxes.expand(len(ground_truth.boxes), -1, -1)
    pairs_per_image = ground_truth.boxes.shape[1] * boxes.shape[1]
    chunk_size, results = max(1, MAX_PAIRS[boxes.device.type] // max(pairs_per_image, 1)), []
    for start in range(0, len(boxes), chunk_size):
        chunk = slice(start, start + chunk_size)
        iou = _compute_pairwise_iou(
            ground_truth.boxes[chunk, : max(1, *ground_truth.counts[chunk])], boxes[chunk]
        )
        matched_iou, matched_indices = iou.max(dim=1)
        labels = torch.full_like(matched_indices, matcher.labels[0])
        for threshold, label in zip(matcher.thresholds[1:-1], matcher.labels[1:], strict=True):
            labels.masked_fill_(matched_iou >= threshold, label)
        if matcher.allow_low_quality_matches:
            # Each ground-truth box's best match is positive, however low its IoU.
            best_iou_per_gt = iou.amax(dim=2, keepdim=True)
            labels.masked_fill_(
                (iou == best_iou_per_gt.where(best_iou_per_gt > 0, -1)).any(dim=1), POSITIVE
            )
        results.append((matched_indices, labels))
    matched_indices, labels = map(torch.cat, zip(*results, strict=True))
    is_ignored = ground_truth.classes.gather(1, matched_indices) == IGNORED_CLASS
    return matched_indices, labels.masked_fill(is_ignored & (labels == POSITIVE), IGNORE_LABEL)


def _compute_pairwise_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the IoU [N, G, A] between `boxes1` [N, G, 4] and `boxes2` [N, A, 4]."""
    a, b = boxes1[:, :, None].unbind(3), boxes2.mT.contiguous()[:, :, None].unbind(1)
    width, height = (
        (a[i + 2].minimum(b[i + 2]) - a[i].maximum(b[i])).clamp_(min=0) for i in (0, 1)
    )
    intersection = width.mul_(height)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return intersection / union.sub_(intersection).clamp_(min=1e-12)


def sample_labels(
    labels: Tensor, num_samples: int, positive_fraction: float
) -> tuple[Tensor, Tensor]:
    """Randomly sample up to `num_samples` per image from `labels` [N, A].

    Return indices and labels, both [N, S]. Positives come first and make up at most
    `positive_fraction` of `num_samples`. Negatives follow, then IGNORED padding.
    """
    max_positives = min(int(num_samples * positive_fraction), labels.shape[1])
    num_samples = min(num_samples, labels.shape[1])
    random_keys = torch.rand(labels.shape, device=labels.device)
    positive_keys, positive_indices = random_keys.where(labels == POSITIVE, -1).topk(
        max_positives, dim=1
    )
    keys = random_keys.where(labels == NEGATIVE, -1).scatter_reduce_(
        1, positive_indices, (2 + positive_keys).where(positive_keys >= 0, -1), "amax"
    )
    keys, indices = keys.topk(num_samples, dim=1)
    return indices, labels.gather(1, indices).where(keys >= 0, IGNORE_LABEL)


def compute_box_loss(
    deltas: Tensor,
    boxes: Tensor,
    gt_boxes: Tensor,
    foreground_mask: Tensor,
    transform: Box2BoxTransform,
    loss_type: str,
    beta: float,
) -> Tensor:
    """Return the box regression loss, summed where `foreground_mask` is True.

    `deltas` are relative to `boxes`, and `gt_boxes` are the targets. All three are [..., 4].
    """
    deltas, boxes, gt_boxes = (x.reshape(-1, 4) for x in (deltas, boxes, gt_boxes))
    foreground_mask = foreground_mask.flatten()
    # Replace masked-out boxes with (0, 0, 1, 1), so that their losses stay finite.
    unit_box = torch.arange(4, device=boxes.device) // 2
    boxes, gt_boxes = (x.where(foreground_mask[:, None], unit_box) for x in (boxes, gt_boxes))
    if loss_type in IOU_LOSSES:
        losses = IOU_LOSSES[loss_type](transform.apply_deltas(deltas, boxes), gt_boxes)
        return (losses * foreground_mask).sum()
    (centers, sizes), (gt_centers, gt_sizes) = (
        ((x[:, :2] + x[:, 2:]) / 2, x[:, 2:] - x[:, :2]) for x in (boxes, gt_boxes)
    )
    gt_deltas = torch.cat([(gt_centers - centers) / sizes, (gt_sizes / sizes).log()], dim=1)
    gt_deltas = gt_deltas * to_device(torch.tensor(transform.weights), gt_deltas.device)
    losses = F.smooth_l1_loss(deltas, gt_deltas, reduction="none", beta=beta)
    return (losses * foreground_mask[:, None]).sum()
