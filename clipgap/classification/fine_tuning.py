"""What a classifier keeps when it is fine-tuned."""

from collections.abc import Collection

from detectron2.config import CfgNode

from clipgap.engine.fine_tuning import FineTuning
from clipgap.errors import UserError

# The methods that cannot be fine-tuned, and what to do instead.
UNSUPPORTED_METHODS = {
    "LeaveOneOut": "Pass the model of one fold: without_DOMAIN.safetensors",
    "ZeroShotClip": "It has no trained weights, so train without it",
}


class ClassifierFineTuning(FineTuning):
    network_keys = (
        *FineTuning.network_keys,
        *("CONTEXT.", "APPLENET.STAGES", "APPLENET.BLOCKS", "ARCFACE.ENABLED"),
    )
    inherited_keys = (*FineTuning.inherited_keys, "CLASSIFIER.IMAGE_SIZE", "CLASSIFIER.FULL_IMAGE")
    backbone_dependent_keys = (
        *FineTuning.backbone_dependent_keys,
        *("CLASSIFIER.VIEWS", "CLASSIFIER.LEAVE_ONE_OUT", "CLASSIFIER.HELD_OUT"),
    )

    def validate(self, cfg: CfgNode, model_cfg: CfgNode, overridden_keys: Collection[str]) -> None:
        if hint := UNSUPPORTED_METHODS.get(method := model_cfg.MODEL.META_ARCHITECTURE):
            raise UserError(
                f"{model_cfg.MODEL.WEIGHTS} is a {method} model, which cannot be fine-tuned. "
                f"{hint}."
            )

    def loads_clip_weights(self, cfg: CfgNode, model_cfg: CfgNode) -> bool:
        return cfg.MODEL.META_ARCHITECTURE == "PromptStyler"
