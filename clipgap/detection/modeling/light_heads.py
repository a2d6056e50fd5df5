"""A lightweight RoI head with two linear layers, for a feature pyramid."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, FastRCNNOutputLayers
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.backbones.trunks import SEMANTIC_FEATURES
from clipgap.clip.towers import get_architecture
from clipgap.detection.modeling.box_heads import BoxHeads
from clipgap.detection.modeling.roi_align import align_rois

# Fraction of the RoI size added on each side: box regression needs context outside the box.
CONTEXT_MARGIN = 0.25


@ROI_HEADS_REGISTRY.register()
class LightROIHeads(BoxHeads):
    """Combine RoI features from one pyramid level with the RoI's mean semantic features.

    A text classifier receives a projection of the result. If `in_text_space` is True, the trunk's
    semantic features are added to that projection, so each class starts from CLIP's pretrained
    image-text alignment.
    """

    @configurable
    def __init__(
        self,
        *,
        box_predictor: FastRCNNOutputLayers,
        input_shape: dict[str, ShapeSpec],
        resolution: int,
        sampling_ratio: int,
        hidden_dim: int,
        text_dim: int | None,
        in_text_space: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.box_predictor = box_predictor
        self.input_shape = input_shape
        self.resolution = resolution
        self.sampling_ratio = sampling_ratio
        grid_dim = input_shape[self.in_feature].channels * resolution**2
        self.read_grid = nn.Linear(grid_dim, hidden_dim)
        self.read_meaning = nn.Linear(input_shape[SEMANTIC_FEATURES].channels, hidden_dim)
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, hidden_dim), nn.ReLU()
        )
        self.projection = nn.Linear(hidden_dim, text_dim) if text_dim else nn.Identity()
        self.in_text_space = in_text_space

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        head_cfg = cfg.MODEL.ROI_BOX_HEAD
        uses_text_classifier = cfg.MODEL.CLASSIFIER.TYPE != "linear"
        text_dim = get_architecture(cfg.MODEL.CLIP)["embed_dim"] if uses_text_classifier else None
        return cls.get_shared_arguments(cfg, head_cfg.FC_DIM) | {
            "input_shape": input_shape,
            "resolution": head_cfg.POOLER_RESOLUTION,
            "sampling_ratio": head_cfg.POOLER_SAMPLING_RATIO,
            "hidden_dim": head_cfg.FC_DIM,
            "text_dim": text_dim,
            "in_text_space": uses_text_classifier and cfg.MODEL.ENCODER.SOURCE == "clip",
        }

    def describe(self, features: dict[str, Tensor], boxes: list[Tensor]) -> tuple[Tensor, Tensor]:
        grid = self._pool(features, self.in_feature, _expand_boxes(boxes), self.resolution)
        semantic_features = self._pool(features, SEMANTIC_FEATURES, boxes, 1).float()
        scale = semantic_features.shape[1] ** 0.5  # Gives the normalized features unit RMS.
        semantic_features = scale * F.normalize(semantic_features, dim=1)
        hidden = self.mlp(self.read_grid(grid) + self.read_meaning(semantic_features))
        embedding = self.projection(hidden)
        return embedding + semantic_features if self.in_text_space else embedding, hidden

    def _pool(
        self, features: dict[str, Tensor], name: str, boxes: list[Tensor], output_size: int
    ) -> Tensor:
        """Return the flattened RoIAlign output of `features[name]`: [R, output_size² × C]."""
        pooled = align_rois(
            features[name], boxes, self.input_shape[name].stride, output_size, self.sampling_ratio
        )
        return pooled.permute(0, 2, 3, 1).flatten(1)


def _expand_boxes(boxes: list[Tensor]) -> list[Tensor]:
    all_boxes = torch.cat(boxes)
    margins = CONTEXT_MARGIN * (all_boxes[:, 2:] - all_boxes[:, :2])
    expanded = all_boxes + torch.cat([-margins, margins], dim=1)
    # Tracing uses a single image, and would record the split sizes as constants.
    return [expanded] if len(boxes) == 1 else list(expanded.split(list(map(len, boxes))))
