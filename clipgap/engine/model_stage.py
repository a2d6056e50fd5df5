"""The base class of the stages that train on labeled images and write a model file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from torch import nn

from clipgap.config.defaults import VALIDATION_SEPARATOR
from clipgap.config.loading import merge_values
from clipgap.data.catalog import resolve_dataset
from clipgap.data.holdout import MAX_DEV_COUNT
from clipgap.data.identity import identify_images
from clipgap.data.structures import Sample, Split
from clipgap.engine import model_file
from clipgap.engine.ema import EMAHook
from clipgap.engine.fingerprint import LABELED_IMAGES, Fingerprint, compute_data_fingerprint
from clipgap.engine.history import DataHistory
from clipgap.engine.stages import TrainingStage
from clipgap.engine.task import get_domain, get_task, load_split
from clipgap.engine.validation import BestWeightsHook, ValidationHook
from clipgap.errors import UserError


def require_training_data(cfg: CfgNode) -> None:
    if not cfg.DATASETS.TRAIN:
        raise UserError("DATASETS.TRAIN is empty. Name the datasets to train on.")


class ModelStage(TrainingStage):
    """Subclasses set `name`, and implement `build` with `build_training(..., hooks=self.hooks)`."""

    result_name = model_file.FILE_NAME
    result_kind = model_file.KIND

    def __init__(
        self,
        cfg: CfgNode,
        fingerprint: Fingerprint,
        sources: Sequence[Split],
        ema: EMAHook | None = None,
    ) -> None:
        """Add `sources` and DATA.VALIDATION to `fingerprint`, which covers the config."""
        super().__init__(cfg, fingerprint | compute_data_fingerprint(LABELED_IMAGES, sources))
        self.sources = sources
        self.unlabeled: Sequence[Split] = ()  # Set by a stage that also trains on such images.
        self.pseudo_labeled: Split | None = None  # For a student: half of each batch.
        self.history = DataHistory({split.domain for split in sources})
        names = filter(None, cfg.DATA.VALIDATION.split(VALIDATION_SEPARATOR))
        self.validation_splits = [self._load_source_validation_split(name) for name in names]
        self.validation: ValidationHook | None = None
        domains, validation_cfg = {s.domain for s in sources}, self.build_validation_config()
        if splits := self.validation_splits:
            self.validation = BestWeightsHook(validation_cfg, splits, domains, ema)
            self.fingerprint |= self.validation.compute_fingerprint()
        elif cfg.TEST.EVAL_PERIOD:
            splits = _load_monitored_splits(cfg, domains)
            self.validation = ValidationHook(validation_cfg, splits, domains, ema)
        self.hooks: list[HookBase] = [*filter(None, (ema, self.validation))]

    @property
    def training_splits(self) -> list[Split]:
        return [*self.sources, *filter(None, [self.pseudo_labeled])]

    @property
    def training_samples(self) -> list[Sample]:
        return [sample for split in self.training_splits for sample in split.samples]

    def load_validation_split(self, name: str) -> Split:
        return load_split(self.cfg, name)

    def build_validation_config(self) -> CfgNode:
        return self.cfg

    def prepare(self) -> None:
        if self.cfg.MODEL.WEIGHTS:
            self.history |= model_file.read_history(Path(self.cfg.MODEL.WEIGHTS))
        super().prepare()

    def save(self, model: nn.Module) -> None:
        self.save_model(self.cfg, model)

    def save_model(self, cfg: CfgNode, model: nn.Module, **task_metadata: Any) -> None:
        """Write the model file, with the tuned settings and the identities of the images used."""
        cfg = cfg.clone()
        merge_values(cfg, self.validation.tuned_settings if self.validation else {}, "validation")
        splits = (*self.sources, *self.validation_splits, *self.unlabeled)
        images = identify_images(sample.path for split in splits for sample in split.samples)
        history = self.history | DataHistory(images=images)
        model_file.save_model(self.result, cfg, model, self.fingerprint, history, **task_metadata)

    def _load_source_validation_split(self, name: str) -> Split:
        if get_domain(self.cfg, name) not in [source.domain for source in self.sources]:
            raise UserError(
                f"DATA.VALIDATION is {name}, whose domain is not trained on. Selecting weights "
                "on it would leak that domain into training: use a source-domain dataset."
            )
        return self.load_validation_split(name)


def _load_monitored_splits(cfg: CfgNode, source_domains: set[str]) -> list[Split]:
    """Load the start of each source-domain test set or, if there is none, of each test set."""
    if not cfg.DATASETS.TEST:
        raise UserError("TEST.EVAL_PERIOD needs a dataset in DATA.VALIDATION or DATASETS.TEST.")
    provider = get_task(cfg).datasets
    specs = [resolve_dataset(cfg, name, provider) for name in cfg.DATASETS.TEST]
    specs = [spec for spec in specs if spec.domain in source_domains] or specs
    return [split for spec in specs for split in provider.load_splits(cfg, spec, MAX_DEV_COUNT)]
