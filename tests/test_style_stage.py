"""PromptStyler's stages, in a classifier and in a detector."""

import json

import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from clipgap import load_model, train
from clipgap.cli import main
from clipgap.engine.trainer import Trainer
from tests.classification_data import (
    build_styler_config,
    build_tiny_overrides,
)
from tests.helpers import (
    assert_same_tensors,
    build_tiny_config,
    interrupt_training,
)


def test_promptstyler_trains_and_predicts_from_class_names_only(dataset_root, tmp_path):
    overrides = build_tiny_overrides("DATA.CLASSES", ["_a $b$", "<i>", "red ring"])
    main(["train", "--config-file", "promptstyler/base", "--output", str(tmp_path), *overrides])
    model, directory = tmp_path / "model.safetensors", dataset_root / "shapes/grey/bar"
    main(["predict", "--weights", str(model), str(directory), "--output", str(tmp_path / "out")])
    predictions = json.loads((tmp_path / "out/predictions.json").read_text())["images"]
    assert len(predictions) == 4 and (tmp_path / "out" / predictions[0]["picture"]).is_file()
    assert predictions[0]["class"] == max(
        predictions[0]["likeliest"], key=predictions[0]["likeliest"].get
    )
    assert predictions[0]["likeliest"].keys() == {"_a $b$", "<i>", "red ring"}
    assert (tmp_path / "styles/tsne.png").is_file()
    assert not any(key.startswith("text.") for key in load_file(model))


def test_styles_are_independent_of_learning_rate_when_loss_weights_are_zero(tmp_path):
    zero_loss_weights = "PROMPTSTYLER.DIVERSITY_WEIGHT", 0, "PROMPTSTYLER.CONTENT_WEIGHT", 0
    first, second = (
        train(
            build_styler_config(
                tmp_path / str(learning_rate),
                *zero_loss_weights,
                "PROMPTSTYLER.BASE_LR",
                learning_rate,
            ),
            until="styles",
        )
        for learning_rate in (0.1, 5)
    )
    assert_same_tensors(first, second)


def test_checkpoint_of_unfused_optimizer_resumes_fused(tmp_path, monkeypatch):
    cfg = build_styler_config(tmp_path)
    interrupt_training(cfg, after=5)
    checkpoint = torch.load(path := tmp_path / "styles/checkpoint.pth")
    checkpoint["trainer"]["optimizer"]["param_groups"][0]["fused"] = None
    torch.save(checkpoint, path)
    settings = []

    def record_setting(trainer, start, stop):
        settings.append((start > 0, trainer.training.optimizer.param_groups[0]["fused"]))

    monkeypatch.setattr(Trainer, "train", record_setting)
    train(cfg, resume=True, until="styles")
    assert settings == [(True, True)]


def test_styled_detector_uses_mean_style_features_as_class_embeddings(tmp_path):
    overrides = "MODEL.CLASSIFIER.STYLED True  PROMPTSTYLER.STYLES 2  PROMPTSTYLER.STEPS 2"
    model = load_model(
        train(build_tiny_config(tmp_path, *overrides.split(), "MODEL.ENCODER.HOOKS", "[]"))
    )
    expected = F.normalize(load_file(tmp_path / "styles.safetensors")["features"].mean(0), dim=1)
    torch.testing.assert_close(model.roi_heads.box_predictor.cls_score.embeddings, expected)
