"""ResNet backbones with detectron2's stage names: `stem`, then `res2` onward."""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn

from clipgap.backbones.networks import ResNetModules, build_resnet
from clipgap.precision import disable_bf16, get_compute_dtype

STAGES = ("stem", "res2", "res3", "res4", "res5")


class ResNetStages(Backbone):
    """A ResNet truncated to the first `depth` entries of STAGES."""

    depth: int

    def __init__(self, resnet: ResNetModules, freeze_at: int, precise_early_stages: bool) -> None:
        """`freeze_at` counts from the stem: 3 freezes the stem and layers 1 and 2.

        `precise_early_stages` disables bf16 in the stem and layer 1. In bf16, those two alone cause
        a 9% error in CLIP's embedding; the remaining layers add 2%.
        """
        super().__init__()
        self.pixel_mean, self.pixel_std = resnet.pixel_mean, resnet.pixel_std
        self.precise_early_stages = precise_early_stages
        for index, (name, stage) in enumerate(self._select_stages(resnet).items()):
            self.add_module(name, stage.requires_grad_(False) if index < freeze_at else stage)

    def load_pretrained(self, resnet: ResNetModules) -> None:
        for name, source in self._select_stages(resnet).items():
            self.get_submodule(name).load_state_dict(source.state_dict())

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        return list(self.parameters())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Map normalized RGB [N, 3, H, W] to {last stage's name: [N, C, h, w]}, channels last."""
        (features,) = deque(self.iterate_feature_maps(images), maxlen=1)
        return {STAGES[self.depth - 1]: features}

    def iterate_feature_maps(self, images: Tensor) -> Iterator[Tensor]:
        """Yield the output [N, C, h, w] of each stage from `res3` onward."""
        x = images.contiguous(memory_format=torch.channels_last)
        with disable_bf16(x) if self.precise_early_stages else nullcontext():
            x = self.res2(self.stem(x))
        x = x.to(get_compute_dtype(x))
        for name in STAGES[2 : self.depth]:
            x = self.get_submodule(name)(x)
            yield x

    def _select_stages(self, resnet: ResNetModules) -> dict[str, nn.Module]:
        stages = (resnet.stem, *resnet.stages, resnet.last_stage)
        return dict(zip(STAGES[: self.depth], stages, strict=False))


class FullResNet(ResNetStages):
    depth = 5

    def __init__(self, resnet: ResNetModules, freeze_at: int) -> None:
        super().__init__(resnet, freeze_at, precise_early_stages=resnet.attention_pool is not None)


@BACKBONE_REGISTRY.register()
class ResNetEncoder(ResNetStages):
    """A ResNet up to stride 16: V_a in CLIP the Gap."""

    depth = 4

    @configurable
    def __init__(self, *, modules: ResNetModules, freeze_at: int) -> None:
        super().__init__(modules, freeze_at, precise_early_stages=True)
        self._out_features = ["res4"]
        self._out_feature_channels = {"res4": modules.last_stage.first_block.conv1.conv.in_channels}
        self._out_feature_strides = {"res4": 16}

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {"modules": build_resnet(cfg), "freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT}
