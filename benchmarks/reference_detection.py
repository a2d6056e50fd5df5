"""Reference implementation of CLIP the Gap: the test oracle and the benchmark baseline.

Like the authors' code, it uses fp32, eager mode, standard RoIAlign and single-query attention.
"""

import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone, FastRCNNOutputLayers, GeneralizedRCNN, ROIHeads
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from torch import nn
from torch.nn import functional as F
from torchvision.ops import roi_align

PIXEL_MEAN = [255 * value for value in OPENAI_DATASET_MEAN]
PIXEL_STD = [255 * value for value in OPENAI_DATASET_STD]


def normalize(x):
    return x / x.norm(dim=-1, keepdim=True)


def run_early_layers(tower, images):
    return tower.layer3(tower.layer2(tower.layer1(tower.stem(images))))


def apply_attention_pool(pool, x):
    tokens = x.flatten(2).permute(2, 0, 1)
    tokens = torch.cat([tokens.mean(dim=0, keepdim=True), tokens])
    tokens = tokens + pool.positional_embedding[:, None]
    pooled, _ = F.multi_head_attention_forward(
        query=tokens[:1],
        key=tokens,
        value=tokens,
        embed_dim_to_check=tokens.shape[-1],
        num_heads=pool.num_heads,
        in_proj_weight=None,
        in_proj_bias=torch.cat([pool.q_proj.bias, pool.k_proj.bias, pool.v_proj.bias]),
        bias_k=None,
        bias_v=None,
        add_zero_attn=False,
        dropout_p=0,
        out_proj_weight=pool.c_proj.weight,
        out_proj_bias=pool.c_proj.bias,
        use_separate_proj_weight=True,
        q_proj_weight=pool.q_proj.weight,
        k_proj_weight=pool.k_proj.weight,
        v_proj_weight=pool.v_proj.weight,
        need_weights=False,
    )
    return pooled[0]


class ReferenceBackbone(Backbone):
    def __init__(self, tower, augmentations):
        super().__init__()
        self.tower = tower
        self.register_buffer("augmentations", augmentations)
        for name, parameter in tower.named_parameters():
            parameter.requires_grad = name.startswith(("layer3", "layer4", "attnpool"))

    def forward(self, images):
        features = run_early_layers(self.tower, images)
        if self.training and self.augmentations is not None and torch.rand(()) < 0.5:
            indices = torch.randint(len(self.augmentations), (len(images),), device=images.device)
            features = features + self.augmentations[indices].mean(dim=(2, 3), keepdim=True)
        return {"res4": features}


class ReferenceROIHeads(ROIHeads):
    def __init__(self, cfg, tower, text_embeddings):
        super().__init__(**ROIHeads.from_config(cfg) | {"num_classes": len(text_embeddings)})
        self.layer4, self.pool = tower.layer4, tower.attnpool
        self.resolution = cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION
        shape = ShapeSpec(channels=tower.layer4[0].conv3.out_channels)
        self.box_predictor = FastRCNNOutputLayers(cfg, shape, num_classes=len(text_embeddings))
        del self.box_predictor.cls_score
        self.register_buffer("text", text_embeddings)

    def predict(self, features, boxes):
        roi_features = self.layer4(
            roi_align(features, boxes, self.resolution, 1 / 16, 0, aligned=True)
        )
        logits = 100 * normalize(apply_attention_pool(self.pool, roi_features)) @ self.text.T
        logits = torch.cat([logits, logits.new_zeros(len(logits), 1)], dim=1)
        return logits, self.box_predictor.bbox_pred(roi_features.mean(dim=(2, 3)))

    def forward(self, images, features, proposals, targets=None):
        if self.training:
            proposals = self.label_and_sample_proposals(proposals, targets)
        predictions = self.predict(features["res4"], [p.proposal_boxes.tensor for p in proposals])
        if self.training:
            return [], self.box_predictor.losses(predictions, proposals)
        return self.box_predictor.inference(predictions, proposals)[0], {}


def build_reference_detector(cfg, tower, text_embeddings, augmentations=None):
    """Build the detector from an open_clip `ModifiedResNet`.

    `text_embeddings` holds the L2-normalized class embeddings [num_classes, embed_dim].
    """
    shape = ShapeSpec(channels=tower.layer4[0].conv1.in_channels, stride=16)
    return GeneralizedRCNN(
        backbone=ReferenceBackbone(tower, augmentations),
        proposal_generator=RPN(cfg, {"res4": shape}, head=StandardRPNHead(cfg, [shape])),
        roi_heads=ReferenceROIHeads(cfg, tower, text_embeddings),
        pixel_mean=PIXEL_MEAN,
        pixel_std=PIXEL_STD,
    )


class ReferenceAugmentationLearner(nn.Module):
    """Stage 1. `embed_text(j)` embeds the source prompt for j = 0, else target prompt j."""

    def __init__(self, tower, embed_text, num_prompts):
        super().__init__()
        self.tower, self.embed_text = tower, embed_text
        size = tower.image_size[0] // 16
        channels = tower.layer4[0].conv1.in_channels
        self.augmentations = nn.Parameter(torch.zeros(num_prompts, channels, size, size))

    def embed_features(self, features):
        return normalize(apply_attention_pool(self.tower.attnpool, self.tower.layer4(features)))

    def forward(self, crops):
        crops = crops.to(self.augmentations)
        mean, std = (crops.new_tensor(x)[:, None, None] for x in (PIXEL_MEAN, PIXEL_STD))
        with torch.no_grad():
            features = run_early_layers(self.tower, (crops - mean) / std)
        loss = 0
        for j, augmentation in enumerate(self.augmentations, 1):
            with torch.no_grad():
                original = self.embed_features(features)
                direction = normalize(self.embed_text(j)) - normalize(self.embed_text(0))
                target = normalize(original + normalize(direction))
            augmented = self.embed_features(features + augmentation)
            loss += (1 - (target * augmented).sum(dim=1)).mean() + (
                augmented - original
            ).abs().mean()
        return loss / len(self.augmentations)
