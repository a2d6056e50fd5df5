"""Directory layouts of public downloads and tool exports, where several features interact."""

import json

import numpy as np
import pytest
from PIL import Image

from clipgap.data.formats.discovery import detect_format
from clipgap.data.formats.label_values import scan_label_maps
from tests.detection_data import write_text_file
from tests.photos import generate_photo, generate_photos, write_photos


def get_splits(root):
    dataset = detect_format(root)
    assert not dataset.issues.errors
    return {record.image.stem: record.split for record in dataset.records}


def save_image(path, image=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or generate_photo(0)).save(path)


def write_masks(root):
    for name in "abc":
        save_image(root / f"images/{name}.jpg")
        save_image(root / f"masks/{name}.png", Image.new("L", (96, 64)))


@pytest.mark.parametrize("parent", ["my_training_data", "helmet-test-3", "train"])
def test_common_parent_directory_does_not_define_the_split(tmp_path, parent):
    for seed, split in enumerate(("train", "val", "test")):
        write_photos(tmp_path / parent, generate_photos([seed]), split)
    assert get_splits(tmp_path) == {"000": "train", "001": "val", "002": "test"}
    write_photos(tmp_path / "extra", generate_photos([3]))
    assert get_splits(tmp_path) == {"000": "train", "001": "val", "002": "test", "003": "train"}


@pytest.mark.parametrize("parent", ["Kvasir-SEG", "labeled/gt_export"])
def test_common_parent_directory_does_not_mark_images_as_masks(tmp_path, parent):
    write_masks(tmp_path / parent)
    assert [record.source.name for record in detect_format(tmp_path).records] == [
        "a.png",
        "b.png",
        "c.png",
    ]


@pytest.mark.parametrize("names", [("trainset", "valset", "testset"), ("Train", "dev", "eval")])
def test_box_formats_accept_the_split_spellings_of_class_directories(tmp_path, names):
    for seed, name in enumerate(names):
        write_photos(tmp_path / name, generate_photos([seed]))
    assert get_splits(tmp_path) == {"000": "train", "001": "val", "002": "test"}


@pytest.mark.parametrize(
    "files",
    [
        {"train_list.txt": "images/a.jpg\nimages/b.jpg", "val_list.txt": "images/c.jpg"},
        {"trainval.txt": "a 1 1 1\nb 2 1 -1", "val.txt": "c 1 2 1"},
        {"val_list.txt": "images/c.jpg masks/c.png"},
        {"splits.csv": "file,split\na.jpg,train\nb.jpg,train\nc.jpg,val"},
    ],
)
@pytest.mark.parametrize("task", ["detection", "segmentation"])
def test_freely_named_lists_define_the_splits_of_per_image_labels(tmp_path, files, task):
    if task == "detection":
        write_photos(tmp_path, dict.fromkeys("abc", generate_photo(0)))
    else:
        write_masks(tmp_path)
    for name, content in files.items():
        write_text_file(tmp_path / name, content)
    assert get_splits(tmp_path) == {"a": "train", "b": "train", "c": "val"}


def test_user_name_in_an_absolute_path_is_not_a_split(tmp_path):
    write_photos(tmp_path, generate_photos([0]))
    write_text_file(tmp_path / "data.yaml", "train: /home/dev/images\nnames: [car, bus]")
    assert get_splits(tmp_path) == {"000": "train"}


def test_bdd100k_download_is_read_without_its_other_tasks(tmp_path):
    box = {"category": "car", "box2d": {"x1": 1, "y1": 2, "x2": 30, "y2": 40}}
    polygon = {"category": "road", "poly2d": [{"vertices": [[1, 2], [3, 4], [5, 9]]}]}
    for path, image, label in (
        ("det_20/det_train.json", "100k/train/a.jpg", box),
        ("det_20/det_val.json", "100k/val/b.jpg", box),
        ("lane/polygons/lane_train.json", "100k/train/a.jpg", polygon),
        ("sem_seg/polygons/sem_seg_train.json", "10k/train/c.jpg", polygon),
    ):
        save_image(tmp_path / "images" / image)
        frames = [{"name": image.rpartition("/")[2], "labels": [label]}]
        write_text_file(tmp_path / "labels" / path, json.dumps(frames))
    assert get_splits(tmp_path) == {"a": "train", "b": "val"}


@pytest.mark.parametrize(
    "table",
    [
        ",file,label\n0,a.jpg,cat\n1,b.jpg,cat\n2,c.jpg,dog",
        "file,label\na.jpg,cat\nb.jpg,Cat\nc.jpg,dog",
    ],
)
def test_table_that_repeats_the_class_directories_is_accepted(tmp_path, table):
    for name in ("cat/a.jpg", "cat/b.jpg", "dog/c.jpg"):
        save_image(tmp_path / name)
    write_text_file(tmp_path / "index.csv", table)
    assert [record.category for record in detect_format(tmp_path).records] == ["cat", "cat", "dog"]


def test_first_row_of_a_class_table_is_not_mistaken_for_a_header(tmp_path):
    write_masks(tmp_path)
    write_text_file(tmp_path / "_classes.csv", "Pixel Value, Class\n, background\n1, dog")
    assert "', background' must have a pixel value" in detect_format(tmp_path).issues.errors[0]


@pytest.mark.parametrize(
    ("level", "expected_ids"), [(255, [0, 255]), (128, [0, 128, 255]), (2, [0, 1, 2])]
)
def test_white_of_one_bit_masks_follows_the_other_masks(tmp_path, level, expected_ids):
    is_object = np.tri(32, dtype=bool)
    paths = [tmp_path / "bilevel.png", tmp_path / "gray.png"]
    Image.fromarray(is_object).save(paths[0])
    Image.fromarray(is_object * np.uint8(level)).save(paths[1])
    values = scan_label_maps(paths)
    assert values.ids == expected_ids
    assert values.expand({i: i for i in values.ids})[1] == (1 if level == 2 else 255)
