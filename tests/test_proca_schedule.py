"""The length of each ProCA stage, and the keys that a config leaves without effect."""

import pytest

from clipgap import config_for_data, load_config
from clipgap.config.keys import is_key_in
from clipgap.config.loading import merge_overrides
from clipgap.errors import UserError
from proca_seg.schedule import find_inactive_keys
from proca_seg.stages import build_proca_stages
from tests.segmentation_data import draw_regions, write_mask_dataset


def get_iteration_counts(cfg):
    return [stage.steps for stage in build_proca_stages(cfg)[::2]]


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("camvid_mini", "", [1800, 400, 400]),
        ("camvid_mini", "SOLVER.MAX_ITER 5000", [5000, 400, 400]),
        ("camvid_mini", "SOLVER.MAX_ITER 7", [7, 7, 7]),
        (
            "camvid_mini",
            "SOLVER.MAX_ITER 900 PROCA.SOURCE.MAX_ITER 9 PROCA.ADAPT.MAX_ITER 0",
            [9, 900, 400],
        ),
        ("gta5_to_cityscapes", "SOLVER.MAX_ITER 100000", [20000, 100000, 100000]),
        ("gta5_to_cityscapes", "SOLVER.MAX_ITER 100000 PROCA.TARGET []", [64000]),
        ("gta5_to_cityscapes", "PROCA.ADAPT.MAX_ITER 100000", [20000, 100000, 90000]),
    ],
)
def test_max_iter_takes_effect_in_shipped_configs(name, overrides, expected):
    assert get_iteration_counts(load_config(f"proca/{name}", overrides.split())) == expected


def test_max_iter_takes_effect_in_a_derived_config_and_in_its_dump(tmp_path):
    (tmp_path / "long.yaml").write_text("_BASE_: proca/camvid_mini\nSOLVER: {MAX_ITER: 5000}")
    (tmp_path / "dump.yaml").write_text(load_config(tmp_path / "long.yaml").dump())
    assert get_iteration_counts(load_config(tmp_path / "dump.yaml")) == [5000, 400, 400]


@pytest.mark.parametrize("key", ["SOLVER.MAX_ITER", "PROCA.SOURCE.MAX_ITER"])
def test_max_iter_lengthens_training_on_custom_data(tmp_path, key):
    write_mask_dataset(tmp_path, draw_regions([0, 1]))
    assert get_iteration_counts(config_for_data({"d": tmp_path}, overrides=[key, 400])) == [400]


@pytest.mark.parametrize(
    ("overrides", "inactive_key", "active_key"),
    [
        ("PROCA.TARGET []", "PROCA.ADAPT.ENABLED", "PROCA.SOURCE.FLIP"),
        ("PROCA.TARGET []", "PROCA.COLOUR.HUE", "SOLVER.BASE_LR"),
        ("PROCA.TARGET [] PROCA.SOURCE.COLOUR True", "PROCA.TARGET_SIZE", "PROCA.COLOUR.HUE"),
        ("PROCA.ADAPT.ENABLED False", "PROCA.ADAPT.CONTRAST.OUTPUT_SOURCE", "PROCA.ADAPT.ENABLED"),
        ("PROCA.SELF_TRAIN.ENABLED False", "PROCA.PSEUDO_LABELS.CAP", "PROCA.TARGET_SIZE"),
        ("PROCA.SOURCE.BASE_LR 0.1", "SOLVER.BASE_LR", "SOLVER.IMS_PER_BATCH"),
        ("SOLVER.MAX_ITER 5000", "PROCA.ADAPT.SOURCE_SHARE", "SOLVER.MAX_ITER"),
    ],
)
def test_find_inactive_keys_follows_the_stages(overrides, inactive_key, active_key):
    merge_overrides(cfg := load_config("proca/camvid_mini"), overrides.split())
    patterns = tuple(key for keys, _ in find_inactive_keys(cfg) for key in keys.split())
    assert is_key_in(inactive_key, patterns) and not is_key_in(active_key, patterns)


def test_key_of_a_stage_that_does_not_run_is_an_error(tmp_path):
    write_mask_dataset(tmp_path, draw_regions([0, 1]))
    with pytest.raises(UserError, match=r"PROCA.ADAPT.THRESHOLD has no effect .*--unlabelled"):
        config_for_data({"d": tmp_path}, overrides=["PROCA.ADAPT.THRESHOLD", 0.5])
