"""Format detection, readers and `check-data` for custom datasets."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clipgap.cli import main
from clipgap.data.class_names import ClassMatcher
from clipgap.data.formats import discovery
from clipgap.data.formats.discovery import (
    Reader,
    detect_format,
    register_reader,
)
from clipgap.data.formats.file_index import DatasetIndex
from clipgap.data.holdout import count_splits, select_records
from clipgap.detection.data.custom import build_box_samples, read_annotations
from clipgap.errors import UserError
from clipgap.evaluation.average_precision import Detections, rank_detections
from clipgap.evaluation.coco import compute_coco_metrics
from tests.classification_data import write_classes
from tests.detection_data import (
    WRITERS,
    add_formatting_noise,
    generate_scenes,
    list_classes,
    write_bdd,
    write_coco,
    write_images,
    write_text_file,
    write_voc,
    write_yolo,
)
from tests.helpers import truncate_image
from tests.segmentation_data import save_image

SCENES = generate_scenes()
CLASSES = list_classes(SCENES)


def load_samples(path, classes=CLASSES):
    dataset_index = detect_format(path)
    read_annotations(dataset_index, dataset_index.records)
    return build_box_samples(
        dataset_index, dataset_index.records, ClassMatcher(classes)
    ), dataset_index


def assert_samples_match(samples, scenes):
    for sample, (_, boxes) in zip(samples, scenes.values(), strict=True):
        assert [CLASSES[index] for index in sample.classes] == [name for name, _ in boxes]
        expected = np.reshape([box for _, box in boxes], (-1, 4))
        np.testing.assert_allclose(sample.boxes, expected, atol=1e-6)


@pytest.mark.parametrize("add_noise", [False, True])
@pytest.mark.parametrize("label_format", WRITERS)
def test_detect_format_reads_same_boxes_from_every_format(label_format, add_noise, tmp_path):
    WRITERS[label_format](tmp_path / "set", SCENES)
    samples, dataset_index = load_samples(
        add_formatting_noise(tmp_path / "set") if add_noise else tmp_path / "set"
    )
    assert_samples_match(samples, SCENES)
    assert not (
        dataset_index.issues.errors or dataset_index.issues.skipped or dataset_index.issues.warnings
    )


COORDINATES, SIDE_LENGTHS = st.integers(0, 30), st.integers(1, 30)


@given(
    st.lists(
        st.tuples(st.sampled_from(CLASSES), COORDINATES, COORDINATES, SIDE_LENGTHS, SIDE_LENGTHS),
        min_size=1,
    )
)
def test_arbitrary_boxes_round_trip_through_every_format(tmp_path_factory, rows):
    boxes = [(name, [x, y, x + width, y + height]) for name, x, y, width, height in rows]
    scenes = {"a": (Image.new("RGB", (61, 67)), boxes)}
    for writer in WRITERS.values():
        writer(root := tmp_path_factory.mktemp("any"), scenes)
        assert_samples_match(load_samples(root)[0], scenes)


LAYOUTS = {
    "roboflow yolo": (write_yolo, "{}/images", "{}/labels"),
    "ultralytics": (write_yolo, "images/{}", "labels/{}"),
    "darknet": (write_yolo, "{}", "{}"),
    "roboflow coco": (write_coco, "{}", "{}/_annotations.coco.json"),
    "coco 2017": (write_coco, "{}2017", "annotations/instances_{}2017.json"),
    "bdd100k": (write_bdd, "images/100k/{}", "labels/det_20/det_{}.json"),
    "roboflow voc": (write_voc, "{}", "{}"),
    "voc by split": (write_voc, "{}/imgs", "{}/xmls"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_detect_format_separates_splits_with_identical_image_names(layout, tmp_path):
    writer, images, labels = LAYOUTS[layout]
    values = list(SCENES.values())
    splits = {"train": values[:3], "valid": values[3:5], "test": values[1:2]}
    splits = {
        split: {str(i): scene for i, scene in enumerate(split_scenes)}
        for split, split_scenes in splits.items()
    }
    for split, scenes in splits.items():
        options = {"classes": CLASSES} if writer is write_yolo else {}
        writer(tmp_path, scenes, images.format(split), labels.format(split), **options)
    _, dataset_index = load_samples(tmp_path)
    assert not dataset_index.issues.errors
    for split, scenes in zip(("train", "val", "test"), splits.values(), strict=True):
        assert_samples_match(
            build_box_samples(
                dataset_index, select_records(dataset_index, split), ClassMatcher(CLASSES)
            ),
            scenes,
        )
    if writer is write_yolo:  # One split, with data.yaml and the labels outside its directory.
        assert_samples_match(load_samples(tmp_path / images.format("valid"))[0], splits["valid"])
    elif writer is not write_voc:
        assert_samples_match(load_samples(tmp_path / labels.format("valid"))[0], splits["valid"])


def test_detect_format_does_not_pair_orphan_label_with_other_directory(tmp_path):
    for camera in ("north", "south"):
        write_yolo(tmp_path, SCENES, f"{camera}/images", f"{camera}/labels")
    name = next(iter(SCENES))
    (tmp_path / f"north/images/{name}.png").unlink()
    (tmp_path / f"south/labels/{name}.txt").unlink()
    samples, dataset_index = load_samples(tmp_path)
    assert not len(samples[0].boxes) and "north" in dataset_index.issues.skipped[0]


def test_detect_format_reads_splits_from_list_files(tmp_path):
    names = list(SCENES)
    write_voc(tmp_path / "voc", SCENES)
    for split, split_names in {
        "trainval": names[:4],
        "val": names[3:4],
        "test": names[4:5],
    }.items():
        write_text_file(tmp_path / f"voc/ImageSets/Main/{split}.txt", "\n".join(split_names))
    assert count_splits(detect_format(tmp_path / "voc")) == {"train": 3, "val": 1, "test": 1}

    write_yolo(tmp_path / "yolo", SCENES)
    write_text_file(tmp_path / "yolo/holdout.txt", f"C:\\elsewhere\\images\\{names[0]}.png")
    write_text_file(
        tmp_path / "yolo/rest.txt", "\n".join(f"./images/{name}.png" for name in names[1:])
    )
    dataset_yaml = (
        f"train: /content/set/rest.txt\nval: holdout.txt\nnames: {dict(enumerate(CLASSES))}"
    )
    write_text_file(tmp_path / "yolo/data.yaml", dataset_yaml)
    assert count_splits(detect_format(tmp_path / "yolo/data.yaml")) == {"train": 5, "val": 1}


def test_detect_format_keeps_yaml_class_names_as_strings(tmp_path):
    write_yolo(tmp_path, SCENES)
    write_text_file(tmp_path / "data.yaml", "names:\n  0: no\n  1: 010\n  2: null\n  3: 1.50\n")
    assert list(detect_format(tmp_path).classes.values()) == ["no", "010", "null", "1.50"]


@pytest.mark.parametrize("label_format", WRITERS)
def test_detect_format_applies_exif_orientation_for_every_format(label_format, tmp_path):
    WRITERS[label_format](tmp_path, SCENES)
    exif = Image.Exif()
    exif[0x0112] = 6
    for path in tmp_path.rglob("*.png"):
        Image.open(path).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    samples, _ = load_samples(tmp_path)
    assert_samples_match(samples, SCENES)
    assert np.array_equal(samples[0].read(), next(iter(SCENES.values()))[0])


def run_check_data(capsys, path, output_directory, *args):
    """Return the exit status and output of `check-data`. Assert that `path` is unmodified."""
    original_mtimes = {file: file.stat().st_mtime_ns for file in path.rglob("*")}
    try:
        main(["check-data", str(path), "--output", str(output_directory), *args])
        status = 0
    except SystemExit as error:
        status = error.code
    assert {file: file.stat().st_mtime_ns for file in path.rglob("*")} == original_mtimes
    return status, "".join(capsys.readouterr())


def test_check_data_reports_all_errors_in_one_run(tmp_path, capsys):
    root, names = tmp_path / "set", list(SCENES)
    write_yolo(root, SCENES)
    assert run_check_data(capsys, root, tmp_path)[0] == 0
    assert Image.open(tmp_path / "contact_sheet.jpg").width > 1000
    write_text_file(root / f"labels/{names[0]}.txt", "0 0.5 0.5 0.1 0.1\n9 0.5 0.5 0.1 0.1")
    write_text_file(root / f"labels/{names[1]}.txt", "0 120 80 30 30")
    write_text_file(root / f"labels/{names[2]}.txt", "0 0,5 0,5 0,1 0,1")
    write_text_file(root / f"labels/{names[3]}.txt", "0 0.5 0.5 0 0.1")
    write_text_file(root / "labels/orphan.txt", "0 0.5 0.5 0.1 0.1")
    truncate_image(root / f"images/{names[4]}.png")
    shutil.copy(root / f"images/{names[5]}.png", root / "images/duplicate.png")
    status, output = run_check_data(capsys, root, tmp_path)
    expected = [
        f"{names[0]}.txt, line 2: class id 9 is not among",
        f"{names[1]}.txt, line 1: coordinates must be fractions",
        f"{names[2]}.txt, line 1: '0,5' is not a number",
        f"{names[3]}.txt: ignoring 1 boxes",
        f"{names[4]}.png: image file is truncated",
        "orphan.txt: no image with this name",
        "are identical files",
        "has 5 errors",
    ]
    assert status == 2 and [message for message in expected if message not in output] == []


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda coco: coco["annotations"][1].update(bbox=[1, 2, 3]), "annotation 2: bbox must be"),
        (lambda coco: coco["annotations"][0].update(bbox=[1, 2, None, 4]), "None is not a number"),
        (lambda coco: coco["annotations"][0].update(category_id=99), "unknown category_id 99"),
        (lambda coco: coco["images"][0].update(id=1), "the same id"),
        (lambda coco: coco["images"][0].update(file_name="missing.jpg"), "missing.jpg: listed in"),
        (lambda coco: coco.pop("categories"), "missing key 'categories'"),
        (lambda coco: coco.update(images=7), "is not valid COCO JSON"),
    ],
)
def test_check_data_reports_invalid_coco_file(corrupt, expected_message, tmp_path, capsys):
    write_coco(tmp_path / "set", SCENES, labels="labels.json")
    content = json.loads((tmp_path / "set/labels.json").read_text())
    corrupt(content)
    write_text_file(tmp_path / "set/labels.json", json.dumps(content))
    status, output = run_check_data(capsys, tmp_path / "set", tmp_path)
    assert status == 2 and expected_message in output and "labels.json" in output


def test_check_data_validates_label_maps_and_class_directories(
    camvid_directory, shapes_directory, tmp_path, capsys
):
    status, output = run_check_data(capsys, shapes_directory / "dark", tmp_path)
    assert status == 0 and "class directories" in output and "red_ring" in output
    status, output = run_check_data(capsys, camvid_directory / "day_train", tmp_path)
    assert status == 0 and "label maps" in output and "12 classes" in output
    shutil.copy(shapes_directory / "dark/bar/0.png", camvid_directory / "day_train/labels/0.png")
    save_image(np.zeros((9, 90), np.uint8), camvid_directory / "day_train/labels/1.png")
    status, output = run_check_data(capsys, camvid_directory / "day_train", tmp_path)
    assert status == 2 and "0.png is a color mask" in output and "1.png is 90×9" in output


def test_detect_format_requires_task_when_ambiguous(tmp_path):
    write_voc(tmp_path, SCENES)
    for name, (image, _) in SCENES.items():
        save_image(Image.new("L", image.size), tmp_path / f"SegmentationClass/{name}.png")
    with pytest.raises(UserError, match="--task detection or --task segmentation"):
        detect_format(tmp_path)
    for task in ("detection", "segmentation"):
        assert [record.image.parent.name for record in detect_format(tmp_path, task).records] == [
            "JPEGImages"
        ] * 6


def test_detect_format_is_not_misled_by_mask_or_split_directory_names(tmp_path):
    write_classes(tmp_path / "faces", classes=["with_mask", "without_mask"])
    write_text_file(tmp_path / "faces/README.txt", "Two classes.")
    assert detect_format(tmp_path / "faces").task == "classification"
    for split in ("train", "val"):
        write_images(tmp_path / "unlabeled/images" / split, SCENES)
    with pytest.raises(UserError, match="12 images, but no labels"):
        detect_format(tmp_path / "unlabeled")


def test_detect_format_reads_bdd_with_one_file_per_image(tmp_path):
    write_bdd(tmp_path, SCENES)
    for frame in json.loads((tmp_path / "labels/det.json").read_text()):
        name = frame["name"].removesuffix(".png")
        content = {"name": name, "frames": [{"timestamp": 1, "objects": frame.get("labels", [])}]}
        write_text_file(tmp_path / f"labels/{name}.json", json.dumps(content))
    (tmp_path / "labels/det.json").unlink()
    assert_samples_match(load_samples(tmp_path)[0], SCENES)


def test_detections_in_crowd_regions_are_ignored(tmp_path):
    boxes = [("car", [0, 0, 10, 10]), ("car", [20, 20, 60, 60])]
    write_coco(tmp_path, {"a": (Image.new("L", (64, 64)), boxes)}, labels="labels.json")
    content = json.loads((tmp_path / "labels.json").read_text())
    content["annotations"][1]["iscrowd"] = 1
    write_text_file(tmp_path / "labels.json", json.dumps(content))
    samples, _ = load_samples(tmp_path, ["car"])
    predicted_boxes = np.array([[25.0, 25, 35, 35], [0, 0, 10, 10], [0, 40, 10, 50]])
    detections = Detections(
        np.zeros(3, int), predicted_boxes, np.array([0.9, 0.8, 0.7]), np.zeros(3, int)
    )
    (ranking,) = rank_detections(samples, detections, 1)
    assert ranking.is_true_positive.tolist() == [True, False] and ranking.gt_counts.tolist() == [1]
    assert compute_coco_metrics(samples, detections, 1)["COCO AP"] == pytest.approx(100)


def test_detect_format_reads_roboflow_masks_and_class_csv(tmp_path):
    for split in ("train", "valid"):
        save_image(Image.new("RGB", (8, 8)), tmp_path / split / "a.jpg")
        save_image(Image.new("L", (8, 8)), tmp_path / split / "a_mask.png")
        write_text_file(
            tmp_path / split / "_classes.csv", "Pixel Value, Class\r\n0, background\r\n2, crack\r\n"
        )
    dataset_index = detect_format(tmp_path)
    assert dataset_index.classes == {0: "background", 2: "crack"}
    assert count_splits(dataset_index) == {"train": 1, "val": 1}


def test_register_reader_makes_format_detectable(tmp_path, monkeypatch):
    def read_box_files(file_index, label_file):
        dataset_index = DatasetIndex("detection", "box files")
        sources = [(path, path.stem) for path in file_index.files[".boxes"]]
        dataset_index.records = file_index.pair_labels(sources, dataset_index.issues)
        return [dataset_index] if sources else []

    write_images(tmp_path / "images", SCENES)
    label_paths = [tmp_path / f"labels/{name}.boxes" for name in SCENES]
    for path in label_paths:
        write_text_file(path, "")
    with pytest.raises(UserError, match="6 images, but no labels"):
        detect_format(tmp_path)

    monkeypatch.setattr(discovery, "_READERS", dict(discovery._READERS))  # Restored on teardown.
    register_reader(
        Reader(
            name="boxes",
            task="detection",
            description="one .boxes file per image",
            read=read_box_files,
        )
    )
    dataset_index = detect_format(tmp_path)
    assert (dataset_index.task, dataset_index.format) == ("detection", "box files")
    assert [record.source for record in dataset_index.records] == label_paths
    assert [record.image.stem for record in dataset_index.records] == list(SCENES)
