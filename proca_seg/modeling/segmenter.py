"""The base class of segmenters, and DeepLabv2.

N: images. C: classes. D: feature channels. h, w: feature map size.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, build_sem_seg_head
from detectron2.structures import ImageList
from torch import Tensor, nn

from clipgap.backbones.networks import build_resnet
from clipgap.data.formats.label_maps import IGNORE_INDEX
from clipgap.engine.new_classes import extend_layer
from clipgap.hooks.attach import build_hooked_backbone
from clipgap.precision import disable_autocast
from clipgap.tracing import is_building_graph, scaled
from clipgap.utils.device import normalize_images, register_pixel_statistics, to_device
from proca_seg.modeling.backbone import DilatedResNet
from proca_seg.modeling.head import DeepLabV2Head
from proca_seg.modeling.losses import upsample
from proca_seg.modeling.tiling import predict_tiles

Inputs = list[dict[str, Any]]
ELEMENTS_PER_CHUNK = {
    "cpu": 2**18,
    "cuda": 2**26,
}  # Sized to fit the CPU cache or to saturate a GPU.


class Segmenter(nn.Module):
    """A backbone and a head, with optional tiling, and multi-scale and flip testing.

    Each input dict has "image", RGB [3, H, W] in [0, 255], and "sem_seg" [H, W] in training. In
    eval mode, each output dict has "sem_seg": probabilities [C, "height", "width"]. If the input
    sets "labels_only", the output has only "labels", the argmax class of each pixel.
    """

    task = "segmentation"
    pixel_mean: Tensor
    pixel_std: Tensor

    @configurable
    def __init__(
        self,
        *,
        backbone: Any,
        sem_seg_head: Any,
        test_scales: Sequence[float] = (1.0,),
        test_mirror: bool = False,
        tile_size: Sequence[int] = (),
    ) -> None:
        """`tile_size` is (width, height)."""
        super().__init__()
        self.backbone, self.sem_seg_head = backbone, sem_seg_head
        self.test_scales, self.test_mirror = test_scales, test_mirror
        self.tile_size = tile_size
        register_pixel_statistics(self, backbone)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        backbone = build_hooked_backbone(cfg)
        return {
            "backbone": backbone,
            "sem_seg_head": build_sem_seg_head(cfg, backbone.output_shape()),
            "test_scales": cfg.SEGMENTER.TEST_SCALES,
            "test_mirror": cfg.SEGMENTER.TEST_MIRROR,
            "tile_size": cfg.SEGMENTER.TILE_SIZE,
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def class_count(self) -> int:
        raise NotImplementedError

    @property
    def feature_channels(self) -> int:
        """D in `encode`."""
        raise NotImplementedError

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        return self.backbone.get_pretrained_parameters()

    def forward(self, inputs: Inputs) -> dict[str, Tensor] | list[dict[str, Tensor]]:
        if self.training:
            return self.compute_losses(
                self.preprocess_images(inputs), self.preprocess_labels(inputs)
            )
        return [self._infer(sample) for sample in inputs]

    def compute_losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return the losses of normalized `images` [N, 3, H, W] with `labels` [N, H, W]."""
        raise NotImplementedError

    def preprocess_images(self, inputs: Inputs, key: str = "image") -> Tensor:
        """Return normalized images [N, 3, H, W], padded on the right and bottom."""
        return normalize_images(
            [sample[key] for sample in inputs], self.pixel_mean, self.pixel_std
        ).tensor

    def preprocess_labels(self, inputs: Inputs) -> Tensor:
        """Return labels [N, H, W], padded with IGNORE_INDEX. Unlabeled images get all zeros."""
        label_maps = [
            sample["sem_seg"] if "sem_seg" in sample else torch.zeros_like(sample["image"][0])
            for sample in inputs
        ]
        return to_device(
            ImageList.from_tensors(label_maps, pad_value=IGNORE_INDEX).tensor, self.device
        ).long()

    def downsample_labels(self, labels: Tensor) -> Tensor:
        """Subsample [N, H, W] to [N, h, w] at the center of each cell's receptive field."""
        raise NotImplementedError

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map normalized images [N, 3, H, W] to features [N, D, h, w] and logits [N, C, h, w].

        The first and last cells of each axis are centered on the edges of the image.
        """
        raise NotImplementedError

    def predict_logits(self, images: Tensor) -> Tensor:
        """Return the logits of `encode`, computed in tiles if the images exceed `tile_size`."""
        if not self.tile_size:
            return self.encode(images)[1]
        return predict_tiles(lambda tiles: self.encode(tiles)[1], images, self.tile_size)

    def _infer(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        image = self.preprocess_images([inputs])
        size = inputs.get("height", image.shape[2]), inputs.get("width", image.shape[3])
        views = self.predict_views(image)
        if inputs.get("labels_only"):
            return {"labels": predict_label_map(views, size)}
        return {"sem_seg": average_views(views, size)[0]}

    def predict_views(self, images: Tensor) -> list[Tensor]:
        """Map normalized images [N, 3, H, W] to logits [N, C, h, w] for each test-time view."""
        views = []
        for scale in self.test_scales:
            view = upsample(images, tuple(scaled(side, scale) for side in images.shape[2:]))
            views.append(self.predict_logits(view))
            if self.test_mirror:
                views.append(self.predict_logits(view.flip(3)).flip(3))
        return views


@META_ARCH_REGISTRY.register()
class DeepLabV2(Segmenter):
    backbone: DilatedResNet
    sem_seg_head: DeepLabV2Head

    @property
    def class_count(self) -> int:
        return self.sem_seg_head.weight.shape[1]

    @property
    def feature_channels(self) -> int:
        return self.sem_seg_head.weight.shape[2]

    def load_pretrained(self, cfg: CfgNode) -> None:
        self.backbone.load_pretrained(build_resnet(cfg, pretrained=True))

    def extend_weights(self, weights: dict[str, Tensor], cfg: CfgNode, count: int) -> None:
        """Add the last `count` of DATA.CLASSES to the state dict `weights`."""
        extend_layer(weights, "sem_seg_head", count, dim=1)

    def compute_losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return self.sem_seg_head(self.backbone(images), labels)[1]

    def downsample_labels(self, labels: Tensor) -> Tensor:
        return labels[:, :: self.sem_seg_head.stride, :: self.sem_seg_head.stride]

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone(images)["res5"]
        return features, self.sem_seg_head.layers(features)


def average_views(views: Sequence[Tensor], size: tuple[int, ...]) -> Tensor:
    """Return the mean probabilities [N, C, *size] of the logits [N, C, h, w] in `views`."""
    return reduce(torch.add, (_apply_softmax(upsample(x, size)) for x in views)) / len(views)


def _apply_softmax(logits: Tensor) -> Tensor:
    if not is_building_graph():
        return logits.softmax(dim=1)
    # onnxruntime's Softmax is several times slower than this, on any axis but the last.
    exponentials = (logits - logits.amax(dim=1, keepdim=True)).exp()
    return exponentials / exponentials.sum(dim=1, keepdim=True)


def predict_label_map(views: Sequence[Tensor], size: tuple[int, int]) -> Tensor:
    """Return the class with the highest mean probability at `size`: [H, W] in uint8.

    `views` holds logits [1, C, h, w] for each test-time view. Rows are upsampled in chunks, so the
    full [C, H, W] tensor is never allocated.
    """
    height, width = size
    full_width_logits = [upsample(x, (x.shape[2], width))[0] for x in views]
    # Per view, the matrix [H, h] that interpolates output rows from input rows.
    row_matrices = [
        upsample(torch.eye(x.shape[1], device=x.device)[None, None], (height, x.shape[1]))[0, 0]
        for x in full_width_logits
    ]
    rows_per_chunk = max(
        1, ELEMENTS_PER_CHUNK[views[0].device.type] // (len(full_width_logits[0]) * width)
    )
    labels = []
    with disable_autocast(views[0]):
        for start in range(0, height, rows_per_chunk):
            chunks = (
                _interpolate_rows(x, matrix, start, start + rows_per_chunk)
                for x, matrix in zip(full_width_logits, row_matrices, strict=True)
            )
            total = (
                next(chunks)
                if len(views) == 1
                else reduce(torch.add, (x.softmax(dim=0) for x in chunks))
            )
            # On CPU, `max` is several times faster than `argmax` along dimension 0.
            labels.append(total.max(dim=0).indices.byte())
    return torch.cat(labels)


def _interpolate_rows(logits: Tensor, matrix: Tensor, start: int, stop: int) -> Tensor:
    """Return rows `start` to `stop` of `matrix` [H, h] @ `logits` [C, h, W].

    Only the input rows with nonzero weights are read.
    """
    scale = (logits.shape[1] - 1) / max(len(matrix) - 1, 1)
    input_rows = slice(max(0, int(start * scale) - 1), int(stop * scale) + 2)
    return matrix[start:stop, input_rows] @ logits[:, input_rows]
