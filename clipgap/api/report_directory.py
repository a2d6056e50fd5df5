"""Where an evaluation writes, so that it never replaces the report of a training run."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from clipgap.config.keys import get_changed_values, is_key_in
from clipgap.config.roles import KeyRole
from clipgap.config.schema import build_default_config, get_role_keys
from clipgap.engine import model_file
from clipgap.evaluation.report import RESULTS_FILE, TRAINING_MARKER_FILE
from clipgap.utils.files import hash_file, hash_json, write_text

MAX_NAME_LENGTH = 60


def has_training_report(directory: Path) -> bool:
    """Return True if `directory` has a model file and the report that `train` wrote about it."""
    marker = directory / TRAINING_MARKER_FILE
    if marker.exists() and not marker.stat().st_size:
        return False
    try:
        reported_model = json.loads((directory / RESULTS_FILE).read_bytes())["model"]
        return reported_model == hash_file(directory / model_file.FILE_NAME)
    except OSError, ValueError, LookupError, TypeError:
        return False


def would_replace_training_report(cfg: CfgNode, limit: int | None) -> bool:
    """Return True if OUTPUT_DIR has a training report that this evaluation does not reproduce."""
    directory = Path(cfg.OUTPUT_DIR)
    if not has_training_report(directory):
        return False
    trained_model, marker = directory / model_file.FILE_NAME, directory / TRAINING_MARKER_FILE
    if marker.exists():
        reported_settings = marker.read_text(errors="replace")
    else:  # Earlier releases did not record which command wrote a report.
        reported_settings = _hash_settings(model_file.read_config(trained_model))
    return (
        limit is not None
        or _hash_settings(cfg) != reported_settings
        or hash_file(Path(cfg.MODEL.WEIGHTS)) != hash_file(trained_model)
    )


def mark_report(cfg: CfgNode, is_training_report: bool) -> None:
    """Write the digest of a training report's settings to the marker, or else empty the marker."""
    directory = Path(cfg.OUTPUT_DIR)
    if (directory / model_file.FILE_NAME).exists():
        settings = _hash_settings(cfg) if is_training_report else ""
        write_text(directory / TRAINING_MARKER_FILE, settings)


def choose_report_directory(cfg: CfgNode, limit: int | None) -> Path:
    """Return a subdirectory of OUTPUT_DIR that is specific to the model file and the test data."""
    name = re.sub(r"[^\w-]", "_", "_".join(cfg.DATASETS.TEST))[:MAX_NAME_LENGTH]
    data_keys = get_role_keys(cfg, KeyRole.DATA_LOCATION)
    data = {key: value for key, value in _get_settings(cfg).items() if is_key_in(key, data_keys)}
    digest = hash_json([str(Path(cfg.MODEL.WEIGHTS).resolve()), data, limit])
    return Path(cfg.OUTPUT_DIR, "eval", f"{name}-{digest[:8]}")


def _get_settings(cfg: CfgNode) -> dict[str, Any]:
    excluded_keys = ("MODEL.WEIGHTS", *get_role_keys(cfg, KeyRole.RUNTIME))
    values = get_changed_values(cfg, build_default_config())
    return {key: value for key, value in values.items() if not is_key_in(key, excluded_keys)}


def _hash_settings(cfg: CfgNode) -> str:
    # YAML sorts the fields of DATA.SETS entries, whose order differs between sources.
    return hash_json(yaml.safe_dump(_get_settings(cfg)))
