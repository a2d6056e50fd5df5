"""Which config keys invalidate which stages."""

import functools
import shutil
from pathlib import Path

import pytest

from clipgap import KeyRole, config_for_data, get_task, train
from clipgap.config.keys import flatten, is_key_in
from clipgap.config.loading import merge_values
from clipgap.config.schema import build_default_config, get_role_keys, validate_config
from clipgap.errors import UserError
from tests.classification_data import (
    build_few_shot_config,
    build_linear_config,
    build_styler_config,
)
from tests.helpers import build_tiny_config
from tests.segmentation_data import TINY_PROCA, build_proca_config

# Listed by hand, so that giving a key a role is a deliberate change in two places.
EXPECTED_ROLES = {
    KeyRole.RUNTIME: """OUTPUT_DIR MODEL.DEVICE RUN.PRECISION DATALOADER.NUM_WORKERS
        RUN.TIME_BUDGET RUN.CUDA_GRAPHS CUDNN_BENCHMARK CLASSIFIER.FEATURE_CACHE""",
    KeyRole.OUTPUT: """RUN.LOG_PERIOD SOLVER.CHECKPOINT_PERIOD EVAL.RESAMPLES EVAL.STRESS
        EVAL.COCO PROCA.CACHE_GB""",
    KeyRole.DATA_LOCATION: "DATASETS.TEST DATA.SETS DATA.NAMES DATA.VOID_ID DATA.LABEL_NAMES",
    KeyRole.TRAINING_DATA: """DATASETS.TRAIN DATA.VALIDATION DATA.HOLDOUT_BY_CONTENT PROCA.TARGET
        ADAPTATION.UNLABELED ADAPTATION.TEACHER ADAPTATION.TEACHER_OVERRIDES""",
    KeyRole.INFERENCE: """INPUT.MIN_SIZE_TEST INPUT.MAX_SIZE_TEST TEST.DETECTIONS_PER_IMAGE
        MODEL.RPN.PRE_NMS_TOPK_TEST MODEL.RPN.POST_NMS_TOPK_TEST MODEL.ROI_HEADS.SCORE_THRESH_TEST
        MODEL.ROI_HEADS.NMS_THRESH_TEST SEGMENTER.TEST_SIZE SEGMENTER.TEST_SCALES
        SEGMENTER.TEST_MIRROR CLASSIFIER.TEST_CLASSES MODEL.DENSE.PRE_NMS_TOPK_TEST
        MODEL.DENSE.SCORE_THRESH_TEST MODEL.DENSE.NMS_THRESH_TEST SEGMENTER.TILE_SIZE""",
    KeyRole.EVALUATION: "TEST.EVAL_PERIOD EVAL.AP_RULE EVAL.MIN_BOX_SIZE",
}
ROLE_OF_KEY = {key: role for role, keys in EXPECTED_ROLES.items() for key in keys.split()}
CLASSES = ("DATA.CLASSES", ["bar", "disc"])
LEAVE_ONE_OUT_KEYS = ("CLASSIFIER.LEAVE_ONE_OUT", "CLASSIFIER.HELD_OUT")
# Each run's config, and the keys of the stages that it does not have. Some other run has them.
RUNS = {
    "clip_the_gap": (lambda: build_tiny_config("unused", "MODEL.CLASSIFIER.STYLED", True), ()),
    "detector_with_validation": (
        lambda: build_tiny_config(
            "unused", "MODEL.ENCODER.HOOKS", [], "DATA.VALIDATION", "daytime_clear_test"
        ),
        ("SEMANTIC_AUG.", "PROMPTSTYLER."),
    ),
    "proca": (
        lambda: build_proca_config("unused", "PROCA.SOURCE.MAX_ITER", 0, "SOLVER.MAX_ITER", 9),
        (),
    ),
    "promptstyler": (lambda: build_styler_config("unused", *CLASSES), LEAVE_ONE_OUT_KEYS),
    "applenet_with_validation": (
        lambda: build_few_shot_config("unused", *CLASSES, "DATA.VALIDATION", "shapes/grey:base"),
        ("PROMPTSTYLER.", *LEAVE_ONE_OUT_KEYS),
    ),
    "leave_one_out": (
        lambda: build_linear_config("unused", *CLASSES, "CLASSIFIER.LEAVE_ONE_OUT", True),
        ("PROMPTSTYLER.",),
    ),
}
# Other values for the keys that are read while the stages are constructed.
ALTERNATIVES = {
    "MODEL.CLIP.NAME": "RN50",
    "MODEL.META_ARCHITECTURE": "ZeroShotClip",
    "MODEL.WEIGHTS": str(Path(__file__).with_name("format_1") / "classifier/model.safetensors"),
    "INPUT.RANDOM_FLIP": "vertical",
    "CLASSIFIER.HELD_OUT": ["dark"],
    "INPUT.MIN_SIZE_TRAIN": [64],
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": "range",
}


def change_value(key, value):
    if key == "DATA.CLASSES":
        return value[::-1]
    if key in ALTERNATIVES and ALTERNATIVES[key] != value:
        return ALTERNATIVES[key]
    match value:
        case bool():
            return not value
        case int() | float():
            return value + 1
        case str():
            return f"{value}_changed"
        case None:
            return 1
    return [*value, 1]


def set_value(cfg, key, value):
    changed = cfg.clone()
    merge_values(changed, {key: value}, "the test")
    return changed


def get_fingerprints(cfg):
    return {stage.name: stage.fingerprint for stage in get_task(cfg).build_stages(cfg)}


@pytest.fixture
def _cache_default_config(monkeypatch):
    """Building it takes most of the time of a fingerprint, and nothing here modifies it."""
    cached = functools.cache(build_default_config)
    monkeypatch.setattr("clipgap.engine.fingerprint.build_default_config", cached)


def is_rejected(cfg):
    """Return True if the task refuses a changed key of `cfg` as one that it does not read."""
    try:
        validate_config(cfg)
    except UserError as error:
        return "has no effect" in str(error)
    return False


@pytest.mark.parametrize("run_name", RUNS)
@pytest.mark.usefixtures("_cache_default_config")
def test_every_key_invalidates_the_model_or_has_a_role(run_name):
    build_config, unused_keys = RUNS[run_name]
    cfg = build_config()
    original, invalidating_count = get_fingerprints(cfg), 0
    for key, value in flatten(cfg):
        role = ROLE_OF_KEY.get(key)
        if role in (KeyRole.DATA_LOCATION, KeyRole.TRAINING_DATA):
            continue  # These need real data: see the tests below.
        if key == "RUN.TASK":  # It selects the stages.
            assert original[list(original)[-1]].get(key, "detection") == value
            continue
        changed_cfg = set_value(cfg, key, change_value(key, value))
        if is_rejected(changed_cfg) or is_key_in(key, unused_keys):
            continue
        changed = get_fingerprints(changed_cfg)
        if role is None or (
            cfg.DATA.VALIDATION and role in (KeyRole.INFERENCE, KeyRole.EVALUATION)
        ):
            # The last stage of each run writes the model file.
            assert [*changed.values()][-1] != [*original.values()][-1], (
                f"{key} does not invalidate the model"
            )
            invalidating_count += 1
        else:
            assert changed == original, f"{key} has the role {role}, but invalidates a stage"
    assert invalidating_count > 50


def test_declared_roles_are_the_expected_ones():
    configs = [build_config() for build_config, _ in RUNS.values()]
    declared = {
        key: role for cfg in configs for role in KeyRole for key in get_role_keys(cfg, role)
    }
    assert declared == ROLE_OF_KEY


@pytest.mark.parametrize(
    ("run_name", "key", "value", "expected_stale"),
    [
        ("clip_the_gap", "SOLVER.BASE_LR", 0.5, ["detector"]),
        ("clip_the_gap", "SEMANTIC_AUG.PROBABILITY", 0.1, ["detector"]),
        ("clip_the_gap", "SEMANTIC_AUG.BASE_LR", 0.5, ["augmentations", "detector"]),
        ("clip_the_gap", "PROMPTSTYLER.STEPS", 7, ["styles", "detector"]),
        ("clip_the_gap", "DATASETS.TRAIN", ["daytime_clear_test"], ["augmentations", "detector"]),
        ("clip_the_gap", "DATA.NAMES", [{"bus": "truck"}], ["detector"]),
        ("clip_the_gap", "DATA.VALIDATION", "daytime_clear_test", ["detector"]),
        ("clip_the_gap", "DATASETS.TEST", ["night_sunny_train"], []),
        ("proca", "PROCA.TARGET", ["dusk_test"], ["adapt", "pseudo_labels", "self_train"]),
        ("promptstyler", "ARCFACE.MARGIN", 0.1, ["classifier"]),
        ("promptstyler", "DATA.NAMES", [{"bar": "rod"}], ["styles", "classifier"]),
    ],
)
def test_change_invalidates_only_dependent_stages(run_name, key, value, expected_stale):
    cfg = RUNS[run_name][0]()
    original, changed = get_fingerprints(cfg), get_fingerprints(set_value(cfg, key, value))
    assert [name for name in changed if changed[name] != original[name]] == expected_stale


@pytest.fixture
def build_mask_config(camvid_directory, tmp_path):
    """Return a function that configures a run on masks whose ids are named `c0` to `c10`."""
    (camvid_directory / "day_train/classes.txt").write_text(
        "".join(f"c{index}\n" for index in range(11))
    )

    def build(name="day", path=camvid_directory / "day_train", **options):
        overrides = [*TINY_PROCA, "OUTPUT_DIR", tmp_path / "run"]
        return config_for_data({name: path}, void=11, overrides=overrides, **options)

    return build


def test_train_raises_when_rename_changes_a_segmenters_labels(build_mask_config):
    first, second = (build_mask_config(rename={"c10": name}) for name in ("c0", "c1"))
    assert first.DATA.CLASSES == second.DATA.CLASSES
    train(first)
    with pytest.raises(UserError, match="mask ids was"):
        train(second)


def test_label_names_enter_a_segmenters_fingerprint(build_mask_config, camvid_directory):
    cfg = build_mask_config()
    (camvid_directory / "day_train/classes.txt").unlink()
    swapped = [[0, "c1"], [1, "c0"], *cfg.DATA.LABEL_NAMES[2:]]
    assert get_fingerprints(set_value(cfg, "DATA.LABEL_NAMES", swapped)) != get_fingerprints(cfg)


def test_dataset_domain_enters_the_fingerprint_but_its_path_does_not(
    build_mask_config, camvid_directory, tmp_path
):
    expected = get_fingerprints(build_mask_config())
    copy = shutil.copytree(camvid_directory / "day_train", tmp_path / "copy")
    assert get_fingerprints(build_mask_config(path=copy)) == expected
    assert get_fingerprints(build_mask_config(name="noon")) != expected
