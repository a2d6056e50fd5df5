"""Migration of the metadata and checkpoints that earlier releases wrote."""

from typing import Any

from detectron2.config import CfgNode

from clipgap.config.defaults import PRETRAINED_WEIGHT_KEYS
from clipgap.config.migrations import migrate_config
from clipgap.config.redaction import redact_paths
from clipgap.engine.solver import group_parameters
from clipgap.engine.trainer import Training
from clipgap.utils.files import hash_json

FORMAT_VERSION = 4
FINGERPRINT_FIELD = "recipe"  # The released name of the metadata field.
# A fingerprint entry that lists the prefixes of the entries that its writer did not record.
UNRECORDED = "unrecorded"
# A checkpoint field: its optimizer counted the parameters of backbone hooks as pre-trained.
NEEDS_REGROUPING = "needs_regrouping"

_UNRECORDED_IN_VERSION_1 = (
    *("VERSION", "RUN.TASK", "DATA.CLASSES", "SEGMENTER.TEST_SIZE"),
    *("pixels of ", "domains of ", "source of ", "mask ids"),
)
_HOOKS_OF_VERSION_1 = {"AverageWeights": "EMAHook", "KeepBest": "BestWeightsHook"}
_PASSES_OF_VERSION_1 = {
    "Averaging the source's classes": "prototypes",
    "Predicting the target": "logits",
    "Writing pseudo-labels": "maps",
}


def migrate_metadata(metadata: dict[str, Any], kind: str, version: int) -> dict[str, Any]:
    """Return the decoded `metadata` of a file of `kind` and `version` in the current format."""
    for migrate in _MIGRATIONS[version - 1 :]:
        metadata = migrate(dict(metadata), kind)
    return metadata


def _migrate_version_1(metadata: dict[str, Any], kind: str) -> dict[str, Any]:
    fingerprint = metadata[FINGERPRINT_FIELD]
    metadata[FINGERPRINT_FIELD] = {
        _rename_entry(key): value for key, value in fingerprint.items() if key != "DATA.VALIDATION"
    } | {UNRECORDED: list(_UNRECORDED_IN_VERSION_1)}
    if kind == "model":
        metadata["plugins"] = {}
    elif kind == "pseudo-labels":
        metadata["maps_directory"] = _get_maps_directory(fingerprint)
    elif "sweeps" in metadata:
        passes = {_PASSES_OF_VERSION_1.get(k, k): x for k, x in metadata["sweeps"].items()}
        if "maps" in passes:
            passes["maps"]["directory"] = _get_maps_directory(fingerprint)
        metadata["sweeps"] = passes
    elif "trainer" in metadata:
        hooks = metadata["trainer"].get("hooks", {})
        hooks = {_HOOKS_OF_VERSION_1.get(name, name): state for name, state in hooks.items()}
        metadata |= {"trainer": metadata["trainer"] | {"hooks": hooks}, NEEDS_REGROUPING: True}
    return metadata


def _get_maps_directory(fingerprint: dict[str, Any]) -> str:
    entries = [item for item in fingerprint.items() if not item[0].startswith("the pixels of")]
    return f"maps-{hash_json(sorted(entries))}"


def _rename_entry(key: str) -> str:
    key = key.removeprefix("the ").replace("pixels of the ", "pixels of ")
    return key.replace("labelled images", "labeled images")


def _migrate_version_2(metadata: dict[str, Any], kind: str) -> dict[str, Any]:
    metadata[FINGERPRINT_FIELD] = redact_paths(metadata[FINGERPRINT_FIELD], PRETRAINED_WEIGHT_KEYS)
    if kind == "model":
        metadata |= {"config": migrate_config(metadata["config"]), "images": ""}
    elif hook := metadata.get("trainer", {}).get("hooks", {}).get("BestWeightsHook"):
        hook["settings"] = {}
    return metadata


def _migrate_version_3(metadata: dict[str, Any], kind: str) -> dict[str, Any]:
    if kind == "model":
        metadata |= {"unlabeled_domains": [], "unlabeled_images": ""}
    return metadata


_MIGRATIONS = (_migrate_version_1, _migrate_version_2, _migrate_version_3)


def regroup_optimizer_state(state: dict[str, Any], cfg: CfgNode, training: Training) -> None:
    """Reorder a version 1 trainer `state` in place for the parameter groups of `training`."""
    if not training.pretrained or training.scheduler is None:
        return
    old_groups = group_parameters(cfg, training.model, set(training.pretrained))
    old_order = [parameter for group in old_groups.values() for parameter in group]
    new_order = [p for group in training.optimizer.param_groups for p in group["params"]]
    new_indices = {parameter: index for index, parameter in enumerate(new_order)}
    stored, migrated = state["optimizer"], training.optimizer.state_dict()
    migrated["state"] = {new_indices[old_order[i]]: x for i, x in stored["state"].items()}
    stored_rates = {group["initial_lr"]: group["lr"] for group in stored["param_groups"]}
    multiplier = stored_rates[max(stored_rates)] / (max(stored_rates) or 1)
    for group in migrated["param_groups"]:
        group["lr"] = stored_rates.get(group["initial_lr"], multiplier * group["initial_lr"])
    state["optimizer"] = migrated
    state["scheduler"] |= {"base_lrs": training.scheduler.base_lrs}
