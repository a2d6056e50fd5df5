"""The splits that directory names and image lists define for class directories."""

import io
import json

import pytest
from PIL import Image

from clipgap.data.formats.discovery import detect_format
from clipgap.data.formats.path_names import parse_split
from tests.detection_data import write_text_file

CLASSES = ("bus", "train")


def write_image(path):
    Image.new("RGB", (4, 4)).save(content := io.BytesIO(), "JPEG")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.getvalue())


def get_labels(root):
    return {r.image: (r.split, r.category) for r in detect_format(root).records}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[(name, "train") for name in ("TRAINING", "seg_train", "trainset", "TrainImages")],
        *[(name, "val") for name in ("Validation data", "valSet", "val2017", "dev")],
        *[(name, "test") for name in ("02-Testing", "testdata", "holdout")],
        *[(name, "") for name in ("train_test_split", "contest", "valley", "dataset")],
    ],
)
def test_parse_split_accepts_usual_spellings(name, expected):
    assert parse_split(name) == expected


@pytest.mark.parametrize(
    "layout",
    [
        {"Training/{}": "train", "Test/{}": "test"},
        {"train_set/{}": "train", "valid_set/{}": "val", "test_set/{}": "test"},
        {
            "seg_train/seg_train/{}": "train",
            "seg_test/seg_test/{}": "test",
            "seg_pred/seg_pred": None,
        },
        {"archive/v2/TrainData/{}": "train", "archive/v2/TestData/{}": "test"},
        {"training_data/train/{}": "train", "training_data/val/{}": "val"},
        {"train/images/{}": "train", "val/images/{}": "val", "test/test": None},
        {"train/day/{}": "train", "train/night/{}": "train", "test/fog/{}": "test"},
        {"day/Training/{}": "train", "day/Testing/{}": "test", "night/{}": "train"},
        {"train/{}": "train", "train_extra/{}": "train", "test/{}": "test", "test_hard/{}": "test"},
        {"{}/train": "train", "{}/Test": "test"},
        {"{}": "train", "validation/{}": "val"},
        {"learn/{}": "train", "holdout/{}": "test"},
        {"train_station/{}": "train", "airport/{}": "train"},
    ],
    ids=lambda layout: next(iter(layout)),
)
def test_split_directories_are_obeyed(layout, tmp_path):
    expected, classes = {}, ("bus", "tram") if "{}" in layout else CLASSES
    for pattern, split in layout.items():
        for name in classes:
            write_image(path := tmp_path / "set" / pattern.format(name) / f"{name}.jpg")
            if split:
                expected[path] = split, name
    assert get_labels(tmp_path / "set") == expected


@pytest.mark.parametrize(
    "files",
    [
        {"train.txt": "bus/0.jpg 0\ntrain/0.jpg 1", "test.txt": "bus/1.jpg 0\ntrain/1.jpg 1"},
        {"meta/TrainImages.txt": "bus/0\ntrain/0", "meta/TestImages.txt": "BUS\\1\ntrain\\1"},
        {"trainval.txt": "bus/0\ntrain/0", "test_list.csv": "file\n/a/bus/1.jpg\n/a/train/1.jpg"},
        {
            "table.csv": "label;file;set\nbus;bus/0.jpg;train\nbus;bus/1.jpg;test\n"
            "train;train/1.jpg;test\ntrain;train/0.jpg;training"
        },
        {"splits.json": json.dumps({"train": ["bus/0", "train/0"], "test": ["bus/1", "train/1"]})},
    ],
    ids=lambda files: next(iter(files)),
)
def test_split_lists_are_obeyed(files, tmp_path):
    expected = {}
    for name in CLASSES:
        for index, split in enumerate(("train", "test", None)):
            write_image(path := tmp_path / f"set/images/{name}/{index}.jpg")
            if split:
                expected[path] = split, name
    for name, content in files.items():
        write_text_file(tmp_path / "set" / name, content)
    assert get_labels(tmp_path / "set") == expected


def test_image_in_train_and_test_lists_is_used_only_once(tmp_path):
    for name in ("bus/a", "bus/b", "tram/c"):
        write_image(tmp_path / f"{name}.jpg")
    write_text_file(tmp_path / "train.txt", "a.jpg\nc.jpg")
    write_text_file(tmp_path / "test.txt", "a.jpg\nb.jpg")
    dataset = detect_format(tmp_path)
    assert [record.split for record in dataset.records] == ["train", "test", "train"]
    assert "1 images are in both train and test" in dataset.issues.warnings[0]
