"""End-to-end tests of ProCA's stages, through the CLI and the Python API."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.utils import comm
from PIL import Image
from safetensors.torch import load_file

from benchmarks import reference_proca as reference
from benchmarks.stepping import build_step_function
from clipgap import evaluate, load_config, load_model, train
from clipgap.cli import main
from clipgap.engine import passes
from clipgap.engine.checkpoint import read_checkpoint
from clipgap.engine.launch import Cluster, launch
from clipgap.engine.task import load_split
from clipgap.errors import UserError
from proca_seg.data.datasets import load_unlabeled
from proca_seg.data.mappers import FullImageMapper
from proca_seg.stages import build_proca_stages
from tests.helpers import (
    assert_same_tensors,
    compute_relative_error,
    copy_run,
    get_error_message,
    interrupt_training,
)
from tests.segmentation_data import build_proca_command, build_proca_config, save_image

STAGES = ["source", "prototypes", "adapt", "pseudo_labels", "self_train"]
STAGE_OUTPUTS = [
    f"{n}.safetensors" for n in ("source", "prototypes", "adapted", "pseudo_labels", "model")
]
STATIC_LABELS = ("PROCA.SELF_TRAIN.TEACHER_DECAY", 0)
FP32 = ("RUN.PRECISION", "fp32")


def copy_run_before_stage(segmenter, directory, stage):
    """Copy the shared run, and delete the outputs of `stage` and all subsequent stages."""
    run_directory = copy_run(segmenter, directory)
    for filename in STAGE_OUTPUTS[STAGES.index(stage) :]:
        (run_directory / filename).unlink()
    return run_directory


@pytest.mark.parametrize("name", ["gta5_to_cityscapes", "synthia_to_cityscapes", "camvid_mini"])
def test_train_and_eval_run_every_stage_for_each_config(name, device, weather_directory, tmp_path):
    initial_mtimes = {path: path.stat().st_mtime_ns for path in weather_directory.parent.rglob("*")}
    for command in ("train", "eval"):
        main(
            build_proca_command(
                command, tmp_path / "run", "MODEL.DEVICE", device, name=f"proca/{name}"
            )
        )
    assert {path.name for path in (tmp_path / "run").glob("*.safetensors")} == set(STAGE_OUTPUTS)
    results = json.loads((tmp_path / "run/results.json").read_text())
    target = results["domains"]["dusk_test" if "camvid" in name else "cityscapes"]
    assert target["unseen"] and 0 <= target["score"] == results["unseen_mean"]
    scores = {name: entry["score"] for name, entry in target["classes"].items()}
    assert len(scores) == {"g": 19, "s": 16, "c": 11}[name[0]]
    if "synthia" in name:
        subset_ious = [
            iou for entry, iou in scores.items() if entry not in ("wall", "fence", "pole")
        ]
        assert target["mIoU-13"] == pytest.approx(np.mean(subset_ious))
    assert {
        path: path.stat().st_mtime_ns for path in weather_directory.parent.rglob("*")
    } == initial_mtimes
    assert not [*tmp_path.rglob("cache"), *tmp_path.rglob("logits"), *tmp_path.rglob("*.pth")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gta5", "synthia"])
def test_train_runs_with_published_resnet101_backbone(name, tmp_path):
    overrides = ["MODEL.TIMM.NAME", "resnet101.tv_in1k"]
    model_path = train(build_proca_config(tmp_path, *overrides, name=f"proca/{name}_to_cityscapes"))
    assert len(load_model(model_path).backbone.res4) == 23


def test_build_proca_stages_matches_published_schedule():
    stages = build_proca_stages(load_config("proca/gta5_to_cityscapes"))
    assert [stage.name for stage in stages] == STAGES
    solvers = [(stage.steps, stage.stage_cfg.SOLVER) for stage in stages[::2]]
    actual = [
        (steps, solver.MAX_ITER, solver.IMS_PER_BATCH, solver.BASE_LR) for steps, solver in solvers
    ]
    assert actual == [
        (20000, 31250, 8, 5e-3),
        (90000, 90000, 4, 2.5e-3),
        (90000, 90000, 8, 5e-3),
    ]


def test_tiny_segmenter_converges_and_evaluate_matches_reference_iou(tmp_path):
    overrides = """PROCA.TARGET []  PROCA.SOURCE.MAX_ITER 60  PROCA.SOURCE.COLOUR False
        SEGMENTER.OUTPUT_STRIDE 8  PROCA.SOURCE.CROP []  PROCA.SOURCE.SCALE_RANGE [1,1]
        SEGMENTER.TEST_SCALES [1]  DATASETS.TEST [day_train]  RUN.PRECISION fp32"""
    cfg = build_proca_config(tmp_path, *overrides.split())
    model_path = train(cfg)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
    score = (
        evaluate(
            load_config(
                None, ["OUTPUT_DIR", tmp_path, *FP32, "MODEL.DEVICE", "cpu"], weights=model_path
            )
        )
        .domains[0]
        .score
    )
    samples = load_split(cfg, "day_train").samples
    model = load_model(model_path, ["MODEL.DEVICE", "cpu"])
    inputs = [FullImageMapper([48])(sample) | {"labels_only": False} for sample in samples]
    predictions = np.stack([output["sem_seg"].argmax(0) for output in model(inputs)])
    labels = np.stack([sample.read_labels() for sample in samples])
    predictions, labels = predictions[labels != 255], labels[labels != 255]
    expected_ious = [
        100 * np.mean((predictions == labels)[(predictions == c) | (labels == c)])
        for c in range(11)
    ]
    assert list(score.per_class.values()) == pytest.approx(expected_ious)
    assert score.value == pytest.approx(np.mean(expected_ious)) and score.value > 40


@torch.no_grad()
def test_dataset_passes_match_reference_prototypes_thresholds_and_labels(segmenter_path, tmp_path):
    run_directory = copy_run_before_stage(segmenter_path, tmp_path, "prototypes")
    cfg = build_proca_config(
        run_directory, *FP32, "PROCA.TARGET_SIZE", [32], "PROCA.ADAPT.ENABLED", False
    )
    train(cfg, stage="pseudo_labels")
    train(build_proca_config(run_directory, *FP32), stage="prototypes")
    model = load_model(run_directory / "source.safetensors", ["MODEL.DEVICE", "cpu"])

    def encode_samples(samples, size):
        return model.encode(
            model.preprocess_images([FullImageMapper(size)(sample) for sample in samples])
        )

    samples, stride = load_split(cfg, "day_train").samples, cfg.SEGMENTER.OUTPUT_STRIDE
    labels = torch.tensor(np.stack([s.read_labels()[::stride, ::stride] for s in samples]))
    for level, x in zip(("feature", "output"), encode_samples(samples, [48]), strict=True):
        totals = load_file(run_directory / "prototypes.safetensors")[level]
        means = torch.stack([x.permute(0, 2, 3, 1)[labels == c].mean(dim=0) for c in range(11)])
        assert compute_relative_error(totals[:, :-1] / totals[:, -1:], means) < 1e-4

    logits = encode_samples(load_unlabeled(cfg, "dusk_train").samples, [32])[1]
    settings = cfg.PROCA.PSEUDO_LABELS
    predictions = reference.upsample(logits, (32, 43)).softmax(dim=1).max(dim=1)
    thresholds = reference.compute_class_thresholds(
        *predictions, 11, settings.QUANTILE, settings.CAP
    )
    actual = load_file(run_directory / "pseudo_labels.safetensors")["thresholds"]
    torch.testing.assert_close(actual, thresholds, rtol=0, atol=1e-4)
    confidences, classes = reference.upsample(logits, (48, 64)).softmax(dim=1).max(dim=1)
    expected = classes.masked_fill(confidences < thresholds[classes], 255).numpy()
    label_maps = [
        Image.open(path) for path in sorted(run_directory.glob("pseudo_labels/maps-*/0/*.png"))
    ]
    assert label_maps[0].mode == "P" and np.mean(np.stack(label_maps) == expected) > 0.995


def interrupt_dataset_pass(cfg, checkpoint_count, **options):
    write_checkpoint, remaining_writes = passes.write_checkpoint, iter(range(checkpoint_count - 1))

    def write_then_interrupt(*args, **state):
        write_checkpoint(*args, **state)
        if next(remaining_writes, None) is None:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(passes, "write_checkpoint", write_then_interrupt)
        train(cfg, **options)


def test_resuming_each_stage_gives_same_outputs_as_uninterrupted_run(segmenter_path, tmp_path):
    cfg = build_proca_config(tmp_path, "SOLVER.CHECKPOINT_PERIOD", 2)
    for stage, interrupt in [
        ("source", partial(interrupt_training, after=2)),
        ("prototypes", partial(interrupt_dataset_pass, checkpoint_count=1)),
        ("adapt", partial(interrupt_training, after=2)),
        ("pseudo_labels", partial(interrupt_dataset_pass, checkpoint_count=1)),
        ("pseudo_labels", partial(interrupt_dataset_pass, checkpoint_count=2)),
        ("self_train", partial(interrupt_training, after=2)),
    ]:
        interrupt(cfg, resume=True)
        assert [path.parent.name for path in tmp_path.rglob("checkpoint.pth")] == [stage]
        if stage == "adapt":
            state = read_checkpoint(tmp_path / "adapt/checkpoint.pth")["trainer"]["model"]
            assert state["prototypes.feature.totals"][1].any()
    cfg.DATALOADER.NUM_WORKERS = 2
    train(cfg, resume=True)
    for name in STAGE_OUTPUTS:
        assert_same_tensors(segmenter_path.parent / name, tmp_path / name)


def test_stage_option_runs_one_stage_and_requires_previous_outputs(
    segmenter_path, tmp_path, capsys
):
    run_directory = copy_run_before_stage(segmenter_path, tmp_path, "adapt")
    message = get_error_message(
        capsys, build_proca_command("train", run_directory, "--stage", "self_train")
    )
    assert "adapted.safetensors" in message and "Run stage 'adapt' first" in message
    assert "Its stages: source, prototypes" in get_error_message(
        capsys, build_proca_command("train", run_directory, "--stage", "x")
    )
    main(build_proca_command("train", run_directory, "--stage", "adapt"))
    assert {path.name for path in run_directory.glob("*.safetensors")} == set(STAGE_OUTPUTS[:3])
    assert_same_tensors(
        segmenter_path.with_name(STAGE_OUTPUTS[2]), run_directory / STAGE_OUTPUTS[2]
    )


@pytest.mark.parametrize(
    ("overrides", "first_invalidated"),
    [
        ("PROCA.SOURCE.FLIP False", "source"),
        ("SEGMENTER.OUTPUT_STRIDE {stride}", "source"),
        ("PROCA.ADAPT.TEMPERATURE 0.37", "adapt"),
        ("PROCA.TARGET [dusk_test]", "adapt"),
        ("PROCA.PSEUDO_LABELS.CAP 0.37", "pseudo_labels"),
        ("PROCA.SELF_TRAIN.BASE_LR 0.37", "self_train"),
        ("SEGMENTER.TEST_MIRROR False  PROCA.CACHE_GB 0  SOLVER.CHECKPOINT_PERIOD 7", None),
    ],
)
def test_config_change_invalidates_affected_and_subsequent_stages(overrides, first_invalidated):
    cfg = build_proca_config("")
    changed_cfg = build_proca_config(
        "", *overrides.format(stride=24 - cfg.SEGMENTER.OUTPUT_STRIDE).split()
    )
    pairs = zip(build_proca_stages(cfg), build_proca_stages(changed_cfg), strict=True)
    invalidated = [old.name for old, new in pairs if old.fingerprint != new.fingerprint]
    assert invalidated == (STAGES[STAGES.index(first_invalidated) :] if first_invalidated else [])


def test_train_regenerates_missing_pseudo_labels(segmenter_path, tmp_path):
    run_directory = copy_run_before_stage(segmenter_path, tmp_path, "self_train")
    label_path = next(run_directory.glob("pseudo_labels/maps-*/0/1.png"))
    expected = label_path.read_bytes()
    label_path.unlink()
    train(build_proca_config(run_directory, *STATIC_LABELS))
    assert label_path.read_bytes() == expected


def test_train_never_opens_target_labels(tmp_path, monkeypatch):
    opened_directories, open_image = set(), Image.open
    monkeypatch.setattr(
        Image, "open", lambda path: opened_directories.add(path.parts[-3:-1]) or open_image(path)
    )
    train(build_proca_config(tmp_path, "PROCA.TARGET", "dusk_test"))
    assert opened_directories == {
        ("day_train", "images"),
        ("day_train", "labels"),
        ("dusk_test", "images"),
    }


def test_train_gives_finite_weights_on_degenerate_data(camvid_directory, tmp_path, capsys):
    """The data has an absent class, a fully ignored label map and a truncated image.

    No target pixel reaches PROCA.ADAPT.THRESHOLD.
    """
    for path in (camvid_directory / "day_train/labels").iterdir():
        class_ids = np.array(Image.open(path))
        save_image(np.where((class_ids == 7) | (path.stem == "0"), np.uint8(11), class_ids), path)
    truncated_path = camvid_directory / "dusk_train/images/1.jpg"
    truncated_path.write_bytes(truncated_path.read_bytes()[:700])
    Image.open(camvid_directory / "dusk_train/images/2.jpg").resize((9, 90)).save(
        camvid_directory / "dusk_train/images/2.jpg"
    )
    model_path = train(
        build_proca_config(
            tmp_path / "run",
            *STATIC_LABELS,
            "PROCA.ADAPT.THRESHOLD",
            1e9,
            "PROCA.ADAPT.CONFIDENCE",
            "logit",
        )
    )
    stderr = capsys.readouterr().err
    assert "is labeled fence" in stderr and "1.jpg: image file is truncated" in stderr
    assert all(x.isfinite().all() for x in load_file(model_path).values())


def test_validation_accepts_only_source_domain_splits(tmp_path, capsys):
    with pytest.raises(UserError, match="not trained on"):
        train(build_proca_config(tmp_path, "DATA.VALIDATION", "dusk_test"))
    train(build_proca_config(tmp_path, "DATA.VALIDATION", "day_test"))
    assert capsys.readouterr().err.count("day_test has mIoU") == 3


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("PROCA.SOURCE_SIZE [1,2,3]", "PROCA.SOURCE_SIZE"),
        ("PROCA.ADAPT.CROP [0]", "PROCA.ADAPT.CROP"),
        ("PROCA.ADAPT.PROTOTYPE_UPDATE ema", "fixed, cumulative, mixed"),
        ("PROCA.ADAPT.CONFIDENCE probability PROCA.ADAPT.THRESHOLD 2", "from 0 to 1"),
        ("PROCA.SELF_TRAIN.WARM_START False", "requires PROCA.SELF_TRAIN.WARM_START"),
        ("SEGMENTER.TEST_SCALES []", "SEGMENTER.TEST_SCALES"),
        ("MODEL.ENCODER.HOOKS [SemanticAugmentation]", "MODEL.ENCODER.HOOKS"),
        ("SEMANTIC_AUG.BASE_LR 1", "no effect when RUN.TASK is segmentation"),
        ("DATA.SETS [{name:x}]", "DATA.SETS has the entry {'name:x': None}, but it must have"),
        ("DATA.SETS [{'name':'../x','images':'y'}]", "Use letters"),
        ("DATA.SETS [{'name':'day_train','images':'y'}]", "has no directory"),
        ("DATASETS.TRAIN [dusk_train]", "needs a `labels` directory"),
        ("PROCA.TARGET [moon]", "Unknown dataset 'moon'"),
    ],
)
def test_train_rejects_invalid_config_before_first_stage(
    tmp_path, capsys, overrides, expected_message
):
    assert expected_message in get_error_message(
        capsys, build_proca_command("train", tmp_path, *overrides.split())
    )
    assert not (tmp_path / "source").exists()


def test_cached_predictions_follow_the_test_size(segmenter_path, tmp_path):
    paths = []
    for overrides in ([], ["PROCA.TARGET_SIZE", [64]], ["SEGMENTER.TEST_SIZE", [64]]):
        overrides += ["OUTPUT_DIR", tmp_path, "DATASETS.TEST", "dusk_test"]
        evaluate(load_config(overrides=overrides, weights=segmenter_path), limit=1)
        (new_path,) = set((tmp_path / "predictions").iterdir()) - set(paths)
        paths.append(new_path)
    assert_same_tensors(paths[1], paths[2])


def save_adaptation_step(cfg):
    stage = build_proca_stages(cfg)[2]
    stage.prepare()
    with stage.cache.open():
        build_step_function(stage.training, cfg)()
    path = Path(cfg.OUTPUT_DIR, f"{comm.get_rank()}_of_{comm.get_world_size()}")
    torch.save(stage.training.model.state_dict(), path)


@pytest.mark.slow
def test_two_process_prototypes_and_statistics_match_single_process(tmp_path):
    overrides = "MODEL.ENCODER.BATCH_NORM sync  PROCA.ADAPT.SCALE_RANGE [1,1]"
    cfg = build_proca_config(tmp_path, *FP32, *overrides.split())
    for process_count in (1, 2):
        launch(partial(save_adaptation_step, cfg), Cluster(process_count), "cpu")
    single_process, rank_0, rank_1 = (
        torch.load(tmp_path / name) for name in ("0_of_1", "0_of_2", "1_of_2")
    )
    torch.testing.assert_close(rank_0, rank_1, rtol=0, atol=0)
    for key in ("prototypes.feature.totals", "segmenter.backbone.res5.1.conv2.norm.running_mean"):
        assert single_process[key].any()
        assert compute_relative_error(rank_0[key], single_process[key]) < 1e-3


@pytest.mark.slow
def test_two_processes_run_every_stage_and_shard_dataset_passes(tmp_path):
    overrides = [*FP32, *STATIC_LABELS, "MODEL.ENCODER.BATCH_NORM", "sync"]
    main(
        build_proca_command(
            "train", tmp_path / "two", *overrides, "SOLVER.CHECKPOINT_PERIOD", 3, "--num-gpus", 2
        )
    )
    (tmp_path / "one").mkdir()
    for name in STAGE_OUTPUTS[::2]:
        shutil.copy(tmp_path / "two" / name, tmp_path / "one")
    train(build_proca_config(tmp_path / "one", *overrides))
    for name in STAGE_OUTPUTS[1::2]:
        expected, actual = (load_file(tmp_path / directory / name) for directory in ("one", "two"))
        assert all(
            compute_relative_error(actual[key], expected[key].double()) < 1e-3 for key in expected
        )
