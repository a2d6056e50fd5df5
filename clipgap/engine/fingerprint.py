"""A fingerprint records the settings, data and plug-in code that a stored result depends on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from clipgap.config.defaults import PRETRAINED_WEIGHT_KEYS
from clipgap.config.keys import get_changed_values, is_key_in
from clipgap.config.redaction import redact_paths
from clipgap.config.roles import KeyRole
from clipgap.config.schema import build_default_config, get_role_keys
from clipgap.data.structures import Split
from clipgap.engine.migrations import UNRECORDED
from clipgap.engine.provenance import find_plugin_components, hash_source
from clipgap.errors import UserError, format_names
from clipgap.utils.files import hash_file

Fingerprint = dict[str, Any]
LABELED_IMAGES = "labeled images"
PIXELS_PREFIX = "pixels of "
WEIGHT_KEYS = ("MODEL.WEIGHTS", *PRETRAINED_WEIGHT_KEYS)
# The shared keys that configure the stage that trains the model, and no stage before it.
MODEL_STAGE_KEYS = (
    *("RUN.TASK", "MODEL.", "DATA.CLASSES", "DATALOADER.", "INPUT."),
    *("SOLVER.", "OPTIMIZER.", "MIXSTYLE."),
)


def compute_config_fingerprint(
    cfg: CfgNode, exclude: tuple[str, ...] = (), include: tuple[str, ...] = ()
) -> Fingerprint:
    """Return the non-default value of every key that has no role.

    `exclude` lists the keys and sub-trees of other stages. `include` overrides it, and the roles.
    """
    omitted = exclude + get_role_keys(cfg, *KeyRole)
    changed = get_changed_values(cfg, build_default_config())
    return select_settings(
        cfg, tuple(key for key in changed if is_key_in(key, include) or not is_key_in(key, omitted))
    )


def select_settings(cfg: CfgNode, keys: tuple[str, ...]) -> Fingerprint:
    """Return the non-default values among `keys`, to extend a fingerprint.

    Weight files, and the plug-ins that the values refer to, are represented by their digests.
    """
    changed = get_changed_values(cfg, build_default_config())
    settings = {key: value for key, value in changed.items() if is_key_in(key, keys)}
    for key in WEIGHT_KEYS:
        if key in settings and Path(settings[key]).is_file():
            settings[key] = hash_file(Path(settings[key]))
    settings = redact_paths(settings, PRETRAINED_WEIGHT_KEYS)  # An unused file may not exist.
    components = (component for _, component in find_plugin_components(cfg, settings))
    return settings | {f"source of {c.__qualname__}": hash_source(c) for c in components}


def compute_data_fingerprint(
    name: str, splits: Sequence[Split], labeled: bool = True
) -> Fingerprint:
    """Return digests of the images in `splits`, and of their labels and domains if `labeled`."""
    fingerprint: Fingerprint = {
        name: [split.hash_labels() if labeled else split.hash_images() for split in splits],
        PIXELS_PREFIX + name: [split.pixels_digest for split in splits],
    }
    if labeled:  # The model file lists them, to tell source domains from unseen ones.
        fingerprint[f"domains of {name}"] = [split.domain for split in splits]
    return fingerprint


def find_changes(stored: Fingerprint, current: Fingerprint) -> list[str]:
    """Return the entries that differ, except those that the writer of `stored` did not record."""
    unrecorded = tuple(stored.get(UNRECORDED, ()))
    keys = (k for k in current | stored if k in stored or not k.startswith(unrecorded))
    return [key for key in keys if key != UNRECORDED and stored.get(key) != current.get(key)]


def require_same_fingerprint(path: Path, stored: Fingerprint, current: Fingerprint) -> None:
    changes = [
        f"{key} was {stored.get(key, 'the default')} and is now {current.get(key, 'the default')}"
        for key in find_changes(stored, current)
    ]
    if changes:
        raise UserError(
            f"{path} was created from a different config or data: {format_names(changes)}. "
            "Choose another OUTPUT_DIR, or pass --overwrite to replace it. To continue that run, "
            "pass its config.yaml as --config-file, without --data."
        )
