"""The config of a run that starts from MODEL.WEIGHTS, whose network and classes it keeps."""

import logging
from collections.abc import Collection
from pathlib import Path

from detectron2.config import CfgNode

from clipgap.config.defaults import PRETRAINED_WEIGHT_KEYS
from clipgap.config.keys import flatten, get_changed_values, is_key_in
from clipgap.config.loading import merge_values
from clipgap.config.origin import get_origin
from clipgap.config.roles import KeyRole
from clipgap.config.schema import build_default_config, get_key_sections, get_role_keys
from clipgap.engine import model_file
from clipgap.engine.new_classes import append_new_classes
from clipgap.engine.provenance import get_plugin_name
from clipgap.errors import UserError, format_names

logger = logging.getLogger(__name__)
BACKBONE_KEYS = (
    *("MODEL.META_ARCHITECTURE", "MODEL.BACKBONE.NAME", "MODEL.ENCODER.SOURCE"),
    *("MODEL.CLIP.NAME", "MODEL.CLIP.CUSTOM.", "MODEL.TIMM.NAME", "MODEL.VIT.LORA_RANK"),
)


class FineTuning:
    """Divides a task's config between the model file and the run. Each task subclasses it.

    A key that is not listed here, such as the schedule or an augmentation, belongs to the run.
    """

    # These define the network, so an override is an error.
    network_keys: tuple[str, ...] = BACKBONE_KEYS
    # These and the INFERENCE keys have the model's values, unless they are overridden.
    inherited_keys: tuple[str, ...] = (*PRETRAINED_WEIGHT_KEYS, "DATA.HOLDOUT_BY_CONTENT")
    # These are inherited only if the config is written for other BACKBONE_KEYS.
    backbone_dependent_keys: tuple[str, ...] = (
        *("MODEL.BACKBONE.FREEZE_AT", "MODEL.ENCODER.BATCH_NORM", "MODEL.ENCODER.HOOKS"),
        "MIXSTYLE.",
    )
    # These describe the labels that the model was trained on, and so the default for `--data`.
    label_keys: tuple[str, ...] = ("DATA.CLASSES", "DATA.NAMES")

    def inherit_network(
        self, cfg: CfgNode, overridden_keys: Collection[str], with_labels: bool = False
    ) -> None:
        """Copy the keys that belong to the model file MODEL.WEIGHTS into `cfg`.

        If `with_labels`, these include `label_keys`. Otherwise `cfg` describes its own datasets,
        and its classes are appended to the model's.
        """
        path = Path(cfg.MODEL.WEIGHTS)
        model_cfg = model_file.read_config(path)
        if model_cfg.RUN.TASK != cfg.RUN.TASK:
            raise UserError(
                f"{path} has RUN.TASK={model_cfg.RUN.TASK}, but the config has {cfg.RUN.TASK}."
            )
        self.validate(cfg, model_cfg, overridden_keys)
        values, model_values = dict(flatten(cfg)), model_file.get_differing_values(model_cfg, cfg)
        for key in overridden_keys:
            if key in model_values and is_key_in(key, self.network_keys):
                raise UserError(
                    f"{key} is {values[key]!r} in the overrides, but the network in {path} has "
                    f"{model_values[key]!r}. Remove the override, or train without this model."
                )
        keys = self._select_model_keys(cfg, model_values) + self.label_keys * with_labels
        inherited = {
            key: value
            for key, value in model_values.items()
            if is_key_in(key, keys) and key not in overridden_keys
        }
        merge_values(cfg, inherited, path)
        if inherited:
            logger.info(f"Keeping the values of {path} for {format_names(list(inherited), 30)}.")
        classes = model_cfg.DATA.CLASSES
        # Only a prompt-based classifier accepts this, which `load_model_weights` checks.
        replaces_classes = (
            "DATA.CLASSES" in overridden_keys and cfg.DATA.CLASSES[: len(classes)] != classes
        )
        if not (with_labels or replaces_classes):
            self.inherit_classes(cfg, model_cfg)

    def validate(self, cfg: CfgNode, model_cfg: CfgNode, overridden_keys: Collection[str]) -> None:
        """Raise `UserError` if the model cannot be fine-tuned with `cfg`."""

    def check_pretrained_keys(self, cfg: CfgNode) -> None:
        """Raise `UserError` for other pre-trained weights than the model's, if none are loaded."""
        model_cfg = model_file.read_config(Path(cfg.MODEL.WEIGHTS))
        differing_values = model_file.get_differing_values(model_cfg, cfg)
        for key, source in get_origin(cfg).stated_keys.items():
            is_loaded = key == "MODEL.CLIP.WEIGHTS" and self.loads_clip_weights(cfg, model_cfg)
            if key in PRETRAINED_WEIGHT_KEYS and key in differing_values and not is_loaded:
                raise UserError(
                    f"{key} has no effect when all weights come from {cfg.MODEL.WEIGHTS}. "
                    f"Remove it from {source}."
                )

    def loads_clip_weights(self, cfg: CfgNode, model_cfg: CfgNode) -> bool:
        """Return True if a stage loads MODEL.CLIP.WEIGHTS in addition to the model file."""
        return False

    def inherit_classes(self, cfg: CfgNode, model_cfg: CfgNode) -> None:
        """Put the model's classes first in DATA.CLASSES, unless it is left to the datasets."""
        renames = cfg.DATA.NAMES
        cfg.DATA.NAMES = [*(item for item in model_cfg.DATA.NAMES if item not in renames), *renames]
        if cfg.DATA.CLASSES:
            cfg.DATA.CLASSES = append_new_classes(cfg, model_cfg.DATA.CLASSES, cfg.DATA.CLASSES)

    def _select_model_keys(self, cfg: CfgNode, changed_keys: Collection[str]) -> tuple[str, ...]:
        keys = self.network_keys
        # The config.yaml of a fine-tuning run has these as that run inherited or overrode them.
        if get_origin(cfg).dumped_weights != cfg.MODEL.WEIGHTS:
            keys += self.inherited_keys + get_role_keys(cfg, KeyRole.INFERENCE)
        if any(is_key_in(key, BACKBONE_KEYS) for key in changed_keys):
            keys += self.backbone_dependent_keys
        # Any key of a plug-in may define the network, so inherit those that the config omits.
        configured_keys = get_changed_values(cfg, build_default_config())
        return keys + tuple(
            key
            for key, section in get_key_sections(cfg).items()
            if get_plugin_name(section.add_keys) and key not in configured_keys
        )
