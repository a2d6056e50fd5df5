"""The components of a task, and the registry of tasks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from detectron2.config import CfgNode
from PIL import Image
from torch import nn

from clipgap.config.schema import declare_task
from clipgap.data.catalog import DatasetProvider, resolve_dataset
from clipgap.data.mappers import Mapper
from clipgap.data.structures import Split
from clipgap.engine.autoconfig import AutoConfig
from clipgap.engine.evaluator import Evaluator
from clipgap.engine.export_wrapper import ExportWrapper
from clipgap.engine.fine_tuning import FineTuning
from clipgap.engine.prediction import Prediction
from clipgap.engine.provenance import TASK_COMPONENTS
from clipgap.engine.pseudo_labeler import PseudoLabeler
from clipgap.engine.stages import Stage
from clipgap.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Task:
    """Everything that the commands need from a task. Derive one with `dataclasses.replace`."""

    datasets: DatasetProvider
    evaluator: Evaluator
    autoconfig: AutoConfig
    export_wrapper: Callable[[CfgNode, nn.Module], ExportWrapper]
    # Returns a run's stages in order. The last one writes the model file.
    build_stages: Callable[[CfgNode], list[Stage]]
    build_test_mapper: Callable[[CfgNode], Mapper]
    # Converts the model's output for an RGB image to the result that `Predictor` returns.
    to_prediction: Callable[[CfgNode, Image.Image, Any], Prediction]
    # The inference batch size for each device type.
    batch_sizes: Mapping[str, int] = field(default_factory=lambda: {"cpu": 1, "cuda": 1})
    fine_tuning: FineTuning = field(default_factory=FineTuning)
    # The keys that enable horizontal flips. If an override disables the first, the rest follow.
    flip_keys: tuple[str, ...] = ()
    cache_keys: tuple[str, ...] = ()  # Each is a cache directory that a sweep's runs can share.
    pseudo_labeler: PseudoLabeler | None = None  # Enables self-training and distillation.


_TASKS: dict[str, Task] = {}


def register_task(name: str, task: Task, *, extends: str | None = None) -> None:
    """Make `task` available as RUN.TASK `name`, with the config keys of the task it `extends`."""
    if name in _TASKS:
        raise UserError(f"A task named {name!r} is already registered.")
    if extends is not None:
        get_task(extends)
    _TASKS[name] = task
    declare_task(name, extends)
    TASK_COMPONENTS[name] = [x if hasattr(x, "__name__") else type(x) for x in vars(task).values()]


def get_task(cfg_or_name: CfgNode | str) -> Task:
    """Return the task with this name, or the RUN.TASK of this config."""
    name = cfg_or_name if isinstance(cfg_or_name, str) else cfg_or_name.RUN.TASK
    if name not in _TASKS:
        raise UserError(f"The task (RUN.TASK) is {name!r}, but must be one of {', '.join(_TASKS)}.")
    return _TASKS[name]


def get_domain(cfg: CfgNode, name: str) -> str:
    """Return the domain of the dataset `name`, without loading its labels."""
    return resolve_dataset(cfg, name, get_task(cfg).datasets).domain


def load_split(cfg: CfgNode, name: str, limit: int | None = None) -> Split:
    """Return the first `limit` labeled images of the dataset `name`, which has one domain."""
    provider = get_task(cfg).datasets
    split, *others = provider.load_splits(cfg, resolve_dataset(cfg, name, provider), limit)
    if others:
        raise UserError(f"The dataset {name} has {1 + len(others)} domains. Name one of them.")
    return split
