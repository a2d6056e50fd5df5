"""The config keys of the feature pyramid, which detectors and segmenters share."""

from detectron2.config import CfgNode

from clipgap.backbones.mobile import MOBILE_NETWORKS, uses_mobile_network
from clipgap.backbones.networks import TIMM_RESNETS
from clipgap.backbones.pyramid import NORM_LAYERS
from clipgap.backbones.vit import DINOV2_VITS, uses_vit
from clipgap.config.rules import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Rule,
    build_size_rule,
    check_rules_for_setting,
    require_one_of,
    require_value,
)

PYRAMID_RULES: dict[str, Rule] = {
    "MODEL.PYRAMID.CHANNELS": POSITIVE,
    "MODEL.PYRAMID.NORM": require_one_of(*NORM_LAYERS),
    "MODEL.VIT.DEPTH": NON_NEGATIVE,
    "MODEL.VIT.WINDOW": build_size_rule(1),
    "MODEL.VIT.CANVAS": build_size_rule(1),
    "MODEL.VIT.LORA_RANK": NON_NEGATIVE,
    "MODEL.VIT.DROPOUT": FRACTION,
    "MODEL.VIT.DETAIL": NON_NEGATIVE,
}


def add_pyramid_config(cfg: CfgNode) -> None:
    # Used when MODEL.BACKBONE.NAME is FeaturePyramid.
    cfg.MODEL.PYRAMID = CfgNode()
    cfg.MODEL.PYRAMID.CHANNELS = 128
    cfg.MODEL.PYRAMID.NORM = "layer"  # Or "batch", which folds into the convolutions at export.

    # Used when the pyramid has a ViT trunk. Sizes are [rows, columns] of 16-pixel patches.
    cfg.MODEL.VIT = CfgNode()
    cfg.MODEL.VIT.WINDOW = [12, 16]  # Attention window size; [] for global attention.
    # Size of a typical full image. A crop uses a region of its position embeddings.
    cfg.MODEL.VIT.CANVAS = [24, 42]
    cfg.MODEL.VIT.DEPTH = 0  # Only this many blocks are used; 0 uses all.
    cfg.MODEL.VIT.LORA_RANK = 0  # If > 0, unfrozen blocks are trained only through LoRA.
    cfg.MODEL.VIT.DROPOUT = 0.0  # On the tokens that feed the pyramid.
    cfg.MODEL.VIT.DETAIL = 32  # Channels of a small network on the input pixels; 0 disables it.


def uses_clip(cfg: CfgNode) -> bool:
    return cfg.MODEL.ENCODER.SOURCE == "clip"


def get_network_key(cfg: CfgNode) -> str:
    return "MODEL.CLIP.NAME" if uses_clip(cfg) else "MODEL.TIMM.NAME"


def describe_network(cfg: CfgNode) -> str:
    return f"{get_network_key(cfg)} {(cfg.MODEL.CLIP if uses_clip(cfg) else cfg.MODEL.TIMM).NAME}"


def require_timm_network(networks: tuple[str, ...]) -> Rule:
    return lambda name: name.partition(".")[0] in networks, f"one of {', '.join(networks)}"


def build_network_rules(cfg: CfgNode) -> dict[str, Rule]:
    """Return the rules that select a network which the pyramid has a trunk for."""
    networks = (*TIMM_RESNETS, *DINOV2_VITS, *MOBILE_NETWORKS)
    return {} if uses_clip(cfg) else {"MODEL.TIMM.NAME": require_timm_network(networks)}


def check_trunk_compatibility(cfg: CfgNode) -> None:
    """Raise `UserError` for a setting that the configured network does not support."""
    if uses_vit(cfg):
        rules = {"MODEL.ENCODER.BATCH_NORM": require_value("frozen")}
    else:
        rules = {"MODEL.VIT.LORA_RANK": require_value(0)}
    if uses_mobile_network(cfg):
        rules["MODEL.ENCODER.BATCH_NORM"] = require_one_of("frozen", "batch")
    check_rules_for_setting(cfg, rules, describe_network(cfg))
