"""`clipgap label`, and its selection of images."""

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools.coco import COCO

from clipgap import Predictor, config_for_data
from clipgap.adaptation.selection import compute_class_uncertainty, select_images
from clipgap.cli import main
from clipgap.data.images import read_rgb
from clipgap.engine.task import load_split
from tests.detection_data import generate_scenes, write_images
from tests.helpers import get_error_message
from tests.video_data import write_video

THRESHOLD = 0.1


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory, scenes = tmp_path_factory.mktemp("inputs"), generate_scenes(3)
    write_images(directory / "a", scenes)
    first, second, _ = (image for image, _ in scenes.values())
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    first.save(directory / "rotated.jpg", exif=exif)
    second.save(directory / "frame 0 é.bmp")  # The same stem as in a/.
    (directory / "bad.jpg").write_text("text")
    write_video(directory / "clip.mp4", range(30))
    return directory


def run_label(weights, inputs, output_directory, *args):
    command = ["label", "--weights", weights, inputs, "--output", output_directory, *args]
    main(list(map(str, [*command, "--threshold", THRESHOLD])))


def read_dataset(directory):
    cfg = config_for_data({"a": f"{directory}:all"})
    return {
        sample.path.name: (sample.boxes.tolist(), [cfg.DATA.CLASSES[i] for i in sample.classes])
        for sample in load_split(cfg, cfg.DATASETS.TRAIN[0]).samples
    }


def test_both_formats_read_back_as_the_predicted_boxes(fitted_path, inputs, tmp_path):
    for label_format in ("coco", "yolo"):
        run_label(fitted_path, inputs, tmp_path / label_format, "--format", label_format)
    coco, yolo = read_dataset(tmp_path / "coco"), read_dataset(tmp_path / "yolo")
    assert len(coco) == 7 and coco.keys() == yolo.keys() > {"clip_000001000.jpg", "rotated.jpg"}
    for name, (boxes, classes) in coco.items():
        assert yolo[name][1] == classes
        np.testing.assert_allclose(yolo[name][0], boxes, atol=1e-6)
    expected = Predictor(fitted_path, threshold=THRESHOLD)(inputs / "rotated.jpg")
    assert len(expected) and coco["rotated.jpg"][1] == expected.names
    np.testing.assert_allclose(coco["rotated.jpg"][0], expected.boxes, atol=1 / 16)

    dataset = COCO(tmp_path / "coco/annotations/instances_train.json")
    assert len(dataset.anns) == sum(len(boxes) for boxes, _ in coco.values())
    for record in dataset.imgs.values():  # Sizes must hold in tools that ignore EXIF.
        pixels = read_rgb(tmp_path / "coco/images/train" / record["file_name"], apply_exif=False)
        assert pixels.shape[:2] == (record["height"], record["width"])
    cfg = config_for_data({"a": tmp_path / "yolo"})  # Its `val` repeats `train`.
    training, held_out = (
        {sample.path for sample in load_split(cfg, names[0]).samples}
        for names in (cfg.DATASETS.TRAIN, cfg.DATASETS.TEST)
    )
    assert len(training) > len(held_out) > 0 and training.isdisjoint(held_out)
    assert not list(tmp_path.glob("*/.partial*"))


def test_select_limits_the_dataset_and_a_rerun_keeps_it(fitted_path, inputs, tmp_path, capsys):
    run_label(fitted_path, inputs, tmp_path, "--select", 2)
    assert len(read_dataset(tmp_path)) == 2
    command = ["label", "--weights", fitted_path, inputs, "--output"]
    assert "is not empty" in get_error_message(capsys, [*command, tmp_path])
    assert "is inside the input" in get_error_message(capsys, [*command, inputs / "new"])


def test_label_names_invalid_inputs(fitted_path, segmenter_path, inputs, tmp_path, capsys):
    command = ["label", "--output", tmp_path, "--weights"]
    assert "must be a detector" in get_error_message(capsys, [*command, segmenter_path, inputs])
    message = get_error_message(capsys, [*command, fitted_path, inputs / "bad.jpg"])
    assert "bad.jpg: not an image" in message and not list(tmp_path.glob("[!.]*"))


def test_uncertainty_peaks_at_the_threshold():
    scores, classes = np.array([0.4, 1.0, 0.2, 0.7, 0.0]), np.array([0, 0, 1, 1, 2])
    np.testing.assert_allclose(compute_class_uncertainty(scores, classes, 4, 0.4), [1, 0.5, 0, 0])


def test_selection_prefers_uncertain_images_of_different_scenes():
    uncertainties = np.array([[9, 0], [10, 0], [5, 0], [0, 0], [0, 4]], float)
    descriptors = np.array([[0, 0.01], [0, 0], [1, 0], [0, 1], [-1, 0]])
    # The last image has a rare class, and the first is almost a copy of the second.
    assert select_images(uncertainties, descriptors, 3) == [1, 4, 2]
    assert sorted(select_images(0 * uncertainties, 0 * descriptors, 9)) == [0, 1, 2, 3, 4]
