import json
import shutil

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from clipgap import evaluate, load_config, load_model, train
from clipgap.cli import main
from clipgap.config.loading import SHIPPED_CONFIG_DIRECTORY
from clipgap.detection.modeling.rcnn import ClipRCNN
from clipgap.engine.checkpoint import read_checkpoint
from clipgap.errors import UserError
from tests.helpers import (
    OVERFIT_OVERRIDES,
    assert_detector_results,
    assert_same_tensors,
    build_tiny_command,
    build_tiny_config,
    copy_run,
    evaluate_on_training_set,
    get_device_overrides,
    get_error_message,
    interrupt_training,
    mock_validation_scores,
    record_step_losses,
    truncate_image,
)

CONFIGS = sorted(
    str(path.relative_to(SHIPPED_CONFIG_DIRECTORY))
    for path in SHIPPED_CONFIG_DIRECTORY.rglob("*.yaml")
    if "base_" not in path.name and path.parent.name in ("configs", "ablation")
)
# The detector's total loss at the first step, in fp32 on CPU with the default seed.
EXPECTED_FIRST_LOSSES = {
    "ablation/1_imagenet.yaml": 3.0626,
    "ablation/2_clip_weights.yaml": 3.1412,
    "ablation/3_text_classifier.yaml": 7.3910,
    "ablation/4_attention_pooling.yaml": 9.8832,
    "demo.yaml": 12.7254,
    "detector_base.yaml": 5.8634,
    "detector_nano.yaml": 2.9026,
    "detector_small.yaml": 5.7982,
    "robust_day_clear.yaml": 8.1011,
    "robust_mini.yaml": 9.3616,
    "sdgod_day_clear.yaml": 8.6888,
    "sdgod_mini.yaml": 9.5008,
    "voc_to_art.yaml": 5.0373,
}
NO_AUGMENTATION_STAGE = ("MODEL.ENCODER.HOOKS", "[]")


def add_voc_directories(weather_root):
    for name, source in ("comic", "night_sunny"), ("watercolor", "dusk_rainy"):
        root = shutil.copytree(weather_root / source, weather_root.parent / name)
        (root / "ImageSets/Main/train.txt").rename(root / "ImageSets/Main/test.txt")
    for name in ("VOC2007", "VOC2012"):
        split_directory = (
            shutil.copytree(weather_root / "daytime_clear", weather_root.parent / name)
            / "ImageSets/Main"
        )
        shutil.copy(split_directory / "train.txt", split_directory / "trainval.txt")
        shutil.copy(split_directory / "test.txt", split_directory / "val.txt")


@pytest.mark.parametrize("name", CONFIGS)
def test_shipped_config_reproduces_seeded_loss_and_score(
    name, device, weather_directory, tmp_path, monkeypatch
):
    add_voc_directories(weather_directory)
    network = "vit_small_patch14_dinov2" if name.startswith(("robust", "detector")) else "resnet26"
    network = "mobilenetv4_conv_small" if "nano" in name else network
    model_overrides = [
        "MODEL.TIMM.NAME",
        network,
        "MODEL.TIMM.WEIGHTS",
        "random",
        "SOLVER.MAX_ITER",
        2,
    ]
    mtimes_before = {path: path.stat().st_mtime_ns for path in weather_directory.parent.rglob("*")}
    losses, device_overrides = record_step_losses(monkeypatch), get_device_overrides(device)
    model = train(
        build_tiny_config(tmp_path / "run", *model_overrides, *device_overrides, name=name)
    )
    overrides = ["OUTPUT_DIR", tmp_path / "run", *device_overrides]
    results = evaluate(load_config(overrides=overrides, weights=model), limit=2)
    unseen_domains = [domain.name for domain in results.domains if domain.unseen]
    weather_domains = ["night_sunny", "dusk_rainy", "night_rainy", "daytime_foggy"]
    assert unseen_domains == (["comic", "watercolor"] if "voc" in name else weather_domains)
    assert len(losses) == 2
    assert_detector_results(losses, results, EXPECTED_FIRST_LOSSES[name], device)
    assert {
        path: path.stat().st_mtime_ns for path in weather_directory.parent.rglob("*")
    } == mtimes_before


def test_train_fits_tiny_detector_to_training_set(device, tmp_path):
    model = train(build_tiny_config(tmp_path, *OVERFIT_OVERRIDES.split(), "MODEL.DEVICE", device))
    assert evaluate_on_training_set(model) > 50


@pytest.mark.parametrize(
    "overrides",
    [
        "OPTIMIZER.NAME adamw",
        "OPTIMIZER.NAME sgd  MODEL.ENCODER.BATCH_NORM batch  SEMANTIC_AUG.BATCH_NORM batch  "
        "SOLVER.LR_SCHEDULER_NAME WarmupMultiStepLR  SOLVER.STEPS [4]  RUN.PRECISION fp16",
    ],
)
def test_resume_matches_uninterrupted_run(tmp_path, overrides):
    train(build_tiny_config(tmp_path / "uninterrupted", *overrides.split()))
    cfg = build_tiny_config(tmp_path / "resumed", *overrides.split())
    interrupt_training(cfg, after=3)
    assert (tmp_path / "resumed/augmentations/checkpoint.pth").exists()
    interrupt_training(cfg, after=2 + 3, resume=True)
    assert (
        read_checkpoint(tmp_path / "resumed/detector/checkpoint.pth")["trainer"]["iteration"] == 1
    )
    cfg.DATALOADER.NUM_WORKERS = 2
    train(cfg, resume=True)
    for name in ("augmentations.safetensors", "model.safetensors"):
        assert_same_tensors(tmp_path / "uninterrupted" / name, tmp_path / "resumed" / name)
    assert not list(tmp_path.rglob("checkpoint.pth"))


def test_train_writes_tensorboard_events_report_and_pca_plot(detector_path):
    events = EventAccumulator(str(detector_path.parent / "detector")).Reload()
    assert {"total_loss", "loss_cls", "lr"} <= set(events.Tags()["scalars"])
    report = json.loads((detector_path.parent / "augmentations/report.json").read_text())
    assert len(report["prompts"]) == 15
    assert all(row["spatial_mean"] > row["unaugmented"] for row in report["prompts"].values())
    assert (detector_path.parent / "augmentations/pca.png").stat().st_size > 10_000


def test_disabling_semantic_augmentation_changes_detector_weights(detector_path, tmp_path):
    unaugmented_model = train(
        build_tiny_config(copy_run(detector_path, tmp_path), "SEMANTIC_AUG.PROBABILITY", 0),
        overwrite=True,
    )
    key = "roi_heads.box_predictor.bbox_pred.weight"
    assert not load_file(unaugmented_model)[key].equal(load_file(detector_path)[key])


def test_train_reuses_completed_stages_and_requires_overwrite_to_replace_them(
    detector_path, tmp_path, capsys
):
    output_directory = copy_run(detector_path, tmp_path)

    def get_output_mtimes():
        return [
            (output_directory / f"{name}.safetensors").stat().st_mtime_ns
            for name in ("augmentations", "model")
        ]

    mtimes_before = get_output_mtimes()
    main(build_tiny_command("train", output_directory, "INPUT.MIN_SIZE_TEST", 64))
    message = get_error_message(
        capsys, build_tiny_command("train", output_directory, "SOLVER.MAX_ITER", 7)
    )
    assert "SOLVER.MAX_ITER was 6 and is now 7" in message
    assert "SEMANTIC_AUG.BASE_LR" in get_error_message(
        capsys, build_tiny_command("train", output_directory, "SEMANTIC_AUG.BASE_LR", 1)
    )
    assert get_output_mtimes() == mtimes_before
    main(build_tiny_command("train", output_directory, "SOLVER.MAX_ITER", 7, "--overwrite"))
    assert get_output_mtimes()[0] == mtimes_before[0] and get_output_mtimes()[1] != mtimes_before[1]


def test_train_raises_when_labels_have_changed(detector_path, weather_directory, tmp_path):
    (weather_directory / "daytime_clear/Annotations/train_0000.xml").write_text("<annotation/>")
    with pytest.raises(UserError, match=r"model\.safetensors was created.*labeled images was"):
        train(build_tiny_config(copy_run(detector_path, tmp_path)))


def test_train_raises_on_incomplete_run_without_resume_or_overwrite(tmp_path):
    interrupt_training(build_tiny_config(tmp_path, *NO_AUGMENTATION_STAGE), after=3)
    with pytest.raises(UserError, match="Pass --resume"):
        train(build_tiny_config(tmp_path, *NO_AUGMENTATION_STAGE))
    with pytest.raises(UserError, match="SEED was the default and is now 1"):
        train(build_tiny_config(tmp_path, *NO_AUGMENTATION_STAGE, "SEED", 1), resume=True)
    assert train(
        build_tiny_config(tmp_path, *NO_AUGMENTATION_STAGE, "SEED", 1), overwrite=True
    ).exists()


def test_train_raises_when_output_directory_is_locked(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="Another run"):
        train(build_tiny_config(tmp_path))


@pytest.mark.parametrize("nan_source", ["loss", "gradient"])
def test_train_exits_on_nan_and_preserves_checkpoint(tmp_path, capsys, monkeypatch, nan_source):
    original_forward, finite_steps = ClipRCNN.forward, iter(range(3))

    def forward_with_nan(model, batch):
        losses = original_forward(model, batch)
        if next(finite_steps, None) is None:
            if nan_source == "loss":
                losses["loss_cls"] = losses["loss_cls"] * torch.nan
            else:
                losses["loss_cls"].register_hook(lambda gradient: gradient * torch.nan)
        return losses

    monkeypatch.setattr(ClipRCNN, "forward", forward_with_nan)
    message = get_error_message(
        capsys, build_tiny_command("train", tmp_path, defaults=NO_AUGMENTATION_STAGE)
    )
    assert "NaN" in message and "checkpoint.pth" in message
    state = read_checkpoint(tmp_path / "detector/checkpoint.pth")["trainer"]
    assert state["iteration"] == 1 and all(
        tensor.isfinite().all() for tensor in state["model"].values()
    )
    assert not (tmp_path / "model.safetensors").exists()


def test_failed_save_preserves_previous_checkpoint(tmp_path, monkeypatch):
    cfg = build_tiny_config(tmp_path, *NO_AUGMENTATION_STAGE)
    interrupt_training(cfg, after=3)

    def write_partial_file_and_raise(content, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", write_partial_file_and_raise)
    with pytest.raises(UserError, match="No space left"):
        train(cfg, resume=True)
    assert read_checkpoint(tmp_path / "detector/checkpoint.pth")["trainer"]["iteration"] == 1
    assert not list(tmp_path.rglob(".partial*"))


def test_train_skips_and_reports_truncated_image(weather_directory, tmp_path, capsys):
    truncate_image(weather_directory / "daytime_clear/JPEGImages/train_0004.jpg")
    main(build_tiny_command("train", tmp_path / "run", "DATALOADER.NUM_WORKERS", 1))
    stderr = capsys.readouterr().err
    assert "train_0004.jpg: image file is truncated" in stderr
    assert "Skipped 1 unreadable" in stderr
    assert (tmp_path / "run/model.safetensors").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("DATASETS.TRAIN voc_2007_train", "DETECTRON2_DATASETS"),
        ("DATASETS.TRAIN daytime_clear_val", "no ImageSets/Main/val.txt"),
        ("DATASETS.TRAIN moon", "Unknown dataset 'moon'"),
        ("DATA.CLASSES [cat]", "no box of any class"),
        ("DATA.VALIDATION night_sunny_train", "not trained on"),
        ("MODEL.WEIGHTS absent.safetensors", "no model file absent.safetensors"),
        ("MODEL.WEIGHTS {} MODEL.CLIP.CUSTOM.WIDTH 16", "but the network in"),
        ("MODEL.WEIGHTS {} DATA.CLASSES [truck,person,car,bus]", "has the classes"),
        ("MODEL.CLIP.NAME RN51", "Choose from"),
        ("MODEL.CLIP.NAME RN50 MODEL.CLIP.WEIGHTS opanai", "neither a file nor"),
    ],
)
def test_train_rejects_invalid_config_before_first_stage(
    detector_path, tmp_path, capsys, overrides, message
):
    assert message in get_error_message(
        capsys, build_tiny_command("train", tmp_path, *overrides.format(detector_path).split())
    )
    assert not (tmp_path / "augmentations").exists()


def test_resume_preserves_best_validation_weights(tmp_path, monkeypatch):
    mock_validation_scores(monkeypatch, 10, 30, 20)
    validation_overrides = ("DATA.VALIDATION", "daytime_clear_test", "TEST.EVAL_PERIOD", 2)
    cfg = build_tiny_config(tmp_path / "best", *NO_AUGMENTATION_STAGE, *validation_overrides)
    interrupt_training(cfg, after=5)
    interrupt_training(build_tiny_config(tmp_path / "unvalidated", *NO_AUGMENTATION_STAGE), after=5)
    expected = read_checkpoint(tmp_path / "unvalidated/detector/checkpoint.pth")["trainer"]["model"]
    actual = load_model(train(cfg, resume=True), ["MODEL.DEVICE", "cpu"]).state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_train_warns_about_missing_test_set_and_continues(weather_directory, tmp_path, capsys):
    shutil.rmtree(weather_directory / "dusk_rainy")
    assert train(build_tiny_config(tmp_path / "run")).exists()
    stderr = capsys.readouterr().err
    assert stderr.index("dusk_rainy_train cannot be evaluated") < stderr.index("Training the")


def test_evaluate_marks_original_domain_as_seen_after_fine_tuning(detector_path, tmp_path):
    fine_tuning_overrides = (
        "MODEL.WEIGHTS",
        detector_path,
        "DATASETS.TRAIN",
        "night_sunny_train",
        *NO_AUGMENTATION_STAGE,
    )
    model = train(build_tiny_config(tmp_path, *fine_tuning_overrides))
    results = evaluate(load_config(overrides=["OUTPUT_DIR", tmp_path], weights=model), limit=1)
    assert [domain.name for domain in results.domains if not domain.unseen] == [
        "daytime_clear",
        "night_sunny",
    ]
