"""Config keys and validation for detection."""

from detectron2.config import CfgNode
from detectron2.modeling import (
    ANCHOR_GENERATOR_REGISTRY,
    BACKBONE_REGISTRY,
    META_ARCH_REGISTRY,
    PROPOSAL_GENERATOR_REGISTRY,
    ROI_HEADS_REGISTRY,
)
from detectron2.modeling.proposal_generator import RPN_HEAD_REGISTRY
from detectron2.utils.registry import Registry

from clipgap.backbones.config import PYRAMID_RULES, add_pyramid_config
from clipgap.config.roles import KeyRole
from clipgap.config.rules import (
    FRACTION,
    NO_CROSS_DOMAIN_RULES,
    NON_NEGATIVE,
    POSITIVE,
    STRINGS,
    Rule,
    build_size_rule,
    check_rules,
    check_rules_for_setting,
    require_one_of,
    require_subclass,
)
from clipgap.data.transforms.corruptions import CORRUPTION_FAMILIES
from clipgap.detection.compatibility import (
    check_compatibility,
    is_dense,
    uses_semantic_augmentation,
)
from clipgap.detection.modeling.detector import Detector
from clipgap.errors import UserError
from clipgap.evaluation.average_precision import AP_RULES
from clipgap.hooks.attach import build_hooks_rule
from clipgap.styles.config import STYLE_RULES, add_style_config

TILE_SIZE_KEYS = ("INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST")
INFERENCE_KEYS = (
    *(*TILE_SIZE_KEYS, "TEST.DETECTIONS_PER_IMAGE"),
    *("MODEL.RPN.PRE_NMS_TOPK_TEST", "MODEL.RPN.POST_NMS_TOPK_TEST"),
    *("MODEL.ROI_HEADS.SCORE_THRESH_TEST", "MODEL.ROI_HEADS.NMS_THRESH_TEST"),
)
DENSE_INFERENCE_KEYS = tuple(
    f"MODEL.DENSE.{key}_TEST" for key in ("PRE_NMS_TOPK", "SCORE_THRESH", "NMS_THRESH")
)
RESIZE_KEYS = ("INPUT.MIN_SIZE_TRAIN", "INPUT.MIN_SIZE_TRAIN_SAMPLING", "INPUT.MAX_SIZE_TRAIN")
ROLES = dict.fromkeys(INFERENCE_KEYS + DENSE_INFERENCE_KEYS, KeyRole.INFERENCE) | {
    "EVAL.AP_RULE": KeyRole.EVALUATION,
    "EVAL.MIN_BOX_SIZE": KeyRole.EVALUATION,
    "EVAL.COCO": KeyRole.OUTPUT,
}
# The detection keys that only the detector stage reads, in addition to MODEL_STAGE_KEYS.
DETECTOR_STAGE_KEYS = ("SAMPLING.", "TILING.", "DIVERSIFY.", "SEMANTIC_AUG.PROBABILITY")
_ROI_HEADS_KEYS = ("NAME", "IN_FEATURES", "IOU_THRESHOLDS", "IOU_LABELS", "BATCH_SIZE_PER_IMAGE")
_ROI_SAMPLING_KEYS = ("POSITIVE_FRACTION", "PROPOSAL_APPEND_GT")
_BOX_HEAD_KEYS = ("POOLER_RESOLUTION", "POOLER_SAMPLING_RATIO", "CLS_AGNOSTIC_BBOX_REG", "FC_DIM")
_BOX_LOSS_KEYS = (
    "BBOX_REG_LOSS_TYPE",
    "BBOX_REG_LOSS_WEIGHT",
    "BBOX_REG_WEIGHTS",
    "SMOOTH_L1_BETA",
)
DETECTRON2_KEYS = (
    *INFERENCE_KEYS,
    *RESIZE_KEYS,
    "INPUT.RANDOM_FLIP",
    *("DATALOADER.ASPECT_RATIO_GROUPING", "DATALOADER.FILTER_EMPTY_ANNOTATIONS"),
    *("MODEL.ANCHOR_GENERATOR.", "MODEL.PROPOSAL_GENERATOR.", "MODEL.RPN."),
    *(f"MODEL.ROI_HEADS.{key}" for key in _ROI_HEADS_KEYS + _ROI_SAMPLING_KEYS),
    *(f"MODEL.ROI_BOX_HEAD.{key}" for key in _BOX_HEAD_KEYS + _BOX_LOSS_KEYS),
)


def add_detection_config(cfg: CfgNode) -> None:
    cfg.MODEL.CLASSIFIER = CfgNode()
    # "text_attention": cosine similarity of the attention-pooled RoI embedding and class prompts.
    # "text_projection": the same, with a learned projection of the mean-pooled RoI features.
    # "linear": a linear layer on the mean-pooled RoI features, as in Faster R-CNN.
    cfg.MODEL.CLASSIFIER.TYPE = "text_attention"
    cfg.MODEL.CLASSIFIER.TEMPLATE = "a photo of a {}"
    cfg.MODEL.CLASSIFIER.PROMPTS = []  # One prompt per class. Overrides TEMPLATE.
    # Suffixes such as "at night". Each adds a copy of every prompt; a class uses their mean.
    cfg.MODEL.CLASSIFIER.CONDITIONS = []
    # A constant for each class's logit in a text classifier. Set when fine-tuning adds a class.
    cfg.MODEL.CLASSIFIER.OFFSETS = []

    # Used when MODEL.ENCODER.HOOKS contains SemanticAugmentation.
    cfg.SEMANTIC_AUG = CfgNode()
    cfg.SEMANTIC_AUG.SOURCE_PROMPT = ""
    cfg.SEMANTIC_AUG.TARGET_PROMPTS = []
    cfg.SEMANTIC_AUG.PROBABILITY = 0.5  # Fraction of detector batches that are augmented.
    cfg.SEMANTIC_AUG.MAX_ITER = 1000
    cfg.SEMANTIC_AUG.BASE_LR = 0.01
    cfg.SEMANTIC_AUG.IMS_PER_BATCH = 4
    cfg.SEMANTIC_AUG.CROPS_PER_IMAGE = 15
    cfg.SEMANTIC_AUG.CROP_SIZE = 400  # In pixels, after resizing to the training size.
    # Crops paired with each prompt, per process and iteration; 0 uses all crops.
    cfg.SEMANTIC_AUG.CROPS_PER_PROMPT = 4
    # If > 0, the augmentations are not learned, but are normal noise of this standard deviation.
    cfg.SEMANTIC_AUG.RANDOM_STD = 0.0
    # "frozen" as in the paper, or "batch" as in the authors' release. See docs/clip_the_gap.md.
    cfg.SEMANTIC_AUG.BATCH_NORM = "frozen"

    # If True, class embeddings are averaged over PromptStyler's styles, not computed from prompts.
    cfg.MODEL.CLASSIFIER.STYLED = False
    add_style_config(cfg)

    add_pyramid_config(cfg)

    # Used when MODEL.META_ARCHITECTURE is DenseDetector.
    cfg.MODEL.DENSE = CfgNode()
    cfg.MODEL.DENSE.NUM_CONVS = 1  # The 3×3 convolutions of the head.
    cfg.MODEL.DENSE.REFINE = False  # Predict again, from features sampled across each first box.
    cfg.MODEL.DENSE.AUGMENTATION_RATE = 1.0  # Scales the probability of each photometric operation.
    cfg.MODEL.DENSE.MOSAIC = False  # Join the crops of a batch into images of 2×2 crops.
    cfg.MODEL.DENSE.BALANCE_POWER = 0.5  # 0 weights all boxes equally, and 1 all classes.
    cfg.MODEL.DENSE.PRE_NMS_TOPK_TEST = 1000  # The (point, class) pairs per image that enter NMS.
    cfg.MODEL.DENSE.SCORE_THRESH_TEST = 0.01
    cfg.MODEL.DENSE.NMS_THRESH_TEST = 0.5

    # If > 0, the saved model is an exponential moving average (EMA) of the training weights.
    cfg.MODEL.AVERAGE_DECAY = 0.0

    cfg.SAMPLING = CfgNode()
    cfg.SAMPLING.BALANCED = False  # Oversample images and crops that contain rare classes.
    cfg.SAMPLING.CROP_SIZE = []  # [height, width] in pixels, after resizing to the training size.
    # With DATALOADER.FILTER_EMPTY_ANNOTATIONS False, the maximum fraction of training samples that
    # are images without boxes. With 0, the sampler treats them like other images.
    cfg.SAMPLING.MAX_BACKGROUND_FRACTION = 0.0

    cfg.TILING = CfgNode()
    # If resizing to the test size would scale an image by less than this factor, it is also
    # processed at this factor, in tiles of the test size. 0 disables tiling.
    cfg.TILING.SCALE = 0.0
    cfg.TILING.MIN_SIZE = 0  # Only images with a longer side of at least this are tiled.

    cfg.DIVERSIFY = CfgNode()
    cfg.DIVERSIFY.PROBABILITY = 0.0  # Fraction of training images that are corrupted.
    cfg.DIVERSIFY.FAMILIES = list(CORRUPTION_FAMILIES)
    cfg.DIVERSIFY.STRENGTH = 1.0
    # If > 0, weights a consistency loss between the clean and corrupted views of each image.
    cfg.DIVERSIFY.ALIGN_WEIGHT = 0.0

    cfg.EVAL.AP_RULE = "voc07"  # Or "area".
    cfg.EVAL.MIN_BOX_SIZE = 0  # A box with a shorter side, in image pixels, is not scored.
    # The suggested score threshold, for drawings and reports. If 0, validation chooses it.
    cfg.EVAL.THRESHOLD = 0.0
    cfg.EVAL.COCO = False  # Also report COCO AP, computed by pycocotools.


def validate_detection_config(cfg: CfgNode) -> None:
    box_loss_rule = require_one_of("smooth_l1", "giou", "diou", "ciou")
    rules: dict[str, Rule] = {
        "DATA.CLASSES": (bool, "a list of one or more class names"),
        "MODEL.ENCODER.HOOKS": build_hooks_rule(),
        "MODEL.META_ARCHITECTURE": _require_pretrainable(META_ARCH_REGISTRY),
        "MODEL.BACKBONE.NAME": _require_pretrainable(BACKBONE_REGISTRY),
        "MODEL.PROPOSAL_GENERATOR.NAME": _require_registered(PROPOSAL_GENERATOR_REGISTRY),
        "MODEL.ANCHOR_GENERATOR.NAME": _require_registered(ANCHOR_GENERATOR_REGISTRY),
        "MODEL.RPN.HEAD_NAME": _require_registered(RPN_HEAD_REGISTRY),
        "MODEL.RPN.BBOX_REG_LOSS_TYPE": box_loss_rule,
        "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": box_loss_rule,
        "MODEL.CLASSIFIER.TYPE": require_one_of("text_attention", "text_projection", "linear"),
        "MODEL.CLASSIFIER.TEMPLATE": (lambda text: "{}" in text, "a string with {} for the class"),
        "MODEL.CLASSIFIER.PROMPTS": STRINGS,
        "MODEL.CLASSIFIER.CONDITIONS": STRINGS,
        "MODEL.CLASSIFIER.OFFSETS": (
            lambda values: not values or list(map(type, values)) == [float] * len(cfg.DATA.CLASSES),
            "[], or one float for each of DATA.CLASSES",
        ),
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": POSITIVE,
        "MODEL.AVERAGE_DECAY": (lambda decay: 0 <= decay < 1, "0 or more, and below 1"),
        "MODEL.DENSE.NUM_CONVS": NON_NEGATIVE,
        "MODEL.DENSE.AUGMENTATION_RATE": FRACTION,
        "MODEL.DENSE.BALANCE_POWER": FRACTION,
        "MODEL.DENSE.PRE_NMS_TOPK_TEST": POSITIVE,
        "MODEL.DENSE.SCORE_THRESH_TEST": FRACTION,
        "MODEL.DENSE.NMS_THRESH_TEST": FRACTION,
        "SAMPLING.CROP_SIZE": build_size_rule(32),
        "SAMPLING.MAX_BACKGROUND_FRACTION": FRACTION,
        "TILING.SCALE": FRACTION,
        "TILING.MIN_SIZE": NON_NEGATIVE,
        "DIVERSIFY.PROBABILITY": FRACTION,
        "DIVERSIFY.FAMILIES": (
            lambda names: bool(names) and all(str(name) in CORRUPTION_FAMILIES for name in names),
            f"a list of one or more of {', '.join(CORRUPTION_FAMILIES)}",
        ),
        "DIVERSIFY.STRENGTH": FRACTION,
        "DIVERSIFY.ALIGN_WEIGHT": NON_NEGATIVE,
        "INPUT.MIN_SIZE_TRAIN": (
            lambda sizes: bool(sizes) and all(type(size) is int and size >= 32 for size in sizes),
            "a list of sizes of 32 or more",
        ),
        "INPUT.MIN_SIZE_TRAIN_SAMPLING": require_one_of("choice", "range"),
        "INPUT.RANDOM_FLIP": require_one_of("horizontal", "vertical", "none"),
        "SEMANTIC_AUG.TARGET_PROMPTS": STRINGS,
        "SEMANTIC_AUG.PROBABILITY": FRACTION,
        "SEMANTIC_AUG.RANDOM_STD": NON_NEGATIVE,
        "SEMANTIC_AUG.MAX_ITER": POSITIVE,
        "SEMANTIC_AUG.BASE_LR": POSITIVE,
        "SEMANTIC_AUG.IMS_PER_BATCH": POSITIVE,
        "SEMANTIC_AUG.CROPS_PER_IMAGE": POSITIVE,
        "SEMANTIC_AUG.CROP_SIZE": POSITIVE,
        "SEMANTIC_AUG.CROPS_PER_PROMPT": NON_NEGATIVE,
        "SEMANTIC_AUG.BATCH_NORM": require_one_of("frozen", "batch"),
        "EVAL.THRESHOLD": FRACTION,
        "EVAL.MIN_BOX_SIZE": NON_NEGATIVE,
        "EVAL.AP_RULE": require_one_of(*AP_RULES),
    }
    if not is_dense(cfg):
        rules["MODEL.ROI_HEADS.NAME"] = _require_pretrainable(ROI_HEADS_REGISTRY)
    check_rules(cfg, rules | PYRAMID_RULES | STYLE_RULES | NO_CROSS_DOMAIN_RULES)
    if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range" and len(cfg.INPUT.MIN_SIZE_TRAIN) != 2:
        raise UserError(
            f"INPUT.MIN_SIZE_TRAIN is {cfg.INPUT.MIN_SIZE_TRAIN!r}, but must be [min, max] when "
            "INPUT.MIN_SIZE_TRAIN_SAMPLING is 'range'."
        )
    if (prompt_count := len(get_class_prompts(cfg))) != len(cfg.DATA.CLASSES):
        raise UserError(
            "MODEL.CLASSIFIER.PROMPTS must have one prompt for each of DATA.CLASSES "
            f"({len(cfg.DATA.CLASSES)}), but has {prompt_count}."
        )
    check_compatibility(cfg)
    if cfg.TILING.SCALE:
        tiling_rules: dict[str, Rule] = dict.fromkeys(
            TILE_SIZE_KEYS, (lambda size: size >= 32, "32 or more")
        )
        tiling_rules["MODEL.META_ARCHITECTURE"] = require_subclass(META_ARCH_REGISTRY, Detector)
        check_rules_for_setting(cfg, tiling_rules, "TILING.SCALE")
    if cfg.DIVERSIFY.ALIGN_WEIGHT and not cfg.DIVERSIFY.PROBABILITY:
        raise UserError(
            f"DIVERSIFY.ALIGN_WEIGHT={cfg.DIVERSIFY.ALIGN_WEIGHT} aligns a corrupted view with a "
            "clean view, so it requires DIVERSIFY.PROBABILITY above 0."
        )
    classifier = cfg.MODEL.CLASSIFIER
    if classifier.STYLED and (classifier.TYPE == "linear" or classifier.PROMPTS):
        raise UserError(
            "MODEL.CLASSIFIER.STYLED builds a text classifier from DATA.CLASSES and "
            "PROMPTSTYLER.TEMPLATES, so it requires a text MODEL.CLASSIFIER.TYPE (got "
            f"{classifier.TYPE!r}) and empty MODEL.CLASSIFIER.PROMPTS (got {classifier.PROMPTS!r})."
        )
    source, targets = cfg.SEMANTIC_AUG.SOURCE_PROMPT, cfg.SEMANTIC_AUG.TARGET_PROMPTS
    if uses_semantic_augmentation(cfg) and (not source or not targets or source in targets):
        raise UserError(
            f"Semantic augmentation requires SEMANTIC_AUG.SOURCE_PROMPT (got {source!r}) and one "
            f"or more SEMANTIC_AUG.TARGET_PROMPTS that differ from it (got {targets!r})."
        )


def _require_registered(registry: Registry) -> Rule:
    return require_one_of(*(name for name, _ in registry))


def _require_pretrainable(registry: Registry) -> Rule:
    """Accept the registered detection components that can load pretrained weights.

    detectron2's built-in components have no `load_pretrained`; those of other tasks define `task`.
    """
    return require_one_of(
        *sorted(
            name
            for name, component in registry
            if hasattr(component, "load_pretrained") and not hasattr(component, "task")
        )
    )


def get_head_config(cfg: CfgNode) -> CfgNode:
    """Return the node that has the detector's SCORE_THRESH_TEST and NMS_THRESH_TEST."""
    return cfg.MODEL.DENSE if is_dense(cfg) else cfg.MODEL.ROI_HEADS


def get_class_prompts(cfg: CfgNode) -> list[str]:
    classifier = cfg.MODEL.CLASSIFIER
    template_prompts = [classifier.TEMPLATE.replace("{}", name) for name in cfg.DATA.CLASSES]
    return list(classifier.PROMPTS) or template_prompts
