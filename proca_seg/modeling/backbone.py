"""A full ResNet with dilated convolutions that preserve resolution, for dense prediction."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY

from clipgap.backbones.layers import get_out_channels
from clipgap.backbones.networks import ResNetModules, build_resnet
from clipgap.backbones.resnet import FullResNet


@BACKBONE_REGISTRY.register()
class DilatedResNet(FullResNet):
    task = "segmentation"

    @configurable
    def __init__(self, *, resnet: ResNetModules, output_stride: int, freeze_at: int) -> None:
        """`resnet` must have been built with the same `output_stride`."""
        super().__init__(resnet, freeze_at)
        self._out_features = ["res5"]
        self._out_feature_channels = {"res5": get_out_channels(resnet.last_stage)}
        self._out_feature_strides = {"res5": output_stride}

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        stride = cfg.SEGMENTER.OUTPUT_STRIDE
        return {
            "resnet": build_resnet(cfg, output_stride=stride),
            "output_stride": stride,
            "freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT,
        }
