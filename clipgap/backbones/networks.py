"""Conversion of open_clip and timm ResNets to clipgap layers that share their parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from detectron2.config import CfgNode
from detectron2.utils import comm
from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from torch import nn

from clipgap.backbones.layers import BasicBlock, Bottleneck, ConvNorm, LastStage, freeze_norms
from clipgap.backbones.sync_batch_norm import synchronize_norms
from clipgap.clip.attention_pool import AttentionPool
from clipgap.clip.towers import build_image_tower
from clipgap.config.defaults import RANDOM_WEIGHTS
from clipgap.errors import UserError
from clipgap.utils.files import load_weights, read_tensors
from clipgap.utils.hub import fetch_weights

BOTTLENECK_RESNETS = ("resnet26", "resnet50", "resnet101", "resnet152")
TIMM_RESNETS = ("resnet18", "resnet34", *BOTTLENECK_RESNETS)


@dataclass
class ResNetModules:
    """A ResNet's modules, to divide between the backbone and heads. Inputs are RGB in [0, 255]."""

    stem: nn.Sequential
    stages: list[nn.Sequential]  # Layers 1 to 3.
    last_stage: LastStage
    attention_pool: AttentionPool | None
    pixel_mean: list[float]
    pixel_std: list[float]


def build_resnet(cfg: CfgNode, pretrained: bool = False, output_stride: int = 32) -> ResNetModules:
    """Build the configured ResNet. Weights are read or downloaded only if `pretrained`.

    In timm's ResNets, stages that would exceed `output_stride` use dilation instead of striding.
    """
    if cfg.MODEL.ENCODER.SOURCE == "clip":
        resnet = convert_clip_resnet(build_image_tower(cfg.MODEL.CLIP, pretrained))
    else:
        network = build_timm(cfg.MODEL.TIMM, TIMM_RESNETS, pretrained, output_stride=output_stride)
        resnet = convert_timm_resnet(network)
    for module in (resnet.stem, *resnet.stages, resnet.last_stage):
        if cfg.MODEL.ENCODER.BATCH_NORM == "frozen":
            freeze_norms(module)
        elif cfg.MODEL.ENCODER.BATCH_NORM == "sync" and comm.get_world_size() > 1:
            synchronize_norms(module, cfg.MODEL.DEVICE)
    return resnet


def convert_clip_resnet(tower: Any) -> ResNetModules:
    """Convert an open_clip `ModifiedResNet`, sharing its parameters."""
    stem = [layer for conv in _convert_convs(tower) for layer in (conv, nn.ReLU(inplace=True))]
    return ResNetModules(
        nn.Sequential(*stem, tower.avgpool),
        *_convert_stages(tower, use_avg_pool=True),
        AttentionPool(tower.attnpool),
        *to_pixel_units(OPENAI_DATASET_MEAN, OPENAI_DATASET_STD),
    )


def convert_timm_resnet(network: Any) -> ResNetModules:
    """Convert a standard timm ResNet, sharing its parameters."""
    return ResNetModules(
        nn.Sequential(ConvNorm(network.conv1, network.bn1), network.act1, network.maxpool),
        *_convert_stages(network, use_avg_pool=False),
        None,
        *to_pixel_units(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]),
    )


def _convert_convs(module: Any) -> list[ConvNorm]:
    indices = (1, 2, 3) if hasattr(module, "conv3") else (1, 2)
    return [ConvNorm(getattr(module, f"conv{i}"), getattr(module, f"bn{i}")) for i in indices]


def _convert_stages(network: Any, use_avg_pool: bool) -> tuple[list[nn.Sequential], LastStage]:
    def convert_block(block: Any) -> nn.Module:
        convs = _convert_convs(block)
        shortcut = block.downsample and ConvNorm(*list(block.downsample)[-2:])
        if len(convs) == 2:
            return BasicBlock(convs, shortcut)
        return Bottleneck(convs, shortcut, block.stride, use_avg_pool)

    *early_stages, last_stage = (
        [convert_block(block) for block in getattr(network, f"layer{i}")] for i in range(1, 5)
    )
    return [nn.Sequential(*blocks) for blocks in early_stages], LastStage(*last_stage)


def to_pixel_units(mean: Any, std: Any) -> tuple[list[float], list[float]]:
    return [255 * value for value in mean], [255 * value for value in std]


def build_timm(
    timm_cfg: CfgNode, choices: Sequence[str], pretrained: bool, **options: Any
) -> nn.Module:
    """Build the network named by `timm_cfg` (MODEL.TIMM), which must be one of `choices`."""
    names = [*choices, *timm.list_pretrained([f"{name}.*" for name in choices])]
    if timm_cfg.NAME not in names:
        raise UserError(
            f"MODEL.TIMM.NAME is {timm_cfg.NAME!r}. Choose one of {', '.join(choices)}, "
            f"optionally with a timm pretrained tag, such as {names[-1]}."
        )
    network: Any = timm.create_model(timm_cfg.NAME, num_classes=0, **options)
    if pretrained and timm_cfg.WEIGHTS != RANDOM_WEIGHTS:
        path = Path(timm_cfg.WEIGHTS)
        if timm_cfg.WEIGHTS == "timm":
            path = fetch_weights(
                network.pretrained_cfg["hf_hub_id"], "model.safetensors", "MODEL.TIMM.WEIGHTS"
            )
        tensors, classifier = read_tensors(path), f"{network.pretrained_cfg['classifier']}."
        state_dict = {key: x for key, x in tensors.items() if not key.startswith(classifier)}
        load_weights(network, state_dict, path)
    return network
