"""The classifiers' shipped configs, and their config errors."""

import numpy as np
import pytest

from clipgap import load_config, train
from clipgap.config.loading import SHIPPED_CONFIG_DIRECTORY
from clipgap.errors import UserError
from tests.classification_data import (
    CLASSES,
    VIT,
    build_classifier_config,
    build_few_shot_config,
    build_linear_config,
    build_styler_config,
    evaluate_model,
    write_classes,
    write_json_split_dataset,
)
from tests.helpers import (
    get_device_overrides,
    record_step_losses,
)

CONFIGS = sorted(
    str(path.relative_to(SHIPPED_CONFIG_DIRECTORY))
    for directory in ("promptstyler", "mixstyle", "applenet")
    for path in (SHIPPED_CONFIG_DIRECTORY / directory).glob("*.yaml")
    if path.stem not in ("base", "class_folders")  # These configs specify no dataset.
)
# The classifier's total loss at each step and each domain's score, in fp32 on CPU.
EXPECTED_RESULTS = {
    "applenet/base_to_new.yaml": ([5.663, 0.7679], [50, 50]),
    "applenet/cross_dataset.yaml": ([5.0279, 5.1348], [25, 25, 25, 25]),
    "applenet/single_source.yaml": ([5.7633, 16.2438], [25, 25, 25, 25]),
    "applenet/ucmerced.yaml": ([5.6659, 0.7272], [50, 50, 50]),
    "applenet/ucmerced_cocoop.yaml": ([8.5071, 0.9851], [50, 50, 50]),
    "applenet/ucmerced_coop.yaml": ([1.9656, 0.6932], [50, 50, 50]),
    "applenet/ucmerced_zero_shot.yaml": ([], [50, 50, 50]),
    "mixstyle/office_home.yaml": ([0.6002, 0.5487], [100, 100, 100]),
    "mixstyle/pacs.yaml": ([0.6002, 0.6317], [100, 100, 100]),
    "mixstyle/pacs_cross_domain.yaml": ([0.6079, 0.6147], [100, 100, 100]),
    "mixstyle/pacs_mini.yaml": ([0.6851, 0.6856], [100, 100, 100]),
    "mixstyle/pacs_mini_plain.yaml": ([0.6668, 0.6667], [100, 100, 100]),
    "promptstyler/domainnet.yaml": ([2.1351, 1.876], [50, 50, 50]),
    "promptstyler/office_home.yaml": ([2.1351, 1.876], [50, 50, 50]),
    "promptstyler/pacs.yaml": ([3.8133, 3.7684], [0, 0, 0]),
    "promptstyler/pacs_templates.yaml": ([4.0268, 4.0193], [0, 0, 0]),
    "promptstyler/pacs_zero_shot.yaml": ([], [0, 0, 0]),
    "promptstyler/vlcs.yaml": ([2.1351, 1.876], [50, 50, 50]),
}


@pytest.fixture(scope="module")
def benchmark_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    for name in ("pacs", "VLCS", "office_home", "domainnet"):
        for domain in ("one", "two", "three"):
            for split in ("train", "test"):
                write_classes(root / name / domain / split, 1, ["dog", "horse"])
    for name in ("PatternNet", "RSICD", "RESISC45", "MLRSNet"):
        write_json_split_dataset(root / name, [*CLASSES[:3], name])
        write_json_split_dataset(root / f"{name}v2", CLASSES)
    write_classes(root / "ucmerced", 3)
    write_classes(root / "rsscn7", 1, ["aGrass", "bField"])
    return root


@pytest.mark.parametrize("name", CONFIGS)
def test_shipped_config_reproduces_seeded_losses_and_scores(
    name, benchmark_root, device, tmp_path, monkeypatch
):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(benchmark_root))
    mtimes_before = {path: path.stat().st_mtime_ns for path in benchmark_root.rglob("*")}
    losses, device_overrides = record_step_losses(monkeypatch), get_device_overrides(device)
    overrides = ["SOLVER.MAX_ITER", 2, *device_overrides]
    if "applenet" in name:
        overrides += ["DATA.SHOTS", 2]
    if "mixstyle" in name:
        overrides += ["MODEL.ENCODER.SOURCE", "timm", "MODEL.TIMM.WEIGHTS", "random"]
        overrides += ["CLASSIFIER.HELD_OUT", "[one]"]
    model = train(build_classifier_config(name, tmp_path, *overrides))
    scores = [domain.score.value for domain in evaluate_model(model, *device_overrides).domains]
    expected_losses, expected_scores = EXPECTED_RESULTS[name]
    assert len(losses) == len(expected_losses) and all(0 <= loss < np.inf for loss in losses)
    assert len(scores) == len(expected_scores) and all(0 <= score <= 100 for score in scores)
    if device == "cpu":  # CUDA runs in fp16, with a different random number generator.
        assert losses == pytest.approx(expected_losses, rel=2e-3)
        assert scores == pytest.approx(expected_scores)
    assert {path: path.stat().st_mtime_ns for path in benchmark_root.rglob("*")} == mtimes_before


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("promptstyler/pacs", "DATASETS.TRAIN [pacs]", "trains without images"),
        ("promptstyler/pacs", "PROMPTSTYLER.TEMPLATES [plain]", "contain {} for the class"),
        ("promptstyler/pacs", "CLASSIFIER.TEST_CLASSES own", "does not support new classes"),
        ("promptstyler/pacs", "DATA.CLASSES [a_b,A b]", "each class once"),
        ("promptstyler/pacs", "MODEL.CLIP.NAME ViT-B-16", "ViT-B-16-quickgelu"),
        ("applenet/ucmerced", "MODEL.ENCODER.HOOKS [MixStyle]", "keeps CLIP frozen"),
        ("applenet/ucmerced", "CLASSIFIER.IMAGE_SIZE 128", "0 or 224"),
        ("applenet/ucmerced", "DATA.NAMES [dog]", "storagetanks: storage tanks"),
        ("mixstyle/pacs", "CLASSIFIER.VIEWS 2", "the backbone is trained"),
        ("mixstyle/pacs", "MODEL.META_ARCHITECTURE LeaveOneOut", "one of LinearClassifier"),
        ("sdgod_mini", "MODEL.CLIP.NAME ViT-B-16-quickgelu", "a ResNet with MODEL.BACKBONE.NAME"),
        ("sdgod_mini", "MODEL.META_ARCHITECTURE CoOp", "one of ClipRCNN"),
    ],
)
def test_load_config_raises_on_invalid_setting(name, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(name, overrides.split(maxsplit=1))


@pytest.mark.parametrize(
    ("build_config", "overrides", "message"),
    [
        (build_few_shot_config, ["APPLENET.STAGES", "[res2]"], "Choose from: block1, block2"),
        (build_linear_config, VIT, "attaches to 'res2'"),
        (build_linear_config, ["DATASETS.TRAIN", "[]"], "DATASETS.TRAIN is empty"),
        (
            build_linear_config,
            ["CLASSIFIER.LEAVE_ONE_OUT", True, "CLASSIFIER.HELD_OUT", "[a]"],
            "dark",
        ),
        (build_styler_config, ["DATASETS.TEST", "[]"], "two or more classes"),
    ],
)
def test_train_raises_on_incompatible_config(build_config, overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(build_config(tmp_path, *overrides))
