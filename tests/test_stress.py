"""Evaluation under simulated weather (EVAL.STRESS)."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from clipgap import evaluate, load_config, train
from clipgap.cli import main
from clipgap.data.transforms.weather import STRESS_WEATHERS, simulate_weather
from clipgap.engine.inference import SplitPredictions
from tests.classification_data import build_few_shot_config
from tests.helpers import get_error_message, load_boxes


@pytest.mark.parametrize("weather", STRESS_WEATHERS)
@pytest.mark.parametrize("shape", [(1, 1), (90, 16), (120, 213)])
def test_simulate_weather_is_deterministic_and_preserves_shape(weather, shape):
    pixels = np.full((*shape, 3), 128, np.uint8)
    actual = simulate_weather(pixels, weather, "a")
    assert (actual.shape, actual.dtype) == (pixels.shape, np.uint8)
    assert (actual != pixels).any() and (actual == simulate_weather(pixels, weather, "a")).all()
    assert shape == (1, 1) or (actual != simulate_weather(pixels, weather, "b")).any()


def load_saved_predictions(output_directory):
    return {
        path.name: SplitPredictions.load(path)
        for path in (output_directory / "predictions").iterdir()
    }


def test_eval_stress_reports_simulated_rows_separately(detector_path, tmp_path, capsys):
    command = ["eval", "--weights", str(detector_path), "--output", str(tmp_path)]
    main(command)
    baseline = json.loads((tmp_path / "results.json").read_text())
    capsys.readouterr()
    main([*command, "--stress"])
    stressed, stdout = json.loads((tmp_path / "results.json").read_text()), capsys.readouterr().out
    assert (baseline["simulated"], baseline["stress_mean"]) == ({}, None)
    assert all(stressed[key] == baseline[key] for key in ("domains", "unseen_mean"))
    assert list(stressed["simulated"]) == [
        f"daytime_clear + {weather}" for weather in STRESS_WEATHERS
    ]
    scores = [row["score"] for row in stressed["simulated"].values()]
    assert stressed["stress_mean"] == pytest.approx(np.mean(scores))
    assert "stress mean (synthetic)" in stdout and "fog (simulated)" in stdout


def test_stress_predictions_match_predictions_on_preprocessed_images(
    detector_path, weather_directory, tmp_path
):
    def predict_scores(output_directory, stress):
        overrides = [
            "OUTPUT_DIR",
            output_directory,
            "DATASETS.TEST",
            "daytime_clear_test",
            "EVAL.STRESS",
            stress,
        ]
        overrides += ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0]
        evaluate(load_config(overrides=overrides, weights=detector_path))
        return [
            predictions.columns["scores"].tolist()
            for predictions in load_saved_predictions(output_directory).values()
        ]

    stress_scores = predict_scores(tmp_path / "stress", True)
    for sample in load_boxes("daytime_clear_test", ["car"]).samples:
        Image.fromarray(replace(sample, weather="snow").read()).save(sample.path, "PNG")
    (snow_scores,) = predict_scores(tmp_path / "files", False)
    assert len(stress_scores) == 1 + len(STRESS_WEATHERS) and stress_scores.count(snow_scores) == 1


def test_eval_stress_fails_without_source_domain_test_set(detector_path, tmp_path, capsys):
    command = ["eval", "--weights", detector_path, "--output", tmp_path, "--stress"]
    message = get_error_message(capsys, [*command, "DATASETS.TEST", "night_sunny_train"])
    assert "source domain (daytime_clear)" in message


def test_evaluate_applies_each_weather_to_segmenter_inputs(segmenter_path, tmp_path):
    overrides = ["OUTPUT_DIR", tmp_path, "EVAL.STRESS", True]
    results = evaluate(load_config(overrides=overrides, weights=segmenter_path))
    assert len(results.simulated) == len(STRESS_WEATHERS)
    assert len({row.score.value for row in results.simulated}) > 1


def test_feature_cache_is_not_shared_between_weathers(tmp_path):
    weights = train(build_few_shot_config(tmp_path))
    overrides = ["OUTPUT_DIR", tmp_path, "EVAL.STRESS", True, "DATASETS.TEST", "shapes/grey:base"]
    evaluate(load_config(overrides=overrides, weights=weights))
    distinct_scores = {
        tuple(predictions.columns["scores"])
        for predictions in load_saved_predictions(tmp_path).values()
    }
    assert len(distinct_scores) == 1 + len(STRESS_WEATHERS)
