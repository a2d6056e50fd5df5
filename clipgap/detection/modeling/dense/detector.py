"""The one-stage meta-architecture.

N: images. M: boxes per image, with padding. K: candidates per image.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import batched_nms
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from clipgap.backbones.pyramid import build_network
from clipgap.clip.towers import get_architecture
from clipgap.data.transforms.batched import augment_batch, build_mosaics
from clipgap.detection.modeling.class_weights import embed_classes, extend_classifier
from clipgap.detection.modeling.dense.head import (
    DenseHead,
    DenseOutput,
    FoldedTextClassifier,
    decode_boxes,
)
from clipgap.detection.modeling.dense.losses import PADDING_CLASS, compute_dense_losses
from clipgap.detection.modeling.dense.refiner import BoxRefiner
from clipgap.detection.modeling.detector import Detector
from clipgap.detection.modeling.targets import gather_rows
from clipgap.hooks.attach import BackboneHook, build_hooked_backbone
from clipgap.tracing import at_most, lower_threshold
from clipgap.utils.device import register_pixel_statistics, to_device
from clipgap.utils.sizes import compute_padding, round_up

PAD_VALUE = 114  # The gray level to the right of and below an image that is smaller than the input.


@META_ARCH_REGISTRY.register()
class DenseDetector(Detector):
    """A feature pyramid and a dense head, with static shapes. Images are RGB in [0, 255]."""

    score_threshold_key: ClassVar[str] = "MODEL.DENSE.SCORE_THRESH_TEST"
    pixel_mean: Tensor
    pixel_std: Tensor

    @configurable
    def __init__(
        self,
        *,
        backbone: Any,
        head: DenseHead,
        refiner: BoxRefiner | None,
        augmentation_rate: float,
        use_mosaic: bool,
        balance_power: float,
        max_candidates: int,
        score_threshold: float,
        nms_threshold: float,
        max_detections: int,
    ) -> None:
        """`augmentation_rate` is as in `augment_batch`. A negative `max_detections` is no limit."""
        super().__init__()
        self.backbone, self.head, self.refiner = backbone, head, refiner
        self.balance_power = balance_power
        self.augmentation_rate, self.use_mosaic = augmentation_rate, use_mosaic
        self.max_candidates, self.max_detections = max_candidates, max_detections
        self.score_threshold, self.nms_threshold = score_threshold, nms_threshold
        register_pixel_statistics(self, backbone)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model, class_count = cfg.MODEL, len(cfg.DATA.CLASSES)
        channels = model.PYRAMID.CHANNELS
        classifier: FoldedTextClassifier | nn.Linear
        if model.CLASSIFIER.TYPE == "linear":
            classifier = nn.Linear(channels, class_count)
        else:
            embed_dim, offsets = get_architecture(model.CLIP)["embed_dim"], model.CLASSIFIER.OFFSETS
            classifier = FoldedTextClassifier(channels, class_count, embed_dim, offsets)
        return {
            "backbone": build_hooked_backbone(cfg),
            "head": DenseHead(classifier, channels, model.DENSE.NUM_CONVS, model.PYRAMID.NORM),
            "refiner": BoxRefiner(channels) if model.DENSE.REFINE else None,
            "augmentation_rate": model.DENSE.AUGMENTATION_RATE,
            "use_mosaic": model.DENSE.MOSAIC,
            "balance_power": model.DENSE.BALANCE_POWER,
            "max_candidates": model.DENSE.PRE_NMS_TOPK_TEST,
            "score_threshold": model.DENSE.SCORE_THRESH_TEST,
            "nms_threshold": model.DENSE.NMS_THRESH_TEST,
            "max_detections": cfg.TEST.DETECTIONS_PER_IMAGE,
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph can replay `compute_batch_losses`. Hooks may branch on the host."""
        return not any(isinstance(module, BackboneHook) for module in self.modules())

    @property
    def prefers_bf16(self) -> bool:
        """Whether to train in bf16 on a GPU that has it. CLIP's ResNets are inaccurate in bf16."""
        return not getattr(self.backbone.bottom_up, "precise_early_stages", False)

    def load_pretrained(self, cfg: CfgNode) -> None:
        """Load the pretrained image encoder and initialize the class embeddings."""
        self.backbone.load_pretrained(build_network(cfg, pretrained=True))
        if isinstance(self.head.classifier, FoldedTextClassifier):
            self.head.classifier.embeddings.copy_(embed_classes(cfg))

    def extend_weights(self, weights: dict[str, Tensor], cfg: CfgNode, count: int) -> None:
        """Add the last `count` of DATA.CLASSES to the state dict `weights`."""
        extend_classifier(weights, "head.classifier", cfg, count)

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        return self.backbone.get_pretrained_parameters()

    def compute_losses(self, inputs: list[dict[str, Any]]) -> dict[str, Tensor]:
        tensors = (to_device(x, self.device) for x in self.stack_inputs(inputs))
        return self.compute_batch_losses(*tensors)

    def stack_inputs(self, inputs: list[dict[str, Any]]) -> tuple[Tensor, Tensor, Tensor]:
        """Return images [N, H, W, 3], boxes [N, M, 4] and classes [N, M], on the host.

        They are padded to at least the "padded_shape" (H, W, M) that the data loader provides.
        """
        shapes = [(*x["image"].shape[1:], len(x["instances"])) for x in inputs]
        shapes.append(inputs[0].get("padded_shape", (0, 0, 1)))
        height, width, box_count = map(max, *shapes, strict=True)
        size = (round_up(side, self.backbone.size_divisibility) for side in (height, width))
        images = inputs[0]["image"].new_full((len(inputs), *size, 3), PAD_VALUE)
        boxes = torch.zeros(len(inputs), box_count, 4)
        classes = torch.full((len(inputs), box_count), PADDING_CLASS)
        for index, x in enumerate(inputs):
            height, width, count = shapes[index]
            images[index, :height, :width] = x["image"].permute(1, 2, 0)
            boxes[index, :count] = x["instances"].gt_boxes.tensor
            classes[index, :count] = x["instances"].gt_classes
        return images, boxes, classes

    def compute_batch_losses(
        self, images: Tensor, gt_boxes: Tensor, gt_classes: Tensor
    ) -> dict[str, Tensor]:
        """Augment the outputs of `stack_inputs` on their device, and return the losses."""
        images = images.permute(0, 3, 1, 2)
        if self.augmentation_rate:
            images = augment_batch(images, self.augmentation_rate)
        if self.use_mosaic:
            images, gt_boxes, gt_classes = build_mosaics(images, gt_boxes, gt_classes)
        features = self._compute_features(images)
        output = self.head(features)
        targets = gt_boxes, gt_classes, images.shape[2:], self.balance_power
        losses = compute_dense_losses(output, *targets)
        if self.refiner is None:
            return losses
        hidden = _flatten_levels(output.hidden)
        hidden, deltas = self.refiner(features, hidden, output.deltas.mT, output.points)
        refined = DenseOutput(self.head.classify(hidden).mT, deltas.mT, output.points)
        return losses | {
            f"{k}_refined": x for k, x in compute_dense_losses(refined, *targets).items()
        }

    def predict_candidates(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the boxes [N, K, 4], scores [N, K] and classes [N, K] that NMS starts from.

        They are the best (point, class) pairs of `images` [N, 3, H, W], by descending score. H and
        W are multiples of 32, and the boxes are not clipped.
        """
        features = self._compute_features(images)
        output = self.head(features)
        # The best pairs are among those of the best points, which are far fewer to sort.
        point_count = at_most(output.logits.shape[2], self.max_candidates)
        best_points = output.logits.amax(dim=1).topk(point_count).indices
        deltas, points = gather_rows(output.deltas.mT, best_points), output.points[best_points]
        if self.refiner is None:
            logits = gather_rows(output.logits.mT, best_points)
        else:
            hidden = gather_rows(_flatten_levels(output.hidden), best_points)
            hidden, deltas = self.refiner(features, hidden, deltas, points)
            logits = self.head.classify(hidden)
        class_count, logits = int(logits.shape[2]), logits.flatten(1)
        logits, pairs = logits.topk(at_most(logits.shape[1], self.max_candidates))
        # Looked up, because an exported integer division can round to the wrong side.
        axes = (torch.arange(count, device=pairs.device) for count in (point_count, class_count))
        rows, classes = (grid.flatten()[pairs] for grid in torch.meshgrid(*axes, indexing="ij"))
        return gather_rows(decode_boxes(deltas, points), rows), logits.sigmoid(), classes

    def detect_objects(
        self, inputs: list[dict[str, Any]], score_threshold: Tensor | None = None
    ) -> list[Instances]:
        sizes = [x["image"].shape[1:] for x in inputs]
        if len(inputs) > 1 and len(set(sizes)) > 1:  # More padding would change the results.
            return [self.detect_objects([x], score_threshold)[0] for x in inputs]
        images = torch.stack([x["image"].permute(1, 2, 0) for x in inputs])
        divisor = self.backbone.size_divisibility
        bottom, right = (compute_padding(side, divisor) for side in sizes[0])
        images = F.pad(to_device(images, self.device), (0, 0, 0, right, 0, bottom), value=PAD_VALUE)
        candidates = self.predict_candidates(images.permute(0, 3, 1, 2))
        min_score = self.score_threshold if score_threshold is None else score_threshold
        # One transfer for the batch. NMS on so few boxes is faster on the host.
        boxes, scores, classes = (x.cpu() for x in candidates)
        return [
            self._suppress(boxes[index], scores[index], classes[index], min_score, size)
            for index, size in enumerate(sizes)
        ]

    def _suppress(
        self, boxes: Tensor, scores: Tensor, classes: Tensor, min_score: Any, size: Any
    ) -> Instances:
        keep = (scores > lower_threshold(min_score, scores)).nonzero()[:, 0]
        # `batched_nms` separates the classes by offsets, which requires non-negative coordinates.
        shifted_boxes = boxes - boxes.min()
        keep = keep[
            batched_nms(shifted_boxes[keep], scores[keep], classes[keep], self.nms_threshold)
        ]
        keep = keep if self.max_detections < 0 else keep[: self.max_detections]
        return Instances(
            size, pred_boxes=Boxes(boxes[keep]), scores=scores[keep], pred_classes=classes[keep]
        )

    def _compute_features(self, images: Tensor) -> dict[str, Tensor]:
        return self.backbone((images.float() - self.pixel_mean) / self.pixel_std)


def _flatten_levels(feature_maps: Sequence[Tensor]) -> Tensor:
    """Map one [N, channels, h, w] for each level to [N, points, channels]."""
    return torch.cat([x.flatten(2).mT for x in feature_maps], dim=1)
