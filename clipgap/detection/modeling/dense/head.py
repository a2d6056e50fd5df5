"""The dense head, which predicts class logits and one box at every point of the feature pyramid.

N: images. C: classes. P: points of all levels, finest level first, each in row-major order.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.backbones.pyramid import NORM_LAYERS
from clipgap.backbones.trunks import LEVELS
from clipgap.detection.modeling.text_classifier import TextClassifier
from clipgap.precision import disable_autocast

PRIOR_LOGIT = math.log(0.01 / 0.99)  # Almost every point is background.
PRIOR_BOX_SIZE = 3  # In strides: the side of a box whose predicted log size is 0.
MAX_LOG_SIZE = 6  # Keeps `exp` finite.
# An Adam step moves all of a projection's rows at once, so its effect on a logit is scaled down.
PROJECTION_SCALE = 0.25


class DenseOutput(NamedTuple):
    logits: Tensor  # [N, C, P]
    deltas: Tensor  # [N, 4, P]: the center's offset in strides, then the log width and height.
    points: Tensor  # [P, 3]: x, y and stride, in pixels.
    hidden: Sequence[Tensor] = ()  # The input [N, channels, h, w] of the last layer, by level.


class FoldedTextClassifier(TextClassifier):
    """A logit is the dot product of a class embedding and a linear projection of the features.

    Both are linear, so they fold into the `weight` and `bias` of one layer with C outputs.
    """

    def __init__(
        self, channels: int, num_classes: int, embed_dim: int, offsets: Sequence[float] = ()
    ) -> None:
        super().__init__(num_classes, embed_dim, offsets)
        self.projection = nn.Linear(channels, embed_dim)

    @property
    def weight(self) -> Tensor:
        return PROJECTION_SCALE * self.embeddings @ self.projection.weight

    @property
    def bias(self) -> Tensor:
        bias = PROJECTION_SCALE * self.embeddings @ self.projection.bias
        return bias if self.offsets is None else bias + self.offsets

    def forward(self, x: Tensor) -> Tensor:
        """Map features [..., channels] to logits [..., C]."""
        return F.linear(x, self.weight, self.bias)


class DenseHead(nn.Module):
    """3×3 convolutions that all levels share, with a normalization layer for each level."""

    def __init__(
        self, classifier: FoldedTextClassifier | nn.Linear, channels: int, depth: int, norm: str
    ) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(depth)
        )
        self.norms = nn.ModuleList(
            nn.ModuleList(NORM_LAYERS[norm](channels) for _ in range(depth)) for _ in LEVELS
        )
        self.classifier, self.regressor = classifier, nn.Linear(channels, 4)
        nn.init.zeros_(self.regressor.weight)
        nn.init.zeros_(self.regressor.bias)
        self.to(memory_format=torch.channels_last)

    def forward(self, features: dict[str, Tensor]) -> DenseOutput:
        """`features` has a map [N, channels, h, w] for each of LEVELS."""
        with disable_autocast(self.regressor.weight):
            weight = torch.cat([self.classifier.weight, self.regressor.weight])[:, :, None, None]
            bias = torch.cat([self.classifier.bias + PRIOR_LOGIT, self.regressor.bias])
        outputs, points, hidden = [], [], []
        for (name, stride), norms in zip(LEVELS.items(), self.norms, strict=True):
            x = features[name].relu()
            for conv, norm in zip(self.convs, norms.children(), strict=True):
                x = norm(conv(x)).relu()
            with disable_autocast(x):  # 16 bits would quantize boxes and tie scores.
                outputs.append(F.conv2d(x.float(), weight, bias).flatten(2))
            points.append(_build_points(x, stride))
            hidden.append(x)
        output = torch.cat(outputs, dim=2)
        return DenseOutput(output[:, :-4], output[:, -4:], torch.cat(points), hidden)

    def classify(self, hidden: Tensor) -> Tensor:
        """Map features [..., channels] in fp32 to logits [..., C]."""
        with disable_autocast(hidden):
            return self.classifier(hidden) + PRIOR_LOGIT


def decode_boxes(deltas: Tensor, points: Tensor) -> Tensor:
    """Map `deltas` [..., 4] at `points` [..., 3] to boxes [..., 4] as x0, y0, x1, y1 in pixels."""
    strides = points[..., 2:]
    centers = points[..., :2] + strides * deltas[..., :2]
    half_sizes = PRIOR_BOX_SIZE / 2 * strides * deltas[..., 2:].clamp(max=MAX_LOG_SIZE).exp()
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def _build_points(feature_map: Tensor, stride: int) -> Tensor:
    """Return the center and stride of each position of `feature_map`: [h × w, 3]."""
    axes = (torch.arange(side, device=feature_map.device) for side in feature_map.shape[2:])
    y, x = torch.meshgrid(*(stride * (axis.float() + 0.5) for axis in axes), indexing="ij")
    return torch.stack([x, y, torch.full_like(x, stride)], dim=2).flatten(0, 1)
