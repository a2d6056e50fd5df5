"""Label files in unsupported formats are errors, and skipped files are reported."""

import json

import numpy as np
import pytest
from PIL import Image

from clipgap.data.formats.discovery import detect_format
from clipgap.errors import UserError
from tests.box_format_data import write_labelme, write_labelme_file
from tests.detection_data import write_coco, write_images, write_text_file, write_yolo

PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8))
SCENES = {f"img_{index}": (PHOTO, [("bus", [2, 3, 12, 13])]) for index in range(3)}
VIA_REGION = {"shape_attributes": {"name": "rect", "x": 1, "y": 2, "width": 3, "height": 4}}


@pytest.fixture
def root(tmp_path):
    """Return a directory with cat/img_N.png and dog/img_N.png."""
    for name in ("cat", "dog"):
        write_images(tmp_path / "set" / name, SCENES)
    return tmp_path / "set"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cars.mat", "MATLAB 5.0"),
        ("data/train.tfrecord-00000-of-00010", ""),
        ("part-0.parquet", "PAR1"),
        ("sheet.XLSX", "PK"),
        ("labels.zip", "PK"),
        ("train.jsonl.gz", ""),
        ("crowd.odgt", json.dumps({"ID": "x", "gtboxes": [{"fbox": [1, -2, 3, 4]}]})),
        ("metadata.jsonl", json.dumps({"file_name": "cat/img_0.png", "text": "a cat"})),
        ("via.json", json.dumps({"k": {"filename": "img_0.png", "regions": [VIA_REGION]}})),
        ("create_ml.json", json.dumps([{"image": "img_1.png", "annotations": []}])),
        ("export.json", json.dumps({"items": [{"rect": {"x": 1}}]})),
        (
            "frames.json",
            json.dumps([{"name": "cat/img_0.png", "objects": [{"quad": [1, 2, 3, 4]}]}]),
        ),
        ("annotations.json", "{}"),
        ("cat/ann/img_0.png.json", json.dumps({"objects": [], "tags": []})),
        ("cat/img_0.txt", "a cat on a sofa"),
        ("cat/img_0.pts", "version: 1"),
        ("dlib.xml", "<dataset><image file='img_0.png'><box top='1'/></image></dataset>"),
        ("gt_1.txt", "10,20,30,40,word"),
        ("table.csv", "image,breed\ncat/img_0.png,siamese\ncat/img_1.png,persian"),
        ("xywh.csv", "image,x,y,w,h,label\ncat/img_0.png,1,2,30,40,cat"),
        ("train.txt", "cat/img_0.png 1\ndog/img_0.png 1"),
    ],
)
def test_unsupported_label_file_is_error_unless_task_is_classification(name, content, root):
    write_text_file(root / name, content)
    with pytest.raises(UserError, match=f"Cannot read {root / name}.*--task classification"):
        detect_format(root)
    with pytest.raises(UserError, match=f"Cannot read {root / name}"):
        detect_format(root / name)
    dataset = detect_format(root, "classification")
    assert {record.category for record in dataset.records} == {"cat", "dog"}
    assert str(root / name) in dataset.issues.warnings[0]


@pytest.mark.parametrize(
    "shapes", [[], [{"label": "a", "shape_type": "point", "points": [[5, 5]]}]]
)
def test_labels_without_boxes_are_error(shapes, root):
    write_labelme_file(root / "cat/img_0.json", shapes, "img_0.png")
    with pytest.raises(UserError, match=r"Cannot read .*img_0\.json"):
        detect_format(root)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("README.txt", "Boxes such as 1 2 3 4 were cropped to give img_0.png."),
        ("LICENSE", "img_0.png by A. Author"),
        ("cat/Thumbs.db", "img_0.png"),
        ("notes.txt", "Collected on 2024-05-03 at 12:30, 1,200 images of 224 x 224 pixels."),
        ("download.zip", "PK"),
        ("classes.txt", "cat\ndog"),
        ("labels.txt", "0 Katze\n1 Hund"),
        ("label_map.json", json.dumps({"0": "cat", "1": "dog"})),
        ("dataset-metadata.json", json.dumps({"title": "Pets", "id": 123456})),
        ("make_labels.py", "SIZES = 1, 2, 3, 4"),
        (
            "index.csv",
            "path,label,id\ncat/img_0.png,cat,0\ncat/img_1.png,cat,0\ndog/img_0.png,dog,1",
        ),
    ],
)
def test_class_directories_tolerate_other_files(name, content, root):
    write_text_file(root / name, content)
    dataset = detect_format(root)
    assert (dataset.task, len(dataset.records), dataset.issues.warnings) == (
        "classification",
        6,
        [],
    )


@pytest.mark.parametrize("pattern", ["truth/img_{}.png", "manual/{}_expert1.bmp", "cat/{}_roi.png"])
def test_label_maps_with_unknown_names_are_not_classes(pattern, root):
    mask = Image.fromarray(np.tri(24, dtype=np.uint8))
    for index in range(3):
        (path := root / pattern.format(index)).parent.mkdir(exist_ok=True)
        mask.save(path)
    with pytest.raises(UserError, match=f"Cannot read {root / pattern.format(0)}"):
        detect_format(root)


def test_image_and_split_directories_are_not_classes(root):
    (root / "cat").rename(root / "images")
    with pytest.raises(UserError, match=f"Cannot read {root / 'dog/img_0.png'}"):
        detect_format(root)
    (root / "images").rename(root / "train2017")
    (root / "dog").rename(root / "val2017")
    with pytest.raises(UserError, match=f"^{root} has 6 images, but no labels"):
        detect_format(root)


@pytest.mark.parametrize("name", ["images/extra.png.json", "labels/extra.roi", "batch_2.jsonl"])
@pytest.mark.parametrize("writer", [write_yolo, write_coco])
def test_unsupported_labels_of_remaining_images_are_error(writer, name, tmp_path):
    writer(tmp_path, SCENES)
    PHOTO.save(tmp_path / "images/extra.png")
    assert detect_format(tmp_path).issues.errors == []
    write_text_file(tmp_path / name, json.dumps({"file": "extra.png", "box": [1, 2, 3, 4]}))
    (error,) = detect_format(tmp_path).issues.errors
    assert str(tmp_path / name) in error


def test_image_with_labels_in_other_format_is_not_yolo_background(tmp_path):
    write_yolo(tmp_path, SCENES)
    write_labelme(tmp_path / "images", {"extra": SCENES["img_0"]})
    (error,) = detect_format(tmp_path).issues.errors
    assert "extra.json: these labels are not in YOLO" in error


@pytest.mark.parametrize("task", ["classification", "detection"])
def test_skipped_files_are_named_and_counted(task, root):
    if task == "detection":
        write_yolo(root, SCENES, "cat")
    for name in ("clip.MP4", "img_0.CR2", "download", "Thumbs.db"):
        write_text_file(root / "cat" / name, "\0")
    dataset = detect_format(root)
    expected = "skipping 3 files that are not supported images: clip.MP4, download, img_0.CR2."
    assert dataset.task == task and f"{root / 'cat'}: {expected}" in dataset.issues.warnings
