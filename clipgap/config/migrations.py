"""Migration of the configs that earlier releases stored in model files and in config.yaml."""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from clipgap.config.origin import get_origin
from clipgap.utils.signatures import is_clipgap_file

RENAMED_KEYS = {"DATA.FOLDERS": "DATA.SETS"}  # For error messages: they are not aliases.
# `train --data` derives these from the data, but must not for a run of format version 1 or 2.
KEYS_DERIVED_SINCE_VERSION_3 = (
    *("DATA.HOLDOUT_BY_CONTENT", "DATA.VALIDATION", "TEST.EVAL_PERIOD", "CLASSIFIER.FULL_IMAGE"),
    *("DATALOADER.BALANCE_DATASETS", "DATALOADER.FILTER_EMPTY_ANNOTATIONS", "TILING."),
    *("SAMPLING.MAX_BACKGROUND_FRACTION", "MODEL.ANCHOR_GENERATOR.SIZES", "MODEL.RPN."),
    *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "TEST.DETECTIONS_PER_IMAGE"),
)
# The same, unless --image-size is given.
SIZE_KEYS_DERIVED_SINCE_VERSION_3 = ("INPUT.", "MODEL.VIT.CANVAS")


def migrate_config(values: dict[str, Any]) -> dict[str, Any]:
    """Return the dotted `values` of a complete config, from any release, with today's keys."""
    # Before format version 3, a split was held out by name, and must stay the same for that model.
    values = {"DATA.HOLDOUT_BY_CONTENT": False} | values
    if directories := values.pop("DATA.FOLDERS", None):
        datasets = values.get("DATA.SETS", [])
        names = {dataset["name"] for dataset in datasets}  # These took precedence.
        values["DATA.SETS"] = datasets + [d for d in directories if d["name"] not in names]
    return values


def is_config_dump(values: dict[str, Any]) -> bool:
    """Return True for a run's config.yaml, which lists even detectron2's unused placeholder key."""
    return "GLOBAL.HACK" in values


def is_earlier_config(path: Path) -> bool:
    """Return True if `path` is the config.yaml of a run that started before format version 3."""
    text = path.read_bytes() if is_clipgap_file(path) else b""
    return bool(text) and b"\n  HOLDOUT_BY_CONTENT:" not in text


def dump_config(cfg: CfgNode) -> str:
    """Return the text of config.yaml. That of an earlier run must remain recognizable as such."""
    if get_origin(cfg).continues_earlier_run:
        cfg = cfg.clone()
        del cfg.DATA["HOLDOUT_BY_CONTENT"]
    return cfg.dump()
