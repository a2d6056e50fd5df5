"""Runs of format version 2, made by removing what version 3 added from a current run."""

import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from clipgap import config_for_data, load_config, train
from clipgap.config.keys import flatten
from clipgap.engine import model_file
from clipgap.engine.migrations import migrate_metadata
from clipgap.engine.task import load_split
from tests.detection_data import write_voc
from tests.helpers import assert_same_tensors, interrupt_training
from tests.photos import generate_photo
from tests.test_custom_dataset_runs import DETECTOR_OVERRIDES

HOLDOUT_KEY = "DATA.HOLDOUT_BY_CONTENT"
# What version 2 derived for the dataset below, where the current defaults differ.
EARLIER_SETTINGS = {
    HOLDOUT_KEY: False,
    "DATA.VALIDATION": "",
    "TEST.EVAL_PERIOD": 0,
    "DATALOADER.FILTER_EMPTY_ANNOTATIONS": True,
}
SIZE_SETTINGS = {"INPUT.MIN_SIZE_TEST": 64, "INPUT.MIN_SIZE_TRAIN": [64, 64]}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Return a dataset with backgrounds, large enough for a dev split, of 5 frames per video."""
    root, scenes = tmp_path_factory.mktemp("frames"), {}
    for index in range(130):
        image = generate_photo(index // 5, index % 5).resize((64, 48), Image.Resampling.BILINEAR)
        scenes[f"v{index // 5}_{index % 5}"] = image, [("car", [8, 8, 40, 40])] * (index % 7 > 0)
    write_voc(root, scenes)
    return {"day": root}


def build_config(dataset, directory, settings=None, **options):
    overrides = [*DETECTOR_OVERRIDES, "SOLVER.CHECKPOINT_PERIOD", 1, "OUTPUT_DIR", directory]
    overrides += [token for item in (settings or {}).items() for token in item]
    return config_for_data(dataset, overrides=overrides, **options)


def downgrade_run(directory):
    lines = (directory / "config.yaml").read_text().splitlines(keepends=True)[1:]  # Unsigned.
    (directory / "config.yaml").write_text("".join(x for x in lines if "HOLDOUT" not in x))
    for path in directory.glob("*/checkpoint.pth"):
        torch.save(torch.load(path) | {"format_version": "2"}, path)
    for path in directory.glob(model_file.FILE_NAME):
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        config = json.loads(metadata["config"])
        del config[HOLDOUT_KEY], metadata["images"]
        metadata |= {"format_version": "2", "config": json.dumps(config)}
        save_file({key: x.clone() for key, x in load_file(path).items()}, path, metadata)


@pytest.fixture(scope="module")
def finished_run(dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("version_2")
    train(build_config(dataset, directory, EARLIER_SETTINGS | SIZE_SETTINGS))
    downgrade_run(directory)
    return directory


@pytest.fixture
def run_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def user_config(finished_run, tmp_path):
    """Return a config for the same run with the default split, as a user's own file has."""
    path = tmp_path / "user.yaml"
    path.write_text(f"_BASE_: {finished_run}/config.yaml\nDATA: {{HOLDOUT_BY_CONTENT: true}}\n")
    return path


def list_test_images(cfg):
    return [sample.path for sample in load_split(cfg, "day").samples]


def test_model_keeps_its_split_in_evaluation_and_fine_tuning(finished_run, user_config):
    weights = finished_run / model_file.FILE_NAME
    expected = list_test_images(load_config(finished_run / "config.yaml"))
    assert list_test_images(load_config(user_config)) != expected
    assert not len(model_file.read_history(weights).images)
    for cfg in (
        load_config(weights=weights),
        load_config(user_config, weights=weights),
        load_config(user_config, ["MODEL.WEIGHTS", weights]),
    ):
        assert list_test_images(cfg) == expected


def test_finished_run_is_reused(dataset, run_directory, user_config):
    expected = (run_directory / model_file.FILE_NAME).read_bytes()
    for cfg in (
        build_config(dataset, run_directory),
        load_config(user_config, ["OUTPUT_DIR", run_directory]),
    ):
        assert train(cfg).read_bytes() == expected


@pytest.mark.slow
def test_run_resumes_twice_with_the_same_arguments(dataset, finished_run, tmp_path):
    interrupt_training(build_config(dataset, tmp_path, EARLIER_SETTINGS | SIZE_SETTINGS), after=1)
    downgrade_run(tmp_path)
    interrupt_training(build_config(dataset, tmp_path), after=1, resume=True)
    model_path = train(build_config(dataset, tmp_path), resume=True)
    assert_same_tensors(model_path, finished_run / model_file.FILE_NAME)


def test_overwrite_applies_the_current_defaults(dataset, run_directory):
    kept, current = (
        dict(flatten(build_config(dataset, run_directory, overwrite=overwrite)))
        for overwrite in (False, True)
    )
    for key, value in (EARLIER_SETTINGS | SIZE_SETTINGS).items():
        assert kept[key] == value != current[key]


def test_current_run_with_holdout_by_name_keeps_its_dev_split(dataset, run_directory):
    settings = SIZE_SETTINGS | {HOLDOUT_KEY: False}
    cfg = build_config(dataset, run_directory, settings, overwrite=True)
    interrupt_training(cfg, after=0, overwrite=True)
    assert cfg.DATA.VALIDATION and build_config(dataset, run_directory, settings) == cfg


def test_migration_redacts_a_missing_weights_file_in_the_fingerprint():
    metadata = {"recipe": {"MODEL.TIMM.WEIGHTS": "/private/resnet.pth"}}
    assert "private" not in str(migrate_metadata(metadata, "checkpoint", 2))
