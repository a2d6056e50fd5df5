"""Validation during training: monitoring, weight selection and the suggested threshold."""

import numpy as np
import pytest
from safetensors.torch import load_file

from clipgap import Predictor, config_for_data, evaluate, load_config, train
from clipgap.detection.evaluator import DetectionEvaluator
from clipgap.engine.task import load_split
from clipgap.errors import UserError
from tests.helpers import TINY_DEMO, assert_same_tensors, build_tiny_config, drop_unused_overrides
from tests.photos import generate_photo, generate_photos, write_photos

OVERRIDES = [*TINY_DEMO, "MODEL.ENCODER.HOOKS", []]


def build_config(data, output_directory, *overrides):
    overrides = [
        *drop_unused_overrides("demo", OVERRIDES),
        "OUTPUT_DIR",
        output_directory,
        *overrides,
    ]
    return config_for_data(data, config_file="demo", overrides=overrides)


def test_eval_period_logs_scores_and_does_not_change_weights(tmp_path):
    data = {"day": write_photos(tmp_path / "day", generate_photos(range(8)))}
    for period in (0, 2):
        train(build_config(data, tmp_path / str(period), "TEST.EVAL_PERIOD", period))
    assert_same_tensors(*(tmp_path / f"{period}/model.safetensors" for period in (0, 2)))
    log = (tmp_path / "2/log.txt").read_text()
    assert [n for n in range(1, 7) if f"After {n} steps, day has mAP" in log] == [2, 4, 6]


def test_eval_period_without_a_dataset_is_rejected(tmp_path):
    with pytest.raises(UserError, match="EVAL_PERIOD needs a dataset"):
        train(build_tiny_config(tmp_path, "TEST.EVAL_PERIOD", 2, "DATASETS.TEST", []))


def test_train_keeps_best_weights_and_their_threshold(tmp_path, monkeypatch):
    write_photos(tmp_path / "day", generate_photos(range(120)))
    for split, seeds in ("train", range(200, 204)), ("val", range(210, 220)), ("test", [230]):
        write_photos(tmp_path / "night", generate_photos(seeds), split)
    snapshots, scored_paths = [], set()

    def run_inference(self, cfg, model, split):
        """Find every box in the second of three validations, and only cars in the others."""
        if split.name == "day:dev":
            snapshots.append({key: value.clone() for key, value in model.state_dict().items()})
        for sample in split.samples:
            scored_paths.add(sample.path)
            count = 2 if len(snapshots) == 2 else 1
            yield (
                {
                    "boxes": np.r_[sample.boxes[:count], [[0.0, 50, 9, 60]]],
                    "scores": np.r_[[0.805 if count == 2 else 0.3] * count, 0.595],
                    "classes": np.r_[sample.classes[:count], 0],
                },
                [],
            )

    monkeypatch.setattr(DetectionEvaluator, "run_inference", run_inference)
    data = {name: tmp_path / name for name in ("day", "night")}
    assert build_config(data, tmp_path / "run", "SOLVER.MAX_ITER", 99).TEST.EVAL_PERIOD == 20
    cfg = build_config(data, tmp_path / "run", "TEST.EVAL_PERIOD", 2)
    weights = train(cfg)

    assert list(cfg.DATASETS.TEST) == ["day", "night:test"]
    other_splits = [load_split(cfg, name) for name in (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST)]
    other_paths = {sample.path for split in other_splits for sample in split.samples}
    assert not scored_paths & other_paths and len(scored_paths | other_paths) == 135
    saved = load_file(weights)
    is_saved = [all(saved[key].equal(x) for key, x in state.items()) for state in snapshots]
    assert is_saved == [False, True, False]

    # Every threshold from 0.6 to 0.8 separates the correct detections from the wrong ones.
    results = evaluate(load_config(overrides=["OUTPUT_DIR", tmp_path / "out"], weights=weights))
    assert results.to_json()["threshold"]["suggested"] == 0.7
    prediction = Predictor(weights)(generate_photo(0))
    prediction.boxes, prediction.classes = np.array([[5.0, 20, 40, 50], [50, 20, 90, 50]]), [0, 1]
    prediction.scores = np.array([0.75, 0.65])
    assert prediction.draw() == prediction.draw(0.7) != prediction.draw(0.6)
