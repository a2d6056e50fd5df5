"""Config keys and validation for classification."""

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from PIL import Image

from clipgap.classification.data.transforms import TEST_VIEW, TRAINING_VIEWS, SquareMapper
from clipgap.classification.modeling import applenet, promptstyler  # noqa: F401  Registration.
from clipgap.classification.modeling.classifiers import Classifier, FrozenClip
from clipgap.classification.modeling.prompted import PromptedClip
from clipgap.clip.towers import get_architecture, is_vit
from clipgap.config.roles import KeyRole
from clipgap.config.rules import (
    NON_NEGATIVE,
    POSITIVE,
    STRINGS,
    Rule,
    check_rules,
    require_one_of,
    require_subclass,
)
from clipgap.data.class_names import ClassNames
from clipgap.errors import UserError
from clipgap.hooks.attach import build_hooks_rule
from clipgap.hooks.semantic import SemanticAugmentation
from clipgap.styles.config import STYLE_RULES, TEMPLATES_RULE, add_style_config

ROLES = {
    "CLASSIFIER.TEST_CLASSES": KeyRole.INFERENCE,
    "CLASSIFIER.FEATURE_CACHE": KeyRole.RUNTIME,
}
# The classification keys that the style stage does not read, in addition to MODEL_STAGE_KEYS.
CLASSIFIER_STAGE_KEYS = ("DATA.SHOTS", "CLASSIFIER.", "ARCFACE.", "CONTEXT.", "APPLENET.")
MIN_IMAGE_SIZE = 64
DEFAULT_IMAGE_SIZE = 224


def add_classification_config(cfg: CfgNode) -> None:
    cfg.DATA.SHOTS = 0  # Training images per class and domain, sampled with SEED; 0 uses all.

    cfg.CLASSIFIER = classifier = CfgNode()
    classifier.IMAGE_SIZE = 0  # 0 uses the input size of the pretrained weights.
    # Stretch each image to the square input. If False, inference uses the central square.
    classifier.FULL_IMAGE = False
    classifier.AUGMENTATION = "resized_crop"  # Or "translate" or "whole".
    classifier.FLIP = True  # Flip training views horizontally with probability 0.5.
    classifier.EPOCHS = 0  # 0 uses SOLVER.MAX_ITER, which is also the upper limit.
    classifier.WARMUP_EPOCHS = 0  # 0 uses SOLVER.WARMUP_ITERS.
    classifier.LEAVE_ONE_OUT = False
    classifier.HELD_OUT = []  # The domains to hold out, one per fold. By default, all.
    classifier.TEST_CLASSES = "model"  # Or "own": score each test set over only its classes.
    classifier.TEMPLATES = ["a photo of a {}"]  # Prompt templates for zero-shot CLIP.
    # Cached views per training image, each encoded once. 0 encodes a new view at every iteration.
    classifier.VIEWS = 0
    classifier.FEATURE_CACHE = ""  # By default, OUTPUT_DIR/features.

    add_style_config(cfg)
    cfg.ARCFACE = CfgNode()
    cfg.ARCFACE.ENABLED = True  # If False, PromptStyler's head uses a standard softmax loss.
    cfg.ARCFACE.SCALE = 5.0
    cfg.ARCFACE.MARGIN = 0.5

    cfg.CONTEXT = CfgNode()  # The learned context tokens of CoOp, CoCoOp and APPLeNet.
    cfg.CONTEXT.LENGTH = 4
    cfg.CONTEXT.WORDS = "a photo of a"  # Initializes the last tokens; any others are random.
    cfg.CONTEXT.CLASS_POSITION = "end"  # Or "middle" or "front".

    cfg.APPLENET = CfgNode()
    cfg.APPLENET.STAGES = []  # Encoder stages that supply content features. By default, all.
    cfg.APPLENET.BLOCKS = 2
    cfg.APPLENET.PENALTY_WEIGHT = 0.1


def validate_classification_config(cfg: CfgNode) -> None:
    method, classifier = cfg.MODEL.META_ARCHITECTURE, cfg.CLASSIFIER
    is_ensemble = classifier.LEAVE_ONE_OUT and classifier.HELD_OUT and cfg.MODEL.WEIGHTS
    other_names = ["LeaveOneOut"] if is_ensemble else []
    rules: dict[str, Rule] = {
        "MODEL.META_ARCHITECTURE": require_subclass(META_ARCH_REGISTRY, Classifier, *other_names),
        "MODEL.BACKBONE.NAME": require_one_of("build_image_encoder"),
        "MODEL.ENCODER.HOOKS": build_hooks_rule(exclude=[SemanticAugmentation.__name__]),
        "DATA.SHOTS": NON_NEGATIVE,
        "CLASSIFIER.IMAGE_SIZE": (
            lambda size: size == 0 or size >= MIN_IMAGE_SIZE,
            f"0, or {MIN_IMAGE_SIZE} or more",
        ),
        "CLASSIFIER.AUGMENTATION": require_one_of(*TRAINING_VIEWS),
        "CLASSIFIER.EPOCHS": NON_NEGATIVE,
        "CLASSIFIER.WARMUP_EPOCHS": NON_NEGATIVE,
        "CLASSIFIER.HELD_OUT": STRINGS,
        "CLASSIFIER.TEST_CLASSES": require_one_of("model", "own"),
        "CLASSIFIER.TEMPLATES": TEMPLATES_RULE,
        "CLASSIFIER.VIEWS": NON_NEGATIVE,
        "ARCFACE.SCALE": POSITIVE,
        "ARCFACE.MARGIN": NON_NEGATIVE,
        "CONTEXT.LENGTH": (lambda length: 0 < length <= 64, "from 1 to 64"),
        "CONTEXT.CLASS_POSITION": require_one_of("end", "middle", "front"),
        "APPLENET.STAGES": STRINGS,
        "APPLENET.BLOCKS": NON_NEGATIVE,
        "APPLENET.PENALTY_WEIGHT": NON_NEGATIVE,
    }
    check_rules(cfg, rules | STYLE_RULES)
    check_rules(cfg, _build_method_rules(cfg, method))
    if len(ClassNames(cfg).deduplicate(cfg.DATA.CLASSES)) < len(cfg.DATA.CLASSES):
        raise UserError(
            f"DATA.CLASSES is {cfg.DATA.CLASSES!r}, but must name each class once, after "
            "DATA.NAMES is applied and underscores are read as spaces."
        )


def is_method(cfg: CfgNode, base_class: type) -> bool:
    """Return True if MODEL.META_ARCHITECTURE is a subclass of `base_class`."""
    return issubclass(META_ARCH_REGISTRY.get(cfg.MODEL.META_ARCHITECTURE), base_class)


def trains_on_images(cfg: CfgNode) -> bool:
    return cfg.MODEL.META_ARCHITECTURE not in ("PromptStyler", "ZeroShotClip")


def _build_method_rules(cfg: CfgNode, method: str) -> dict[str, Rule]:
    def require_value(expected: object, reason: str) -> Rule:
        return lambda value: value == expected, f"{expected!r}, as {reason}"

    rules = {}
    if is_method(cfg, FrozenClip):
        reason = f"{method} keeps CLIP frozen"
        rules["MODEL.ENCODER.SOURCE"] = require_value("clip", reason)
        rules["MODEL.ENCODER.BATCH_NORM"] = require_value("frozen", reason)
        rules["MODEL.ENCODER.HOOKS"] = require_value([], reason)
    else:
        rules["CLASSIFIER.VIEWS"] = require_value(
            0, "the backbone is trained, so its features change"
        )
    if method not in ("LinearClassifier", "LeaveOneOut"):
        rules["CLASSIFIER.LEAVE_ONE_OUT"] = require_value(
            False, "only LinearClassifier supports it"
        )
    if not is_method(cfg, PromptedClip):
        rules["CLASSIFIER.TEST_CLASSES"] = require_value(
            "model", f"{method} does not support new classes"
        )
    if method == "PromptStyler":
        rules["DATASETS.TRAIN"] = require_value([], "PromptStyler trains without images")
    if not trains_on_images(cfg):
        rules["TEST.EVAL_PERIOD"] = require_value(0, f"{method} does not train on images")
    if not trains_on_images(cfg) or cfg.CLASSIFIER.LEAVE_ONE_OUT:
        rules["DATA.VALIDATION"] = require_value("", "this run keeps its final weights")
    if not cfg.CLASSIFIER.LEAVE_ONE_OUT:
        rules["CLASSIFIER.HELD_OUT"] = require_value([], "CLASSIFIER.LEAVE_ONE_OUT is False")
    sizes = (0, _get_pretrained_size(cfg))
    if cfg.MODEL.ENCODER.SOURCE == "clip" and is_vit(cfg.MODEL.CLIP):
        rules["CLASSIFIER.IMAGE_SIZE"] = sizes.__contains__, f"0 or {sizes[1]} for this ViT"
    return rules


def build_square_mapper(cfg: CfgNode, training: bool) -> SquareMapper:
    settings = cfg.CLASSIFIER
    size = settings.IMAGE_SIZE or _get_pretrained_size(cfg)
    is_clip = cfg.MODEL.ENCODER.SOURCE == "clip"
    resampling = Image.Resampling.BICUBIC if is_clip else Image.Resampling.BILINEAR
    if not training:
        return SquareMapper(size, TEST_VIEW, resampling, settings.FULL_IMAGE)
    return SquareMapper(size, settings.AUGMENTATION, resampling, settings.FULL_IMAGE, settings.FLIP)


def _get_pretrained_size(cfg: CfgNode) -> int:
    if cfg.MODEL.ENCODER.SOURCE == "clip":
        return get_architecture(cfg.MODEL.CLIP)["vision_cfg"]["image_size"]
    return DEFAULT_IMAGE_SIZE
