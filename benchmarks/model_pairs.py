"""The optimized detector and its reference implementation, with identical random weights."""

import torch
from detectron2.modeling import build_model
from torch import nn

from benchmarks.reference_detection import build_reference_detector, normalize, run_early_layers
from clipgap.backbones.networks import convert_clip_resnet
from clipgap.clip.towers import build_image_tower


@torch.no_grad()
def build_random_tower(cfg):
    """Return a CLIP ResNet with nonzero residual branches and calibrated BatchNorm statistics."""
    torch.manual_seed(0)
    tower = build_image_tower(cfg.MODEL.CLIP, pretrained=False)
    norms = {
        name: module for name, module in tower.named_modules() if isinstance(module, nn.BatchNorm2d)
    }
    for name, norm in norms.items():
        norm.weight.uniform_(*(0.1, 0.3) if name.endswith(".bn3") else (0.5, 1.5))
        norm.bias.normal_(std=0.2)
        norm.momentum = 1.0
    tower.layer4(run_early_layers(tower, torch.randn(2, 3, 224, 224)))
    for norm in norms.values():
        norm.momentum = 0.1
    return tower


def build_reference_model(cfg, augmentations=None):
    tower = build_random_tower(cfg)
    text_embeddings = normalize(torch.randn(len(cfg.DATA.CLASSES), tower.output_dim))
    return build_reference_detector(cfg, tower, text_embeddings, augmentations).to(cfg.MODEL.DEVICE)


def build_optimized_model(cfg, augmentations=None):
    reference, model = build_reference_model(cfg), build_model(cfg)
    resnet_modules = convert_clip_resnet(reference.backbone.tower)
    model.backbone.load_pretrained(resnet_modules)
    model.roi_heads.load_pretrained(resnet_modules)
    model.proposal_generator.load_state_dict(reference.proposal_generator.state_dict())
    predictor = model.roi_heads.box_predictor
    predictor.bbox_pred.load_state_dict(reference.roi_heads.box_predictor.bbox_pred.state_dict())
    predictor.cls_score.embeddings.copy_(reference.roi_heads.text)
    if augmentations is not None:
        model.backbone.SemanticAugmentation.set_augmentations(augmentations.to(model.device))
    return model
