"""No command replaces a file of the user's, or the report of a training run."""

import json
import re
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from clipgap import config_for_scoring, evaluate, load_config, train
from clipgap.cli import main
from clipgap.engine.trainer import Trainer
from clipgap.errors import UserError
from clipgap.utils.signatures import is_clipgap_file
from tests.detection_data import generate_scenes, write_yolo
from tests.helpers import TINY_DEMO, build_tiny_command, build_tiny_config, get_error_message
from tests.segmentation_data import build_proca_config

USER_TEXT = "camera: front\n"


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(USER_TEXT)
    return path


def read_report(directory):
    return {path.name: path.read_bytes() for path in directory.glob("re*.*")}


@pytest.fixture(scope="module")
def data_run(tmp_path_factory):
    """Return a directory with the datasets `day` and `night`, and a `run` with a report."""
    root = tmp_path_factory.mktemp("data_run")
    write_yolo(root / "day", generate_scenes(6))
    write_yolo(root / "night", dict(list(generate_scenes(8).items())[6:]))
    overrides = [*TINY_DEMO, "SOLVER.MAX_ITER", 1, "SEMANTIC_AUG.MAX_ITER", 1]
    args = ["--config-file", "demo", "--data", root / "day", "--output", root / "run", *overrides]
    main(["train", *map(str, args)])
    return root


@pytest.fixture
def run_directory(data_run, tmp_path):
    return shutil.copytree(data_run / "run", tmp_path / "copy")


@pytest.fixture
def forbid_training(monkeypatch):
    monkeypatch.setattr(Trainer, "train", None)


def test_every_output_is_recognized(run_directory):
    main(["compare", f"a={run_directory}", f"b={run_directory}", "--output", str(run_directory)])
    paths = [path for path in run_directory.rglob("*") if path.is_file()]
    assert len(paths) > 20 and [path for path in paths if not is_clipgap_file(path)] == []


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("train", "config.yaml"),
        ("train", "log.txt"),
        ("train", "model.safetensors"),
        ("train", "detector/checkpoint.pth"),
        ("train", "detector/metrics.json"),
        ("optimize-augment", "augmentations/report.json"),
        ("optimize-augment", "augmentations/pca.png"),
    ],
)
def test_training_keeps_user_file_despite_overwrite(
    command, name, tmp_path, capsys, forbid_training
):
    path = write_user_file(tmp_path / name)
    message = get_error_message(capsys, build_tiny_command(command, tmp_path, "--overwrite"))
    assert str(path) in message and path.read_text() == USER_TEXT


@pytest.mark.parametrize("name", ["source/cache/notes.txt", "pseudo_labels/maps-old/a.png"])
def test_segmenter_keeps_user_file_in_a_directory_that_it_deletes(name, tmp_path, forbid_training):
    path = write_user_file(tmp_path / name)
    with pytest.raises(UserError, match=re.escape(str(path))):
        train(build_proca_config(tmp_path))


def test_segmenter_outputs_are_recognized(segmenter_path):
    paths = list(segmenter_path.parent.glob("pseudo_labels/**/*.png"))
    assert paths and all(map(is_clipgap_file, paths))


def test_train_keeps_its_config_file_in_the_output_directory(tmp_path, capsys):
    path = tmp_path / "config.yaml"
    path.write_text("_BASE_: demo\n")
    args = ["train", "--config-file", path, "--output", tmp_path, *TINY_DEMO]
    assert str(path) in get_error_message(capsys, args) and path.read_text() == "_BASE_: demo\n"

    dump = build_tiny_config(tmp_path).dump()
    path.write_text(dump)
    train(load_config(path, ["SEMANTIC_AUG.MAX_ITER", 1]), until="augmentations")
    assert path.read_text() == dump


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("train --config-file demo --data {root}/day", "results.json"),
        ("demo", "report.html"),
        ("eval --weights {root}/run/model.safetensors", "results.json"),
        ("eval --weights {root}/run/model.safetensors", "resamples.json"),
        ("compare a={root}/run b={root}/run", "comparison.csv"),
        ("compare a={root}/run b={root}/run", "comparison.html"),
        ("check-data {root}/day", "contact_sheet.jpg"),
    ],
)
def test_command_keeps_user_file(command, name, data_run, tmp_path, capsys, forbid_training):
    path = write_user_file(tmp_path / name)
    args = [token.format(root=data_run) for token in command.split()]
    assert str(path) in get_error_message(capsys, [*args, "--output", tmp_path])
    assert path.read_text() == USER_TEXT
    assert {path.name for path in tmp_path.iterdir()} <= {name, ".lock"}


def run_eval(capsys, *args):
    """Return the directory of the results that `eval` prints, and its standard error."""
    main(["eval", *map(str, args)])
    stdout, stderr = capsys.readouterr()
    return Path(re.search("^Results: (.*)$", stdout, re.MULTILINE)[1]).parent, stderr


def test_eval_without_output_uses_a_directory_per_dataset(data_run, run_directory, capsys):
    report = read_report(run_directory)
    weights = ["--weights", run_directory / "model.safetensors"]
    night, _ = run_eval(capsys, *weights, "--data", f"other={data_run}/night")
    day, _ = run_eval(capsys, *weights, "--data", f"other={data_run}/day")
    default, stderr = run_eval(capsys, *weights, "EVAL.AP_RULE", "area")
    assert len({night, day, default, run_directory}) == 4 and read_report(run_directory) == report
    assert list(json.loads((night / "results.json").read_text())["domains"]) == ["other"]
    assert "Re-scoring" in stderr and "Predicting" not in stderr


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_training_report_is_only_replaced_by_the_same_evaluation(
    data_run, run_directory, capsys, is_earlier_release
):
    if is_earlier_release:
        (run_directory / ".training_report").unlink()
    report, model = read_report(run_directory), run_directory / "model.safetensors"
    command = ["--weights", model, "--output", run_directory]
    run_eval(capsys, *command)
    for args in (["--limit", 1], ["EVAL.AP_RULE", "area"]):
        assert "training run" in get_error_message(capsys, ["eval", *command, *args])
    cfg = load_config(overrides=["OUTPUT_DIR", run_directory], weights=model)
    with pytest.raises(UserError, match=r"results\.json is the report of a training run"):
        evaluate(config_for_scoring(cfg, {"day": data_run / "night"}))
    assert read_report(run_directory) == report


def test_eval_of_a_config_scores_into_its_output_directory(run_directory, tmp_path, capsys):
    path = tmp_path / "run.yaml"
    path.write_text(f"_BASE_: {run_directory}/config.yaml\nOUTPUT_DIR: {run_directory}\n")
    assert run_eval(capsys, "--config-file", path)[0] == run_directory
    assert run_eval(capsys, "--config-file", path, "--limit", 1)[0].parent == run_directory / "eval"
    (run_directory / "results.json").unlink()  # A report by `eval` is not protected.
    for args in (["--limit", 1], ["EVAL.AP_RULE", "area"]):
        assert run_eval(capsys, "--config-file", path, *args)[0] == run_directory


def test_eval_writes_nothing_to_a_locked_directory(detector_path, tmp_path, capsys):
    with FileLock(tmp_path / ".lock"):
        args = ["eval", "--weights", detector_path, "--output", tmp_path]
        assert "Another run" in get_error_message(capsys, args)
        assert [path.name for path in tmp_path.iterdir()] == [".lock"]
