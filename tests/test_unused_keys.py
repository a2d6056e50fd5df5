"""A key or an option that the user sets takes effect, or is an error."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from detectron2.config import CfgNode
from safetensors.torch import load_file

from clipgap import Predictor, evaluate, load_config, load_model, train
from clipgap.api import workflows
from clipgap.config.keys import flatten, is_key_in
from clipgap.config.loading import SHIPPED_CONFIG_DIRECTORY
from clipgap.config.schema import _get_active_sections, find_unused_keys, get_key_sections
from clipgap.errors import UserError
from tests.classification_data import (
    build_few_shot_config,
    build_linear_config,
    build_styler_config,
)
from tests.dense_data import build_dense_config
from tests.helpers import build_tiny_config, get_error_message
from tests.segmentation_data import build_proca_config
from tests.test_robust_training import build_robust_config


@pytest.mark.parametrize(
    ("name", "overrides", "expected_setting"),
    [
        ("sdgod_mini", "MODEL.VIT.DETAIL 16", "ViT"),
        ("sdgod_mini", "MODEL.PYRAMID.CHANNELS 64", "FeaturePyramid"),
        ("sdgod_mini", "MODEL.ROI_BOX_HEAD.FC_DIM 64", "LightROIHeads"),
        ("sdgod_mini", "MODEL.TIMM.NAME resnet50", "SOURCE is timm"),
        ("sdgod_mini", "MIXSTYLE.PROBABILITY 0.5", "HOOKS has MixStyle"),  # It is the default.
        ("sdgod_mini", "PROMPTSTYLER.STYLES 4", "STYLED"),
        ("robust_mini", "SEMANTIC_AUG.MAX_ITER 5", "SemanticAugmentation"),
        ("robust_mini", "SOLVER.STEPS [100]", "WarmupMultiStepLR"),
        ("robust_mini", "SOLVER.NESTEROV True", "sgd"),
        ("robust_mini", "DIVERSIFY.STRENGTH 0.5", "DIVERSIFY.PROBABILITY"),
        ("robust_mini", "MODEL.CLIP.NAME RN101 MODEL.CLASSIFIER.TYPE linear", "text encoder"),
        ("applenet/ucmerced_coop", "APPLENET.BLOCKS 1", "CoOp"),
        ("applenet/ucmerced", "SOLVER.WARMUP_ITERS 5", "WARMUP_EPOCHS"),
        ("applenet/ucmerced_zero_shot", "SOLVER.BASE_LR 0.1", "ZeroShotClip"),
        ("mixstyle/pacs", "CONTEXT.LENGTH 8", "LinearClassifier"),
        ("proca/camvid_mini", "MODEL.CLIP.NAME RN101", "timm"),
    ],
)
def test_load_config_raises_for_unused_override(name, overrides, expected_setting):
    key = overrides.split()[0]
    with pytest.raises(UserError, match=f"{key} has no effect .*{expected_setting}.*the overrides"):
        load_config(name, overrides.split())


def test_inherited_key_can_be_reset_where_validation_requires_it(tmp_path):
    path = tmp_path / "lora.yaml"
    path.write_text("_BASE_: robust_mini\nMODEL: {VIT: {LORA_RANK: 4}}\n")
    cfg = load_config(path, ["MODEL.TIMM.NAME", "resnet18", "MODEL.VIT.LORA_RANK", 0])
    assert cfg.MODEL.VIT.LORA_RANK == 0


def test_user_file_is_checked_only_where_it_differs_from_its_base(tmp_path):
    path = tmp_path / "custom.yaml"
    path.write_text("_BASE_: sdgod_mini\nMIXSTYLE: {PROBABILITY: 0.5, ALPHA: 0.3}\n")
    with pytest.raises(UserError, match=rf"^MIXSTYLE\.ALPHA .*{re.escape(str(path))}\.$"):
        load_config(path)
    assert load_config(path, ["MODEL.ENCODER.HOOKS", ["MixStyle"]]).MIXSTYLE.ALPHA == 0.3


def test_inherited_keys_may_be_unused(tmp_path):
    base, variant, dump = (tmp_path / f"{name}.yaml" for name in ("base", "variant", "dump"))
    base.write_text("_BASE_: sdgod_mini\nSEMANTIC_AUG: {MAX_ITER: 7}\n")
    variant.write_text("_BASE_: base.yaml\nMODEL: {ENCODER: {HOOKS: []}}\n")
    dump.write_text(load_config(variant).dump())
    for cfg in (load_config(dump), load_config(base, ["MODEL.ENCODER.HOOKS", []])):
        assert cfg.SEMANTIC_AUG.MAX_ITER == 7
    copy = shutil.copy(SHIPPED_CONFIG_DIRECTORY / "robust_mini.yaml", tmp_path)
    assert load_config(copy).SEMANTIC_AUG.MAX_ITER == 100


def test_trained_model_rejects_training_keys_unless_they_match(detector_path, tmp_path, capsys):
    command = ["eval", "--weights", detector_path, "--output", tmp_path]
    message = get_error_message(capsys, [*command, "SOLVER.MAX_ITER", 6, "SOLVER.BASE_LR", 0.5])
    assert "SOLVER.BASE_LR has no effect" in message and "MAX_ITER" not in message
    with pytest.raises(UserError, match=r"INPUT\.MIN_SIZE_TRAIN has no effect"):
        Predictor(detector_path, overrides=["INPUT.MIN_SIZE_TRAIN", 64])
    with pytest.raises(UserError, match=r"EVAL\.AP_RULE has no effect"):
        load_model(detector_path, ["EVAL.AP_RULE", "area"])


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        ("train --eval-only --resume", "--resume has no effect"),
        ("train --eval-only --image-size 64", "--image-size has no effect"),
        ("train --machine-rank 1", "no effect on one process"),
        ("train --output a OUTPUT_DIR b", "--output sets OUTPUT_DIR"),
        ("eval --stress EVAL.STRESS False", "--stress sets EVAL.STRESS"),
        ("eval --data night DATASETS.TEST day", "--data sets DATASETS.TEST"),
    ],
)
def test_ignored_option_is_an_error(args, expected_message, capsys):
    assert expected_message in get_error_message(capsys, [*args.split(), "--config-file", "demo"])


@pytest.mark.parametrize(
    ("key", "other_key"),
    [("SOLVER.MAX_ITER", "CLASSIFIER.EPOCHS"), ("CLASSIFIER.EPOCHS", "SOLVER.MAX_ITER")],
)
def test_classifier_run_length_is_not_shortened_by_an_inherited_key(tmp_path, key, other_key):
    (tmp_path / "dump.yaml").write_text(build_linear_config(tmp_path, other_key, 1).dump())
    with pytest.raises(UserError, match="whichever is fewer"):
        train(load_config(tmp_path / "dump.yaml", [key, 50]))


# Where these have no effect, validation or the file format fixes their values.
VALIDATED_KEYS = {
    *("MODEL.ENCODER.BATCH_NORM", "MODEL.ENCODER.HOOKS", "CLASSIFIER.HELD_OUT"),
    *("DATA.VALIDATION", "TEST.EVAL_PERIOD", "VERSION"),
}
SHORT_RUN = ["SOLVER.MAX_ITER", 2, "SOLVER.WARMUP_ITERS", 1, "DATASETS.TEST", "daytime_clear_test"]
CONFIG_BUILDERS = {
    "clip_the_gap": lambda path: build_tiny_config(path, *SHORT_RUN),
    "pyramid": lambda path: build_robust_config(path, "imagenet", "", *SHORT_RUN),
    "styled_vit": lambda path: build_robust_config(
        path,
        "clip_vit",
        """MODEL.CLASSIFIER.TYPE text_projection  MODEL.CLASSIFIER.STYLED True
        PROMPTSTYLER.STYLES 2  PROMPTSTYLER.STEPS 1""",
        *SHORT_RUN,
    ),
    "nano": lambda path: build_dense_config(path, "SOLVER.MAX_ITER 3"),
    "small": lambda path: build_dense_config(path, "SOLVER.MAX_ITER 3", "small"),
    "proca": build_proca_config,
    "linear": build_linear_config,
    "promptstyler": build_styler_config,
    "coop": lambda path: build_few_shot_config(path, name="applenet/ucmerced_coop"),
    "applenet": build_few_shot_config,
    "zero_shot": lambda path: build_few_shot_config(path, name="applenet/ucmerced_zero_shot"),
}


def run_workflow(cfg, unused_keys_by_command):
    """Train and evaluate with other values for the unused keys. Return the output tensors."""

    def perturb_config(cfg, command):
        values = dict(flatten(cfg))
        for key in unused_keys_by_command.get(command, ()):
            # Another valid string or list depends on the key, so those keep their values.
            if isinstance(value := values[key], bool | int | float):
                other_value = not value if isinstance(value, bool) else value + 1
                cfg.merge_from_list([key, other_value])  # Without updating the linked keys.
        return cfg

    model_path = train(perturb_config(cfg.clone(), "train"))
    evaluate(perturb_config(workflows.build_test_config(model_path, cfg), "eval"), limit=2)
    paths = [model_path, *sorted(model_path.parent.glob("predictions/*"))]
    return [load_file(path) for path in paths]


def record_key_reads(monkeypatch, cfg):
    """Return the set of keys that are read from now on, other than by the config's validation."""
    prefixes, read_keys, pending = {}, set(), [("", cfg)]
    for prefix, node in pending:  # A clone's nodes are recognized by their keys.
        prefixes.setdefault(frozenset(node), []).append(prefix)
        pending += [(f"{prefix}{k}.", v) for k, v in node.items() if isinstance(v, CfgNode)]

    def record_reads(node, names):
        caller = sys._getframe(2)
        code = (caller.f_back if caller.f_code.co_name == "__getattr__" else caller).f_code
        is_config_code = re.search(r"config/|yacs|copy|unused_keys|compatibility", code.co_filename)
        if not is_config_code and "validate" not in code.co_name:
            for prefix in prefixes.get(frozenset(node), ()):
                read_keys.update(prefix + name for name in names)

    def get_item(node, name):
        record_reads(node, [name])
        return dict.__getitem__(node, name)

    def get_items(node):
        record_reads(node, list(node))
        return dict.items(node)

    monkeypatch.setattr(CfgNode, "__getitem__", get_item, raising=False)
    monkeypatch.setattr(CfgNode, "items", get_items, raising=False)
    return read_keys


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIG_BUILDERS)
def test_unused_keys_match_the_keys_that_a_run_ignores(name, tmp_path, monkeypatch):
    cfg = CONFIG_BUILDERS[name](tmp_path / "original")
    unused_keys = {command: find_unused_keys(cfg, command) for command in ("train", "eval")}
    supported = tuple(key for s in _get_active_sections(cfg) for key in s.detectron2_keys)
    accepted_keys = {key for key, _ in flatten(cfg) if is_key_in(key, supported)}
    accepted_keys |= get_key_sections(cfg).keys() - {"DATA.NAMES"}  # Read only for named labels.
    monkeypatch.setattr(workflows, "validate_config", lambda cfg: None)
    with monkeypatch.context() as patch:
        read_keys = record_key_reads(patch, cfg)
        expected = run_workflow(cfg, {})
    assert "MIXSTYLE.ALPHA" not in read_keys or "MixStyle" in cfg.MODEL.ENCODER.HOOKS
    assert sorted(accepted_keys - read_keys - unused_keys["train"].keys() - VALIDATED_KEYS) == []

    cfg.OUTPUT_DIR = str(Path(tmp_path, "perturbed"))
    torch.testing.assert_close(run_workflow(cfg, unused_keys), expected, rtol=0, atol=0)
