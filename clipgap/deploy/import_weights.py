"""Conversion of checkpoints from the original CLIP the Gap and ProCA code to model files."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import open_clip
import timm
import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import Tensor, nn

from clipgap.api.workflows import load_config, read_config
from clipgap.backbones.networks import BOTTLENECK_RESNETS, convert_clip_resnet, convert_timm_resnet
from clipgap.clip.text import TextEncoder
from clipgap.clip.towers import build_image_tower, build_text_tower
from clipgap.detection.config import get_class_prompts
from clipgap.engine.history import DataHistory
from clipgap.engine.model_file import save_model
from clipgap.engine.task import get_domain
from clipgap.errors import UserError
from clipgap.utils.files import hash_file, load_weights, read_tensors
from clipgap.utils.output_directory import check_outputs, lock_file

logger = logging.getLogger(__name__)
StateDict = dict[str, Tensor]
TEXT_ENCODER_PREFIX = "roi_heads.box_predictor.cls_score.model."
# The published configs. Each has a different number of classes.
DETECTOR_CONFIGS = ("sdgod_day_clear", "voc_to_art")
SEGMENTER_CONFIGS = ("proca/gta5_to_cityscapes", "proca/synthia_to_cityscapes")


def import_weights(
    source: Path,
    target: Path,
    classes: Sequence[str] = (),
    overrides: Sequence[Any] = (),
    overwrite: bool = False,
) -> Path:
    """Convert a checkpoint, inferring the architecture and the classes from its tensor shapes."""
    with lock_file(target):
        if target.exists() and target.resolve() == source.resolve():
            raise UserError(f"{target} exists, and is the input. Choose another --output.")
        check_outputs([target])
        if target.exists() and not overwrite:
            raise UserError(f"{target} exists. Choose another --output, or pass --overwrite.")
        cfg, model = _convert_checkpoint(source, classes, overrides)
        domains = {get_domain(cfg, name) for name in cfg.DATASETS.TRAIN}
        save_model(target, cfg, model, {"imported from": hash_file(source)}, DataHistory(domains))
    logger.info(f"Imported a {cfg.RUN.TASK} model with the classes {', '.join(cfg.DATA.CLASSES)}.")
    return target


def _convert_checkpoint(
    source: Path, classes: Sequence[str], overrides: Sequence[Any]
) -> tuple[CfgNode, nn.Module]:
    checkpoint = read_tensors(source)
    try:
        if "feature_extractor" in checkpoint and "classifier" in checkpoint:
            return _convert_segmenter(source, checkpoint, classes, overrides)
        if tensors := _extract_state(checkpoint.get("model", checkpoint), ""):
            return _convert_detector(source, tensors, classes, overrides)
        raise KeyError("model")
    except (KeyError, IndexError) as error:
        raise UserError(
            f"{source} is not a complete CLIP the Gap or ProCA checkpoint: it has no {error}."
        ) from error


def _extract_state(tensors: Any, prefix: str) -> StateDict:
    """Return the tensors under `prefix`, with `prefix` and DDP's `module.` prefix removed."""
    pairs = tensors.items() if isinstance(tensors, Mapping) else ()
    state = {str(key).removeprefix("module."): x for key, x in pairs if isinstance(x, Tensor)}
    return {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}


def _load_published_config(
    source: Path,
    config_names: Sequence[str],
    class_count: int,
    classes: Sequence[str],
    overrides: list[Any],
) -> CfgNode:
    """Load the published config with `class_count` classes, and apply `classes` if given."""
    matching_names = [
        name for name in config_names if len(read_config(name).DATA.CLASSES) == class_count
    ]
    if len(classes) != class_count and (classes or not matching_names):
        raise UserError(
            f"{source} has {class_count} classes. List their names in order with --classes."
        )
    class_overrides = ["DATA.CLASSES", list(classes), "DATASETS.TRAIN", []] if classes else []
    base_config = (*matching_names, *config_names)[0]
    return load_config(base_config, ["MODEL.DEVICE", "cpu", *class_overrides, *overrides])


def _count_blocks(tensors: StateDict, prefix: str) -> int:
    return len({match[1] for key in tensors if (match := re.match(rf"{prefix}\.(\d+)\.", key))})


def _infer_clip_overrides(image_state: StateDict, text_state: StateDict) -> list[Any]:
    layers = [_count_blocks(image_state, f"layer{number}") for number in range(1, 5)]
    width = len(image_state["layer1.0.conv1.weight"])
    for name in ("RN50", "RN101", "RN50x4", "RN50x16", "RN50x64"):
        vision_cfg = open_clip.get_model_config(name)["vision_cfg"]
        if (list(vision_cfg["layers"]), vision_cfg["width"]) == (layers, width):
            return ["MODEL.CLIP.NAME", f"{name}-quickgelu"]
    sizes = {
        "LAYERS": layers,
        "WIDTH": width,
        "IMAGE_SIZE": 32 * round((len(image_state["attnpool.positional_embedding"]) - 1) ** 0.5),
        "EMBED_DIM": len(image_state["attnpool.c_proj.weight"]),
        "TEXT_LAYERS": _count_blocks(text_state, "transformer.resblocks"),
    }
    overrides: list[Any] = ["MODEL.CLIP.NAME", "custom"]
    for key, value in sizes.items():
        overrides += [f"MODEL.CLIP.CUSTOM.{key}", value]
    return overrides


def _convert_detector(
    source: Path, tensors: StateDict, classes: Sequence[str], overrides: Sequence[Any]
) -> tuple[CfgNode, nn.Module]:
    class_count = len(tensors["roi_heads.box_predictor.bbox_pred.bias"]) // 4
    image_state = _extract_state(tensors, "backbone.enc.")
    text_state = _extract_state(tensors, TEXT_ENCODER_PREFIX)
    clip_overrides = _infer_clip_overrides(image_state, text_state)
    cfg = _load_published_config(
        source, DETECTOR_CONFIGS, class_count, classes, [*clip_overrides, *overrides]
    )
    model, image_tower = build_model(cfg), build_image_tower(cfg.MODEL.CLIP, pretrained=False)
    load_weights(image_tower, image_state, source)
    modules = convert_clip_resnet(image_tower)
    model.backbone.load_pretrained(modules)
    model.roi_heads.load_pretrained(modules)
    for name in ("proposal_generator.rpn_head", "roi_heads.box_predictor.bbox_pred"):
        load_weights(model.get_submodule(name), _extract_state(tensors, f"{name}."), source)

    # The checkpoint has no class embeddings, so recompute them with its text encoder.
    text_tower = build_text_tower(cfg.MODEL.CLIP, pretrained=False)
    tower_state = {key: text_state[key] for key in text_tower.state_dict() if key in text_state}
    load_weights(text_tower, tower_state, source)
    embeddings = TextEncoder(text_tower).embed(get_class_prompts(cfg))
    model.roi_heads.box_predictor.cls_score.embeddings.copy_(embeddings)
    return cfg, model


def _convert_segmenter(
    source: Path, checkpoint: dict[str, Any], classes: Sequence[str], overrides: Sequence[Any]
) -> tuple[CfgNode, nn.Module]:
    backbone_state = _extract_state(checkpoint["feature_extractor"], "backbone.")
    head_state = _extract_state(checkpoint["classifier"], "conv2d_list.")
    depth = 2 + 3 * sum(_count_blocks(backbone_state, f"layer{number}") for number in range(1, 5))
    if (resnet_name := f"resnet{depth}") not in BOTTLENECK_RESNETS:
        raise KeyError("complete ResNet")
    timm_name = f"{resnet_name}.{'bt' if depth == 26 else 'tv'}_in1k"
    all_overrides = ["MODEL.TIMM.NAME", timm_name, *overrides]
    cfg = _load_published_config(
        source, SEGMENTER_CONFIGS, len(head_state["0.bias"]), classes, all_overrides
    )
    model, resnet = build_model(cfg), timm.create_model(resnet_name, num_classes=0)
    load_weights(resnet, backbone_state, source)
    model.backbone.load_pretrained(convert_timm_resnet(resnet))
    branches = range(len(model.sem_seg_head.dilations))
    stacked_state = {
        key: torch.stack([head_state[f"{i}.{key}"] for i in branches]) for key in ("weight", "bias")
    }
    load_weights(model.sem_seg_head, stacked_state, source)
    return cfg, model
