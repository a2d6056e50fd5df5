"""CLIP the Gap's RoI head: a ResNet's last stage (V_b in the paper) applied to each RoI."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, FastRCNNOutputLayers
from torch import Tensor, nn

from clipgap.backbones.layers import get_out_channels
from clipgap.backbones.networks import ResNetModules, build_resnet
from clipgap.clip.attention_pool import AttentionPool, compute_spatial_mean
from clipgap.clip.towers import get_architecture
from clipgap.detection.modeling.box_heads import BoxHeads
from clipgap.detection.modeling.region_encoder import RegionEncoder


@ROI_HEADS_REGISTRY.register()
class ClipROIHeads(BoxHeads):
    """A C4 head that predicts box deltas from a RoI's spatial mean and logits from its embedding.

    The embedding is the output of `attention_pool`, or `projection` of the mean if `attention_pool`
    is None.
    """

    @configurable
    def __init__(
        self,
        *,
        encoder: RegionEncoder,
        attention_pool: AttentionPool | None,
        projection: nn.Module,
        box_predictor: FastRCNNOutputLayers,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.encoder = encoder
        self.attention_pool = attention_pool
        self.projection = projection
        self.box_predictor = box_predictor

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        (in_feature,) = cfg.MODEL.ROI_HEADS.IN_FEATURES
        head_cfg, classifier_type = cfg.MODEL.ROI_BOX_HEAD, cfg.MODEL.CLASSIFIER.TYPE
        resnet = build_resnet(cfg)
        channels = get_out_channels(resnet.last_stage)
        projection: nn.Module = nn.Identity()
        if classifier_type == "text_projection":
            projection = nn.Linear(channels, get_architecture(cfg.MODEL.CLIP)["embed_dim"])
        attention_pool = resnet.attention_pool if classifier_type == "text_attention" else None
        return cls.get_shared_arguments(cfg, channels) | {
            "encoder": RegionEncoder(
                resnet.last_stage,
                head_cfg.POOLER_RESOLUTION,
                input_shape[in_feature].stride,
                head_cfg.POOLER_SAMPLING_RATIO,
            ),
            "attention_pool": attention_pool,
            "projection": projection,
        }

    def load_pretrained(self, resnet: ResNetModules) -> None:
        self.encoder.stage.load_state_dict(resnet.last_stage.state_dict())
        if self.attention_pool is not None and resnet.attention_pool is not None:
            self.attention_pool.load_state_dict(resnet.attention_pool.state_dict())

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        modules = (self.encoder, self.attention_pool)
        return [p for module in modules if module is not None for p in module.parameters()]

    def describe(self, features: dict[str, Tensor], boxes: list[Tensor]) -> tuple[Tensor, Tensor]:
        embed = self._project if self.attention_pool is None else self.attention_pool.pool_with_mean
        chunks = map(embed, self.encoder(features[self.in_feature], boxes))
        embeddings, means = map(torch.cat, zip(*chunks, strict=True))
        return embeddings, means

    def _project(self, regions: Tensor) -> tuple[Tensor, Tensor]:
        mean = compute_spatial_mean(regions)
        return self.projection(mean), mean
