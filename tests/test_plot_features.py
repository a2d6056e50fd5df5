"""`clipgap plot-features`, and the features that it collects."""

import numpy as np
import pytest
import torch
from PIL import Image

from clipgap import load_config, load_model, train
from clipgap.analysis.augmentations import collect_augmented_features
from clipgap.analysis.features import _pool_features, collect_features
from clipgap.cli import main
from clipgap.data.structures import BoxSample
from clipgap.engine.task import get_task
from clipgap.evaluation.projection import project_features
from tests.classification_data import build_few_shot_config, build_linear_config
from tests.helpers import get_error_message


def load_test_data(weights):
    cfg = load_config(weights=weights, overrides=["RUN.PRECISION", "fp32"])
    return cfg, get_task(cfg).datasets.load_test_splits(cfg, None)


def test_style_statistics_are_those_of_the_first_stage(tmp_path):
    cfg, splits = load_test_data(weights := train(build_linear_config(tmp_path)))
    points, model = collect_features(cfg, splits, 4, style=True), load_model(weights)
    image = get_task(cfg).build_test_mapper(cfg)(splits[0].samples[0])["image"]
    with torch.no_grad():
        stem_output = model.backbone.stem(((image - model.pixel_mean) / model.pixel_std)[None])
        maps = model.backbone.res2(stem_output)[0].numpy()
    expected = np.r_[maps.mean(axis=(1, 2)), maps.std(axis=(1, 2))]
    np.testing.assert_allclose(points[0].vector, expected, atol=1e-5)
    assert [(x.domain, x.class_name) for x in points][:1] == [("light", "bar")] and len(points) == 4


def test_a_box_averages_the_cells_that_it_covers():
    boxes = np.array([[10.0, 0, 25, 10], [0, 10, 10, 20]])
    sample = BoxSample("", None, 30, 20, True, boxes, np.array([1, 0]), np.zeros(2, bool))
    vectors = _pool_features(torch.arange(6.0).view(1, 2, 3), sample, ["a", "b"], style=False)
    assert [(x.item(), name) for x, name in vectors] == [(pytest.approx(4 / 3), "b"), (3, "a")]


def test_a_segmenter_has_a_point_for_each_class_of_each_image(segmenter_path):
    cfg, splits = load_test_data(segmenter_path)
    points = collect_features(cfg, splits[:1], 1)
    assert [point.class_name for point in points] == cfg.DATA.CLASSES


def test_augmented_embeddings_are_labeled_by_prompt(detector_path):
    cfg, splits = load_test_data(detector_path)
    points = collect_augmented_features(cfg, splits, 2)
    domains = {
        kind: {x.domain for x in points if x.class_name == kind} for kind in ("real", "augmented")
    }
    assert domains["real"] == {split.domain for split in splits}
    assert domains["augmented"] == set(cfg.SEMANTIC_AUG.TARGET_PROMPTS)
    np.testing.assert_allclose([np.linalg.norm(x.vector) for x in points], 1, atol=1e-5)


@pytest.mark.parametrize("method", ["tsne", "pca"])
def test_projection_separates_clusters(method):
    features = np.random.default_rng(0).normal(size=(20, 8)) + 30 * (np.arange(20) % 2)[:, None]
    points = project_features(features, method)
    nearest = np.linalg.norm(points - points[:, None], axis=2).argsort()[:, 1]
    assert (nearest % 2 == np.arange(20) % 2).all()


def test_command_plots_prompt_contexts_and_keeps_other_files(tmp_path, capsys):
    weights, path = train(build_few_shot_config(tmp_path)), tmp_path / "plot.png"
    command = ["plot-features", "--weights", str(weights), "--output", str(path), "--method", "pca"]
    for options, size in (["--layer", "contexts"], (1760, 660)), (["--style"], (1760, 660)):
        main([*command, *options])
        assert Image.open(path).size == size
    assert "one of block1, block2, emb" in get_error_message(capsys, [*command, "--layer", "res9"])
    assert "needs a run with" in get_error_message(capsys, [*command, "--augmented"])
    Image.new("L", (1, 1)).save(path)
    assert "clipgap did not write it" in get_error_message(capsys, command)


def test_command_plots_the_boxes_of_a_detector(fitted_path, tmp_path, capsys):
    path = tmp_path / "plot.png"
    main(["plot-features", "--weights", str(fitted_path), "--output", str(path), "--limit", "1"])
    _, splits = load_test_data(fitted_path)
    count = sum(min(5, len(split.samples[0].boxes)) for split in splits)
    assert f"Plot of {count} points" in capsys.readouterr().out
