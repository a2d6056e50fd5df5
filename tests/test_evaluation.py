"""Evaluation, the prediction cache, the results table and model file loading."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from clipgap import evaluate, load_config, load_model
from clipgap.cli import main
from clipgap.clip import towers
from clipgap.engine import evaluate as evaluation
from clipgap.evaluation.scores import Score
from clipgap.evaluation.table import DomainResult, Results
from tests.helpers import copy_run, get_error_message, truncate_image


def test_eval_only_evaluates_model_in_output_directory(detector_path, tmp_path, capsys):
    run_directory = copy_run(detector_path, tmp_path)
    main(["train", "--eval-only", "--config-file", "demo", "OUTPUT_DIR", str(run_directory)])
    results, stdout = (
        json.loads((run_directory / "results.json").read_text()),
        capsys.readouterr().out,
    )
    domains = results["domains"]
    assert [domain["images"] for domain in domains.values()] == [3] * 5
    unseen_scores = [domain["score"] for name, domain in domains.items() if name != "daytime_clear"]
    assert results["unseen_mean"] == pytest.approx(np.mean(unseen_scores))
    assert all(text in stdout for text in (*domains, "unseen mean", "11-point", "192 px"))


def test_evaluate_reuses_predictions_until_fingerprint_changes(
    detector_path, weather_directory, tmp_path, monkeypatch
):
    predict_split, calls = evaluation.predict_split, []
    monkeypatch.setattr(
        evaluation, "predict_split", lambda *args: calls.append(args) or predict_split(*args)
    )

    def run_evaluation(*overrides, limit=None):
        overrides = ["DATASETS.TEST", "night_sunny_train", "OUTPUT_DIR", tmp_path, *overrides]
        return evaluate(
            load_config(overrides=overrides, weights=detector_path), limit=limit
        ).to_json()

    assert run_evaluation() == run_evaluation()
    (weather_directory / "night_sunny/Annotations/train_0000.xml").write_text("<annotation/>")
    assert "area rule" in run_evaluation("EVAL.AP_RULE", "area")["protocol"]
    assert len(calls) == 1
    run_evaluation("INPUT.MIN_SIZE_TEST", 64)
    run_evaluation(limit=2)
    truncate_image(weather_directory / "night_sunny/JPEGImages/train_0001.jpg")
    for _ in range(2):
        domain = run_evaluation()["domains"]["night_sunny"]
        assert domain["images"] == 2 and "train_0001.jpg" in domain["skipped"][0]
    assert len(calls) == 4


def test_evaluate_scores_zero_without_detections(detector_path, tmp_path):
    overrides = ["OUTPUT_DIR", tmp_path, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 1]
    for _ in range(2):  # The second iteration loads the cached predictions.
        assert (
            evaluate(load_config(overrides=overrides, weights=detector_path)).unseen_mean.value == 0
        )


def test_results_print_shows_absent_classes_skipped_images_and_literal_names(capsys):
    score = Score(40.0, np.arange(101.0), {"[bold]": 40.0, "b": np.nan}, {"[bold]": 7, "b": 0})
    results = Results("mAP@0.5", "boxes", "Protocol.", [DomainResult("fog", True, 9, ["x"], score)])
    results.print()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "domain images mAP@0.5 95% interval [bold] b" in lines
    assert "fog 9 40.0 2.5 to 97.5 40.0 -" in lines
    assert "boxes 1 skipped 7 7 0" in lines
    assert results.to_json()["domains"]["fog"]["classes"]["b"] == {"score": None, "boxes": 0}


def test_load_model_needs_only_the_model_file(detector_path, monkeypatch):
    monkeypatch.setattr(towers, "build_text_tower", None)
    monkeypatch.setattr(towers, "resolve_weights_file", None)
    cfg = load_config(overrides=["MODEL.DEVICE", "cpu"], weights=detector_path)
    cfg.MODEL.CLIP.WEIGHTS = "openai"
    monkeypatch.setattr("clipgap.api.workflows.load_inference_config", lambda *_: cfg)
    model = load_model(detector_path)
    torch.testing.assert_close(model.state_dict(), load_file(detector_path), rtol=0, atol=0)
    with safe_open(detector_path, "pt") as file:
        metadata = file.metadata()
    assert json.loads(metadata["classes"]) == ["bus", "car", "person", "truck"]
    assert detector_path.stat().st_mode == detector_path.with_name("log.txt").stat().st_mode
    assert metadata["format_version"] == "4"
    assert str(detector_path.parent) not in json.dumps(metadata)


def test_eval_rejects_invalid_model_files(detector_path, tmp_path, capsys):
    (tmp_path / "truncated").write_bytes(detector_path.read_bytes()[:-9])
    save_file({"x": torch.ones(1)}, tmp_path / "foreign")
    save_file({}, tmp_path / "newer", {"format": "clipgap model", "format_version": "5"})
    expected_messages = {
        tmp_path / "truncated": "is corrupt",
        tmp_path / "foreign": "not a clipgap model",
        tmp_path / "newer": "Upgrade clipgap",
        tmp_path: "not a clipgap model",
        detector_path.with_name("augmentations.safetensors"): "not a clipgap model",
    }
    for path, expected_message in expected_messages.items():
        message = get_error_message(capsys, ["eval", "--weights", path, "--output", tmp_path])
        assert str(path) in message and expected_message in message


def test_eval_fails_before_inference_when_domain_is_missing(
    detector_path, weather_directory, tmp_path, capsys
):
    (weather_directory / "daytime_foggy").rename(weather_directory / "moved")
    assert "daytime_foggy" in get_error_message(
        capsys, ["eval", "--weights", detector_path, "--output", tmp_path]
    )
    assert not (tmp_path / "predictions").exists()


def test_evaluate_skips_image_below_minimum_size(detector_path, weather_directory, tmp_path):
    Image.new("RGB", (3000, 20)).save(weather_directory / "night_sunny/JPEGImages/train_0000.jpg")
    results = evaluate(load_config(overrides=["OUTPUT_DIR", tmp_path], weights=detector_path))
    assert "train_0000.jpg: shorter side is under 16 px" in results.domains[1].skipped[0]
