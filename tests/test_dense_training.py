"""The one-stage detector through the trainer and the CLI."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from clipgap import Predictor, config_for_data, load_config, train
from clipgap.cli import main
from clipgap.detection.modeling import class_weights
from clipgap.detection.schedules import apply_schedule
from clipgap.errors import UserError
from tests.dense_data import TINY_DENSE, build_dense_config
from tests.detection_data import write_voc
from tests.helpers import (
    TINY_CLIP,
    assert_same_tensors,
    evaluate_on_training_set,
    get_error_message,
    interrupt_training,
)
from tests.test_detection_defaults import write_dataset


def test_train_fits_tiny_detector_to_training_set(fitted_path):
    assert evaluate_on_training_set(fitted_path) > 50


def test_threshold_sets_the_dense_key(fitted_path, dataset_root):
    image = next((dataset_root / "diverseWeather/daytime_clear").rglob("*.jpg"))
    scores = Predictor(fitted_path, threshold=0)(image).scores
    filtered = Predictor(fitted_path, threshold=0.2)(image).scores
    assert 0 < len(filtered) < len(scores) == 100
    np.testing.assert_allclose(filtered, scores[scores > 0.2])


@pytest.mark.parametrize(
    ("size", "overrides"),
    [
        ("nano", ""),
        ("nano", "MODEL.ENCODER.HOOKS [MixStyle]  MODEL.CLASSIFIER.TYPE linear"),
        ("small", "MODEL.BACKBONE.FREEZE_AT 2  DIVERSIFY.PROBABILITY 0.5"),
    ],
)
def test_resumed_run_matches_uninterrupted_run(size, overrides, tmp_path):
    expected = train(build_dense_config(tmp_path / "a", overrides, size))
    cfg = build_dense_config(tmp_path / "b", overrides, size)
    interrupt_training(cfg, after=3)
    assert_same_tensors(train(cfg, resume=True), expected)


def test_fine_tuning_learns_a_new_class_and_keeps_the_embeddings(
    fitted_path, tmp_path, monkeypatch
):
    # A random text encoder gives all prompts almost the same embedding, unlike a trained one.
    monkeypatch.setattr(class_weights, "embed_classes", lambda cfg: torch.eye(5, 32))
    dataset, labels = tmp_path / "data", [("tram", [8, 8, 40, 30])]
    scenes = {str(index): (Image.new("L", (96, 96), index), labels) for index in range(4)}
    for image, _ in scenes.values():
        image.paste(200, (8, 8, 40, 30))
    write_voc(dataset, scenes, images="images/train", labels="labels/train")
    overrides = [
        "OUTPUT_DIR",
        tmp_path / "run",
        "SOLVER.MAX_ITER",
        100,
        "SOLVER.IMS_PER_BATCH",
        4,
        "SOLVER.BASE_LR",
        0.01,
    ]
    path = train(config_for_data({"trams": dataset}, weights=fitted_path, overrides=overrides))
    assert Predictor(path).class_names == ["bus", "car", "person", "truck", "tram"]
    assert Predictor(path)(image).names[0] == "tram"
    before, after = (load_file(x)["head.classifier.embeddings"] for x in (fitted_path, path))
    torch.testing.assert_close(after[:4], before)


@pytest.mark.parametrize("size", ["nano", "Small", "base"])
def test_model_selects_config_and_schedule_follows_device(size, tmp_path, monkeypatch):
    data = {"a": write_dataset(tmp_path, [2] * 4)}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    cpu, cuda = (
        config_for_data(data, model=size, overrides=["MODEL.DEVICE", device])
        for device in ("cpu", "cuda")
    )
    shipped = load_config(f"detector_{size.lower()}")
    assert cpu.MODEL.TIMM.NAME == cuda.MODEL.TIMM.NAME == shipped.MODEL.TIMM.NAME
    if size != "base":  # Its config is for a GPU. The others are for 1,500 images.
        assert cpu.SAMPLING.CROP_SIZE == shipped.SAMPLING.CROP_SIZE
        assert cpu.SOLVER.IMS_PER_BATCH == shipped.SOLVER.IMS_PER_BATCH
        assert cpu.OPTIMIZER == shipped.OPTIMIZER
        assert apply_schedule(cpu) * 1500**0.5 == pytest.approx(shipped.SOLVER.MAX_ITER, rel=0.05)
    assert cuda.SAMPLING.CROP_SIZE > cpu.SAMPLING.CROP_SIZE
    assert cuda.SOLVER.IMS_PER_BATCH > cpu.SOLVER.IMS_PER_BATCH
    assert cuda.SOLVER.MAX_ITER >= cpu.SOLVER.MAX_ITER
    assert cuda.MODEL.BACKBONE.FREEZE_AT <= 1
    assert (cpu.MODEL.BACKBONE.FREEZE_AT > 12) == (size != "nano")


def test_dense_labels_raise_the_candidate_limit(tmp_path):
    cfg = config_for_data({"a": write_dataset(tmp_path, [2, 2, 240, 2])}, model="nano")
    assert (cfg.TEST.DETECTIONS_PER_IMAGE, cfg.MODEL.DENSE.PRE_NMS_TOPK_TEST) == (500, 3000)


def test_train_command_trains_and_reports_on_tiled_images(tmp_path):
    dataset = write_dataset(tmp_path / "data", [3] * 5, size=(900, 120))
    command = [
        "train",
        "--data",
        f"a={dataset}",
        "--model",
        "nano",
        "--output",
        str(tmp_path / "o"),
    ]
    main([*command, *TINY_CLIP, *TINY_DENSE.split(), "SOLVER.MAX_ITER", "3", "TILING.SCALE", "1"])
    results = json.loads((tmp_path / "o/results.json").read_text())
    assert "1000 candidates" in results["protocol"] and "tiles" in results["protocol"]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("--model huge", "one of nano, small, base"),
        ("--model nano --config-file robust_mini", "robust_mini sets the model"),
        ("--model nano MODEL.ROI_HEADS.NMS_THRESH_TEST 0.3", "keys are in MODEL.DENSE"),
        ("--config-file robust_mini MODEL.DENSE.NUM_CONVS 2", "unless MODEL.META_ARCHITECTURE"),
        ("--model nano MODEL.ENCODER.BATCH_NORM sync", "MODEL.ENCODER.BATCH_NORM"),
        ("--model small SAMPLING.CROP_SIZE []", "SAMPLING.CROP_SIZE"),
    ],
)
def test_train_command_names_invalid_model_options(args, expected, tmp_path, capsys):
    command = ["train", "--data", f"a={write_dataset(tmp_path, [2] * 4)}", *args.split()]
    assert expected in get_error_message(capsys, command)


def test_model_raises_for_a_task_without_sizes(shapes_directory):
    with pytest.raises(UserError, match="classification has only one default model"):
        config_for_data({"a": shapes_directory / "grey"}, model="nano")
