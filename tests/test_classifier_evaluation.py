"""Scoring classifiers, predicting new classes, and the feature cache."""

import json
import shutil

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from safetensors.torch import load_file
from sklearn.metrics import accuracy_score, recall_score

from clipgap import evaluate, load_model, train
from clipgap.api.workflows import build_test_config
from clipgap.backbones.image_encoders import ClipViT
from clipgap.classification.config import build_square_mapper
from clipgap.classification.data.datasets import load_selection
from clipgap.classification.data.provider import select_domains
from clipgap.cli import main
from clipgap.engine.inference import SplitPredictions
from clipgap.evaluation.accuracy import score_accuracy
from clipgap.evaluation.scores import compute_interval
from tests.classification_data import (
    CLASSES,
    build_classifier_config,
    build_few_shot_config,
    build_linear_config,
    evaluate_model,
)
from tests.helpers import (
    assert_same_tensors,
    get_error_message,
)


@pytest.fixture(scope="module")
def few_shot_model(_set_dataset_root, tmp_path_factory):
    return train(build_few_shot_config(tmp_path_factory.mktemp("few_shot")))


@pytest.fixture
def encoder_batch_sizes(monkeypatch):
    """The batch size of each `ClipViT.forward` call."""
    sizes, forward = [], ClipViT.forward

    def record_batch_size(encoder, images):
        sizes.append(len(images))
        return forward(encoder, images)

    monkeypatch.setattr(ClipViT, "forward", record_batch_size)
    return sizes


def test_score_accuracy_averages_over_images_and_matches_sklearn():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 500, p=[0.8, 0.15, 0.05])
    predicted = np.where(rng.random(500) < 0.7, 0, labels)
    score = score_accuracy(labels, predicted, "abcd", 1000, "set")
    assert score.value == pytest.approx(100 * accuracy_score(labels, predicted))
    recalls = [*100 * recall_score(labels, predicted, average=None), np.nan]
    assert list(score.per_class.values()) == pytest.approx(recalls, nan_ok=True)
    margin = 1.96 * np.sqrt(score.value * (100 - score.value) / 500)
    assert compute_interval(score) == pytest.approx(
        (score.value - margin, score.value + margin), abs=0.5
    )


def test_evaluate_scores_base_and_new_classes_separately_and_excludes_shots(
    few_shot_model, tmp_path
):
    results = evaluate_model(few_shot_model, "OUTPUT_DIR", tmp_path)
    assert [
        (domain.name, domain.images, list(domain.score.per_class)) for domain in results.domains
    ] == [
        ("base", 4, ["bar", "disc"]),
        ("new", 8, ["red ring", "square"]),
        ("dark", 16, ["bar", "disc", "red ring", "square"]),
    ]
    base, new, _ = (domain.score.value for domain in results.domains)
    summary = json.loads((tmp_path / "results.json").read_text())["summaries"]["harmonic mean"]
    assert summary["score"] == pytest.approx(2 * base * new / (base + new))


def test_evaluate_excludes_shots_after_seed_and_dataset_path_change(
    few_shot_model, shapes_directory, tmp_path
):
    cfg = build_few_shot_config(tmp_path)
    shots = load_selection(
        cfg, select_domains(cfg, "shapes/grey:base")[0], CLASSES[:2], shots=2
    ).samples
    moved_directory = shutil.copytree(shapes_directory / "grey", tmp_path / "moved")
    test_cfg = build_test_config(few_shot_model, cfg)
    test_cfg.SEED, test_cfg.OUTPUT_DIR = 5, str(tmp_path / "out")
    test_cfg.DATASETS.TEST = (f"{moved_directory}:base",)
    evaluate(test_cfg)
    (predictions_path,) = (tmp_path / "out/predictions").iterdir()
    test_image_ids = {
        name.partition("/")[2] for name in SplitPredictions.load(predictions_path).image_ids
    }
    assert len(test_image_ids) == 4 and not test_image_ids & {
        sample.image_id.partition("/")[2] for sample in shots
    }


def test_predict_accepts_new_classes_for_prompt_learner_but_not_linear_head(
    few_shot_model, dataset_root, tmp_path, capsys
):
    args = [str(dataset_root / "shapes/grey/bar/0.png"), "DATA.CLASSES", "[lake,oil_well,runway]"]
    main(["predict", "--weights", str(few_shot_model), "--output", str(tmp_path), *args])
    (prediction,) = json.loads((tmp_path / "predictions.json").read_text())["images"]
    assert prediction["likeliest"].keys() == {"lake", "oil_well", "runway"}
    command = ["predict", "--output", tmp_path, "--weights"]
    assert "has the classes" in get_error_message(
        capsys, [*command, train(build_linear_config(tmp_path)), *args]
    )
    long_name_args = [*args[:2], f"[lake,{'very ' * 80}long]"]
    assert "CLIP's limit is 75" in get_error_message(
        capsys, [*command, few_shot_model, *long_name_args]
    )


def test_zero_shot_embeds_the_classes_again_only_if_they_change(tmp_path):
    model = build_model(
        build_classifier_config("promptstyler/pacs_zero_shot.yaml", tmp_path)
    ).eval()
    embeddings = []
    for names in (["cat", "dog"], ["cat", "dog"], ["dog", "cat"]):
        model.set_classes(names)
        embeddings.append(model.compute_class_embeddings(torch.empty(0)))
    assert embeddings[1] is embeddings[0]
    torch.testing.assert_close(embeddings[2], embeddings[0].flip(1))


def test_evaluate_scores_match_per_image_inference(few_shot_model, tmp_path):
    evaluate_model(few_shot_model, "OUTPUT_DIR", tmp_path, "DATASETS.TEST", "[shapes/dark]")
    (predictions_path,) = (tmp_path / "predictions").iterdir()
    cfg = build_few_shot_config(tmp_path)
    model, mapper = (
        load_model(few_shot_model, ["DATA.CLASSES", CLASSES]),
        build_square_mapper(cfg, False),
    )
    samples = load_selection(cfg, select_domains(cfg, "shapes/dark")[0], CLASSES).samples
    expected = torch.stack(
        [model([mapper(sample)])[0]["probabilities"].cpu() for sample in samples]
    )
    torch.testing.assert_close(
        load_file(predictions_path)["scores"], expected.max(1).values, atol=1e-3, rtol=0
    )


def test_feature_cache_encodes_only_missing_stale_or_corrupt_entries(
    shapes_directory, tmp_path, encoder_batch_sizes
):
    cache_overrides = "CLASSIFIER.FEATURE_CACHE", tmp_path / "features"

    def count_encoded_images(name, *overrides):
        encoder_batch_sizes.clear()
        evaluate_model(
            train(build_few_shot_config(tmp_path / name, *cache_overrides, *overrides)),
            *cache_overrides,
        )
        return sum(encoder_batch_sizes)

    assert count_encoded_images("first") == 4 * 2 + 28
    assert count_encoded_images("other_learning_rate", "SOLVER.BASE_LR", 0.01) == 0
    shutil.copy(shapes_directory / "light/bar/0.png", shapes_directory / "dark/bar/0.png")
    assert count_encoded_images("modified_image") == 1
    assert count_encoded_images("more_views", "CLASSIFIER.VIEWS", 3) == 4
    for path in (tmp_path / "features").rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-9])
    assert count_encoded_images("corrupt_cache") == 4 * 2 + 28
    assert count_encoded_images("other_weights", "SEED", 1) == 4 * 2 + 28
    assert_same_tensors(
        *(tmp_path / name / "model.safetensors" for name in ("first", "corrupt_cache"))
    )
