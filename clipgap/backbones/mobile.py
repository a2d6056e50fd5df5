"""timm's MobileNets as a trunk for the feature pyramid."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor, nn

from clipgap.backbones.networks import build_timm, to_pixel_units
from clipgap.backbones.trunks import LEVELS, to_feature_dict

MOBILE_NETWORKS = ("mobilenetv3_large_100", "mobilenetv4_conv_small")
STAGE_NAMES = ("stem", "res2", "res3", "res4", "res5")  # At strides 2 to 32, as in a ResNet.


@dataclass
class MobileModules:
    stages: list[nn.Sequential]  # One for each of STAGE_NAMES.
    pixel_mean: list[float]
    pixel_std: list[float]


def uses_mobile_network(cfg: CfgNode) -> bool:
    name = cfg.MODEL.TIMM.NAME.partition(".")[0]
    return cfg.MODEL.ENCODER.SOURCE == "timm" and name in MOBILE_NETWORKS


def build_mobile_network(cfg: CfgNode, pretrained: bool = False) -> MobileModules:
    """Build the configured MobileNet. Weights are read or downloaded only if `pretrained`."""
    network: Any = build_timm(cfg.MODEL.TIMM, MOBILE_NETWORKS, pretrained)
    # The last block only widens the features for the ImageNet classifier.
    layers = [network.conv_stem, network.bn1, *network.blocks[:-1]]
    starts = [index for index, layer in enumerate(layers) if _is_strided(layer)]
    return MobileModules(
        [nn.Sequential(*layers[start:end]) for start, end in pairwise([*starts, len(layers)])],
        *to_pixel_units(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]),
    )


class MobileTrunk(Backbone):
    def __init__(self, network: MobileModules, freeze_at: int, freeze_norms: bool) -> None:
        """`freeze_at` counts from the stem. `freeze_norms` fixes the running statistics."""
        super().__init__()
        for index, (name, stage) in enumerate(zip(STAGE_NAMES, network.stages, strict=True)):
            self.add_module(name, stage.requires_grad_(index >= freeze_at))
        self.freeze_norms = freeze_norms
        self.pixel_mean, self.pixel_std = network.pixel_mean, network.pixel_std
        self.widths = [_list_norms(x)[-1].num_features for x in network.stages[-len(LEVELS) :]]
        self.semantic_shape = ShapeSpec(channels=self.widths[-1], stride=max(LEVELS.values()))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in _list_norms(self) if self.freeze_norms else ():
            norm.eval()
        return self

    def load_pretrained(self, network: MobileModules) -> None:
        for name, stage in zip(STAGE_NAMES, network.stages, strict=True):
            self.get_submodule(name).load_state_dict(stage.state_dict())

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        return [p for name in STAGE_NAMES for p in self.get_submodule(name).parameters()]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        feature_maps = [images]
        for name in STAGE_NAMES:
            feature_maps.append(self.get_submodule(name)(feature_maps[-1]))
        return to_feature_dict(*feature_maps[-len(LEVELS) :], feature_maps[-1])


def _is_strided(module: nn.Module) -> bool:
    return any(isinstance(x, nn.Conv2d) and x.stride[0] > 1 for x in module.modules())


def _list_norms(module: nn.Module) -> list[nn.BatchNorm2d]:
    return [x for x in module.modules() if isinstance(x, nn.BatchNorm2d)]
