"""Self-training and distillation, through the trainer and the CLI."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from clipgap import Predictor, config_for_data, evaluate, load_config, train
from clipgap.adaptation.stages import build_run_stages
from clipgap.cli import main
from clipgap.detection.pseudo_labeler import DetectionPseudoLabeler
from clipgap.engine import model_file
from clipgap.errors import UserError
from tests.classification_data import build_linear_config
from tests.dense_data import TINY_DENSE, build_dense_config
from tests.detection_data import generate_scenes, write_images, write_voc
from tests.helpers import (
    TINY_CLIP,
    assert_same_tensors,
    build_tiny_config,
    get_error_message,
    interrupt_training,
)
from tests.segmentation_data import build_proca_config
from tests.video_data import write_video

LOW_THRESHOLD = "ADAPTATION.THRESHOLD", 0.011  # The tiny teachers are barely trained.


@pytest.fixture
def footage(tmp_path):
    write_images(tmp_path / "footage/night_sunny", generate_scenes(3))
    write_video(tmp_path / "footage/clip.mp4", range(40))
    return tmp_path / "footage"


def build_student_config(directory, teacher, footage, overrides=""):
    cfg = build_dense_config(directory, overrides)
    cfg.ADAPTATION.update(TEACHER=str(teacher), UNLABELED=[str(footage)], THRESHOLD=0.1)
    return cfg


def list_stage_names(cfg):
    return [stage.name for stage in build_run_stages(cfg)]


def test_interrupted_labeling_and_training_resume_exactly(
    fitted_path, footage, tmp_path, monkeypatch
):
    expected = train(build_student_config(tmp_path / "a", fitted_path, footage))
    cfg = build_student_config(tmp_path / "b", fitted_path, footage)
    write_labels, paths = DetectionPseudoLabeler.write_labels, []

    def write_or_interrupt(*args):
        paths.append(args[-1].stem)
        if len(paths) == 4:
            raise KeyboardInterrupt
        return write_labels(*args)

    monkeypatch.setattr(DetectionPseudoLabeler, "write_labels", write_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(cfg)
    interrupt_training(cfg, after=3, resume=True)
    cfg.ADAPTATION.UNLABELED = [str(footage.rename(tmp_path / "moved"))]
    assert_same_tensors(train(cfg, resume=True), expected)
    assert paths == list("0123234")  # 3 images and 2 frames, with a checkpoint after every 2.

    control_cfg = build_student_config(tmp_path / "c", fitted_path, tmp_path / "moved")
    control_cfg.ADAPTATION.CONTROL = True
    assert_same_tensors(train(control_cfg), train(build_dense_config(tmp_path / "d")))
    weights = (load_file(x)["head.regressor.weight"] for x in (expected, train(control_cfg)))
    assert not torch.equal(*weights)


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("ADAPTATION.FRAME_INTERVAL", 2.0, "frames labels student"),
        ("ADAPTATION.MAX_FRAMES", 2, "frames labels student"),
        ("ADAPTATION.TEACHER_OVERRIDES", ["SOLVER.BASE_LR", 0.5], "teacher labels student"),
        ("ADAPTATION.TEACHER_OVERRIDES", ["INPUT.MIN_SIZE_TEST", 64], "labels student"),
        ("ADAPTATION.THRESHOLD", 0.5, "labels student"),
        ("ADAPTATION.ITER_FACTOR", 0.5, "student"),
        ("SOLVER.BASE_LR", 0.5, "teacher labels student"),
        ("RUN.LOG_PERIOD", 3, ""),
    ],
)
def test_a_key_invalidates_its_stage_and_the_dependent_ones(key, value, expected, footage):
    cfg = build_student_config("unused", "", footage)
    before = {stage.name: stage.fingerprint for stage in build_run_stages(cfg)}
    cfg.merge_from_list([key, value])
    changed = [x.name for x in build_run_stages(cfg) if x.fingerprint != before[x.name]]
    assert changed == expected.split()


def test_changed_footage_or_missing_outputs_are_detected(fitted_path, footage, tmp_path):
    cfg = build_student_config(tmp_path / "run", fitted_path, footage)
    train(cfg, until="labels")
    outputs = [*(tmp_path / "run").glob("frames/*.jpg"), tmp_path / "run/labels/0.safetensors"]
    for path in outputs:
        path.unlink()
    train(cfg, until="labels")
    assert len(outputs) == 3 and all(path.exists() for path in outputs)
    write_video(footage / "clip.mp4", range(10))
    with pytest.raises(UserError, match="unlabeled footage was"):
        train(cfg)
    train(cfg, overwrite=True, until="labels")
    assert [path.name for path in tmp_path.glob("run/frames/*")] == ["0_000000000.jpg"]


def test_self_training_continues_from_its_teacher_and_reports_adaptation(
    footage, dataset_root, tmp_path, caplog
):
    shutil.copy(next((dataset_root / "diverseWeather/dusk_rainy").rglob("*.jpg")), footage)
    overrides = ["ADAPTATION.UNLABELED", [str(footage)], "SOLVER.BASE_LR", 1e-6]
    overrides += ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0, "ADAPTATION.THRESHOLD", 1e-30]
    cfg = build_tiny_config(tmp_path / "run", *overrides, "SOLVER.MAX_ITER", 8)
    assert list_stage_names(cfg) == ["frames", "augmentations", "teacher", "labels", "student"]
    path = train(cfg)
    teacher_path = path.with_name("teacher.safetensors")
    key = "roi_heads.box_predictor.bbox_pred.weight"
    torch.testing.assert_close(
        load_file(path)[key], load_file(teacher_path)[key], atol=1e-5, rtol=0
    )
    assert [model_file.read_config(x).SOLVER.MAX_ITER for x in (teacher_path, path)] == [8, 2]
    assert str(tmp_path).encode() not in path.read_bytes()

    results = evaluate(load_config(overrides=["OUTPUT_DIR", tmp_path / "eval"], weights=path))
    assert {row.title: row.unseen for row in results.domains} == {
        "daytime_clear (source)": False,
        "night_sunny (adapted)": True,
        "dusk_rainy (adapted to its images)": False,
        "night_rainy": True,
        "daytime_foggy": True,
    }
    assert "1 of 3 images were among the unlabeled" in (tmp_path / "eval/log.txt").read_text()


def test_train_command_trains_a_teacher_of_another_size(footage, tmp_path):
    write_voc(tmp_path / "day", generate_scenes(6))
    teacher_overrides = f"{TINY_DENSE} MODEL.VIT.DEPTH 1 SOLVER.MAX_ITER 2".split()
    output_directory = tmp_path / "run"
    command = ["train", "--data", f"day={tmp_path / 'day'}", "--output", output_directory]
    overrides = [*TINY_CLIP, *TINY_DENSE.split(), "SOLVER.MAX_ITER", 3, *LOW_THRESHOLD]
    overrides += ["ADAPTATION.TEACHER_OVERRIDES", json.dumps(teacher_overrides)]
    options = ["--model", "nano", "--teacher", "small", "--unlabelled", footage / "clip.mp4"]
    main(list(map(str, [*command, *options, *overrides])))
    paths = [output_directory / f"{name}.safetensors" for name in ("teacher", "model")]
    teacher, student = (Predictor(path).cfg for path in paths)
    assert "dinov2" in teacher.MODEL.TIMM.NAME and "mobilenet" in student.MODEL.TIMM.NAME
    assert (teacher.SOLVER.MAX_ITER, student.SOLVER.MAX_ITER) == (2, 3)
    assert "2 unlabeled images, from clip" in (output_directory / "report.html").read_text()
    times = [path.stat().st_mtime_ns for path in paths]
    train(load_config(output_directory / "config.yaml"))
    assert [path.stat().st_mtime_ns for path in paths] == times


@pytest.mark.parametrize(
    ("options", "expected_teacher"),
    [({}, ""), ({"model": "nano"}, "robust_mini"), ({"model": "small"}, "")],
)
def test_unlabelled_selects_the_default_teacher(options, expected_teacher, footage, tmp_path):
    write_voc(tmp_path / "day", generate_scenes(6))
    cfg = config_for_data({"day": tmp_path / "day"}, unlabelled=[footage], **options)
    frames, teacher, _, student = build_run_stages(cfg)
    assert expected_teacher == cfg.ADAPTATION.TEACHER and len(frames.files) == 4
    assert student.is_warm_start == (not expected_teacher)
    # The teacher is the model that the same command would train without footage.
    plain_cfg = config_for_data({"day": tmp_path / "day"}, **{} if expected_teacher else options)
    assert teacher.fingerprint == build_run_stages(plain_cfg)[0].fingerprint


def test_distillation_without_footage_labels_the_source_images(fitted_path, tmp_path):
    cfg = build_dense_config(tmp_path, f"ADAPTATION.TEACHER {fitted_path} DATA.CLASSES [car,bus]")
    cfg.ADAPTATION.THRESHOLD = 0.05
    assert list_stage_names(cfg) == ["labels", "student"]
    history = model_file.read_history(train(cfg))
    assert len(list(tmp_path.glob("labels/*.safetensors"))) == 10
    assert history.domains == {"daytime_clear"} and not len(history.unlabeled_images)


def test_segmenter_learns_from_a_teacher(segmenter_path, footage, tmp_path):
    overrides = ["PROCA.TARGET", [], "ADAPTATION.TEACHER", segmenter_path, *LOW_THRESHOLD]
    cfg = build_proca_config(tmp_path / "run", *overrides, "ADAPTATION.UNLABELED", [str(footage)])
    assert len(model_file.read_history(train(cfg)).unlabeled_images) == 5
    labels = build_run_stages(cfg)[-2].load().samples[0]
    expected = Predictor(segmenter_path)(labels.path).labels
    assert (labels.read_labels() == expected).mean() > 0.999


def test_classifier_self_trains(footage, tmp_path):
    overrides = [*LOW_THRESHOLD, "ADAPTATION.UNLABELED", [str(footage)]]
    cfg = build_linear_config(tmp_path / "run", *overrides, "CLASSIFIER.LEAVE_ONE_OUT", False)
    teacher = Predictor(train(cfg).with_name("teacher.safetensors"))
    samples = build_run_stages(cfg)[-2].load().samples
    assert [x.classes[x.label] for x in samples] == [teacher(x.path).name for x in samples]
    assert len(samples) == 5


def test_train_command_names_invalid_teachers_and_footage(
    fitted_path, segmenter_path, footage, tmp_path, capsys
):
    write_voc(tmp_path / "day", generate_scenes(4, {"car": "tram"}))
    command = ["train", "--data", tmp_path / "day", "--output", tmp_path / "run"]
    for args, expected in [
        (["--teacher", "huge"], "nano, small, base, two-stage, a model file or a config"),
        (["--teacher", tmp_path / "a.safetensors"], "There is no model file"),
        (["--teacher", segmenter_path], "RUN.TASK=segmentation"),
        (["--teacher", fitted_path], "lacks the classes tram"),
        (["--teacher", "sdgod_mini"], "has several stages"),
        (["--unlabelled", tmp_path / "missing"], "No such file"),
        (["--unlabelled", tmp_path], "is inside the unlabeled data"),
        (["--unlabelled", footage, "--time-budget", 5], "a single stage"),
        (["--teacher", "nano", "ADAPTATION.ITER_FACTOR", 1], "Set SOLVER.MAX_ITER instead"),
        (["ADAPTATION.MAX_FRAMES", 5], "has no effect without"),
    ]:
        assert expected in get_error_message(capsys, [*command, *args])
