"""The stages of a detection run: optional augmentations and styles, then the detector."""

from detectron2.config import CfgNode
from torch.nn import functional as F

from clipgap.data.structures import Split
from clipgap.detection.compatibility import uses_semantic_augmentation
from clipgap.detection.config import DETECTOR_STAGE_KEYS, TILE_SIZE_KEYS
from clipgap.detection.data.batches import build_detector_batches
from clipgap.detection.modeling.text_classifier import TextClassifier
from clipgap.detection.semantic_augmentation.stage import AugmentationStage
from clipgap.engine import model_file
from clipgap.engine.ema import EMAHook
from clipgap.engine.fingerprint import compute_config_fingerprint
from clipgap.engine.model_stage import ModelStage, require_training_data
from clipgap.engine.solver import build_training
from clipgap.engine.stages import Stage
from clipgap.engine.task import load_split
from clipgap.engine.trainer import Training
from clipgap.hooks.semantic import SemanticAugmentation
from clipgap.styles.stage import StyleStage


def build_detection_stages(cfg: CfgNode) -> list[Stage]:
    require_training_data(cfg)
    splits = [load_split(cfg, name) for name in cfg.DATASETS.TRAIN]
    augmentations = AugmentationStage(cfg, splits) if uses_semantic_augmentation(cfg) else None
    styles = None
    if cfg.MODEL.CLASSIFIER.STYLED:
        styles = StyleStage(cfg, cfg.DATA.CLASSES, (*DETECTOR_STAGE_KEYS, "SEMANTIC_AUG."))
    detector = DetectorStage(cfg, splits, augmentations, styles)
    return [*filter(None, (augmentations, styles)), detector]


class DetectorStage(ModelStage):
    name = "detector"

    def __init__(
        self,
        cfg: CfgNode,
        splits: list[Split],
        augmentations: AugmentationStage | None,
        styles: StyleStage | None,
    ) -> None:
        previous_stages = {"SEMANTIC_AUG.": augmentations, "PROMPTSTYLER.": styles}
        unused_keys = tuple(key for key, stage in previous_stages.items() if stage is None)
        tile_keys = TILE_SIZE_KEYS if cfg.TILING.SCALE else ()  # They set the crops' scales.
        fingerprint = compute_config_fingerprint(cfg, exclude=unused_keys, include=tile_keys)
        for stage in filter(None, previous_stages.values()):
            fingerprint |= stage.fingerprint
        decay = cfg.MODEL.AVERAGE_DECAY
        super().__init__(cfg, fingerprint, splits, EMAHook(decay) if decay else None)
        self.augmentations, self.styles = augmentations, styles

    def build(self) -> Training:
        batches = build_detector_batches(self.cfg, list(self.sources), self.pseudo_labeled)
        model = model_file.build_initial_model(self.cfg)
        pretrained = model.get_pretrained_parameters()
        return build_training(self.cfg, model, batches, pretrained, self.hooks)

    def run(self) -> None:
        for module in self.training.model.modules():
            if self.augmentations is not None and isinstance(module, SemanticAugmentation):
                module.set_augmentations(self.augmentations.load())
            if self.styles is not None and isinstance(module, TextClassifier):
                start = len(model_file.read_initial_classes(self.cfg))  # Keep trained classes.
                module.embeddings[start:] = F.normalize(self.styles.load().mean(dim=0))[start:]
        super().run()
