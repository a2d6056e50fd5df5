"""Reference implementation of ProCA: the test oracle and the benchmark baseline.

Like the authors' code, it uses fp32, eager mode, one sort per class and masked feature copies.
"""

import torch
import torchvision
from torch import nn
from torch.nn import functional as F

IGNORE_INDEX = 255
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class ReferenceDeepLab(nn.Module):
    def __init__(self, name, num_classes):
        super().__init__()
        self.resnet = torchvision.models.get_model(
            name, replace_stride_with_dilation=[False, True, True]
        )
        del self.resnet.fc
        self.head = nn.ModuleList(
            nn.Conv2d(2048, num_classes, 3, padding=rate, dilation=rate) for rate in (6, 12, 18, 24)
        )
        for conv in self.head:
            nn.init.normal_(conv.weight, std=0.01)

    def forward(self, images):
        """Map RGB images [N, 3, H, W] in [0, 255] to (features, logits) at stride 8."""
        x = (images / 255 - MEAN.to(images.device)) / STD.to(images.device)
        for layer in list(self.resnet.children())[:-1]:
            x = layer(x)
        return x, sum(conv(x) for conv in self.head)


def upsample(logits, size):
    return F.interpolate(logits, size, mode="bilinear", align_corners=True)


def compute_lovasz_loss(probabilities, labels):
    valid = labels != IGNORE_INDEX
    probabilities, labels = probabilities.permute(0, 2, 3, 1)[valid], labels[valid]
    losses = []
    for index in range(probabilities.shape[1]):
        foreground = (labels == index).to(probabilities.dtype)
        if foreground.sum() == 0:
            continue
        errors, order = (foreground - probabilities[:, index]).abs().sort(descending=True)
        foreground = foreground[order]
        gt_area = foreground.sum()
        jaccard = 1 - (gt_area - foreground.cumsum(0)) / (gt_area + (1 - foreground).cumsum(0))
        losses.append(errors @ jaccard.diff(prepend=jaccard.new_zeros(1)))
    return sum(losses) / len(losses)


def compute_segmentation_loss(logits, labels):
    logits = upsample(logits, labels.shape[1:])
    cross_entropy = F.cross_entropy(logits, labels, ignore_index=IGNORE_INDEX)
    return cross_entropy + 0.75 * compute_lovasz_loss(logits.softmax(dim=1), labels)


class ReferencePrototypes:
    def __init__(self, means, counts):
        self.means, self.counts = means, counts

    def update(self, pixels, labels):
        pixels, labels = pixels.detach()[labels != IGNORE_INDEX], labels[labels != IGNORE_INDEX]
        one_hot = F.one_hot(labels, len(self.counts)).to(pixels.dtype)
        sums = (pixels[:, None, :] * one_hot[:, :, None]).sum(dim=0)
        counts = self.counts + one_hot.sum(dim=0)
        self.means = (self.counts[:, None] * self.means + sums) / counts.clamp(min=1)[:, None]
        self.counts = counts

    def compute_contrast_loss(self, pixels, labels, temperature):
        pixels, labels = pixels[labels != IGNORE_INDEX], labels[labels != IGNORE_INDEX]
        similarities = F.normalize(pixels, dim=1) @ F.normalize(self.means, dim=1).T
        return F.cross_entropy(similarities / temperature, labels)


def compute_contrast_losses(banks, source, target, temperature=50):
    """Update the prototype bank of each level and return the contrastive losses.

    `source` and `target` are tuples of (features, logits, labels at feature resolution).
    """
    losses = {}
    for index, (level, bank) in enumerate(banks.items()):
        domains = {
            name: (x[index].permute(0, 2, 3, 1).contiguous().flatten(0, 2), x[2].flatten())
            for name, x in (("target", target), ("source", source))
        }
        for pixels in domains.values():
            bank.update(*pixels)
        for name, pixels in domains.items():
            losses[f"loss_{level}_{name}"] = bank.compute_contrast_loss(*pixels, temperature)
    return losses


def compute_adaptation_loss(network, banks, source, labels, target, temperature=50):
    source_outputs, target_outputs = network(source), network(target)
    max_logits, pseudo_labels = target_outputs[1].detach().max(dim=1)
    pseudo_labels[max_logits < 0.9] = IGNORE_INDEX
    domains = (*source_outputs, labels[:, ::8, ::8]), (*target_outputs, pseudo_labels)
    contrast_losses = compute_contrast_losses(banks, *domains, temperature)
    return compute_segmentation_loss(source_outputs[1], labels) + sum(contrast_losses.values())


def compute_class_thresholds(confidences, classes, num_classes, quantile=0.6, cap=0.9):
    thresholds = []
    for index in range(num_classes):
        sorted_confidences = sorted(confidences[classes == index].tolist())
        rank = min(round(quantile * len(sorted_confidences)), len(sorted_confidences) - 1)
        thresholds.append(min(cap, sorted_confidences[rank]) if sorted_confidences else 0)
    return torch.tensor(thresholds, dtype=confidences.dtype)
