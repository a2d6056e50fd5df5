"""Config loading, overrides and validation."""

import re
from pathlib import Path

import pytest
from detectron2.config import get_cfg

from clipgap import load_config
from clipgap.config.keys import flatten
from clipgap.data.catalog import find_custom_dataset
from clipgap.detection.config import get_class_prompts
from clipgap.errors import UserError


def test_load_config_converts_command_line_overrides():
    overrides = "SOLVER.BASE_LR 1  OUTPUT_DIR 2024  SOLVER.WEIGHT_DECAY 1e-3  SOLVER.NESTEROV true"
    overrides += "  OPTIMIZER.NAME sgd  SOLVER.LR_SCHEDULER_NAME WarmupMultiStepLR"
    overrides += "  DATA.CLASSES [car,bus]  SOLVER.STEPS (5,9)  INPUT.MIN_SIZE_TRAIN 480"
    cfg = load_config("sdgod_mini", overrides.split())
    assert (cfg.SOLVER.BASE_LR, cfg.OUTPUT_DIR, cfg.SOLVER.WEIGHT_DECAY) == (1.0, "2024", 0.001)
    assert (cfg.SOLVER.NESTEROV, cfg.SOLVER.STEPS, cfg.INPUT.MIN_SIZE_TRAIN) == (
        True,
        (5, 9),
        (480,),
    )
    assert get_class_prompts(cfg) == ["a photo of a car", "a photo of a bus"]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("SOLVER.MAX_ITERS 3", "Unknown config key SOLVER.MAX_ITERS.*mean SOLVER.MAX_ITER?"),
        ("SOLVER.MAX_ITER many", "SOLVER.MAX_ITER is 'many'"),
        ("SOLVER.MAX_ITER", "KEY VALUE pairs"),
        ("SOLVER.STEPS [soon]", "SOLVER.STEPS"),
        ("SOLVER.STEPS [9,5]", "SOLVER.STEPS"),
        ("MODEL.ENCODER.BATCH_NORM group", "one of frozen, batch"),
        ("MODEL.ENCODER.HOOKS [Mix]", "SemanticAugmentation"),
        ("MODEL.ENCODER.SOURCE timm", "require MODEL.ENCODER.SOURCE clip"),
        ("MODEL.BACKBONE.NAME build_resnet_backbone", "one of .*ResNetEncoder"),
        ("MODEL.RPN.HEAD_NAME Unknown", "MixedPrecisionRPNHead"),
        ("MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION 7", "even"),
        ("MODEL.CLASSIFIER.PROMPTS [car]", "one prompt for each"),
        ("MODEL.MASK_ON True", "MODEL.MASK_ON is a detectron2 key that has no effect"),
        ("MODEL.META_ARCHITECTURE DeepLabV2", "one of ClipRCNN"),
        ("PROCA.TARGET [night]", "no effect when RUN.TASK is detection"),
        ("DATA.CLASSES [car,Car]", "each class once"),
        ("DATA.CLASSES [v\xe9lo,ve\u0301lo]", "each class once"),
        ("DATA.CLASSES [yes,no]", "quote any"),
        ("SEMANTIC_AUG.TARGET_PROMPTS []", "one or more"),
    ],
)
def test_load_config_raises_for_invalid_override(overrides, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_config("sdgod_mini", overrides.split())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_config_reads_bom_and_crlf_file_with_shipped_base(tmp_path, encoding):
    text = "_BASE_: sdgod_mini\r\n\r\nDATA:\r\n  CLASSES: [vélo]\r\nSOLVER:\r\n  STEPS: (7,)\r\n"
    text += "  LR_SCHEDULER_NAME: WarmupMultiStepLR\r\n"
    (tmp_path / "custom.yaml").write_bytes(text.encode(encoding))
    cfg = load_config(tmp_path / "custom.yaml")
    assert (cfg.DATA.CLASSES, cfg.SOLVER.STEPS, cfg.OPTIMIZER.NAME) == (["vélo"], (7,), "adamw")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("SEED: !!python/object/apply:eval ['1']", "Cannot read the config"),
        ("SEED: &a [*a]", "more than 500,000 values"),
        (
            "SEED:\n- &a0 1\n" + "".join(f"- &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
            "more than 500,000",
        ),
        ("SEED: " + "[" * 2000, "Cannot read the config"),
        ("SOLVER: [", "Cannot read the config"),
        ("", "not a config"),
        ("_BASE_: custom.yaml", "inherits from itself through _BASE_"),
        ("_BASE_: absent.yaml", r"Config file .*absent\.yaml does not exist"),
        ("MODEL:\n  COLOR: red", r"MODEL.COLOR in .*custom\.yaml"),
    ],
)
def test_load_config_raises_for_invalid_file(tmp_path, text, expected_message):
    (tmp_path / "custom.yaml").write_text(text)
    with pytest.raises(UserError, match=expected_message):
        load_config(tmp_path / "custom.yaml")


@pytest.mark.parametrize("name", ["sdgod_mini", "proca/camvid_mini", "applenet/ucmerced"])
def test_load_config_round_trips_config_dump(tmp_path, name):
    cfg = load_config(name)
    (tmp_path / "config.yaml").write_text(cfg.dump())
    assert dict(flatten(load_config(tmp_path / "config.yaml"))) == dict(flatten(cfg))


def test_data_sets_replaces_removed_data_folders_key(tmp_path, camvid_directory):
    entry = {
        "name": "day",
        "images": "camvid/day_train/images",
        "labels": "camvid/day_train/labels",
        "label_suffix": "_mask",
    }
    path = tmp_path / "custom.yaml"
    path.write_text(f"_BASE_: proca/camvid_mini\nDATA:\n  FOLDERS: [{entry}]\n")
    with pytest.raises(UserError, match=r"DATA\.FOLDERS in .*custom\.yaml.*mean DATA\.SETS\?"):
        load_config(path)

    path.write_text(path.read_text().replace("FOLDERS", "SETS"))
    spec = find_custom_dataset(load_config(path), "day")
    assert (spec.images, spec.labels) == (
        camvid_directory / "day_train/images",
        camvid_directory / "day_train/labels",
    )
    assert (spec.label_suffix, spec.path) == ("_mask", None)


def test_find_custom_dataset_prefers_working_directory_to_dataset_root(tmp_path, monkeypatch):
    dataset_root, working_directory = tmp_path / "datasets", tmp_path / "project"
    (dataset_root / "day").mkdir(parents=True)
    working_directory.mkdir()
    monkeypatch.setenv("DETECTRON2_DATASETS", str(dataset_root))
    monkeypatch.chdir(working_directory)
    cfg = load_config("demo", ["DATA.SETS", [{"name": "custom", "path": "day"}]])
    assert find_custom_dataset(cfg, "custom").path == dataset_root / "day"
    (working_directory / "day").mkdir()
    assert find_custom_dataset(cfg, "custom").path == working_directory / "day"


def test_configuration_docs_list_every_clipgap_key():
    docs = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    clipgap_keys = dict(flatten(load_config("demo"))).keys() - dict(flatten(get_cfg())).keys()
    documented_keys = set(re.findall(r"`([A-Z_.]+)`", docs))
    clipgap_keys = {re.sub(r"(?<=CUSTOM)\..*", "", key) for key in clipgap_keys}
    stage_keys = {
        re.sub(r"\.(SOURCE|ADAPT|SELF_TRAIN)\.", ".STAGE.", key)
        for key in clipgap_keys - documented_keys
    }
    assert stage_keys <= documented_keys
