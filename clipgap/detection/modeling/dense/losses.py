"""Task-aligned assignment (TOOD; Feng et al., ICCV 2021) and the dense detector's losses.

Every shape depends only on the input shapes, and no value is read on the host.

N: images. C: classes. P: points. M: boxes per image, with padding. K: candidate points per box.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from clipgap.backbones.trunks import LEVELS
from clipgap.detection.modeling.dense.head import DenseOutput, decode_boxes

PADDING_CLASS = -1
# A box's candidates are the points up to this many positions from its center, on each level. The
# cost is therefore linear in M and independent of the image size.
CANDIDATE_RADIUS = 2
MIN_BOX_SIDE = 12  # In pixels. A smaller box is widened, so that it contains a point.
POSITIVES_PER_BOX = 10
SCORE_POWER, IOU_POWER = 0.5, 4
BOX_LOSS_WEIGHT, SOFTMAX_LOSS_WEIGHT = 2.0, 0.5
EPSILON = 1e-7


class Assignment(NamedTuple):
    box_indices: Tensor  # [N, P]: the box of each point. It is arbitrary where the quality is 0.
    qualities: Tensor  # [N, P]: the target score for that box's class; 0 for the background.


def compute_dense_losses(
    output: DenseOutput,
    gt_boxes: Tensor,
    gt_classes: Tensor,
    image_size: Sequence[int],
    balance_power: float,
) -> dict[str, Tensor]:
    """Return the quality focal loss (Li et al., NeurIPS 2020), and two losses of positive points.

    Those are the GIoU loss, and a softmax loss that separates rare classes from similar ones.
    `gt_boxes` is [N, M, 4]. `gt_classes` [N, M] is PADDING_CLASS for the rows that are padding.
    A box's weight is proportional to its class's count in the batch, to the power -`balance_power`.
    It is 0 for any other negative class, which marks a box to ignore.
    """
    logits, boxes = output.logits, decode_boxes(output.deltas.mT, output.points)
    scores = logits.sigmoid()
    box_indices, qualities = assign_points(
        scores, boxes, output.points, gt_boxes, gt_classes, image_size
    )
    classes = gt_classes.gather(1, box_indices).clamp(min=0)
    targets = torch.zeros_like(logits).scatter(1, classes[:, None], qualities[:, None])
    cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    _, giou = compute_overlaps(boxes, gt_boxes.take_along_dim(box_indices[..., None], dim=1))
    box_weights = _weigh_boxes(gt_classes, logits.shape[1], balance_power)
    weights = box_weights.gather(1, box_indices).where(qualities > 0, 1)
    focal_losses = (cross_entropy * (scores - targets).square()).sum(dim=1)
    softmax_losses = -logits.log_softmax(dim=1).gather(1, classes[:, None])[:, 0]
    normalizer = (weights * qualities).sum().clamp(min=1)
    return {
        "loss_cls": (weights * focal_losses).sum() / normalizer,
        "loss_softmax": SOFTMAX_LOSS_WEIGHT
        * (weights * qualities * softmax_losses).sum()
        / normalizer,
        "loss_box_reg": BOX_LOSS_WEIGHT * (weights * qualities * (1 - giou)).sum() / normalizer,
    }


def _weigh_boxes(gt_classes: Tensor, class_count: int, power: float) -> Tensor:
    """Return weights [N, M] with a mean of 1, which are higher for the batch's rarer classes."""
    is_box, classes = gt_classes >= 0, gt_classes.clamp(min=0)
    counts = torch.zeros(class_count, device=classes.device)
    counts = counts.index_add(0, classes.flatten(), is_box.flatten().float())
    weights = is_box * counts.clamp(min=1)[classes] ** -power
    return weights * is_box.sum() / weights.sum().clamp(min=EPSILON)


@torch.no_grad()
def assign_points(
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    gt_boxes: Tensor,
    gt_classes: Tensor,
    image_size: Sequence[int],
) -> Assignment:
    """Give each box its best candidates by `scores` [N, C, P] and the IoU of `boxes` [N, P, 4].

    A point that several boxes select goes to the one that it overlaps most. A box's best point has
    its highest IoU as the quality, and its other points have proportionally less.
    """
    indices, is_valid = _list_candidates(points, gt_boxes, image_size)  # [N, M, K]
    is_valid &= gt_classes[..., None] != PADDING_CLASS
    score_indices = gt_classes[..., None].clamp(min=0) * len(points) + indices
    candidate_scores = scores.flatten(1).gather(1, score_indices.flatten(1)).view_as(indices)
    candidate_boxes = boxes.take_along_dim(indices.flatten(1)[..., None], dim=1)
    ious, _ = compute_overlaps(candidate_boxes.view(*indices.shape, 4), gt_boxes[:, :, None])
    alignments = (candidate_scores + EPSILON) ** SCORE_POWER * (ious + EPSILON) ** IOU_POWER
    alignments, ranks = alignments.where(is_valid, -1).topk(POSITIVES_PER_BOX, dim=2)
    indices, ious = indices.gather(2, ranks).flatten(1), ious.gather(2, ranks)

    def reduce_to_points(values: Tensor) -> Tensor:
        """Return the maximum of `values` [N, M × POSITIVES_PER_BOX] at each point, or else -1."""
        initial = values.new_full((len(values), len(points)), -1)
        return initial.scatter_reduce(1, indices, values, "amax")

    claims = ious.where(alignments > 0, -1).flatten(1)
    is_best = (claims >= 0) & (claims == reduce_to_points(claims).gather(1, indices))
    slots = torch.arange(indices.shape[1], device=indices.device)
    winners = reduce_to_points(slots.where(is_best, -1))  # [N, P]. This breaks ties.
    is_kept = (winners.gather(1, indices) == slots).view_as(ious)
    alignments, ious = alignments.where(is_kept, 0), ious.where(is_kept, 0)
    max_alignments = alignments.amax(2, keepdim=True).clamp(min=torch.finfo().tiny)
    qualities = (alignments / max_alignments * ious.amax(2, keepdim=True)).flatten(1)
    qualities = qualities.gather(1, winners.clamp(min=0)).where(winners >= 0, 0)
    return Assignment(winners.clamp(min=0) // POSITIVES_PER_BOX, qualities)


def _list_candidates(
    points: Tensor, gt_boxes: Tensor, image_size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return the indices of the points near each box's center, and which are inside the box."""
    centers = (gt_boxes[..., :2] + gt_boxes[..., 2:]) / 2
    half_sizes = (gt_boxes[..., 2:] - gt_boxes[..., :2]).clamp(min=MIN_BOX_SIDE) / 2
    offsets = torch.arange(-CANDIDATE_RADIUS, CANDIDATE_RADIUS + 1, device=points.device)
    level_indices, level_masks, start = [], [], 0
    for stride in LEVELS.values():
        height, width = (side // stride for side in image_size)
        x, y = ((centers / stride).long()[..., None] + offsets).unbind(2)
        x, y = x[..., None, :], y[..., None]
        level_indices.append((start + y * width + x).flatten(2))
        level_masks.append(((x >= 0) & (x < width) & (y >= 0) & (y < height)).flatten(2))
        start += height * width
    is_in_image = torch.cat(level_masks, dim=2)
    indices = torch.cat(level_indices, dim=2) * is_in_image
    distances = (points[:, :2][indices] - centers[:, :, None]).abs()
    return indices, is_in_image & (distances < half_sizes[:, :, None]).all(dim=3)


def compute_overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalized IoU [...] of broadcastable boxes [..., 4]."""

    def compute_area(start: Tensor, end: Tensor) -> Tensor:
        width, height = (end - start).clamp(min=0).unbind(-1)
        return width * height

    (start_1, end_1), (start_2, end_2) = first.chunk(2, dim=-1), second.chunk(2, dim=-1)
    intersection = compute_area(start_1.maximum(start_2), end_1.minimum(end_2))
    union = compute_area(start_1, end_1) + compute_area(start_2, end_2) - intersection + EPSILON
    hull = compute_area(start_1.minimum(start_2), end_1.maximum(end_2)) + EPSILON
    iou = intersection / union
    return iou, iou - (hull - union) / hull
