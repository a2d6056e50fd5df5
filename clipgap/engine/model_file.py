"""The model file: weights, config and class names, which is all that inference needs."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import nn
from torch.overrides import TorchFunctionMode

from clipgap.config.keys import flatten, get_changed_values, is_key_in
from clipgap.config.loading import merge_values
from clipgap.config.redaction import redact_paths, restore_paths
from clipgap.config.roles import KeyRole
from clipgap.config.schema import build_default_config, get_key_sections, get_role_keys
from clipgap.data.identity import decode_identities, encode_identities
from clipgap.engine import serialization
from clipgap.engine.fingerprint import WEIGHT_KEYS, Fingerprint
from clipgap.engine.history import DataHistory
from clipgap.engine.provenance import find_plugin_components, get_plugin_name, is_registered
from clipgap.errors import UserError, format_names
from clipgap.utils.files import hash_file, load_weights

KIND = "model"
FILE_NAME = "model.safetensors"
_RANDOM_INIT_FUNCTIONS = ("normal_", "uniform_", "kaiming_uniform_", "erfinv_")


def save_model(
    path: Path,
    cfg: CfgNode,
    model: nn.Module,
    fingerprint: Fingerprint,
    history: DataHistory,
    **task_metadata: Any,
) -> None:
    """Write the weights, the keys of the task and of the plug-ins in use, and `task_metadata`."""
    excluded_keys = ("MODEL.WEIGHTS", *get_role_keys(cfg, KeyRole.RUNTIME))
    changed_values = get_changed_values(cfg, build_default_config())
    overrides = {
        key: value for key, value in changed_values.items() if not is_key_in(key, excluded_keys)
    }
    plugins: dict[str | None, set[str]] = defaultdict(set)
    for name, component in find_plugin_components(cfg, overrides):
        plugins[get_plugin_name(component)].add(name)
    # Store clipgap's defaults too, but not detectron2's, whose keys differ between releases.
    sections = get_key_sections(cfg)
    config = {
        key: value
        for key, value in flatten(cfg)
        if key in sections and get_plugin_name(sections[key].add_keys) in (None, *plugins)
        if not is_key_in(key, excluded_keys)
    }
    serialization.save_tensors(
        path,
        KIND,
        model.state_dict(),
        fingerprint,
        config=redact_paths(config | overrides, _get_path_keys(cfg)),
        plugins={plugin: sorted(names) for plugin, names in plugins.items()},
        classes=list(cfg.DATA.CLASSES),
        domains=sorted(history.domains),
        images=encode_identities(history.images),
        unlabeled_domains=sorted(history.unlabeled_domains),
        unlabeled_images=encode_identities(history.unlabeled_images),
        **task_metadata,
    )


def _get_path_keys(cfg: CfgNode) -> tuple[str, ...]:
    keys = get_role_keys(cfg, KeyRole.DATA_LOCATION, KeyRole.TRAINING_DATA)
    # A class name can look like a path, as Open Images' /m/0k4j does.
    return (*WEIGHT_KEYS, *(key for key in keys if not key.endswith("NAMES")))


def get_differing_values(model_cfg: CfgNode, cfg: CfgNode) -> dict[str, Any]:
    """Return the values of `model_cfg` that differ in `cfg`. A path equals its placeholder."""
    redacted = redact_paths(dict(flatten(cfg)), _get_path_keys(cfg))
    return {k: v for k, v in get_changed_values(model_cfg, cfg).items() if v != redacted[k]}


def is_same_or_initial_model(path: Path, weights: Path) -> bool:
    """Return True if `path` is the model file `weights`, or the one that it was fine-tuned from."""
    return path == weights or (
        path.is_file() and hash_file(path) == read_fingerprint(weights).get("MODEL.WEIGHTS")
    )


def read_history(path: Path) -> DataHistory:
    read_field = partial(serialization.read_field, path, KIND)
    return DataHistory(
        read_source_domains(path),
        decode_identities(read_field("images")),
        set(read_field("unlabeled_domains")),
        decode_identities(read_field("unlabeled_images")),
    )


def read_source_domains(path: Path) -> set[str]:
    """Return the domains whose labels trained this model or any that it was initialized from."""
    return set(serialization.read_field(path, KIND, "domains"))


def read_fingerprint(path: Path) -> Fingerprint:
    return serialization.read_fingerprint(path, KIND)


def read_config(path: Path) -> CfgNode:
    """Return the stored config. Required plug-ins must already be loaded: none is imported."""
    cfg = build_default_config()
    keys = dict(flatten(cfg))
    for plugin, names in serialization.read_field(path, KIND, "plugins").items():
        if missing := [name for name in names if name not in keys and not is_registered(name)]:
            raise UserError(
                f"{path} needs the plug-in {plugin!r}, which defines {format_names(missing)}. "
                "Install it, pass its file to --plugin, or import it before loading the model."
            )
    values = serialization.read_field(path, KIND, "config")
    merge_values(cfg, restore_paths(values, path.with_name("config.yaml")), path)
    cfg.MODEL.WEIGHTS = str(path)
    return cfg


def read_initial_classes(cfg: CfgNode) -> list[str]:
    """Return the classes of MODEL.WEIGHTS, if it is set."""
    weights = cfg.MODEL.WEIGHTS
    return serialization.read_field(Path(weights), KIND, "classes") if weights else []


def load_model_weights(model: Any, cfg: CfgNode, add_classes: bool = False) -> None:
    """Load MODEL.WEIGHTS into `model`. If `add_classes`, DATA.CLASSES may extend its classes."""
    path, classes = Path(cfg.MODEL.WEIGHTS), read_initial_classes(cfg)
    weights = serialization.load_tensors(path, KIND)
    is_extended = (
        len(classes) < len(cfg.DATA.CLASSES) and classes == cfg.DATA.CLASSES[: len(classes)]
    )
    if add_classes and is_extended and hasattr(model, "extend_weights"):
        model.extend_weights(weights, cfg, len(cfg.DATA.CLASSES) - len(classes))
    elif classes != list(cfg.DATA.CLASSES) and not getattr(model, "takes_new_classes", False):
        raise UserError(
            f"{path} has the classes {classes}, but DATA.CLASSES is {cfg.DATA.CLASSES}."
        )
    load_weights(model, weights, path)


def build_initial_model(cfg: CfgNode) -> Any:
    """Build a model to train, initialized from MODEL.WEIGHTS or else from pre-trained weights."""
    model = build_model(cfg)
    if cfg.MODEL.WEIGHTS:
        load_model_weights(model, cfg, add_classes=True)
    else:
        model.load_pretrained(cfg)
    return model


class _SkipRandomInit(TorchFunctionMode):
    """Skips random initialization, which takes seconds, when loaded weights will replace it."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in _RANDOM_INIT_FUNCTIONS:
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return function(*args, **kwargs or {})


def build_trained_model(cfg: CfgNode) -> nn.Module:
    with _SkipRandomInit():
        model = build_model(cfg)
    load_model_weights(model, cfg)
    return model.eval()
