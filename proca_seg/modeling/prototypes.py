"""Class prototypes and the pixel-to-prototype contrastive loss.

P: pixels. C: classes. D: channels.
"""

from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.data.formats.label_maps import IGNORE_INDEX
from clipgap.precision import disable_autocast
from proca_seg.modeling.losses import compute_cross_entropy

LEVELS = ("feature", "output")
DOMAINS = ("source", "target")


def flatten_pixels(x: Tensor) -> Tensor:
    """Flatten [N, D, h, w] to [P, D] in at least fp32. Channels-last fp32 input is not copied."""
    return x.permute(0, 2, 3, 1).flatten(0, 2).to(torch.promote_types(x.dtype, torch.float32))


@torch.no_grad()
def compute_class_totals(pixels: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Return each class's feature sum and, in the last column, pixel count: [C, D + 1] in fp64.

    `pixels` is [P, D] and `labels` is [P].
    """
    class_masks = labels == torch.arange(num_classes, device=labels.device)[:, None]
    with disable_autocast(pixels):
        sums = class_masks.to(pixels.dtype) @ pixels
    return torch.cat([sums.double(), class_masks.sum(dim=1, keepdim=True).double()], dim=1)


class Prototypes(nn.Module):
    """Per-class mean pixel features, synchronized across processes.

    `update` is "fixed" to keep the initial means, "cumulative" for the mean of all pixels so far,
    or "mixed" for a weighted average of the source and target means.
    """

    # `compute_class_totals` per domain, [2, C, D + 1]. fp64, since fp32 counts saturate at 2²⁴.
    totals: Tensor

    def __init__(
        self, num_classes: int, channels: int, update: str, source_weight: float = 0.5
    ) -> None:
        super().__init__()
        self.update, self.source_weight = update, source_weight
        shape = len(DOMAINS), num_classes, channels + 1
        self.register_buffer("totals", torch.zeros(shape, dtype=torch.float64))

    def initialize(self, source_totals: Tensor) -> None:
        self.totals.zero_()[0] = source_totals

    def add(self, source: tuple[Tensor, Tensor], target: tuple[Tensor, Tensor]) -> None:
        """Accumulate each domain's pixels [P, D] and labels [P]. Every process must call this."""
        if self.update == "fixed":
            return
        num_classes = self.totals.shape[1]
        totals = torch.stack(
            [compute_class_totals(*domain, num_classes) for domain in (source, target)]
        )
        if comm.get_world_size() > 1:
            dist.all_reduce(totals)
        self.totals += totals

    def compute_means(self) -> tuple[Tensor, Tensor]:
        """Return the prototypes [C, D] and a mask [C] of the classes with at least one pixel."""
        sums, counts = self.totals[..., :-1], self.totals[..., -1:]
        weights = counts
        if self.update == "mixed":  # A class seen in only one domain uses that domain's mean.
            domain_weights = torch.full_like(counts, self.source_weight)
            domain_weights[1].fill_(1 - self.source_weight)
            weights = torch.where((counts > 0).all(dim=0), domain_weights, counts)
        weighted_sum = (weights * sums / counts.clamp(min=1)).sum(dim=0)
        return weighted_sum / weights.sum(dim=0).clamp(min=1), counts.sum(dim=(0, 2)) > 0

    def compute_contrast_loss(
        self, pixels: Tensor, labels: Tensor, temperature: float, normalize: bool = True
    ) -> Tensor:
        """Return the cross-entropy of pixel-prototype similarities / `temperature`.

        A similarity is a cosine if `normalize`, and otherwise a dot product.
        `pixels` is [P, D] and `labels` is [P]. A class without a prototype is excluded from the
        softmax, and its pixels are ignored.
        """
        prototypes, has_prototype = self.compute_means()
        with disable_autocast(pixels):
            if normalize:
                directions = F.normalize(prototypes, dim=1).to(pixels.dtype)
                logits = _CosineSimilarity.apply(pixels, directions) / temperature
            else:
                logits = pixels @ prototypes.to(pixels.dtype).T / temperature
        logits = logits.masked_fill(~has_prototype, torch.finfo(logits.dtype).min / 2)
        labels = labels.where(has_prototype[labels.clamp(max=len(has_prototype) - 1)], IGNORE_INDEX)
        return compute_cross_entropy(logits.log_softmax(dim=1), labels)


class _CosineSimilarity(torch.autograd.Function):
    """Cosine similarity [P, C] between pixels [P, D] and unit vectors [C, D].

    The gradient is the only [P, D] tensor that is allocated.
    """

    @staticmethod
    def forward(ctx: Any, pixels: Tensor, directions: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(pixels, dim=1, keepdim=True)
        # An all-zero pixel has no direction, so its gradient is zero.
        inverse_norms = torch.where(norms > 0, 1 / norms, 0)
        cosines = (pixels @ directions.T) * inverse_norms
        ctx.save_for_backward(pixels, directions, inverse_norms, cosines)
        return cosines

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        pixels, directions, inverse_norms, cosines = ctx.saved_tensors
        gradient = gradient * inverse_norms
        radial_component = (gradient * cosines).sum(dim=1, keepdim=True) * inverse_norms
        return (gradient @ directions).addcmul_(pixels, radial_component, value=-1), None


def select_confident_labels(logits: Tensor, confidence: str, threshold: float) -> Tensor:
    """Map `logits` [N, C, h, w] to labels [N, h, w], with IGNORE_INDEX below `threshold`.

    `confidence` selects whether the maximum "logit" or "probability" is thresholded.
    """
    scores, labels = (logits if confidence == "logit" else logits.softmax(dim=1)).max(dim=1)
    return labels.where(scores >= threshold, IGNORE_INDEX)
