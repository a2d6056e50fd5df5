"""`train --data` disables horizontal flips if they would change a label."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from clipgap import config_for_data
from clipgap.classification.config import build_square_mapper
from clipgap.data.structures import Sample
from clipgap.engine.flipping import find_sided_classes
from tests.detection_data import write_yolo
from tests.segmentation_data import save_image

TASKS = ["detection", "segmentation", "classification"]
IMAGE_SIZE = (96, 48)


def draw_glyph(rng, character, x_range):
    """Return a noisy image with `character` at a random position, its box and its mask."""
    mask, font = Image.new("L", IMAGE_SIZE), ImageFont.load_default(rng.integers(24, 32))
    origin = rng.integers(*x_range), rng.integers(0, 12)
    ImageDraw.Draw(mask).text(origin, character, 255, font, stroke_width=1)
    image = Image.fromarray(rng.integers(50, 90, (*IMAGE_SIZE[::-1], 3), np.uint8))
    image.paste(tuple(rng.integers(170, 256, 3).tolist()), mask=mask)
    return image, list(mask.getbbox()), np.array(mask) > 127


def write_dataset(root, task, characters, is_sided=False, copy_count=1):
    """Write one class per character, named by its index. `is_sided` gives each class one half."""
    rng, scenes = np.random.default_rng(0), {}
    for label, character in enumerate(characters):
        x_range = (8 + 54 * label, 18 + 54 * label) if is_sided else (2, 72)
        for index in range(12):
            image, box, mask = draw_glyph(rng, character, x_range)
            for name in (f"{label}-{index}-{copy}" for copy in range(copy_count)):
                scenes[name] = image, [(f"c{label}", box)]
                if task == "classification":
                    save_image(image, root / f"c{label}/{name}.png")
                elif task == "segmentation":
                    save_image(image, root / f"images/{name}.png")
                    save_image(mask * np.uint8(label + 1), root / f"masks/{name}.png")
    if task == "detection":
        write_yolo(root, scenes)
    return {"d": root}


def get_training_flips(cfg):
    return {
        "detection": {cfg.INPUT.RANDOM_FLIP == "horizontal"},
        "segmentation": {cfg.PROCA[stage].FLIP for stage in ("SOURCE", "ADAPT", "SELF_TRAIN")},
        "classification": {cfg.CLASSIFIER.FLIP},
    }[cfg.RUN.TASK]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("characters", "is_sided", "expected_flip"),
    [("xbd", False, False), ("oo", True, False), ("xoT", False, True)],
    ids=["mirrored_shapes", "mirrored_positions", "symmetric_shapes"],
)
def test_flips_follow_the_labels(tmp_path, capsys, task, characters, is_sided, expected_flip):
    cfg = config_for_data(write_dataset(tmp_path, task, characters, is_sided))
    assert get_training_flips(cfg) == {expected_flip}
    expected_message = "flips are enabled" if expected_flip else "classes mirror each other"
    assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("characters", "options"), [("xo", {"is_sided": True}), ("oo", {"copy_count": 3})]
)
def test_flips_stay_enabled_for_a_position_bias_or_repeated_frames(tmp_path, characters, options):
    cfg = config_for_data(write_dataset(tmp_path, "detection", characters, **options))
    assert get_training_flips(cfg) == {True}


def test_class_name_disables_flips_unless_overridden(tmp_path):
    data, rename = write_dataset(tmp_path, "detection", "xo"), {"c0": "keep left"}
    assert config_for_data(data, rename=rename).INPUT.RANDOM_FLIP == "none"
    for value in ("horizontal", "vertical"):
        cfg = config_for_data(data, rename=rename, overrides=["INPUT.RANDOM_FLIP", value])
        assert value == cfg.INPUT.RANDOM_FLIP


@pytest.mark.parametrize(
    ("characters", "overrides", "expected_flip"),
    [("bd", [], False), ("xo", [], True), ("xo", ["PROCA.SOURCE.FLIP", False], False)],
)
def test_test_time_mirroring_follows_training(tmp_path, characters, overrides, expected_flip):
    data = write_dataset(tmp_path, "segmentation", characters)
    cfg = config_for_data(data, config_file="proca/camvid_mini", overrides=overrides)
    assert get_training_flips(cfg) == {cfg.SEGMENTER.TEST_MIRROR} == {expected_flip}


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["car", "Turn_LEFT", "rightLung"], ["Turn_LEFT", "rightLung"]),
        (["turnleft", "stop", "turnright"], ["turnleft", "turnright"]),
        (["copyright", "upright piano", "cleft", "Bright"], []),
    ],
)
def test_find_sided_classes_matches_words_and_pairs(classes, expected):
    assert find_sided_classes(classes) == expected


@pytest.mark.parametrize("flip", [False, True])
def test_classifier_views_follow_the_flip_key(tmp_path, flip):
    data = write_dataset(tmp_path, "classification", "oo", is_sided=True)
    mapper = build_square_mapper(config_for_data(data, overrides=["CLASSIFIER.FLIP", flip]), True)
    np.random.seed(0)
    views = [mapper(Sample("", tmp_path / "c0/0-0-0.png", 0, 0, True))["image"] for _ in range(12)]
    assert any(view[..., 112:].max() > 150 for view in views) == flip
