"""Training stages for each type of classifier."""

from collections.abc import Sequence

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import nn

from clipgap.classification.config import build_square_mapper
from clipgap.classification.data.batches import (
    CachedViewMapper,
    IndexBatches,
    LabelMapper,
    PairedDomainBatches,
)
from clipgap.classification.data.datasets import collect_classes, load_selection
from clipgap.classification.data.feature_cache import FeatureCache
from clipgap.classification.data.provider import load_validation, record_shots, select_domains
from clipgap.classification.modeling.classifiers import Classifier, FrozenClip
from clipgap.classification.modeling.promptstyler import HeadTrainer, PromptStyler
from clipgap.classification.unused_keys import check_run_length
from clipgap.data.class_names import get_class_prompt_names
from clipgap.data.loader import Batches, TrainingBatches
from clipgap.data.mappers import Mapper
from clipgap.data.samplers import mix_datasets
from clipgap.data.structures import Split
from clipgap.engine import model_file
from clipgap.engine.fingerprint import (
    LABELED_IMAGES,
    Fingerprint,
    compute_config_fingerprint,
    compute_data_fingerprint,
)
from clipgap.engine.history import DataHistory
from clipgap.engine.model_stage import ModelStage, require_training_data
from clipgap.engine.new_classes import append_new_classes
from clipgap.engine.solver import build_training
from clipgap.engine.stages import Stage, TrainingStage
from clipgap.engine.trainer import Training, seed_torch
from clipgap.errors import UserError
from clipgap.hooks.mixstyle import MixStyle
from clipgap.styles.stage import StyleStage
from clipgap.utils.console import Progress

# The keys of the style stage, and of the stage that gathers leave-one-out models.
OTHER_STAGE_KEYS = ("PROMPTSTYLER.", "CLASSIFIER.LEAVE_ONE_OUT", "CLASSIFIER.HELD_OUT")


def load_training_splits(cfg: CfgNode) -> tuple[CfgNode, list[Split]]:
    """Return a copy of `cfg` with DATA.CLASSES inferred if it is empty, and the training splits."""
    selections = [
        selection.with_split("train")
        for name in cfg.DATASETS.TRAIN
        for selection in select_domains(cfg, name)
    ]
    cfg = cfg.clone()
    if not cfg.DATA.CLASSES:
        class_sources = selections or [
            selection for name in cfg.DATASETS.TEST for selection in select_domains(cfg, name)
        ]
        cfg.DATA.CLASSES = append_new_classes(
            cfg, model_file.read_initial_classes(cfg), collect_classes(cfg, class_sources)
        )
    if len(cfg.DATA.CLASSES) < 2:
        raise UserError(
            f"A classifier requires two or more classes, but has {cfg.DATA.CLASSES}. List them in "
            "DATA.CLASSES, or set DATASETS.TRAIN to directories with a subdirectory per class."
        )
    splits: list[Split] = [
        load_selection(cfg, selection, cfg.DATA.CLASSES, cfg.DATA.SHOTS) for selection in selections
    ]
    return cfg, splits


def compute_classifier_fingerprint(cfg: CfgNode) -> Fingerprint:
    classes = [list(cfg.DATA.CLASSES), get_class_prompt_names(cfg)]
    return compute_config_fingerprint(cfg, exclude=OTHER_STAGE_KEYS) | {"classes": classes}


def _build_epoch_training(
    cfg: CfgNode,
    model: nn.Module,
    batches: Batches,
    sample_count: int,
    hooks: Sequence[HookBase] = (),
) -> Training:
    """Build the training, converting CLASSIFIER's epochs over `sample_count` to iterations."""
    cfg = cfg.clone()
    iters_per_epoch = -(-sample_count // batches.batch_size)
    check_run_length(cfg, iters_per_epoch)
    solver, settings = cfg.SOLVER, cfg.CLASSIFIER
    solver.MAX_ITER = min(solver.MAX_ITER, settings.EPOCHS * iters_per_epoch or solver.MAX_ITER)
    solver.WARMUP_ITERS = settings.WARMUP_EPOCHS * iters_per_epoch or solver.WARMUP_ITERS
    pretrained_parameters = model.backbone.parameters() if isinstance(model, Classifier) else ()
    return build_training(cfg, model, batches, pretrained_parameters, hooks)


class ClassifierStage(ModelStage):
    """Train a classifier on labeled images."""

    name = "classifier"

    def __init__(self, cfg: CfgNode, splits: Sequence[Split]) -> None:
        require_training_data(cfg)
        self.shots = record_shots(cfg, splits)
        super().__init__(cfg, compute_classifier_fingerprint(cfg), splits)
        self.view_mapper = CachedViewMapper()

    def load_validation_split(self, name: str) -> Split:
        return load_validation(self.cfg, name, self.shots)

    def build(self) -> Training:
        batches, model = self._build_batches(), model_file.build_initial_model(self.cfg)
        return _build_epoch_training(
            self.cfg, model, batches, len(self.training_samples), self.hooks
        )

    def run(self) -> None:
        if self.cfg.CLASSIFIER.VIEWS:
            self._encode_views()
        super().run()

    def save(self, model: nn.Module) -> None:
        self.save_model(self.cfg, model, shots=self.shots)

    def build_mapper(self) -> Mapper:
        return build_square_mapper(self.cfg, training=True)

    def _build_batches(self) -> TrainingBatches:
        cfg, batch_size = self.cfg, self.cfg.SOLVER.IMS_PER_BATCH
        uses_cache = bool(cfg.CLASSIFIER.VIEWS)
        mapper = self.view_mapper if uses_cache else self.build_mapper()
        num_workers = 0 if uses_cache else cfg.DATALOADER.NUM_WORKERS
        batches = TrainingBatches(
            self.training_samples, LabelMapper(mapper), batch_size, cfg.SEED, num_workers
        )
        if not (cfg.MIXSTYLE.CROSS_DOMAIN and MixStyle.__name__ in cfg.MODEL.ENCODER.HOOKS):
            should_balance = cfg.DATALOADER.BALANCE_DATASETS
            return mix_datasets(batches, self.sources, should_balance, self.pseudo_labeled)
        domains = [split.domain for split in self.training_splits for _ in split.samples]
        if len(set(domains)) < 2:
            raise UserError(
                "MIXSTYLE.CROSS_DOMAIN requires two or more domains in DATASETS.TRAIN, but it has "
                f"only {domains[0]}."
            )
        if batch_size % (2 * comm.get_world_size()):
            raise UserError(
                f"SOLVER.IMS_PER_BATCH is {batch_size}, but MIXSTYLE.CROSS_DOMAIN requires an even "
                "number of images per process."
            )
        return PairedDomainBatches(**vars(batches), domains=domains)

    def _encode_views(self) -> None:
        model, view_indices = self.training.model, range(self.cfg.CLASSIFIER.VIEWS)
        assert isinstance(model, FrozenClip)
        cache = FeatureCache(self.cfg, model, self.build_mapper())
        rank_samples = self.training_samples[comm.get_rank() :: comm.get_world_size()]
        total = len(rank_samples) * len(view_indices)
        with Progress("Encoding the training views", total, remaining_steps=0) as progress:
            for view_index in view_indices:
                for _ in cache.load_features(rank_samples, view_index):
                    progress.advance()
        comm.synchronize()
        cache.refresh()
        rows_by_view = [cache.load_features(self.training_samples, index) for index in view_indices]
        views, errors = {}, {}
        for sample, rows in zip(
            self.training_samples, zip(*rows_by_view, strict=True), strict=True
        ):
            path = str(sample.path)
            views[path] = [row for row in rows if not isinstance(row, str)]
            if not views[path]:
                errors[path] = str(rows[0])
        self.view_mapper.views, self.view_mapper.errors = views, errors


class ZeroShotStage(Stage):
    """Save CLIP and the class names as a model file.

    The few-shot images are not trained on; they are recorded so that evaluation excludes them.
    """

    name = "classifier"
    result_name = model_file.FILE_NAME
    result_kind = model_file.KIND

    def __init__(self, cfg: CfgNode, splits: Sequence[Split]) -> None:
        data_fingerprint = compute_data_fingerprint(LABELED_IMAGES, splits)
        super().__init__(cfg, compute_classifier_fingerprint(cfg) | data_fingerprint)
        self.shots = record_shots(cfg, splits)

    def prepare(self) -> None:
        seed_torch(self.cfg.SEED)
        self.model = model_file.build_initial_model(self.cfg)

    def run(self) -> None:
        if comm.is_main_process():
            model_file.save_model(
                self.result, self.cfg, self.model, self.fingerprint, DataHistory(), shots=self.shots
            )


class StyleHeadStage(TrainingStage):
    """Train PromptStyler's head on the features saved by the style stage."""

    name = "classifier"
    result_name = model_file.FILE_NAME
    result_kind = model_file.KIND

    def __init__(self, cfg: CfgNode, style_stage: StyleStage) -> None:
        fingerprint = style_stage.fingerprint | compute_classifier_fingerprint(cfg)
        super().__init__(cfg, fingerprint | compute_data_fingerprint(LABELED_IMAGES, []))
        self.style_stage = style_stage

    def build(self) -> Training:
        cfg, self.classifier = self.cfg, model_file.build_initial_model(self.cfg)
        assert isinstance(self.classifier, PromptStyler)
        model = HeadTrainer(self.classifier.head, cfg.ARCFACE.SCALE, cfg.ARCFACE.MARGIN)
        sample_count = cfg.PROMPTSTYLER.STYLES * len(cfg.DATA.CLASSES)
        batches = IndexBatches(sample_count, cfg.SOLVER.IMS_PER_BATCH, cfg.SEED)
        return _build_epoch_training(cfg, model, batches, sample_count)

    def run(self) -> None:
        assert isinstance(self.training.model, HeadTrainer)
        self.training.model.initialize(self.style_stage.load())
        super().run()

    def save(self, model: nn.Module) -> None:
        model_file.save_model(
            self.result, self.cfg, self.classifier, self.fingerprint, DataHistory(), shots={}
        )
