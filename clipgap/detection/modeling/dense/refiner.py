"""A second prediction at each point, from features sampled across its first box.

This is VarifocalNet's star-shaped feature (Zhang et al., CVPR 2021), on a 4×4 grid.
N: images. K: points.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.backbones.trunks import LEVELS
from clipgap.detection.modeling.dense.head import decode_boxes
from clipgap.precision import disable_autocast

SAMPLED_LEVEL = "p3"
# From the box's center, in units of its size. The outer ones are just outside of it.
SAMPLE_OFFSETS = (-9 / 16, -3 / 16, 3 / 16, 9 / 16)
SAMPLE_CHANNELS = 32
DELTA_SCALE = 0.25


class BoxRefiner(nn.Module):
    """A point's own features do not show whether its box fits the object. These samples do."""

    offsets: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        offsets = torch.cartesian_prod(*[torch.tensor(SAMPLE_OFFSETS)] * 2)
        self.register_buffer("offsets", offsets, persistent=False)
        self.reduce = nn.Conv2d(channels, SAMPLE_CHANNELS, 1)
        self.read_samples = nn.Linear(len(offsets) * SAMPLE_CHANNELS, channels)
        self.read_point, self.norm = nn.Linear(channels, channels), nn.LayerNorm(channels)
        self.regressor = nn.Linear(channels, 4)
        nn.init.zeros_(self.regressor.weight)
        nn.init.zeros_(self.regressor.bias)

    def forward(
        self, features: dict[str, Tensor], hidden: Tensor, deltas: Tensor, points: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return new `hidden` [N, K, channels] and `deltas` [N, K, 4], both in fp32.

        `points` is [K, 3] or [N, K, 3], and `features` is the pyramid.
        """
        feature_map, deltas = self.reduce(features[SAMPLED_LEVEL]), deltas.detach()
        with disable_autocast(deltas):
            starts, ends = decode_boxes(deltas, points).chunk(2, dim=2)
            sizes = ends - starts
            positions = (starts + sizes / 2)[:, :, None] + sizes[:, :, None] * self.offsets
            height, width = (LEVELS[SAMPLED_LEVEL] * side for side in feature_map.shape[2:])
            grid = torch.stack([positions[..., 0] / width, positions[..., 1] / height], dim=3)
            samples = F.grid_sample(
                feature_map.float().contiguous(), 2 * grid - 1, align_corners=False
            )
        hidden = self.read_samples(samples.transpose(1, 2).flatten(2)) + self.read_point(hidden)
        with disable_autocast(deltas):
            hidden = self.norm(hidden.float()).relu()
            shifts, log_scales = (DELTA_SCALE * self.regressor(hidden)).chunk(2, dim=2)
            return hidden, deltas + torch.cat([shifts * sizes / points[..., 2:], log_scales], dim=2)
