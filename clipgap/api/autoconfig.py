"""Config generation for training and evaluation on custom datasets in any supported format."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from clipgap.adaptation.teacher import get_shared_keys, is_model_path, read_teacher_config
from clipgap.api.dataset_entries import (
    DatasetArgument,
    add_entry,
    add_test_set,
    add_training_sets,
    check_nested_test_set,
    open_dataset,
)
from clipgap.api.plugins import load_installed_plugins
from clipgap.api.workflows import read_config, read_run_config
from clipgap.config.keys import flatten, get_changed_values, is_key_in
from clipgap.config.loading import get_shipped_path, merge_overrides, merge_values
from clipgap.config.migrations import (
    KEYS_DERIVED_SINCE_VERSION_3,
    SIZE_KEYS_DERIVED_SINCE_VERSION_3,
    is_earlier_config,
)
from clipgap.config.origin import get_origin
from clipgap.config.roles import KeyRole
from clipgap.config.schema import build_default_config, get_role_keys, validate_config
from clipgap.data.catalog import cache_scans, get_dataset_entry
from clipgap.engine.autoconfig import AutoConfigOptions
from clipgap.engine.fingerprint import LABELED_IMAGES, PIXELS_PREFIX
from clipgap.engine.flipping import disable_harmful_flips
from clipgap.engine.model_file import read_fingerprint, read_source_domains
from clipgap.engine.task import get_task
from clipgap.errors import UserError
from clipgap.utils.console import log_to_directory

# Dataset name -> path. A path may end in a filter and a split: `frames:weather=rainy:val`.
DatasetPaths = Mapping[str, str | Path]
GPU_NUM_WORKERS = 8
VALIDATION_COUNT = 5  # Per training run.


def config_for_data(
    data: DatasetPaths,
    *,
    test: DatasetPaths | None = None,
    unlabelled: Sequence[str | Path] = (),
    task: str | None = None,
    model: str | None = None,
    teacher: str | Path | None = None,
    weights: str | Path | None = None,
    config_file: str | Path | None = None,
    rename: Mapping[str, str] | None = None,
    overrides: Sequence[Any] = (),
    overwrite: bool = False,
    **options: Any,
) -> CfgNode:
    """Return a validated config that trains on `data` and tests on its held-out split and `test`.

    The base config is `config_file`, else the config of the model file `weights`, else that of the
    size `model`, else the task's default. `options` are `classes`, `prompts`, `template`,
    `conditions`, `void` and `image_size`. `teacher` is a size, a model file or a config.
    Unless `overwrite` is set, a run that an earlier release started keeps that release's defaults.
    """
    load_installed_plugins()
    if not data:
        raise UserError("`data` is empty. Pass a labeled dataset to train on: --data day=PATH.")
    if model and (config_file or weights):
        raise UserError(f"--model {model} has no effect: {config_file or weights} sets the model.")
    cfg = None
    if config_file or weights:
        cfg = read_config(config_file, None if config_file else weights)
    if cfg is not None and task not in (None, cfg.RUN.TASK):
        raise UserError(
            f"--task is {task}, but {config_file or weights} has RUN.TASK={cfg.RUN.TASK}."
        )
    with log_to_directory(None), cache_scans():
        task = cfg.RUN.TASK if cfg else task
        datasets = []
        for name, location in data.items():
            datasets.append(open_dataset(name, location, task))
            task = task or datasets[0].index.task
        run_name = re.sub(r"[^\w-]", "_", "_".join(data))
        default_directory = f"output/{run_name}_tuned" if weights else f"output/{run_name}"
        values = dict(zip(overrides[::2], overrides[1::2], strict=False))
        run_directory = None if overwrite else str(values.get("OUTPUT_DIR", default_directory))
        cfg = cfg or read_config(_choose_base_config(str(task), model, run_directory))
        cfg.RUN.TASK = task
        _reset_data_keys(cfg, keep_names=bool(weights))
        if weights:
            cfg.MODEL.WEIGHTS = str(weights)
            cfg.ADAPTATION = cfg.ADAPTATION if config_file else build_default_config().ADAPTATION
            cfg.TEST.EVAL_PERIOD = cfg.TEST.EVAL_PERIOD if config_file else 0
        cfg.OUTPUT_DIR = default_directory
        merge_overrides(cfg, overrides)  # The steps below depend on MODEL.DEVICE and DATA.NAMES.
        if cfg.MODEL.WEIGHTS:
            get_task(cfg).fine_tuning.inherit_network(cfg, overrides[::2], with_labels=True)
        _add_class_renames(cfg, rename)
        cfg.DATALOADER.BALANCE_DATASETS = len(data) > 1
        if not config_file:
            cfg.DATALOADER.NUM_WORKERS = GPU_NUM_WORKERS if cfg.MODEL.DEVICE == "cuda" else 0

        autoconfig = get_task(cfg).autoconfig
        if teacher or autoconfig.self_trains:
            cfg.ADAPTATION.UNLABELED += [str(Path(x).expanduser().absolute()) for x in unlabelled]
            if unlabelled and model:
                teacher = teacher or autoconfig.default_teachers.get(model.lower())
            unlabelled = ()
        autoconfig_options = AutoConfigOptions(
            datasets=[dataset.index for dataset in datasets],
            auto_scale=not config_file,
            unlabelled=[_add_unlabeled_set(cfg, Path(location)) for location in unlabelled],
            **options,
        )
        autoconfig.update_config(cfg, autoconfig_options)
        merge_overrides(cfg, overrides)
        earlier_settings = {} if overwrite else _read_earlier_settings(cfg, autoconfig_options)
        merge_values(cfg, earlier_settings, "config.yaml")
        fixed_keys = {*overrides[::2], *earlier_settings}
        can_validate = autoconfig.can_validate(cfg)
        # A source-domain score cannot tell which weights are best adapted to unlabeled images.
        select_weights = can_validate and not unlabelled and "DATA.VALIDATION" not in fixed_keys
        add_training_sets(cfg, datasets, select_weights)
        if can_validate and cfg.DATASETS.TEST and not cfg.TEST.EVAL_PERIOD:
            cfg.TEST.EVAL_PERIOD = -(-cfg.SOLVER.MAX_ITER // VALIDATION_COUNT)
        if test:
            _add_test_sets(cfg, test, datasets)
        merge_values(cfg, earlier_settings, "config.yaml")
        merge_overrides(cfg, overrides)
        if teacher:
            _set_teacher(cfg, str(teacher), data, options)
        validate_config(cfg)
        disable_harmful_flips(cfg, fixed_keys)
    return cfg


def config_for_scoring(
    cfg: CfgNode,
    data: DatasetPaths,
    *,
    rename: Mapping[str, str] | None = None,
) -> CfgNode:
    """Return a copy of a config from `load_config(weights=...)` that tests on `data`, if any.

    Inference keys adapt to `data`, unless they differ from the model file's or were overridden.
    """
    cfg = cfg.clone()
    _add_class_renames(cfg, rename)
    if data:
        cfg.DATA.SETS = [
            entry
            for entry in cfg.DATA.SETS
            if "path" in entry and entry["name"] in cfg.DATASETS.TRAIN
        ]
        with log_to_directory(None), cache_scans():
            weights = Path(cfg.MODEL.WEIGHTS)
            source_domains = read_source_domains(weights)
            digests = read_fingerprint(weights).get(PIXELS_PREFIX + LABELED_IMAGES, ())
            user_values = _get_user_inference_values(cfg)
            cfg.DATASETS.TEST = tuple(
                add_test_set(cfg, open_dataset(*item, cfg.RUN.TASK), source_domains, digests)
                for item in data.items()
            )
            merge_values(cfg, user_values, "the overrides")
    validate_config(cfg)
    return cfg


def _choose_base_config(task: str, model: str | None, run_directory: str | None) -> str:
    """Without `model`, a run that exists in `run_directory` keeps its architecture."""
    autoconfig = get_task(task).autoconfig
    if not model:
        earlier_configs = autoconfig.earlier_base_configs
        run_cfg = read_run_config(run_directory) if run_directory and earlier_configs else None
        architecture = run_cfg.MODEL.META_ARCHITECTURE if run_cfg else ""
        return earlier_configs.get(architecture, autoconfig.base_config)
    if not (configs := autoconfig.model_configs):
        raise UserError(f"--model has no effect here: {task} has only one default model.")
    if model.lower() not in configs:
        raise UserError(f"--model is {model!r}, but must be one of {', '.join(configs)}.")
    return configs[model.lower()]


def _set_teacher(
    cfg: CfgNode,
    teacher: str,
    data: DatasetPaths,
    options: Mapping[str, Any],
) -> None:
    """Set ADAPTATION.TEACHER. For a size, add what `--data` derives for it to its overrides."""
    settings, configs = cfg.ADAPTATION, get_task(cfg).autoconfig.model_configs
    if teacher.lower() not in configs:
        path = Path(teacher).expanduser()
        if not (is_model_path(teacher) or path.exists() or get_shipped_path(teacher).is_file()):
            choices = ", ".join([*configs, "a model file or a config"])
            raise UserError(f"--teacher is {teacher!r}, but must be {choices}.")
        settings.TEACHER = str(path.absolute()) if path.is_file() else teacher
        return
    settings.TEACHER = configs[teacher.lower()]
    # The pretrained CLIP weights may be a local file, for a machine without network access.
    keys = ("OUTPUT_DIR", "MODEL.DEVICE", "MODEL.CLIP.", "SEED", "DATA.NAMES")
    changed_values = get_changed_values(cfg, build_default_config())
    shared_values = ((key, value) for key, value in changed_values.items() if is_key_in(key, keys))
    teacher_cfg = config_for_data(
        data,
        task=cfg.RUN.TASK,
        model=teacher,
        overrides=[*chain(*shared_values), *settings.TEACHER_OVERRIDES],
        overwrite=True,
        **{**options, "image_size": 0},
    )
    derived_values = get_changed_values(teacher_cfg, read_teacher_config(cfg))
    shared_keys = get_shared_keys(cfg)
    pairs = (
        (key, value) for key, value in derived_values.items() if not is_key_in(key, shared_keys)
    )
    settings.TEACHER_OVERRIDES = list(chain(*pairs))


def _add_test_sets(cfg: CfgNode, test: DatasetPaths, datasets: Sequence[DatasetArgument]) -> None:
    """Append `test` to DATASETS.TEST, for a run that trains on `datasets`."""
    weights = cfg.MODEL.WEIGHTS
    source_domains = {dataset.name for dataset in datasets}
    source_domains |= read_source_domains(Path(weights)) if weights else set()
    splits = (get_dataset_entry(cfg, name)["part"] for name in cfg.DATASETS.TRAIN[-len(datasets) :])
    digests = [d.hash_pixels(cfg, split) for d, split in zip(datasets, splits, strict=True)]
    for name, location in test.items():
        test_set = open_dataset(name, location, cfg.RUN.TASK)
        check_nested_test_set(test_set, datasets)
        test_name = add_test_set(cfg, test_set, source_domains, digests)
        cfg.DATASETS.TEST = (*cfg.DATASETS.TEST, test_name)


def _get_user_inference_values(cfg: CfgNode) -> dict[str, Any]:
    changed_values = get_changed_values(cfg, read_config(None, cfg.MODEL.WEIGHTS))
    user_keys = changed_values.keys() | get_origin(cfg).stated_keys
    role_keys = get_role_keys(cfg, KeyRole.INFERENCE)
    return {k: value for k, value in flatten(cfg) if k in user_keys and is_key_in(k, role_keys)}


def _read_earlier_settings(cfg: CfgNode, options: AutoConfigOptions) -> dict[str, Any]:
    """Return what an earlier release derived differently, if it started the run in OUTPUT_DIR."""
    path = Path(cfg.OUTPUT_DIR, "config.yaml")
    if not is_earlier_config(path):
        return {}
    keys = (*KEYS_DERIVED_SINCE_VERSION_3, *get_task(cfg).flip_keys)
    if options.auto_scale and not options.image_size:
        keys += SIZE_KEYS_DERIVED_SINCE_VERSION_3
    values, stated_keys = flatten(read_config(path)), get_origin(cfg).stated_keys
    return {key: value for key, value in values if is_key_in(key, keys) and key not in stated_keys}


def _reset_data_keys(cfg: CfgNode, keep_names: bool) -> None:
    location_keys = (
        ("DATASETS.TEST", "DATA.SETS") if keep_names else get_role_keys(cfg, KeyRole.DATA_LOCATION)
    )
    keys = location_keys + get_role_keys(cfg, KeyRole.TRAINING_DATA)
    defaults = {
        key: value for key, value in flatten(build_default_config()) if is_key_in(key, keys)
    }
    # Keep a split that the user or a model file chose, but not one from another run's config.yaml.
    if get_origin(cfg).dumped_weights != "":
        del defaults["DATA.HOLDOUT_BY_CONTENT"]
    merge_values(cfg, defaults, "the defaults")


def _add_class_renames(cfg: CfgNode, rename: Mapping[str, str] | None) -> None:
    cfg.DATA.NAMES = [*cfg.DATA.NAMES, *({old: new} for old, new in (rename or {}).items())]


def _add_unlabeled_set(cfg: CfgNode, path: Path) -> str:
    path = path.expanduser().absolute()
    if not path.is_dir():
        raise UserError(f"--unlabelled {path} is not a directory.")
    existing_count = sum(entry["name"].startswith("unlabelled") for entry in cfg.DATA.SETS)
    number_suffix = f" {existing_count + 1}" if existing_count else ""
    return add_entry(cfg, f"unlabelled{number_suffix} ({path.name})", path)
