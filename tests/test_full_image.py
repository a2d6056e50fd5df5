"""A classifier from `train --data` sees the full image, and any other its center."""

import numpy as np
import pytest
from PIL import Image

from clipgap import Predictor, config_for_data, load_config, train
from clipgap.classification.config import build_square_mapper
from clipgap.classification.data.transforms import TRAINING_VIEWS
from clipgap.data.structures import Sample
from tests.classification_data import VIT, build_tiny_overrides, evaluate_model
from tests.helpers import drop_unused_overrides
from tests.segmentation_data import save_image
from tests.test_export import assert_export_matches_predictor


def write_edge_dataset(root, size):
    """Write gray images whose class is the color of the first or the last quarter."""
    for index in range(12):
        color, pixels = ("red", "blue")[index % 2], np.full((*size[::-1], 3), 99 + index, np.uint8)
        quarter = np.array_split(pixels, 4, axis=int(size[0] > size[1]))[-(index // 2 % 2)]
        quarter[:] = Image.new("RGB", (1, 1), color).getpixel((0, 0))
        save_image(pixels, root / f"{'train' if index < 8 else 'val'}/{color}/{index}.png")
    return {"d": root}


@pytest.mark.parametrize("size", [(256, 64), (40, 300)])
def test_test_view_is_the_stretched_image(tmp_path, size):
    cfg = config_for_data(write_edge_dataset(tmp_path, size))
    path = tmp_path / "val/red/8.png"
    actual = build_square_mapper(cfg, False)(Sample("", path, *size, True))["image"]
    expected = np.array(Image.open(path).resize((224, 224), Image.Resampling.BICUBIC), int)
    assert np.abs(actual.permute(1, 2, 0).numpy() - expected).max() <= 1


@pytest.mark.parametrize("view", TRAINING_VIEWS)
def test_training_views_span_the_long_side(tmp_path, view):
    save_image(np.arange(256, dtype=np.uint8)[None].repeat(16, 0), tmp_path / "ramp.png")
    overrides = ["CLASSIFIER.FULL_IMAGE", True, "CLASSIFIER.AUGMENTATION", view]
    mapper = build_square_mapper(load_config("mixstyle/pacs_mini", overrides), True)
    np.random.seed(0)
    views = [mapper(Sample("", tmp_path / "ramp.png", 256, 16, True))["image"] for _ in range(20)]
    assert np.mean([np.ptp(view.numpy()) for view in views]) > 150


@pytest.mark.slow
def test_classifier_learns_from_the_edges_in_eval_predictor_and_export(tmp_path):
    data = write_edge_dataset(tmp_path / "data", (256, 64))
    overrides = build_tiny_overrides(
        *("OUTPUT_DIR", tmp_path / "run", "SOLVER.MAX_ITER", 40, "SOLVER.BASE_LR", 0.002),
        *("CLASSIFIER.EPOCHS", 0, "OPTIMIZER.NAME", "adamw"),
        *("OPTIMIZER.PRETRAINED_LR_FACTOR", 1, "SOLVER.CHECKPOINT_PERIOD", 99),
        *("MODEL.BACKBONE.FREEZE_AT", 0),
    )
    name = "mixstyle/pacs_mini_plain"
    overrides = drop_unused_overrides(name, overrides)
    model = train(config_for_data(data, config_file=name, overrides=overrides))
    assert evaluate_model(model).domains[0].score.value == 100
    for path in (tmp_path / "data/val").glob("*/*"):
        assert Predictor(model)(path).name == path.parent.name
    assert_export_matches_predictor(model, tmp_path)


@pytest.mark.slow
def test_feature_cache_separates_full_and_cropped_views(tmp_path):
    data = write_edge_dataset(tmp_path / "data", (256, 64))
    for is_full in (False, True):
        overrides = build_tiny_overrides(
            *(*VIT, "OUTPUT_DIR", tmp_path / str(is_full), "SOLVER.MAX_ITER", 1),
            *("CLASSIFIER.FEATURE_CACHE", tmp_path / "cache", "CLASSIFIER.FULL_IMAGE", is_full),
        )
        overrides = drop_unused_overrides("applenet/class_folders", overrides)
        train(config_for_data(data, overrides=overrides))
    # Each setting has one entry for the training views and one for the validation images.
    assert len(list((tmp_path / "cache").iterdir())) == 4
