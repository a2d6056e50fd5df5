"""The keys that a detector ignores. A component from a plug-in may read any key."""

from collections.abc import Iterator

from detectron2.config import CfgNode

from clipgap.backbones.vit import uses_vit
from clipgap.config.unused_keys import (
    UnusedKeys,
    declare_evaluation_keys,
    declare_training_keys,
    find_unused_clip_keys,
    find_unused_warmup_keys,
    lacks_hook,
)

PROMPT_KEYS = "MODEL.CLASSIFIER.TEMPLATE MODEL.CLASSIFIER.PROMPTS MODEL.CLASSIFIER.CONDITIONS"
TRAINING_KEYS = f"""
    SEMANTIC_AUG. PROMPTSTYLER. SAMPLING. DIVERSIFY. {PROMPT_KEYS} MODEL.CLASSIFIER.STYLED
    MODEL.AVERAGE_DECAY INPUT.MIN_SIZE_TRAIN INPUT.MIN_SIZE_TRAIN_SAMPLING INPUT.MAX_SIZE_TRAIN
    INPUT.RANDOM_FLIP MODEL.RPN.PRE_NMS_TOPK_TRAIN MODEL.RPN.POST_NMS_TOPK_TRAIN
    MODEL.RPN.LOSS_WEIGHT MODEL.RPN.BOUNDARY_THRESH MODEL.ROI_HEADS.PROPOSAL_APPEND_GT
    MODEL.DENSE.AUGMENTATION_RATE MODEL.DENSE.MOSAIC MODEL.DENSE.BALANCE_POWER
"""
TWO_STAGE_KEYS = """
    MODEL.ANCHOR_GENERATOR. MODEL.PROPOSAL_GENERATOR. MODEL.RPN.
    MODEL.ROI_HEADS. MODEL.ROI_BOX_HEAD. DIVERSIFY.ALIGN_WEIGHT
"""
SAMPLER_KEYS = ("IOU_THRESHOLDS", "IOU_LABELS", "BATCH_SIZE_PER_IMAGE", "POSITIVE_FRACTION")
BOX_LOSS_KEYS = ("BBOX_REG_LOSS_TYPE", "BBOX_REG_LOSS_WEIGHT", "SMOOTH_L1_BETA")


def find_unused_detection_keys(cfg: CfgNode) -> Iterator[UnusedKeys]:
    model = cfg.MODEL
    yield declare_training_keys(TRAINING_KEYS)
    yield declare_evaluation_keys("EVAL.AP_RULE EVAL.MIN_BOX_SIZE EVAL.COCO DATA.NAMES")
    yield from find_unused_warmup_keys(cfg)
    yield from _find_unused_classifier_keys(cfg)
    for head in ("RPN", "ROI_HEADS"):
        yield declare_training_keys(" ".join(f"MODEL.{head}.{key}" for key in SAMPLER_KEYS))
    for head in ("RPN", "ROI_BOX_HEAD"):
        yield declare_training_keys(" ".join(f"MODEL.{head}.{key}" for key in BOX_LOSS_KEYS))
        if model[head].BBOX_REG_LOSS_TYPE != "smooth_l1":
            reason = f"unless MODEL.{head}.BBOX_REG_LOSS_TYPE is smooth_l1"
            yield UnusedKeys(f"MODEL.{head}.SMOOTH_L1_BETA", reason)
    if model.BACKBONE.NAME == "ResNetEncoder":
        yield UnusedKeys("MODEL.PYRAMID.", "unless MODEL.BACKBONE.NAME is FeaturePyramid")
    if model.BACKBONE.NAME in ("ResNetEncoder", "FeaturePyramid") and not uses_vit(cfg):
        yield UnusedKeys("MODEL.VIT.", "unless the image encoder is a ViT")
    if model.ROI_HEADS.NAME == "ClipROIHeads":
        reason = "unless MODEL.ROI_HEADS.NAME is LightROIHeads"
        yield UnusedKeys("MODEL.ROI_BOX_HEAD.FC_DIM", reason)
    if model.ANCHOR_GENERATOR.NAME == "DefaultAnchorGenerator":
        yield UnusedKeys("MODEL.ANCHOR_GENERATOR.ANGLES", "on boxes that are not rotated")
    if lacks_hook(cfg, "SemanticAugmentation"):
        yield UnusedKeys("SEMANTIC_AUG.", "unless MODEL.ENCODER.HOOKS has SemanticAugmentation")
    if cfg.SEMANTIC_AUG.RANDOM_STD:
        keys = "SEMANTIC_AUG.MAX_ITER SEMANTIC_AUG.BASE_LR"
        yield UnusedKeys(keys, "unless SEMANTIC_AUG.RANDOM_STD is 0")
    if not cfg.DIVERSIFY.PROBABILITY:
        yield UnusedKeys("DIVERSIFY.FAMILIES DIVERSIFY.STRENGTH", "with DIVERSIFY.PROBABILITY 0")
    if cfg.SAMPLING.BALANCED:
        yield UnusedKeys("DATALOADER.ASPECT_RATIO_GROUPING", "with SAMPLING.BALANCED True")
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        reason = "with DATALOADER.FILTER_EMPTY_ANNOTATIONS True"
        yield UnusedKeys("SAMPLING.MAX_BACKGROUND_FRACTION", reason)
    if not cfg.TILING.SCALE:
        yield UnusedKeys("TILING.MIN_SIZE", "with TILING.SCALE 0")
    if model.META_ARCHITECTURE == "DenseDetector":
        yield UnusedKeys(TWO_STAGE_KEYS, "on a one-stage detector, whose keys are in MODEL.DENSE")
    elif model.META_ARCHITECTURE == "ClipRCNN":
        yield UnusedKeys("MODEL.DENSE.", "unless MODEL.META_ARCHITECTURE is DenseDetector")


def _find_unused_classifier_keys(cfg: CfgNode) -> Iterator[UnusedKeys]:
    classifier = cfg.MODEL.CLASSIFIER
    if cfg.MODEL.META_ARCHITECTURE not in ("ClipRCNN", "DenseDetector"):
        return
    yield from find_unused_clip_keys(cfg, uses_text_encoder=classifier.TYPE != "linear")
    if classifier.TYPE == "linear":
        keys = f"{PROMPT_KEYS} MODEL.CLASSIFIER.OFFSETS"
        yield UnusedKeys(keys, "with MODEL.CLASSIFIER.TYPE linear")
    if classifier.STYLED:
        yield UnusedKeys(PROMPT_KEYS, "with MODEL.CLASSIFIER.STYLED True")
    else:
        yield UnusedKeys("PROMPTSTYLER.", "unless MODEL.CLASSIFIER.STYLED is True")
    if classifier.PROMPTS and not _has_template_prompt(cfg):
        yield UnusedKeys("MODEL.CLASSIFIER.TEMPLATE", "when MODEL.CLASSIFIER.PROMPTS is set")


def _has_template_prompt(cfg: CfgNode) -> bool:
    """Return True if a prompt has the template's form: `train --data` derives PROMPTS from it."""
    prefix, _, suffix = cfg.MODEL.CLASSIFIER.TEMPLATE.partition("{}")
    prompts = map(str, cfg.MODEL.CLASSIFIER.PROMPTS)
    return any(prompt.startswith(prefix) and prompt.endswith(suffix) for prompt in prompts)
