"""Config and model loading, training and evaluation."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import nn

from clipgap.adaptation.stages import build_run_stages
from clipgap.api.plugins import load_installed_plugins
from clipgap.api.report_directory import (
    has_training_report,
    mark_report,
    would_replace_training_report,
)
from clipgap.config.keys import flatten, is_key_in
from clipgap.config.loading import find_config, merge_file, merge_overrides, merge_values
from clipgap.config.migrations import is_earlier_config
from clipgap.config.origin import get_origin
from clipgap.config.roles import KeyRole
from clipgap.config.schema import (
    build_default_config,
    check_stated_keys,
    get_role_keys,
    validate_config,
)
from clipgap.data.catalog import cache_scans
from clipgap.engine import model_file
from clipgap.engine.evaluate import evaluate_domains, warn_missing_test_sets
from clipgap.engine.stages import run_stages
from clipgap.engine.task import get_task
from clipgap.engine.time_budget import apply_time_budget
from clipgap.errors import UserError
from clipgap.evaluation.report import RESULTS_FILE, check_output_conflicts
from clipgap.evaluation.table import Results
from clipgap.runtimes.files import reject_exported_file
from clipgap.utils.console import log_to_directory
from clipgap.utils.output_directory import lock_directory
from clipgap.utils.signatures import is_clipgap_file

logger = logging.getLogger(__name__)
# The key roles that a test config overrides in a model file's config: all but TRAINING_DATA.
TEST_CONFIG_ROLES = tuple(role for role in KeyRole if role is not KeyRole.TRAINING_DATA)


def load_config(
    config_file: str | Path | None = None,
    overrides: Sequence[Any] = (),
    *,
    weights: str | Path | None = None,
) -> CfgNode:
    """Load a YAML file or a shipped config by name, apply KEY VALUE `overrides`, and validate it.

    With `weights`, load the config of that model file. `config_file` then sets only the test keys.
    """
    cfg = read_config(config_file, weights)
    merge_overrides(cfg, overrides)
    if weights is not None:
        # An override may repeat the value that the model was trained with.
        if not model_file.is_same_or_initial_model(Path(cfg.MODEL.WEIGHTS), Path(weights)):
            raise UserError(f"The model is {weights}, but the overrides set another MODEL.WEIGHTS.")
        cfg.MODEL.WEIGHTS = str(weights)
        changed_values = model_file.get_differing_values(model_file.read_config(Path(weights)), cfg)
        # An inference key stays stated even then, so that a test set does not change it.
        origin, keys = get_origin(cfg), (*changed_values, *get_role_keys(cfg, KeyRole.INFERENCE))
        origin.stated_keys = {k: v for k, v in origin.stated_keys.items() if is_key_in(k, keys)}
    elif cfg.MODEL.WEIGHTS:
        reject_exported_file(Path(cfg.MODEL.WEIGHTS))
        with log_to_directory(None):
            get_task(cfg).fine_tuning.inherit_network(cfg, overrides[::2])
    validate_config(cfg)
    return cfg


def read_config(config_file: str | Path | None, weights: str | Path | None = None) -> CfgNode:
    """Read a config like `load_config`, without overrides or validation."""
    load_installed_plugins()
    cfg = build_default_config()
    if config_file is not None:
        merge_file(cfg, find_config(config_file))
    if weights is not None:
        cfg = build_test_config(Path(weights), cfg if config_file is not None else None)
    return cfg


def read_run_config(output_directory: str) -> CfgNode | None:
    """Return the config of the run in `output_directory`, if there is one."""
    path = Path(output_directory, "config.yaml")
    return read_config(path) if is_clipgap_file(path) else None


def build_test_config(weights: Path, test_cfg: CfgNode | None) -> CfgNode:
    """Return the model file's config, with the `TEST_CONFIG_ROLES` keys from `test_cfg`."""
    cfg = model_file.read_config(weights)
    if test_cfg is not None:
        keys = get_role_keys(cfg, *TEST_CONFIG_ROLES)
        values = {key: value for key, value in flatten(test_cfg) if is_key_in(key, keys)}
        merge_values(cfg, values, "the config")
    cfg.MODEL.WEIGHTS = str(weights)
    return cfg


def train(
    cfg: CfgNode,
    *,
    resume: bool = False,
    overwrite: bool = False,
    until: str | None = None,
    stage: str | None = None,
) -> Path:
    """Run all stages, the stages up to `until`, or only `stage`. Return the last result's path."""
    if until is not None and stage is not None:
        raise UserError(f"Pass either until={until!r} or stage={stage!r}, not both.")
    validate_config(cfg)
    if cfg.MODEL.WEIGHTS:
        reject_exported_file(Path(cfg.MODEL.WEIGHTS))
        get_task(cfg).fine_tuning.check_pretrained_keys(cfg)
    with lock_directory(Path(cfg.OUTPUT_DIR)), log_to_directory(Path(cfg.OUTPUT_DIR)):
        cfg = cfg if overwrite else _keep_earlier_split(cfg)
        with cache_scans():
            stages = build_run_stages(cfg)
            if cfg.RUN.TIME_BUDGET:
                previous_cfg = None if overwrite else read_run_config(cfg.OUTPUT_DIR)
                cfg = apply_time_budget(cfg, stages, previous_cfg)
                stages = build_run_stages(cfg)
            stage_names = [candidate.name for candidate in stages]
            last_name = until or stage or stage_names[-1]
            if last_name not in stage_names:
                raise UserError(
                    f"This config has no {last_name} stage. Its stages: {', '.join(stage_names)}."
                )
            stages = stages[: stage_names.index(last_name) + 1]
            warn_missing_test_sets(cfg)
        run_stages(cfg, stages, resume, overwrite, last_only=stage is not None)
    return stages[-1].result


def _keep_earlier_split(cfg: CfgNode) -> CfgNode:
    """Return `cfg` with the automatic split of the run in OUTPUT_DIR, if that predates the key."""
    key, config_path = "DATA.HOLDOUT_BY_CONTENT", Path(cfg.OUTPUT_DIR, "config.yaml")
    is_requested = cfg.DATA.HOLDOUT_BY_CONTENT and key in get_origin(cfg).stated_keys
    has_custom_data = any("path" in entry for entry in cfg.DATA.SETS)
    if is_requested or not (has_custom_data and is_earlier_config(config_path)):
        return cfg
    logger.warning(
        f"The run in {cfg.OUTPUT_DIR} keeps the defaults that it was started with. "
        "To train with the current ones, pass --overwrite."
    )
    cfg = cfg.clone()
    merge_values(cfg, {key: False}, config_path)
    get_origin(cfg).continues_earlier_run = True
    return cfg


def evaluate(cfg: CfgNode, *, limit: int | None = None, runtime: str = "auto") -> Results:
    """Evaluate a config from `load_config(weights=...)`, and write the report to OUTPUT_DIR."""
    return write_report(cfg, limit, is_training_report=False, runtime=runtime)


def write_report(
    cfg: CfgNode, limit: int | None, is_training_report: bool, runtime: str = "auto"
) -> Results:
    """Evaluate `cfg`. Only another training report may replace a training report."""
    validate_config(cfg)
    check_stated_keys(cfg, "eval")
    if not cfg.MODEL.WEIGHTS:
        raise UserError("MODEL.WEIGHTS is empty. Pass the model file to load_config as `weights`.")
    directory = Path(cfg.OUTPUT_DIR)
    with lock_directory(directory):
        check_output_conflicts(directory)
        if not is_training_report and would_replace_training_report(cfg, limit):
            raise UserError(
                f"{directory / RESULTS_FILE} is the report of a training run, for other data, "
                "settings or weights, and would be replaced. Choose another --output."
            )
        is_training_report = is_training_report or has_training_report(directory)
        with log_to_directory(directory):
            results = evaluate_domains(cfg, limit, runtime)
        if comm.is_main_process():
            mark_report(cfg, is_training_report)
    return results


def load_model(weights: str | Path, overrides: Sequence[Any] = ()) -> nn.Module:
    """Load the detectron2 model from a model file, in eval mode, without network access."""
    return model_file.build_trained_model(load_inference_config(weights, overrides))


def load_inference_config(weights: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """Load the config of a model file. Each of `overrides` must affect the predictions."""
    reject_exported_file(Path(weights))
    cfg = load_config(overrides=overrides, weights=weights)
    check_stated_keys(cfg, "predict")
    return cfg
