"""The Faster R-CNN meta-architecture."""

from typing import Any, ClassVar

from detectron2.config import CfgNode
from detectron2.modeling import (
    META_ARCH_REGISTRY,
    GeneralizedRCNN,
    build_proposal_generator,
    build_roi_heads,
)
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from clipgap.backbones.pyramid import build_network
from clipgap.detection.modeling.class_weights import embed_classes, extend_box_predictor
from clipgap.detection.modeling.detector import Detector
from clipgap.detection.modeling.rpn import BatchedRPN
from clipgap.detection.modeling.text_classifier import TextClassifier
from clipgap.hooks.attach import build_hooked_backbone
from clipgap.utils.device import normalize_images


@META_ARCH_REGISTRY.register()
class ClipRCNN(Detector, GeneralizedRCNN):
    """Faster R-CNN with backbone hooks. Images are RGB [3, H, W] in [0, 255]."""

    score_threshold_key: ClassVar[str] = "MODEL.ROI_HEADS.SCORE_THRESH_TEST"
    # Assigned by GeneralizedRCNN, which has no type annotations.
    backbone: Any
    proposal_generator: Any
    roi_heads: Any
    pixel_mean: Tensor
    pixel_std: Tensor

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        backbone = build_hooked_backbone(cfg)
        is_default_rpn = cfg.MODEL.PROPOSAL_GENERATOR.NAME == "RPN"
        build_rpn = BatchedRPN if is_default_rpn else build_proposal_generator
        return {
            "backbone": backbone,
            "proposal_generator": build_rpn(cfg, backbone.output_shape()),
            "roi_heads": build_roi_heads(cfg, backbone.output_shape()),
            "pixel_mean": backbone.pixel_mean,
            "pixel_std": backbone.pixel_std,
        }

    def load_pretrained(self, cfg: CfgNode) -> None:
        """Load the pretrained image encoder and initialize the class embeddings."""
        modules = build_network(cfg, pretrained=True)
        self.backbone.load_pretrained(modules)
        self.roi_heads.load_pretrained(modules)
        classifier = self.roi_heads.box_predictor.cls_score
        if isinstance(classifier, TextClassifier):
            classifier.embeddings.copy_(embed_classes(cfg))

    def extend_weights(self, weights: dict[str, Tensor], cfg: CfgNode, count: int) -> None:
        """Add the last `count` of DATA.CLASSES to the state dict `weights`."""
        extend_box_predictor(weights, "roi_heads.box_predictor", cfg, count)

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        return (
            self.backbone.get_pretrained_parameters() + self.roi_heads.get_pretrained_parameters()
        )

    def compute_losses(self, inputs: list[dict[str, Any]]) -> dict[str, Tensor]:
        """Each "second_view" is appended to the batch."""
        inputs = inputs + [x | {"image": x["second_view"]} for x in inputs if "second_view" in x]
        images, targets = self.preprocess_image(inputs), [x["instances"] for x in inputs]
        # BatchedRPN moves all targets to the device in one transfer.
        if not isinstance(self.proposal_generator, BatchedRPN):
            targets = [target.to(self.device) for target in targets]
        features = self.backbone(images.tensor)
        proposals, losses = self.proposal_generator(images, features, targets)
        return self.roi_heads(images, features, proposals, targets)[1] | losses

    def detect_objects(
        self, inputs: list[dict[str, Any]], score_threshold: Tensor | None = None
    ) -> list[Instances]:
        images = self.preprocess_image(inputs)
        features = self.backbone(images.tensor)
        proposals, _ = self.proposal_generator(images, features, None)
        if score_threshold is None:
            return self.roi_heads(images, features, proposals, None)[0]
        return self.roi_heads.detect_objects(features, proposals, score_threshold)

    def preprocess_image(self, batched_inputs: list[dict[str, Any]]) -> ImageList:
        images, divisor = [x["image"] for x in batched_inputs], self.backbone.size_divisibility
        return normalize_images(images, self.pixel_mean, self.pixel_std, divisor)
