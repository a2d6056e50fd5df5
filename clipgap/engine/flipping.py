"""Disabling horizontal flips for classes that differ by left and right."""

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from detectron2.config import CfgNode

from clipgap.config.keys import flatten
from clipgap.config.loading import merge_values
from clipgap.engine import model_file
from clipgap.engine.mirror_pairs import find_mirror_pairs
from clipgap.engine.task import get_task, load_split
from clipgap.errors import format_names
from clipgap.utils.log_filters import suppress_logs

logger = logging.getLogger(__name__)
# Maps the value of a key in `Task.flip_keys` that enables horizontal flips to its opposite.
DISABLED_VALUES = {True: False, "horizontal": "none"}
MAX_LOADED_IMAGES = 10_000  # Per dataset. `find_mirror_pairs` decodes only a sample of them.
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # Also splits camel case.


def disable_harmful_flips(cfg: CfgNode, overridden_keys: Collection[str]) -> None:
    """Disable the flips that are not in `overridden_keys`, if they would change any label."""
    values = {k: value for k, value in _find_enabled_flips(cfg).items() if k not in overridden_keys}
    if not values:
        return
    if reason := _find_reason_not_to_flip(cfg, overridden_keys):
        merge_values(cfg, values, "the flip settings")
        settings = " ".join(f"{key} {value}" for key, value in values.items())
        logger.info(f"Horizontal flips are disabled, because {reason}: {settings}.")
    else:
        logger.info("Horizontal flips are enabled: no class was found to mirror another.")


def find_sided_classes(classes: Sequence[str]) -> list[str]:
    """Return the names with the word "left" or "right", and pairs like "turnleft", "turnright"."""
    patterns = [re.sub("left|right", "\0", name.lower()) for name in classes]
    return [
        name
        for name, pattern in zip(classes, patterns, strict=True)
        if {"left", "right"} & set(map(str.lower, _WORD_PATTERN.findall(name)))
        or ("\0" in pattern and patterns.count(pattern) > 1)
    ]


def _find_enabled_flips(cfg: CfgNode) -> dict[str, object]:
    """Map each key that enables horizontal flips to the value that disables them."""
    values, keys = dict(flatten(cfg)), get_task(cfg).flip_keys
    return {key: DISABLED_VALUES[values[key]] for key in keys if values[key] in DISABLED_VALUES}


def _find_reason_not_to_flip(cfg: CfgNode, overridden_keys: Collection[str]) -> str:
    classes, weights, first_key = cfg.DATA.CLASSES, cfg.MODEL.WEIGHTS, get_task(cfg).flip_keys[0]
    if first_key in overridden_keys and first_key not in _find_enabled_flips(cfg):
        return f"the overrides disable {first_key}"
    if weights and not _find_enabled_flips(model_file.read_config(Path(weights))):
        return f"{weights} was trained without them"
    if names := find_sided_classes(classes):
        return f"class names refer to left or right ({format_names(names)})"
    with suppress_logs():  # Training loads the datasets again, and reports their issues.
        splits = [load_split(cfg, name, MAX_LOADED_IMAGES) for name in cfg.DATASETS.TRAIN]
    pairs = find_mirror_pairs([s for split in splits for s in split.samples], len(classes))
    names = [f"{classes[first]} and {classes[second]}" for first, second in pairs]
    return f"classes mirror each other ({format_names(names)})" if pairs else ""
