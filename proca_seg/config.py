"""Config keys and validation for segmentation and ProCA.

A size is [width, height], or [short side], or [0] to keep the original image size.
"""

from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, SEM_SEG_HEADS_REGISTRY

from clipgap.backbones.config import (
    PYRAMID_RULES,
    add_pyramid_config,
    build_network_rules,
    check_trunk_compatibility,
)
from clipgap.backbones.pyramid import FeaturePyramid
from clipgap.config.roles import KeyRole
from clipgap.config.rules import (
    FRACTION,
    NO_CROSS_DOMAIN_RULES,
    NON_NEGATIVE,
    POSITIVE,
    STRINGS,
    Rule,
    check_rules,
    check_rules_for_setting,
    require_one_of,
    require_subclass,
)
from clipgap.data.formats.label_maps import IGNORE_INDEX
from clipgap.errors import UserError
from clipgap.hooks.attach import build_hooks_rule
from clipgap.hooks.semantic import SemanticAugmentation
from proca_seg.modeling.backbone import DilatedResNet
from proca_seg.modeling.head import DeepLabV2Head
from proca_seg.modeling.pyramid_segmenter import LightDecoder, PyramidSegmenter
from proca_seg.modeling.segmenter import DeepLabV2, Segmenter

ROLES = {
    "SEGMENTER.TEST_SIZE": KeyRole.INFERENCE,
    "SEGMENTER.TEST_SCALES": KeyRole.INFERENCE,
    "SEGMENTER.TEST_MIRROR": KeyRole.INFERENCE,
    "SEGMENTER.TILE_SIZE": KeyRole.INFERENCE,
    "DATA.VOID_ID": KeyRole.DATA_LOCATION,
    "DATA.LABEL_NAMES": KeyRole.DATA_LOCATION,
    "PROCA.TARGET": KeyRole.TRAINING_DATA,
    "PROCA.CACHE_GB": KeyRole.OUTPUT,
}
TRAINED_STAGES = ("SOURCE", "ADAPT", "SELF_TRAIN")
MIN_SIDE_LENGTH = 32


def add_segmentation_config(cfg: CfgNode) -> None:
    cfg.DATA.VOID_ID = 255  # The ignore index in DATA.SETS. Classes take the other ids, from 0.
    cfg.DATA.LABEL_NAMES = []  # [id, name] pairs, for DATA.SETS entries without class names.

    add_pyramid_config(cfg)
    cfg.SEGMENTER = CfgNode()
    cfg.SEGMENTER.OUTPUT_STRIDE = 8  # Of DeepLabV2.
    cfg.SEGMENTER.TILE_SIZE = []  # [width, height]. At inference, a larger input runs in tiles.
    cfg.SEGMENTER.TEST_SIZE = []  # By default, the target image size of the last training stage.
    cfg.SEGMENTER.TEST_SCALES = [1.0]
    cfg.SEGMENTER.TEST_MIRROR = False

    cfg.PROCA = proca = CfgNode()
    proca.TARGET = []  # Target datasets; labels are never read. If empty, only SOURCE is trained.
    proca.SOURCE_SIZE = [512]
    proca.TARGET_SIZE = [512]
    proca.BALANCE_CLASSES = True  # Oversample source images that contain rare classes.
    proca.CACHE_GB = 20.0  # Disk space for caching resized images while a stage trains.

    proca.COLOUR = CfgNode()
    proca.COLOUR.BRIGHTNESS = 0.5
    proca.COLOUR.CONTRAST = 0.5
    proca.COLOUR.SATURATION = 0.5
    proca.COLOUR.HUE = 0.2
    proca.COLOUR.GAMMA = 1.0  # Not in ProCA. The exponent is sampled between 1 and GAMMA.
    proca.COLOUR.GREYSCALE = 0.2  # GREYSCALE and BLUR are probabilities.
    proca.COLOUR.BLUR = 1.0

    proca.SOURCE = _build_stage_config(augment_color=False, lovasz_weight=0.75)

    proca.ADAPT = adapt = _build_stage_config(augment_color=True, lovasz_weight=0.75)
    adapt.ENABLED = True
    adapt.PROTOTYPE_UPDATE = "cumulative"  # As in the release. Or "fixed", or the paper's "mixed".
    adapt.SOURCE_SHARE = 0.5  # Weight of the source domain in a "mixed" prototype.
    adapt.CONTROL = False  # Train on the source images alone, without the contrastive loss.
    adapt.SIMILARITY = "cosine"  # As in the release. Or the paper's "dot".
    adapt.TEMPERATURE = 50.0  # Divides the similarities.
    # A target pixel is used if its maximum "logit" or "probability" is at least THRESHOLD.
    adapt.CONFIDENCE = "logit"
    adapt.THRESHOLD = 0.9
    adapt.CONTRAST = CfgNode()  # Contrastive loss weight for each level and domain.
    adapt.CONTRAST.FEATURE_SOURCE = 1.0
    adapt.CONTRAST.FEATURE_TARGET = 1.0
    adapt.CONTRAST.OUTPUT_SOURCE = 1.0
    adapt.CONTRAST.OUTPUT_TARGET = 1.0

    # The threshold of a class is min(QUANTILE of its pixels' probabilities, CAP).
    proca.PSEUDO_LABELS = CfgNode()
    proca.PSEUDO_LABELS.QUANTILE = 0.6
    proca.PSEUDO_LABELS.CAP = 0.9

    proca.SELF_TRAIN = self_train = _build_stage_config(augment_color=True, lovasz_weight=0.0)
    self_train.ENABLED = True
    self_train.TARGET_SIZE = []  # By default, PROCA.TARGET_SIZE.
    self_train.WARM_START = False  # Initialize from the model that generated the pseudo-labels.
    self_train.SOURCE_WEIGHT = 0.0  # If > 0, each iteration also trains on a source batch.
    self_train.CLASS_MIX = False  # Paste half of a source image's classes onto a target image.
    self_train.TEACHER_DECAY = 0.0  # If > 0, an EMA teacher generates the labels of each batch.


def _build_stage_config(augment_color: bool, lovasz_weight: float) -> CfgNode:
    stage = CfgNode()
    # For MAX_ITER, IMS_PER_BATCH and BASE_LR, 0 uses the value in SOLVER.
    stage.MAX_ITER = 0
    stage.IMS_PER_BATCH = 0  # Per domain.
    stage.BASE_LR = 0.0
    stage.STOP_AT = 1.0  # Fraction of the schedule to run.
    stage.LOVASZ_WEIGHT = lovasz_weight
    stage.SCALE_RANGE = [1.0, 1.0]
    stage.CROP = []  # [width, height]
    stage.FLIP = False
    stage.COLOUR = augment_color
    return stage


def validate_segmentation_config(cfg: CfgNode) -> None:
    side_description = f"as integers, {MIN_SIDE_LENGTH} pixels or more"
    size_rule: Rule = (_is_size, f"[width, height] or [short side] {side_description}, or [0]")
    optional_size_rule: Rule = (
        lambda value: not value or _is_size(value),
        f"[], or {size_rule[1]}",
    )
    crop_rule: Rule = (
        lambda crop: not crop or (len(crop) == 2 and _is_size(crop)),
        f"[], or [width, height] {side_description}",
    )
    rules: dict[str, Rule] = {
        "DATA.CLASSES": (
            lambda names: 2 <= len(names) <= IGNORE_INDEX,
            f"2 to {IGNORE_INDEX} names",
        ),
        "DATA.VOID_ID": (lambda value: 0 <= value < 2**16, "from 0 to 65535"),
        "DATA.LABEL_NAMES": (
            lambda pairs: all(_is_id_name_pair(pair) for pair in pairs),
            "a list of pairs such as [7, road]",
        ),
        "MODEL.META_ARCHITECTURE": require_subclass(META_ARCH_REGISTRY, Segmenter),
        "MODEL.ENCODER.HOOKS": build_hooks_rule(exclude=[SemanticAugmentation.__name__]),
        "SEGMENTER.OUTPUT_STRIDE": (lambda stride: stride in (8, 16), "8 or 16"),
        "SEGMENTER.TILE_SIZE": crop_rule,
        "SEGMENTER.TEST_SIZE": optional_size_rule,
        "SEGMENTER.TEST_SCALES": (_are_scales, "a list of numbers from 0.1 to 4"),
        "PROCA.TARGET": STRINGS,
        "PROCA.SOURCE_SIZE": size_rule,
        "PROCA.TARGET_SIZE": size_rule,
        "PROCA.CACHE_GB": NON_NEGATIVE,
        **{f"PROCA.COLOUR.{key}": NON_NEGATIVE for key in cfg.PROCA.COLOUR},
        "PROCA.COLOUR.HUE": (lambda value: 0 <= value <= 0.5, "from 0 to 0.5"),
        "PROCA.COLOUR.GAMMA": POSITIVE,
        "PROCA.COLOUR.GREYSCALE": FRACTION,
        "PROCA.COLOUR.BLUR": FRACTION,
        "PROCA.ADAPT.PROTOTYPE_UPDATE": require_one_of("fixed", "cumulative", "mixed"),
        "PROCA.ADAPT.SOURCE_SHARE": FRACTION,
        "PROCA.ADAPT.SIMILARITY": require_one_of("cosine", "dot"),
        "PROCA.ADAPT.TEMPERATURE": POSITIVE,
        "PROCA.ADAPT.CONFIDENCE": require_one_of("logit", "probability"),
        **{f"PROCA.ADAPT.CONTRAST.{key}": NON_NEGATIVE for key in cfg.PROCA.ADAPT.CONTRAST},
        "PROCA.PSEUDO_LABELS.QUANTILE": FRACTION,
        "PROCA.PSEUDO_LABELS.CAP": FRACTION,
        "PROCA.SELF_TRAIN.TARGET_SIZE": optional_size_rule,
        "PROCA.SELF_TRAIN.SOURCE_WEIGHT": NON_NEGATIVE,
        "PROCA.SELF_TRAIN.TEACHER_DECAY": (lambda value: 0 <= value < 1, "0 or more, and below 1"),
    }
    stage_rules: dict[str, Rule] = {
        **dict.fromkeys(("MAX_ITER", "IMS_PER_BATCH", "BASE_LR", "LOVASZ_WEIGHT"), NON_NEGATIVE),
        "STOP_AT": (lambda value: 0 < value <= 1, "above 0, and at most 1"),
        "SCALE_RANGE": (
            lambda bounds: len(bounds) == 2 and _are_scales(bounds) and bounds[0] <= bounds[1],
            "[min, max], from 0.1 to 4",
        ),
        "CROP": crop_rule,
    }
    for stage in TRAINED_STAGES:
        rules |= {f"PROCA.{stage}.{key}": rule for key, rule in stage_rules.items()}
    if cfg.PROCA.ADAPT.CONFIDENCE == "probability":
        rules["PROCA.ADAPT.THRESHOLD"] = FRACTION
    check_rules(cfg, rules | PYRAMID_RULES | NO_CROSS_DOMAIN_RULES)
    _check_network(cfg)
    if cfg.PROCA.SELF_TRAIN.TEACHER_DECAY and not cfg.PROCA.SELF_TRAIN.WARM_START:
        raise UserError(
            f"PROCA.SELF_TRAIN.TEACHER_DECAY={cfg.PROCA.SELF_TRAIN.TEACHER_DECAY} requires "
            "PROCA.SELF_TRAIN.WARM_START True: the teacher is an EMA of the student, so the "
            "student must start from trained weights."
        )


def _check_network(cfg: CfgNode) -> None:
    architecture = META_ARCH_REGISTRY.get(cfg.MODEL.META_ARCHITECTURE)
    setting = f"MODEL.META_ARCHITECTURE {cfg.MODEL.META_ARCHITECTURE}"
    if issubclass(architecture, DeepLabV2):
        rules = _build_component_rules(DilatedResNet, DeepLabV2Head)
        rules["MODEL.ENCODER.SOURCE"] = require_one_of("timm")
        check_rules_for_setting(cfg, rules, setting)
    elif issubclass(architecture, PyramidSegmenter):
        rules = _build_component_rules(FeaturePyramid, LightDecoder) | build_network_rules(cfg)
        check_rules_for_setting(cfg, rules, setting)
        check_trunk_compatibility(cfg)


def _build_component_rules(backbone_class: type, head_class: type) -> dict[str, Rule]:
    return {
        "MODEL.BACKBONE.NAME": require_subclass(BACKBONE_REGISTRY, backbone_class),
        "MODEL.SEM_SEG_HEAD.NAME": require_subclass(SEM_SEG_HEADS_REGISTRY, head_class),
    }


def _is_id_name_pair(pair: object) -> bool:
    return isinstance(pair, list) and list(map(type, pair)) == [int, str] and 0 <= pair[0] < 2**16


def _is_size(value: list) -> bool:
    are_integers = all(type(side) is int for side in value)
    return are_integers and len(value) in (1, 2) and (value == [0] or min(value) >= MIN_SIDE_LENGTH)


def _are_scales(values: list) -> bool:
    return bool(values) and all(type(v) in (int, float) and 0.1 <= v <= 4 for v in values)


def get_self_training_size(cfg: CfgNode) -> list[int]:
    return cfg.PROCA.SELF_TRAIN.TARGET_SIZE or cfg.PROCA.TARGET_SIZE


def get_inference_size(cfg: CfgNode) -> list[int]:
    if cfg.SEGMENTER.TEST_SIZE:
        return cfg.SEGMENTER.TEST_SIZE
    if not cfg.PROCA.TARGET:
        return cfg.PROCA.SOURCE_SIZE
    return get_self_training_size(cfg) if cfg.PROCA.SELF_TRAIN.ENABLED else cfg.PROCA.TARGET_SIZE
