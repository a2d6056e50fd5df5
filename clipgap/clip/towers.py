"""Construction of CLIP's image and text encoders, and resolution of their weight files."""

from pathlib import Path
from typing import Any

import open_clip
from detectron2.config import CfgNode
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import QuickGELU, TextTransformer, VisionTransformer
from torch import nn

from clipgap.config.defaults import RANDOM_WEIGHTS
from clipgap.config.redaction import is_redacted
from clipgap.errors import UserError
from clipgap.utils.files import load_weights, read_tensors
from clipgap.utils.hub import fetch_weights

HEAD_WIDTH = 64  # Channels per attention head, in both towers of all supported models.
# OpenAI's ViTs. The other ViTs in open_clip use a different activation or block type.
VITS = tuple(f"ViT-{size}-quickgelu" for size in ("B-32", "B-16", "L-14", "L-14-336"))


def is_vit(clip_cfg: CfgNode) -> bool:
    return len(clip_cfg.CUSTOM.LAYERS) == 1 if clip_cfg.NAME == "custom" else clip_cfg.NAME in VITS


def get_architecture(clip_cfg: CfgNode) -> dict[str, Any]:
    """Return open_clip's model config for the model named by `clip_cfg` (MODEL.CLIP)."""
    if clip_cfg.NAME == "custom":
        custom_cfg = clip_cfg.CUSTOM
        vision_cfg = {
            "layers": custom_cfg.LAYERS,
            "width": custom_cfg.WIDTH,
            "image_size": custom_cfg.IMAGE_SIZE,
        }
        if is_vit(clip_cfg):
            vision_cfg |= {
                "layers": custom_cfg.LAYERS[0],
                "width": 8 * custom_cfg.WIDTH,
                "patch_size": 16,
            }
        return {
            "embed_dim": custom_cfg.EMBED_DIM,
            "vision_cfg": vision_cfg,
            "text_cfg": {"layers": custom_cfg.TEXT_LAYERS, "width": HEAD_WIDTH, "heads": 1},
        }
    names = [*(name for name in open_clip.list_models() if name.startswith("RN")), *VITS]
    if clip_cfg.NAME not in names:
        raise UserError(f"MODEL.CLIP.NAME is {clip_cfg.NAME!r}. Choose from: {', '.join(names)}.")
    return open_clip.get_model_config(clip_cfg.NAME)


def resolve_weights_file(clip_cfg: CfgNode) -> Path:
    """Return the path for MODEL.CLIP.WEIGHTS, downloading the file if it is an open_clip tag."""
    if Path(clip_cfg.WEIGHTS).is_file():
        return Path(clip_cfg.WEIGHTS)
    if is_redacted(clip_cfg.WEIGHTS):
        raise UserError(
            "The location of the model's CLIP weights is unknown, because a model file stores no "
            "absolute path. Set MODEL.CLIP.WEIGHTS to the file that it was trained from."
        )
    pretrained_cfg = open_clip.get_pretrained_cfg(clip_cfg.NAME, clip_cfg.WEIGHTS)
    if not pretrained_cfg:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(clip_cfg.NAME))
        raise UserError(
            f"MODEL.CLIP.WEIGHTS is {clip_cfg.WEIGHTS!r}, which is neither a file nor one of "
            f"open_clip's tags for {clip_cfg.NAME} ({tags})."
        )
    return fetch_weights(
        pretrained_cfg["hf_hub"].rstrip("/"), "open_clip_model.safetensors", "MODEL.CLIP.WEIGHTS"
    )


def build_image_tower(clip_cfg: CfgNode, pretrained: bool) -> ModifiedResNet | VisionTransformer:
    architecture = get_architecture(clip_cfg)
    vision_cfg = architecture["vision_cfg"]
    sizes = {key: vision_cfg[key] for key in ("layers", "width", "image_size")}
    if is_vit(clip_cfg):
        tower = VisionTransformer(
            **sizes,
            output_dim=architecture["embed_dim"],
            patch_size=vision_cfg["patch_size"],
            heads=vision_cfg["width"] // HEAD_WIDTH,
            mlp_ratio=4,
            act_layer=QuickGELU,
        )
    else:
        num_heads = vision_cfg["width"] * 32 // HEAD_WIDTH
        tower = ModifiedResNet(**sizes, output_dim=architecture["embed_dim"], heads=num_heads)
    if pretrained and clip_cfg.WEIGHTS != RANDOM_WEIGHTS:
        _load_tower(tower, clip_cfg, "visual.")
    return tower


def build_text_tower(clip_cfg: CfgNode, pretrained: bool = True) -> TextTransformer:
    architecture = get_architecture(clip_cfg)
    # All CLIP ResNets were trained with QuickGELU, but open_clip builds GELU for model names
    # without the "-quickgelu" suffix.
    tower = TextTransformer(
        output_dim=architecture["embed_dim"], act_layer=QuickGELU, **architecture["text_cfg"]
    )
    if pretrained and clip_cfg.WEIGHTS != RANDOM_WEIGHTS:
        _load_tower(tower, clip_cfg, "")
    return tower.eval()


def _load_tower(tower: nn.Module, clip_cfg: CfgNode, prefix: str) -> None:
    """Load one tower's weights from a checkpoint that contains both towers."""
    path = resolve_weights_file(clip_cfg)
    key_prefixes = tuple({prefix + key.partition(".")[0] for key in tower.state_dict()})
    tensors = read_tensors(path)
    state_dict = {
        key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(key_prefixes)
    }
    load_weights(tower, state_dict, path)
