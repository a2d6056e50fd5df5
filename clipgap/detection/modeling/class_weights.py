"""The box predictor's per-class weights: prompt embeddings, and the rows of added classes."""

import torch
from detectron2.config import CfgNode
from torch import Tensor
from torch.nn import functional as F

from clipgap.clip.text import embed_prompts
from clipgap.detection.config import get_class_prompts
from clipgap.engine.new_classes import extend_layer


def embed_classes(cfg: CfgNode) -> Tensor:
    """Return each class's L2-normalized mean prompt embedding over the conditions: [C, E]."""
    suffixes = ["", *(f" {condition}" for condition in cfg.MODEL.CLASSIFIER.CONDITIONS)]
    prompts = [prompt + suffix for suffix in suffixes for prompt in get_class_prompts(cfg)]
    embeddings = embed_prompts(cfg.MODEL.CLIP, prompts).unflatten(0, (len(suffixes), -1))
    return F.normalize(embeddings.mean(dim=0), dim=1)


def extend_classifier(
    weights: dict[str, Tensor], classifier: str, cfg: CfgNode, count: int, index: int | None = None
) -> None:
    """Add the last `count` of DATA.CLASSES to the module `classifier` of a state dict.

    A linear classifier gets them at the output `index`, or else at the end.
    """
    if cfg.MODEL.CLASSIFIER.TYPE == "linear":
        extend_layer(weights, classifier, count, index=index)
    else:
        key = f"{classifier}.embeddings"
        weights[key] = torch.cat([weights[key], embed_classes(cfg)[-count:].to(weights[key])])


def extend_box_predictor(
    weights: dict[str, Tensor], predictor: str, cfg: CfgNode, count: int
) -> None:
    """Add the last `count` of DATA.CLASSES to the module `predictor` of a state dict."""
    extend_classifier(weights, f"{predictor}.cls_score", cfg, count, -1)  # The background is last.
    if not cfg.MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG:
        for key in (f"{predictor}.bbox_pred.weight", f"{predictor}.bbox_pred.bias"):
            mean = weights[key].unflatten(0, (-1, 4)).mean(dim=0)
            weights[key] = torch.cat([weights[key], *[mean] * count])
