"""RoIAlign followed by a ResNet's last stage, reordered to reduce computation.

R: RoIs. C: feature map channels. S: half the pooler resolution.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from clipgap.backbones.layers import LastStage
from clipgap.detection.modeling.roi_align import align_rois, compute_box_weights, pool_rois

# Output bins per chunk of RoIs, sized to fit the CPU cache or to saturate a GPU.
BINS_PER_CHUNK = {"cpu": 32 * 14 * 14, "cuda": 512 * 14 * 14}


class RegionEncoder(nn.Module):
    """Equivalent to `stage(roi_align(features, boxes, resolution, aligned=True))`."""

    def __init__(
        self, stage: LastStage, resolution: int, stride: int, sampling_ratio: int = 0
    ) -> None:
        super().__init__()
        self.stage = stage
        self.resolution = resolution
        self.stride = stride
        self.sampling_ratio = sampling_ratio

    def forward(self, features: Tensor, boxes: list[Tensor]) -> Iterator[Tensor]:
        """Yield RoI features [R, 2C, S, S] in order, in one or more chunks along R.

        `features` is [N, C, H, W]. `boxes` holds one [R, 4] tensor per image, as x0, y0, x1, y1 in
        pixels.
        """
        main, shortcut = self.stage.project(features, features)
        if torch.jit.is_tracing():  # A traced graph cannot loop over chunks.
            align = partial(
                align_rois,
                boxes=boxes,
                stride=self.stride,
                output_size=self.resolution,
                sampling_ratio=self.sampling_ratio,
            )
            yield self.stage.complete(
                partial(align, main), lambda: self.stage.first_block.downsample(align(shortcut))
            )
            return
        batch_indices, row_weights, column_weights = compute_box_weights(
            boxes, self.stride, features.shape[2:], self.resolution, self.sampling_ratio
        )

        # Training uses one chunk: batch statistics need it, and all activations are stored anyway.
        bins_per_chunk = BINS_PER_CHUNK.get(features.device.type, BINS_PER_CHUNK["cpu"])
        chunk_size = max(
            1, len(batch_indices) if self.training else bins_per_chunk // self.resolution**2
        )
        chunks = (x.split(chunk_size) for x in (batch_indices, row_weights, column_weights))
        for indices, rows, columns in zip(*chunks, strict=True):
            shortcut_weights = self._halve_weights(rows), self._halve_weights(columns)
            yield self.stage.complete(
                partial(pool_rois, main, indices, rows, columns),
                partial(pool_rois, shortcut, indices, *shortcut_weights),
                inplace=True,
            )

    def _halve_weights(self, weights: Tensor) -> Tensor:
        """Fuse the shortcut's downsampling into one axis's weights: [R, 2S, L] -> [R, S, L]."""
        even, odd = weights[:, 0::2], weights[:, 1::2]
        return (even + odd) / 2 if self.stage.first_block.averages else even
