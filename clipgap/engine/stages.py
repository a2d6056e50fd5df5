"""A run is a list of stages. Each writes a result file with the fingerprint of its inputs."""

import logging
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import nn

from clipgap.config.migrations import dump_config
from clipgap.config.origin import get_origin
from clipgap.engine import serialization
from clipgap.engine.checkpoint import CheckpointHook, read_checkpoint
from clipgap.engine.fingerprint import (
    Fingerprint,
    require_same_fingerprint,
)
from clipgap.engine.migrations import FINGERPRINT_FIELD, NEEDS_REGROUPING, regroup_optimizer_state
from clipgap.engine.reporting import METRICS_FILE, MetricsHook
from clipgap.engine.trainer import Trainer, Training, seed_torch
from clipgap.errors import UserError, format_names
from clipgap.utils.console import Progress
from clipgap.utils.files import write_text
from clipgap.utils.output_directory import check_outputs
from clipgap.utils.signals import DeferredSignal, defer_signals
from clipgap.utils.signatures import is_clipgap_file, is_signed_yaml, sign_yaml

logger = logging.getLogger(__name__)


class Stage(ABC):
    name: str  # Also the name of the stage's subdirectory of OUTPUT_DIR.
    result_name: str
    result_kind: str
    # Globs of the other files in its subdirectory that the stage may replace or delete.
    output_patterns: tuple[str, ...] = ()

    def __init__(self, cfg: CfgNode, fingerprint: Fingerprint) -> None:
        self.cfg, self.fingerprint = cfg, fingerprint
        self.rename(self.name, self.result_name)

    def rename(self, name: str, result_name: str) -> None:
        """Set the names of the stage, its subdirectory and its result file."""
        self.name, self.directory = name, Path(self.cfg.OUTPUT_DIR, name)
        self.result = Path(self.cfg.OUTPUT_DIR, result_name)
        self.checkpoint = self.directory / "checkpoint.pth"

    @abstractmethod
    def prepare(self) -> None:
        """Do the setup that can fail early. Called for all pending stages before any runs."""

    @abstractmethod
    def run(self) -> None:
        """Write `result`, resuming from `checkpoint` if it exists."""

    def list_outputs(self) -> list[Path]:
        """Return the files in `directory` that running the stage may replace or delete."""
        matches = (
            path for pattern in self.output_patterns for path in self.directory.glob(pattern)
        )
        return [self.checkpoint, self.directory / METRICS_FILE, *filter(Path.is_file, matches)]

    def has_all_outputs(self) -> bool:
        """Return True if every auxiliary file referenced by `result` exists."""
        return True

    def report(self) -> None:  # noqa: B027
        """Report quality metrics or plots for `result`."""


class TrainingStage(Stage):
    # The estimated cost of the subsequent stages, in steps of this stage; 0 if unknown.
    remaining_steps = 0.0

    @abstractmethod
    def build(self) -> Training: ...

    @abstractmethod
    def save(self, model: nn.Module) -> None: ...

    def prepare(self) -> None:
        seed_torch(self.cfg.SEED)
        self.training = self.build()
        batch_size, world_size = self.training.batches.batch_size, comm.get_world_size()
        if batch_size % world_size:
            raise UserError(
                f"Stage {self.name!r}: IMS_PER_BATCH={batch_size} must be divisible by the "
                f"number of processes ({world_size})."
            )

    def run(self) -> None:
        with defer_signals() as deferred_signal:
            self._train(deferred_signal)

    def _train(self, deferred_signal: DeferredSignal) -> None:
        cfg, training = self.cfg, self.training
        del self.training  # Lets its memory be freed before the next stage.
        trainer = Trainer(training, cfg.RUN.PRECISION, cfg.SEED, cfg.RUN.CUDA_GRAPHS)
        trainer.register_hooks(training.hooks)
        start_iter = 0
        if self.checkpoint.exists():
            checkpoint = read_checkpoint(self.checkpoint)
            if checkpoint.get(NEEDS_REGROUPING):
                regroup_optimizer_state(checkpoint["trainer"], cfg, training)
            trainer.load_state_dict(checkpoint.pop("trainer"))
            start_iter = trainer.iter + 1
            logger.info(f"Resuming the {self.name} stage after {start_iter} steps.")
        with Progress(
            f"Training the {self.name} stage", training.steps, start_iter, self.remaining_steps
        ) as progress:
            metrics_hook = MetricsHook(progress, self.directory, cfg.RUN.LOG_PERIOD)
            checkpoint_hook = CheckpointHook(
                self.checkpoint, cfg.SOLVER.CHECKPOINT_PERIOD, self.fingerprint, deferred_signal
            )
            trainer.register_hooks([metrics_hook, checkpoint_hook])
            try:
                trainer.train(start_iter, training.steps)
            except FloatingPointError as error:
                hint = (
                    f" The last valid checkpoint is {self.checkpoint}." * self.checkpoint.exists()
                )
                raise UserError(
                    f"Stage {self.name!r} diverged to NaN or infinity by step {trainer.iter + 1}."
                    f"{hint} Lower the learning rate, or try RUN.PRECISION fp32."
                ) from error
            except ConnectionError:  # A data loader worker has died.
                raise
            except OSError as error:  # Raised by the third-party metric writers.
                raise UserError(f"Cannot write to {self.directory}: {error}") from error
            except torch.OutOfMemoryError as error:
                raise UserError(
                    f"Stage {self.name!r} ran out of GPU memory. Lower its IMS_PER_BATCH."
                ) from error
        if skipped := trainer.gather_skipped():
            logger.warning(f"Skipped {len(skipped)} unreadable samples: {format_names(skipped)}.")
        if comm.is_main_process():
            self.save(training.model)
        comm.synchronize()


def run_stages(
    cfg: CfgNode, stages: list[Stage], resume: bool, overwrite: bool, last_only: bool = False
) -> None:
    """Run the stages whose results are missing, and reuse those that match their fingerprints.

    The caller holds the lock on OUTPUT_DIR.
    """
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    config_path = Path(cfg.OUTPUT_DIR, "config.yaml")
    check_outputs(stage.result for stage in stages)
    pending = [stage for stage in stages if not _is_finished(stage, overwrite)]
    if last_only and pending and pending[0] is not stages[-1]:
        raise UserError(
            f"Stage {stages[-1].name!r} requires {pending[0].result}, built from this config "
            f"and data. Run stage {pending[0].name!r} first, or pass --until {stages[-1].name}."
        )
    outputs = [path for stage in pending for path in stage.list_outputs()]
    check_outputs([config_path, *outputs] if pending else stages[-1].list_outputs())
    restarted = [stage for stage in pending if not _is_resumable(stage, resume, overwrite)]
    for stage in pending:
        stage.prepare()
    comm.synchronize()
    if (pending or not config_path.exists()) and comm.is_main_process():
        _write_config(cfg, config_path)
    for stage in stages:
        if stage in restarted and comm.is_main_process():
            _remove_checkpoint_and_metrics(stage)
        comm.synchronize()
        if stage in pending:
            stage.run()
        else:
            logger.info(f"Reusing {stage.result}, built from the same config and data.")
        if comm.is_main_process() and (stage in pending or _has_matching_checkpoint(stage)):
            stage.checkpoint.unlink(missing_ok=True)
        if (stage in pending or stage is stages[-1]) and comm.is_main_process():
            stage.report()
        comm.synchronize()


def _write_config(cfg: CfgNode, path: Path) -> None:
    # Without a signature, an earlier release's dump cannot be told from a user's edited copy.
    source = get_origin(cfg).file
    is_source = source is not None and source.resolve() == path.resolve()
    if not (is_source and path.exists()) or is_signed_yaml(path):
        write_text(path, sign_yaml(dump_config(cfg)))


def _has_matching_checkpoint(stage: Stage) -> bool:
    """Return True if `stage` has a checkpoint with its own fingerprint, not another run's."""
    with suppress(UserError):
        require_same_fingerprint(
            stage.checkpoint,
            read_checkpoint(stage.checkpoint)[FINGERPRINT_FIELD],
            stage.fingerprint,
        )
        return True
    return False


def _remove_checkpoint_and_metrics(stage: Stage) -> None:
    """Remove a previous run's checkpoint and metrics. Its result remains until overwritten."""
    event_files = filter(is_clipgap_file, stage.directory.glob("events.out.tfevents.*"))
    for path in (stage.checkpoint, stage.directory / METRICS_FILE, *event_files):
        path.unlink(missing_ok=True)


def _is_finished(stage: Stage, overwrite: bool) -> bool:
    if not stage.result.exists():
        return False
    try:
        stored_fingerprint = serialization.read_fingerprint(stage.result, stage.result_kind)
        require_same_fingerprint(stage.result, stored_fingerprint, stage.fingerprint)
    except UserError:
        if overwrite:
            return False
        raise
    return stage.has_all_outputs()


def _is_resumable(stage: Stage, resume: bool, overwrite: bool) -> bool:
    if not stage.checkpoint.exists():
        if resume:
            logger.info(f"Stage {stage.name!r} has no checkpoint; starting from the first step.")
        return False
    try:
        if not resume:
            raise UserError(
                f"{stage.checkpoint} belongs to an unfinished run. Pass --resume to continue it, "
                "or --overwrite to restart."
            )
        require_same_fingerprint(
            stage.checkpoint,
            read_checkpoint(stage.checkpoint)[FINGERPRINT_FIELD],
            stage.fingerprint,
        )
    except UserError:
        if overwrite:
            return False
        raise
    return True
