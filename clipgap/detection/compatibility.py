"""Compatibility checks between a detector's network, backbone, heads and hooks."""

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY

from clipgap.backbones.config import (
    build_network_rules,
    check_trunk_compatibility,
    describe_network,
    get_network_key,
    require_timm_network,
    uses_clip,
)
from clipgap.backbones.networks import BOTTLENECK_RESNETS
from clipgap.backbones.pyramid import FeaturePyramid
from clipgap.backbones.resnet import ResNetEncoder
from clipgap.backbones.trunks import LEVELS
from clipgap.backbones.vit import uses_vit
from clipgap.config.rules import (
    POSITIVE,
    Rule,
    check_rules_for_setting,
    require_one_of,
    require_value,
)
from clipgap.detection.modeling.light_heads import LightROIHeads
from clipgap.detection.modeling.roi_heads import ClipROIHeads
from clipgap.errors import UserError
from clipgap.hooks.semantic import SemanticAugmentation


def uses_semantic_augmentation(cfg: CfgNode) -> bool:
    return SemanticAugmentation.__name__ in cfg.MODEL.ENCODER.HOOKS


def is_dense(cfg: CfgNode) -> bool:
    """Return True for `DenseDetector` and its subclasses."""
    name = cfg.MODEL.META_ARCHITECTURE
    return name in META_ARCH_REGISTRY and hasattr(
        META_ARCH_REGISTRY.get(name), "predict_candidates"
    )


def check_compatibility(cfg: CfgNode) -> None:
    """Raise `UserError` if two settings are incompatible, naming both."""
    model = cfg.MODEL
    rule_builders = {
        ResNetEncoder.__name__: _build_c4_rules,
        FeaturePyramid.__name__: _build_pyramid_rules,
    }
    if is_dense(cfg):
        setting = f"MODEL.META_ARCHITECTURE {model.META_ARCHITECTURE}"
        check_rules_for_setting(cfg, _build_dense_rules(cfg), setting)
    elif model.BACKBONE.NAME in rule_builders:
        rules = rule_builders[model.BACKBONE.NAME](cfg)
        check_rules_for_setting(cfg, rules, f"MODEL.BACKBONE.NAME {model.BACKBONE.NAME}")
    if uses_semantic_augmentation(cfg) and (uses_vit(cfg) or not uses_clip(cfg)):
        raise UserError(
            "SemanticAugmentation requires the res4 features of a CLIP ResNet and cannot work with "
            f"{describe_network(cfg)}. Remove it from MODEL.ENCODER.HOOKS."
        )
    check_trunk_compatibility(cfg)


def _build_dense_rules(cfg: CfgNode) -> dict[str, Rule]:
    return _build_trunk_rules(cfg) | {
        "MODEL.BACKBONE.NAME": (lambda name: name != ResNetEncoder.__name__, "FeaturePyramid"),
        "SAMPLING.CROP_SIZE": (bool, "a height and a width"),
        "DIVERSIFY.ALIGN_WEIGHT": require_value(0),
    }


def _build_c4_rules(cfg: CfgNode) -> dict[str, Rule]:
    rules: dict[str, Rule] = {
        get_network_key(cfg): (lambda _: not uses_vit(cfg), "a ResNet"),
        "MODEL.RPN.IN_FEATURES": require_value(["res4"]),
        "MODEL.ROI_HEADS.IN_FEATURES": require_value(["res4"]),
        "MODEL.ROI_HEADS.NAME": (lambda name: name != LightROIHeads.__name__, "ClipROIHeads"),
        "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": (
            lambda resolution: resolution > 0 and resolution % 2 == 0,
            "even and above 0",
        ),
    }
    if not uses_clip(cfg):
        rules["MODEL.TIMM.NAME"] = require_timm_network(BOTTLENECK_RESNETS)
        rules["MODEL.CLASSIFIER.TYPE"] = (
            lambda classifier_type: classifier_type == "linear",
            "linear (text classifiers require MODEL.ENCODER.SOURCE clip)",
        )
    return rules


def _build_pyramid_rules(cfg: CfgNode) -> dict[str, Rule]:
    def is_valid_anchor_spec(values: list) -> bool:
        lengths = [len(value) for value in values if isinstance(value, list)] or [len(values)]
        has_equal_lengths = 0 < min(lengths) == max(lengths)
        return has_equal_lengths and len(lengths) in (1, len(cfg.MODEL.RPN.IN_FEATURES))

    level_names = ", ".join(LEVELS)
    anchor_rule = (
        is_valid_anchor_spec,
        "one list, or one list of equal length per level in MODEL.RPN.IN_FEATURES,",
    )
    rules: dict[str, Rule] = {
        "MODEL.ROI_HEADS.NAME": (lambda name: name != ClipROIHeads.__name__, "LightROIHeads"),
        "MODEL.RPN.IN_FEATURES": (
            lambda names: bool(names) and all(str(name) in LEVELS for name in names),
            f"a list of one or more of {level_names}",
        ),
        "MODEL.ROI_HEADS.IN_FEATURES": (
            lambda names: len(names) == 1 and str(names[0]) in LEVELS,
            f"a list of exactly one of {level_names}",
        ),
        "MODEL.ANCHOR_GENERATOR.SIZES": anchor_rule,
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": anchor_rule,
        "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": POSITIVE,
        "MODEL.ROI_BOX_HEAD.FC_DIM": POSITIVE,
    }
    return rules | _build_trunk_rules(cfg)


def _build_trunk_rules(cfg: CfgNode) -> dict[str, Rule]:
    """Return the rules of any detector on a feature pyramid."""
    classifier_rule = require_one_of("text_projection", "linear")
    return {"MODEL.CLASSIFIER.TYPE": classifier_rule} | build_network_rules(cfg)
