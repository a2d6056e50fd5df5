"""ProCA's five-stage pipeline, and its three training stages."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import nn

from clipgap.data.formats.masks import MaskSample
from clipgap.data.loader import Batches, NamedBatches, TrainingBatches
from clipgap.data.samplers import BalancedBatches, mix_datasets
from clipgap.data.structures import Sample, Split
from clipgap.data.transforms.photometric import ColorAugmentation
from clipgap.engine import model_file, serialization
from clipgap.engine.fingerprint import Fingerprint, compute_config_fingerprint
from clipgap.engine.model_stage import ModelStage
from clipgap.engine.solver import build_training
from clipgap.engine.stages import Stage
from clipgap.engine.trainer import Training
from clipgap.utils.files import hash_json, load_weights
from proca_seg.config import TRAINED_STAGES, get_self_training_size
from proca_seg.data.cache import ResizedCache
from proca_seg.data.datasets import get_label_format, load_sources, load_unlabeled
from proca_seg.data.mappers import AugmentingMapper
from proca_seg.modeling.objectives import ContrastAdaptation, Objective, SelfTraining
from proca_seg.modeling.prototypes import DOMAINS, Prototypes
from proca_seg.modeling.segmenter import Segmenter
from proca_seg.passes import PrototypeStage, PseudoLabelStage, compute_target_fingerprint
from proca_seg.schedule import STAGE_SOLVER_KEYS

logger = logging.getLogger(f"clipgap.{__name__}")


def build_proca_stages(cfg: CfgNode) -> list[Stage]:
    sources, proca = load_sources(cfg), cfg.PROCA
    stages: list[Stage] = [SourceStage(cfg, sources, {})]
    if proca.TARGET and (proca.ADAPT.ENABLED or proca.SELF_TRAIN.ENABLED):
        targets = [load_unlabeled(cfg, name) for name in proca.TARGET]
        if proca.ADAPT.ENABLED:
            source_stage, prototype_stage = stages[0], None
            if not proca.ADAPT.CONTROL:
                stages.append(prototype_stage := PrototypeStage(cfg, {}, source_stage, sources))
            stages.append(AdaptStage(cfg, sources, targets, source_stage, prototype_stage))
        if proca.SELF_TRAIN.ENABLED:
            label_stage = PseudoLabelStage(cfg, stages[-1], targets)
            stages += [label_stage, SelfTrainStage(cfg, sources, targets, label_stage)]
    stages[-1].result = stages[-1].result.with_name(model_file.FILE_NAME)
    training_stages = [stage for stage in stages if isinstance(stage, SegmenterStage)]
    for index, stage in enumerate(training_stages):
        remaining_images = sum(s.steps * s.images_per_step for s in training_stages[index + 1 :])
        stage.remaining_steps = remaining_images / stage.images_per_step
    return stages


class SegmenterStage(ModelStage):
    """Train with the settings in the stage's PROCA config node, and save a model file."""

    output_patterns = ("cache/**",)

    def __init__(self, cfg: CfgNode, sources: list[Split], base_fingerprint: Fingerprint) -> None:
        self.key = self.name.upper()
        self.settings = cfg.PROCA[self.key]
        self.stage_cfg = self._build_stage_config(cfg)
        self.steps = max(1, round(self.settings.STOP_AT * self.stage_cfg.SOLVER.MAX_ITER))
        other_stage_keys = (
            *(f"PROCA.{key}." for key in TRAINED_STAGES if key != self.key),
            *(f"SOLVER.{key}" for key in STAGE_SOLVER_KEYS),  # Resolved into the stage's node.
            *("PROCA.PSEUDO_LABELS.", "PROCA.TARGET_SIZE"),
            *(() if self.settings.COLOUR else ("PROCA.COLOUR.",)),
        )
        fingerprint = compute_config_fingerprint(
            self.stage_cfg, exclude=other_stage_keys, include=("DATA.VOID_ID",)
        )
        super().__init__(cfg, base_fingerprint | fingerprint, sources)
        splits = [*sources, *self.validation_splits]
        self.fingerprint["mask ids"] = [_hash_id_mapping(split) for split in splits]

    @property
    def images_per_step(self) -> int:
        """Images per iteration: later stages process one batch per domain, or run a teacher."""
        return self.stage_cfg.SOLVER.IMS_PER_BATCH * (1 if self.key == "SOURCE" else 2)

    def run(self) -> None:
        with self.cache.open():
            super().run()

    def prepare(self) -> None:
        self.cache = ResizedCache(self.directory / "cache", self.cfg.PROCA.CACHE_GB)
        super().prepare()

    def save(self, model: nn.Module) -> None:
        cfg = self.cfg if self.result.name == model_file.FILE_NAME else self.stage_cfg
        segmenter = model.result if isinstance(model, Objective) else model
        self.save_model(cfg, segmenter)

    def build_segmenter(self, pretrained: bool) -> Segmenter:
        build = model_file.build_initial_model if pretrained else build_model
        return build(self.stage_cfg)

    def build_stage_training(
        self, model: nn.Module, segmenter: Segmenter, batches: Batches
    ) -> Training:
        model.to(segmenter.device)
        pretrained = segmenter.get_pretrained_parameters()
        training = build_training(self.stage_cfg, model, batches, pretrained, self.hooks)
        return replace(training, steps=self.steps)  # STOP_AT truncates the schedule.

    def build_source_batches(self) -> TrainingBatches:
        samples = [s for s in self.training_samples if isinstance(s, MaskSample) and s.classes]
        size = self.cfg.PROCA.SOURCE_SIZE
        batches = self.build_batches("source", samples, size, self.settings.COLOUR)
        if self.cfg.PROCA.BALANCE_CLASSES:
            classes = [sample.classes for sample in samples]
            batches = BalancedBatches(**vars(batches), classes=classes, steps=self.steps)
        should_balance = self.cfg.DATALOADER.BALANCE_DATASETS
        return mix_datasets(batches, self.sources, should_balance, self.pseudo_labeled)

    def build_batches(
        self,
        domain: str,
        samples: Sequence[Sample],
        size: list[int],
        augment_color: bool,
        keep_original: bool = False,
    ) -> TrainingBatches:
        cfg, settings = self.stage_cfg, self.settings
        self.cache.reserve(samples, size)
        strengths = {key.lower(): value for key, value in cfg.PROCA.COLOUR.items()}
        color_augmentation = ColorAugmentation(**strengths) if augment_color else None
        geometry = settings.SCALE_RANGE, settings.CROP, settings.FLIP
        mapper = AugmentingMapper(self.cache, size, *geometry, color_augmentation, keep_original)
        # Use a distinct seed for each stage and domain.
        seed = 6 * cfg.SEED + 2 * TRAINED_STAGES.index(self.key) + DOMAINS.index(domain)
        return TrainingBatches(
            samples, mapper, cfg.SOLVER.IMS_PER_BATCH, seed, cfg.DATALOADER.NUM_WORKERS
        )

    def _build_stage_config(self, cfg: CfgNode) -> CfgNode:
        """Return `cfg` with this stage's solver, later stages disabled and single-scale testing."""
        stage_cfg = cfg.clone()
        settings = stage_cfg.PROCA[self.key]
        if settings.MAX_ITER > cfg.SOLVER.MAX_ITER:
            logger.warning(
                f"Stage '{self.name}': PROCA.{self.key}.MAX_ITER={settings.MAX_ITER} is limited to "
                f"SOLVER.MAX_ITER={cfg.SOLVER.MAX_ITER}."
            )
            settings.MAX_ITER = 0
        for key in STAGE_SOLVER_KEYS:
            stage_cfg.SOLVER[key] = settings[key] = settings[key] or cfg.SOLVER[key]
        for key in TRAINED_STAGES[TRAINED_STAGES.index(self.key) + 1 :]:
            stage_cfg.PROCA[key].ENABLED = False
        stage_cfg.SEGMENTER.update(TEST_SIZE=[], TEST_SCALES=[1.0], TEST_MIRROR=False)
        return stage_cfg

    def build_validation_config(self) -> CfgNode:
        cfg = self.stage_cfg.clone()
        cfg.SEGMENTER.TEST_SIZE = cfg.PROCA.SOURCE_SIZE
        return cfg


class SourceStage(SegmenterStage):
    name = "source"
    result_name = "source.safetensors"

    def build(self) -> Training:
        segmenter = self.build_segmenter(pretrained=True)
        return self.build_stage_training(segmenter, segmenter, self.build_source_batches())


class AdaptStage(SegmenterStage):
    name = "adapt"
    result_name = "adapted.safetensors"

    def __init__(
        self,
        cfg: CfgNode,
        sources: list[Split],
        targets: list[Split],
        source_stage: Stage,
        prototype_stage: PrototypeStage | None,
    ) -> None:
        fingerprint = source_stage.fingerprint | compute_target_fingerprint(cfg, targets)
        super().__init__(cfg, sources, fingerprint)
        self.source_stage, self.prototype_stage = source_stage, prototype_stage
        self.unlabeled = [] if self.settings.CONTROL else targets

    def build(self) -> Training:
        streams = {"source": self.build_source_batches()}
        if samples := [sample for split in self.unlabeled for sample in split.samples]:
            size = self.cfg.PROCA.TARGET_SIZE
            streams["target"] = self.build_batches("target", samples, size, augment_color=False)
        segmenter = self.build_segmenter(pretrained=False)
        objective = ContrastAdaptation(self.cfg, segmenter)
        return self.build_stage_training(objective, segmenter, NamedBatches(streams))

    def run(self) -> None:
        objective = self.training.model
        assert isinstance(objective, ContrastAdaptation)
        _load_stage_weights(self.source_stage, objective.segmenter)
        if self.prototype_stage:
            totals = self.prototype_stage.load()
            for level, prototypes in objective.prototypes.items():
                assert isinstance(prototypes, Prototypes)
                prototypes.initialize(totals[level])
        super().run()


class SelfTrainStage(SegmenterStage):
    name = "self_train"
    result_name = model_file.FILE_NAME

    def __init__(
        self,
        cfg: CfgNode,
        sources: list[Split],
        targets: list[Split],
        label_stage: PseudoLabelStage,
    ) -> None:
        super().__init__(cfg, sources, label_stage.fingerprint)
        self.unlabeled, self.label_stage = targets, label_stage

    def build(self) -> Training:
        settings, size = self.settings, get_self_training_size(self.cfg)
        has_teacher = bool(settings.TEACHER_DECAY)
        label_stage = self.label_stage
        samples = label_stage.samples if has_teacher else label_stage.build_labeled_samples()
        target_batches = self.build_batches("target", samples, size, settings.COLOUR, has_teacher)
        streams = {"target": target_batches}
        if settings.SOURCE_WEIGHT or settings.CLASS_MIX:
            streams["source"] = self.build_source_batches()
        segmenter = self.build_segmenter(pretrained=not settings.WARM_START)
        objective = SelfTraining(self.cfg, segmenter)
        return self.build_stage_training(objective, segmenter, NamedBatches(streams))

    def run(self) -> None:
        objective = self.training.model
        assert isinstance(objective, SelfTraining)
        objective.thresholds.copy_(self.label_stage.load()["thresholds"])
        if self.settings.WARM_START:
            _load_stage_weights(
                self.label_stage.previous_stage, objective.segmenter, objective.result
            )
        super().run()


def _load_stage_weights(stage: Stage, *segmenters: Segmenter) -> None:
    weights = serialization.load_tensors(stage.result, stage.result_kind)
    for segmenter in segmenters:
        load_weights(segmenter, weights, stage.result)


def _hash_id_mapping(split: Split) -> str:
    """Hash the mapping from mask ids to classes, which `--rename` and DATA.LABEL_NAMES change."""
    label_format = get_label_format(split)
    return hash_json([*sorted(label_format.classes.items()), *label_format.colors])
