"""DivAlign's losses between two views of the same RoIs (Danish et al., CVPR 2024)."""

import torch
from torch import Tensor
from torch.nn import functional as F

SMOOTH_L1_BETA = 1 / 9


def compute_alignment_losses(logits: Tensor, deltas: Tensor, classes: Tensor) -> dict[str, Tensor]:
    """Return KL(corrupted ‖ clean) on all RoIs and smooth L1 on foreground box deltas.

    `logits` [2R, K + 1] and `deltas` [2R, 4 or 4K] hold the clean view, then the corrupted view.
    `classes` [R] holds ground-truth classes, with K for the background; the box loss uses only that
    class's deltas. As in Fast R-CNN, each loss is a sum divided by R. Gradients flow to both views.
    """
    num_rois, background_class = len(classes), logits.shape[1] - 1
    clean, corrupted = logits.log_softmax(dim=1).unflatten(0, (2, num_rois))
    divergence = F.kl_div(clean, corrupted, reduction="sum", log_target=True)

    deltas_per_class = deltas.unflatten(1, (-1, 4)).unflatten(0, (2, num_rois))
    class_indices = classes.clamp(max=deltas_per_class.shape[2] - 1)
    roi_indices = torch.arange(num_rois, device=classes.device)
    clean_deltas, corrupted_deltas = deltas_per_class[:, roi_indices, class_indices]
    distances = F.smooth_l1_loss(
        clean_deltas, corrupted_deltas, reduction="none", beta=SMOOTH_L1_BETA
    ).sum(dim=1)
    return {
        "loss_align_cls": divergence / max(num_rois, 1),
        "loss_align_box": (distances * (classes != background_class)).sum() / max(num_rois, 1),
    }
