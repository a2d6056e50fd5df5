"""`eval` with exported files."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from clipgap import evaluate, load_config, load_model, train
from clipgap.cli import main
from clipgap.engine.model_file import read_config
from clipgap.errors import UserError
from tests.classification_data import build_linear_config
from tests.exported_data import draw_white_box, write_graph
from tests.helpers import build_tiny_command, get_error_message


def write_export(path, task, model_path):
    return write_graph(
        path, task, model_path=model_path, classes=read_config(model_path).DATA.CLASSES
    )


def run_eval(weights, *args):
    main(["eval", "--weights", str(weights), *map(str, args)])
    return json.loads((weights.parent / "results.json").read_text())


@pytest.fixture
def box_directory(tmp_path, detector_path):
    """Return a YOLO dataset in which the white box of each image has the model's first class."""
    root = tmp_path / "boxes"
    for name in ("images", "labels"):
        (root / name).mkdir(parents=True)
    (root / "classes.txt").write_text(read_config(detector_path).DATA.CLASSES[0])
    for index, x in enumerate((20, 60, 100)):
        pixels = draw_white_box(200, 100, (x, 20, x + 40, 80))
        Image.fromarray(pixels).save(root / f"images/{index}.png")
        (root / f"labels/{index}.txt").write_text(f"0 {(x + 20) / 200} 0.5 0.2 0.6")
    return root


def test_eval_scores_an_exported_detector(detector_path, box_directory, tmp_path, capsys):
    path = write_export(tmp_path / "a.xml", "detection", detector_path)
    args = ["--data", box_directory, "EVAL.RESAMPLES", 0]
    results = run_eval(path, *args)
    assert results["unseen_mean"] == pytest.approx(100)
    assert "in openvino" in results["protocol"] and "96×64" in results["protocol"]
    assert "scores above 0.2;" in results["protocol"] and (tmp_path / "report.html").exists()
    run_eval(path, *args)
    assert capsys.readouterr().err.count("Re-scoring") == 1
    with path.with_suffix(".bin").open("ab") as file:
        file.write(b"0")
    run_eval(path, *args)
    assert "Re-scoring" not in capsys.readouterr().err


def test_eval_of_an_exported_file_excludes_training_images(
    detector_path, weather_directory, box_directory, tmp_path, capsys
):
    training_image = min(weather_directory.glob("daytime_clear/**/*train*.jpg"))
    shutil.copy(training_image, box_directory / "images/copy.jpg")
    shutil.copy(box_directory / "labels/0.txt", box_directory / "labels/copy.txt")
    path = write_export(tmp_path / "a.onnx", "detection", detector_path)
    results = run_eval(path, "--data", box_directory, "--runtime", "onnxruntime")
    assert "1 of 4 images were used in training" in capsys.readouterr().err
    assert "in onnxruntime" in results["protocol"]


def test_eval_scores_an_exported_segmenter(segmenter_path, camvid_directory, tmp_path):
    for image_path in (camvid_directory / "dusk_test/images").iterdir():
        with Image.open(image_path) as image:
            width, height = image.size
        labels = np.ones((height, width), np.uint8)
        labels[height // 2 :] = 2
        Image.fromarray(255 * np.eye(3, dtype=np.uint8)[labels]).save(image_path)
        Image.fromarray(labels).save(camvid_directory / f"dusk_test/labels/{image_path.stem}.png")
    path = write_export(tmp_path / "a.onnx", "segmentation", segmenter_path)
    results = evaluate(load_config(overrides=["OUTPUT_DIR", tmp_path / "out"], weights=path))
    assert results.unseen_mean.value > 95


def test_eval_scores_an_exported_classifier_unless_it_saw_the_domain(tmp_path):
    for domain in ("a", "b", "c"):
        for index, name in enumerate(["ash", "birch", "cedar"] * 2):
            (directory := tmp_path / "colors" / domain / name).mkdir(parents=True, exist_ok=True)
            pixels = np.random.default_rng([ord(domain), index]).integers(99, size=(64, 64, 3))
            pixels[..., index % 3] += 150
            Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    a, b, c = (str(tmp_path / "colors" / domain) for domain in "abc")
    overrides = ["DATASETS.TRAIN", [a, b], "DATASETS.TEST", [c], "SOLVER.MAX_ITER", 1]
    overrides += ["CLASSIFIER.LEAVE_ONE_OUT", True, "CLASSIFIER.HELD_OUT", ["a"]]
    model_path = train(build_linear_config(tmp_path / "run", *overrides))
    path = write_export(tmp_path / "a.onnx", "classification", model_path)
    assert run_eval(path, "--data", c)["unseen_mean"] == 100
    with pytest.raises(UserError, match="were trained on a"):
        evaluate(load_config(None, ["DATASETS.TEST", [a], "OUTPUT_DIR", tmp_path], weights=path))


@pytest.mark.parametrize("override", ["TEST.DETECTIONS_PER_IMAGE 5", "RUN.PRECISION bf16"])
def test_eval_rejects_keys_that_the_export_fixed(override, detector_path, tmp_path, capsys):
    path = write_export(tmp_path / "a.onnx", "detection", detector_path)
    message = get_error_message(capsys, ["eval", "--weights", path, *override.split()])
    assert override.split()[0] in message and str(path) in message


def test_training_and_load_model_reject_an_exported_file(detector_path, tmp_path, capsys):
    path = write_export(tmp_path / "a.onnx", "detection", detector_path)
    command = build_tiny_command("train", tmp_path / "run", "MODEL.WEIGHTS", path)
    assert "is an exported file" in get_error_message(capsys, command)
    with pytest.raises(UserError, match="is an exported file"):
        load_model(path)
    with pytest.raises(UserError, match="earlier release"):
        load_config(weights=write_graph(tmp_path / "old.onnx"))
