"""Segmentation losses.

N: images. C: classes. P: pixels. Unlabeled pixels have the label IGNORE_INDEX.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from clipgap.data.formats.label_maps import IGNORE_INDEX


def upsample(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize `logits` [N, C, h, w] bilinearly to [N, C, *size]."""
    return F.interpolate(logits, size, mode="bilinear", align_corners=True)


def compute_segmentation_losses(
    logits: Tensor, labels: Tensor, lovasz_weight: float
) -> dict[str, Tensor]:
    """Return the losses of `logits` [N, C, h, w], upsampled to the size of `labels` [N, H, W].

    The losses are 0 if every pixel is ignored.
    """
    log_probabilities = upsample(logits, labels.shape[1:]).log_softmax(dim=1)
    losses = {"loss_ce": compute_cross_entropy(log_probabilities, labels)}
    if lovasz_weight:
        losses["loss_lovasz"] = lovasz_weight * compute_lovasz_loss(log_probabilities.exp(), labels)
    return losses


def compute_cross_entropy(log_probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy over labeled pixels, or 0 if there are none.

    `log_probabilities` is [N, C, ...] and `labels` is [N, ...].
    """
    total = F.nll_loss(log_probabilities, labels, ignore_index=IGNORE_INDEX, reduction="sum")
    return total / (labels != IGNORE_INDEX).sum().clamp(min=1)


def compute_lovasz_loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return the Lovász-softmax loss (Berman et al., CVPR 2018).

    `probabilities` is [N, C, H, W] and `labels` is [N, H, W]. The loss is computed over all pixels
    of the batch and averaged over the classes present.
    """
    classes = torch.arange(probabilities.shape[1], device=labels.device)
    labels = labels.flatten()
    class_masks = labels == classes[:, None]  # [C, P]
    # An ignored pixel has zero error, so it sorts last and affects no other pixel's weight.
    scores = probabilities.transpose(0, 1).contiguous().flatten(1)
    errors = torch.where(class_masks, 1 - scores, scores) * (labels != IGNORE_INDEX).to(scores)
    weights = _compute_lovasz_weights(errors.detach(), class_masks)
    return torch.dot(errors.flatten(), weights.flatten())


def _compute_lovasz_weights(errors: Tensor, class_masks: Tensor) -> Tensor:
    """Return each pixel's increment [C, P] to the Jaccard loss, taking errors in descending order.

    The increments use a closed form: computed as differences of the loss, most would round to zero
    in fp32.
    """
    order = _sort_indices_descending(errors)
    class_masks = class_masks.gather(1, order)
    cumulative_counts = class_masks.cumsum(dim=1, dtype=torch.int32)
    class_sizes = cumulative_counts[:, -1:].clone()
    intersections = cumulative_counts.neg_().add_(class_sizes).to(errors.dtype)
    unions = intersections + torch.arange(1, errors.shape[1] + 1, device=errors.device).to(errors)
    increments = intersections.div_((unions - 1).clamp_(min=1))
    increments.masked_fill_(class_masks, 1).div_(unions)
    increments /= class_sizes.count_nonzero().clamp(min=1)  # They are 0 for absent classes.
    return unions.scatter_(1, order, increments)


def _sort_indices_descending(values: Tensor) -> Tensor:
    """Return the descending `argsort` of each row of the non-negative `values` [C, P]."""
    if not values.is_cpu:
        return values.argsort(dim=1, descending=True)
    # NumPy sorts integers with SIMD, several times faster than argsort in NumPy or PyTorch.
    # Non-negative floats sort like their bit patterns; the low 32 bits of a key hold the index.
    bits = values.float().view(torch.int32).long()
    keys = bits.mul_(-(2**32)).add_(torch.arange(values.shape[1]))
    keys.numpy().sort(axis=1)
    return keys.bitwise_and_(2**32 - 1)
