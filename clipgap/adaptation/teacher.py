"""The teacher of a run: a model file, or a config that the run trains first."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode

from clipgap.config.keys import flatten, get_changed_values, is_key_in
from clipgap.config.loading import find_config, merge_file, merge_values
from clipgap.config.roles import KeyRole
from clipgap.config.schema import build_default_config, get_role_keys, validate_config
from clipgap.data.class_names import normalize_class_name
from clipgap.engine import model_file
from clipgap.engine.fingerprint import Fingerprint, select_settings
from clipgap.engine.stages import Stage
from clipgap.engine.task import get_task
from clipgap.errors import UserError, format_names
from clipgap.runtimes.files import is_exported_file, reject_exported_file
from clipgap.utils.files import hash_file, hash_json

TEACHER_FILE_NAME = "teacher.safetensors"


def is_model_path(teacher: str) -> bool:
    return teacher.lower().endswith(".safetensors") or is_exported_file(Path(teacher))


def get_shared_keys(cfg: CfgNode) -> tuple[str, ...]:
    """Return the keys that a teacher takes from its student: the machine and the data."""
    roles = KeyRole.RUNTIME, KeyRole.DATA_LOCATION, KeyRole.TRAINING_DATA
    return tuple(key for key in get_role_keys(cfg, *roles) if not key.startswith("ADAPTATION."))


def _copy_values(source: CfgNode, target: CfgNode, keys: tuple[str, ...]) -> None:
    values = {key: value for key, value in flatten(source) if is_key_in(key, keys)}
    merge_values(target, values, "the teacher's config")


def read_teacher_config(cfg: CfgNode) -> CfgNode:
    """Return the config to train as the teacher of `cfg`, without ADAPTATION.TEACHER_OVERRIDES."""
    if not cfg.ADAPTATION.TEACHER:
        teacher_cfg = cfg.clone()
        _copy_values(build_default_config(), teacher_cfg, ("ADAPTATION.",))
        return teacher_cfg
    teacher_cfg = build_default_config()
    merge_file(teacher_cfg, find_config(cfg.ADAPTATION.TEACHER))
    _require_same_task(cfg, teacher_cfg)
    _copy_values(cfg, teacher_cfg, (*get_shared_keys(cfg), "SEED", "DATA.CLASSES"))
    return teacher_cfg


def _apply_overrides(cfg: CfgNode, teacher_cfg: CfgNode) -> None:
    tokens = cfg.ADAPTATION.TEACHER_OVERRIDES
    values = dict(zip(tokens[::2], tokens[1::2], strict=True))
    merge_values(teacher_cfg, values, "ADAPTATION.TEACHER_OVERRIDES")


def _require_same_task(cfg: CfgNode, teacher_cfg: CfgNode) -> None:
    if teacher_cfg.RUN.TASK != cfg.RUN.TASK:
        raise UserError(
            f"The teacher {cfg.ADAPTATION.TEACHER} has RUN.TASK={teacher_cfg.RUN.TASK}, but the "
            f"student has {cfg.RUN.TASK}."
        )


@dataclass
class Teacher:
    path: Path  # Its model file, which exists once `stages` have run.
    cfg: CfgNode
    fingerprint: Fingerprint
    stages: list[Stage]

    def load_config(self, student_cfg: CfgNode) -> CfgNode:
        """Return the config of the model file, for the student's machine and data."""
        cfg = model_file.read_config(self.path)
        _copy_values(student_cfg, cfg, get_shared_keys(student_cfg))
        if not self.stages:
            _apply_overrides(student_cfg, cfg)
        return cfg

    def map_classes(self, classes: list[str]) -> np.ndarray:
        """Return the index in `classes` of each of the teacher's classes, or -1."""
        indices = {normalize_class_name(name): index for index, name in enumerate(classes)}
        class_map = [indices.get(normalize_class_name(name), -1) for name in self.cfg.DATA.CLASSES]
        if missing := [name for index, name in enumerate(classes) if index not in class_map]:
            raise UserError(
                f"The teacher {self.path} lacks the classes {format_names(missing)}, so it would "
                f"mislabel them. It has {format_names(self.cfg.DATA.CLASSES, 30)}. Use --rename or "
                "--classes, or train a teacher on this data."
            )
        return np.array(class_map)

    def shares_network(self, cfg: CfgNode) -> bool:
        """Return True if a model with the config `cfg` can start from the teacher's weights."""
        keys = (*get_task(cfg).fine_tuning.network_keys, "DATA.CLASSES")
        return not any(is_key_in(key, keys) for key in get_changed_values(self.cfg, cfg))


def build_teacher(cfg: CfgNode) -> Teacher:
    name, overrides = cfg.ADAPTATION.TEACHER, cfg.ADAPTATION.TEACHER_OVERRIDES
    if is_model_path(name) or (not name and cfg.MODEL.WEIGHTS):
        path = Path(name or cfg.MODEL.WEIGHTS).expanduser()
        reject_exported_file(path)
        if path.resolve() == Path(cfg.OUTPUT_DIR, model_file.FILE_NAME).resolve():
            raise UserError(f"The student would replace its teacher {path}. Change --output.")
        teacher_cfg = model_file.read_config(path)
        _require_same_task(cfg, teacher_cfg)
        _apply_overrides(cfg, teacher_cfg)
        return Teacher(path, teacher_cfg, {"teacher": [hash_file(path), hash_json(overrides)]}, [])
    teacher_cfg = read_teacher_config(cfg)
    _apply_overrides(cfg, teacher_cfg)
    validate_config(teacher_cfg)
    *other_stages, stage = get_task(cfg).build_stages(teacher_cfg)
    if other_stages and name:
        raise UserError(
            f"The teacher {name} has several stages. Train it first, and pass its model file."
        )
    stage.rename("teacher", TEACHER_FILE_NAME)
    # Inference keys affect its labels, but enter its fingerprint only if it has a validation set.
    settings = select_settings(stage.cfg, get_role_keys(cfg, KeyRole.INFERENCE))
    fingerprint = {f"teacher's {k}": v for k, v in (stage.fingerprint | settings).items()}
    return Teacher(stage.result, stage.cfg, fingerprint, [*other_stages, stage])
