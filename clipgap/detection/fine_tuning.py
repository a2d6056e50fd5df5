"""What a detector keeps when it is fine-tuned."""

from collections.abc import Collection
from pathlib import Path

from detectron2.config import CfgNode

from clipgap.data.class_names import normalize_class_name
from clipgap.detection.compatibility import is_dense, uses_semantic_augmentation
from clipgap.detection.config import RESIZE_KEYS, get_class_prompts
from clipgap.engine import model_file
from clipgap.engine.autoconfig import AutoConfigOptions
from clipgap.engine.fine_tuning import FineTuning
from clipgap.errors import UserError

# Subtracted from a new class's logit. Similar prompts would otherwise compete from the first step.
TEXT_LOGIT_MARGIN = 10.0
MIN_OFFSET = -20.0  # Logits are at most 100, so the margins of successive runs must not add up.
DENSE_LOGIT_MARGIN = 3.0  # Sigmoid scores do not compete, and their logits change more slowly.
_RPN_KEYS = ("HEAD_NAME", "IN_FEATURES", "CONV_DIMS", "BBOX_REG_WEIGHTS")
_CLASSIFIER_KEYS = ("TYPE", "STYLED", "TEMPLATE", "CONDITIONS", "OFFSETS")
_BOX_HEAD_KEYS = (
    *("POOLER_RESOLUTION", "POOLER_SAMPLING_RATIO", "FC_DIM"),
    *("CLS_AGNOSTIC_BBOX_REG", "BBOX_REG_WEIGHTS"),
)


class DetectorFineTuning(FineTuning):
    network_keys = (
        *FineTuning.network_keys,
        *("MODEL.PYRAMID.", "MODEL.VIT.", "MODEL.ANCHOR_GENERATOR.", "MODEL.DENSE.NUM_CONVS"),
        "MODEL.DENSE.REFINE",
        *("MODEL.PROPOSAL_GENERATOR.NAME", "MODEL.ROI_HEADS.NAME", "MODEL.ROI_HEADS.IN_FEATURES"),
        *(f"MODEL.RPN.{key}" for key in _RPN_KEYS),
        *(f"MODEL.ROI_BOX_HEAD.{key}" for key in _BOX_HEAD_KEYS),
        *(f"MODEL.CLASSIFIER.{key}" for key in _CLASSIFIER_KEYS),
    )
    inherited_keys = (
        *FineTuning.inherited_keys,
        *(*RESIZE_KEYS, "TILING."),
        *("MODEL.RPN.NMS_THRESH", "MODEL.PROPOSAL_GENERATOR.MIN_SIZE", "PROMPTSTYLER."),
    )
    backbone_dependent_keys = (*FineTuning.backbone_dependent_keys, "SEMANTIC_AUG.")
    label_keys = (*FineTuning.label_keys, "MODEL.CLASSIFIER.PROMPTS")

    def validate(self, cfg: CfgNode, model_cfg: CfgNode, overridden_keys: Collection[str]) -> None:
        prompts, model_prompts = cfg.MODEL.CLASSIFIER.PROMPTS, get_class_prompts(model_cfg)
        is_overridden = "MODEL.CLASSIFIER.PROMPTS" in overridden_keys
        if is_overridden and prompts[: len(model_prompts)] != model_prompts:
            raise UserError(
                f"MODEL.CLASSIFIER.PROMPTS is {prompts!r} in the overrides, but must start with "
                f"the prompts of {cfg.MODEL.WEIGHTS}: {model_prompts!r}."
            )

    def loads_clip_weights(self, cfg: CfgNode, model_cfg: CfgNode) -> bool:
        classifier = cfg.MODEL.CLASSIFIER
        has_new_classes = len(cfg.DATA.CLASSES) > len(model_cfg.DATA.CLASSES)
        embeds_prompts = has_new_classes and classifier.TYPE != "linear"
        return embeds_prompts or classifier.STYLED or uses_semantic_augmentation(cfg)

    def inherit_classes(self, cfg: CfgNode, model_cfg: CfgNode) -> None:
        """Also keep the model's prompts. Each new class has its prompt in `cfg`."""
        prompts = _map_prompts(cfg) | _map_prompts(model_cfg)
        classifier = cfg.MODEL.CLASSIFIER
        has_custom_prompts = classifier.PROMPTS or model_cfg.MODEL.CLASSIFIER.PROMPTS
        cfg.DATA.CLASSES = cfg.DATA.CLASSES or list(model_cfg.DATA.CLASSES)
        super().inherit_classes(cfg, model_cfg)
        add_new_offsets(cfg)
        classifier.PROMPTS = []
        if has_custom_prompts and not model_cfg.MODEL.CLASSIFIER.STYLED:
            classifier.PROMPTS = [
                prompts.get(normalize_class_name(name), classifier.TEMPLATE.replace("{}", name))
                for name in cfg.DATA.CLASSES
            ]


def add_new_prompts(cfg: CfgNode, options: AutoConfigOptions) -> None:
    """Set MODEL.CLASSIFIER.PROMPTS to the model's, followed by those of the new classes."""
    model_cfg, classifier = model_file.read_config(Path(cfg.MODEL.WEIGHTS)), cfg.MODEL.CLASSIFIER
    prompts, reason = _map_prompts(model_cfg), "a model keeps its prompts when it is fine-tuned"
    if not uses_semantic_augmentation(cfg):
        options.require_unset(reason, "conditions")
    if not (new_classes := cfg.DATA.CLASSES[len(prompts) :]):
        options.require_unset(f"{reason}, and no class is new", "prompts", "template")
        return
    if name := next((n for n in options.prompts if normalize_class_name(n) in prompts), None):
        raise UserError(f"--prompt has no effect on the class {name}: {reason}.")
    new_prompts = options.build_prompts(new_classes, options.template or classifier.TEMPLATE)
    classifier.PROMPTS = [*get_class_prompts(model_cfg), *new_prompts]


def add_new_offsets(cfg: CfgNode) -> None:
    """Set MODEL.CLASSIFIER.OFFSETS so that a text classifier's new classes start as improbable."""
    if not cfg.MODEL.WEIGHTS:
        return
    model_cfg = model_file.read_config(Path(cfg.MODEL.WEIGHTS))
    offsets = model_cfg.MODEL.CLASSIFIER.OFFSETS or [0.0] * len(model_cfg.DATA.CLASSES)
    new_count = len(cfg.DATA.CLASSES) - len(offsets)
    if new_count and model_cfg.MODEL.CLASSIFIER.TYPE != "linear":
        new_offset = max(min(offsets) - TEXT_LOGIT_MARGIN, MIN_OFFSET)
        new_offset = -DENSE_LOGIT_MARGIN if is_dense(model_cfg) else new_offset
        cfg.MODEL.CLASSIFIER.OFFSETS = offsets + [new_offset] * new_count


def _map_prompts(cfg: CfgNode) -> dict[str, str]:
    names = map(normalize_class_name, cfg.DATA.CLASSES)
    return dict(zip(names, get_class_prompts(cfg), strict=False))
