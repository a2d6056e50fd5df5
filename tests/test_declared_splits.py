"""The splits and class names that a YOLO or VOC dataset declares."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clipgap.data.catalog import DatasetSpec, open_custom_dataset
from clipgap.data.formats.discovery import detect_format
from tests.detection_data import write_text_file

LABELS = {".txt": "1 0.5 0.5 0.2 0.2\n", ".xml": "<annotation/>"}
NAMES = "names: [cat, dog]\n"
SITES = ["east/images/1", "east/images/2", "west/images/1", "north/images/7"]
SITE_SPLITS = {"east/images/1": "train", "east/images/2": "train", "west/images/1": "val"}


def write_dataset(root, image_ids, files, suffix=".txt"):
    for image_id in image_ids:
        write_text_file(root / f"{image_id}.jpg", "")  # Indexing opens no image.
        write_text_file(root / f"{image_id.replace('images', 'labels')}{suffix}", LABELS[suffix])
    for name, text in files.items():
        write_text_file(root / name, text)


def get_splits(dataset, root):
    assert not dataset.issues.errors
    return {str(r.image.relative_to(root).with_suffix("")): r.split for r in dataset.records}


DECLARATIONS = {
    "relative": {"data.yaml": "train: east/images\nval: west/images\ntest:\n"},
    "lists of directories": {"sites.yml": "train: [east/images]\nval: [./west/]\ntest: null\n"},
    "roboflow": {"data.yaml": "train: ../east/images\nval: ../west/images\ntest: ../test/images\n"},
    "other machine": {"data.yaml": "path: /content/x\ntrain: east/images\nval: west/images\n"},
    "windows": {"data.yaml": "Train: D:\\x\\East\\images\nValidation: D:\\x\\West\\images\n"},
    "path key": {"cfg/data.yaml": "path: ../east\ntrain: images\nval: ../west/images\n"},
    "list files": {
        "data.yaml": "train: lists/a.txt\nval: lists/b.txt\n",
        "lists/a.txt": "\ufeff../east/images/1.jpg\r\n\r\n/mnt/x/east/images/2.jpg\r\n",
        "lists/b.txt": '"C:\\x\\west\\images\\1.JPG"\n',
    },
    "lists named like images": {
        "data.yaml": "train: folds/1.txt\nval: 7.lst\n",
        "folds/1.txt": "east/images/1.jpg\neast/images/2.jpg\n",
        "7.lst": "west/images/1.jpg\n",
    },
    "list named like an unlisted image": {
        "data.yaml": "train: east\nval: 7.txt\n",
        "7.txt": "west/images/1.jpg\n",
    },
    "darknet": {
        "cfg/pets.data": "train = data/a.txt\nvalid=data/test.txt\nnames = data/pets.names\n",
        "pets.names": "cat\ndog\n",
        "a.txt": "data/east/images/1.jpg\ndata/east/images/2.jpg\n",
        "test.txt": "data/west/images/1.jpg\n",
    },
    "lists without a config": {
        "train.txt": "east/images/1.jpg east/labels/1.xml\neast/images/2.jpg east/labels/2.xml\n",
        "valid.txt": "west/1\n",
    },
}


@pytest.mark.parametrize("suffix", LABELS)
@pytest.mark.parametrize("declaration", DECLARATIONS)
def test_declared_splits_are_used_and_unlisted_images_excluded(declaration, suffix, tmp_path):
    files = {
        name: text + NAMES * name.endswith("ml") for name, text in DECLARATIONS[declaration].items()
    }
    write_dataset(tmp_path, SITES, files, suffix)
    dataset = detect_format(tmp_path)
    assert get_splits(dataset, tmp_path) == SITE_SPLITS and not dataset.issues.skipped
    assert "north/images: ignoring" in dataset.issues.warnings[-1]


@settings(max_examples=25)
@given(
    st.dictionaries(
        st.tuples(st.sampled_from(["a", "b", "a/b", "b/a"]), st.sampled_from("12")).map("/".join),
        st.sampled_from(["train", "val", "test", None]),
    ),
    st.sampled_from(["images/", "./images/", "/srv/x/images/", "data/images/"]),
    st.sampled_from("/\\"),
)
def test_arbitrary_lists_round_trip(tmp_path_factory, splits, prefix, separator):
    splits |= {"a/8": "train", "b/9": "val"}
    files = {"data.yaml": NAMES}
    for index, split in enumerate(sorted(set(splits.values()) - {None})):
        lines = (f"{prefix}{name}.jpg\n" for name in splits if splits[name] == split)
        files[f"{index}.lst"] = "".join(lines).replace("/", separator)
        files["data.yaml"] += f"{split}: {index}.lst\n"
    write_dataset(root := tmp_path_factory.mktemp("set"), [f"images/{n}" for n in splits], files)
    expected = {name: split for name, split in splits.items() if split}
    assert get_splits(detect_format(root), root / "images") == expected


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"data.yaml": "train: east\nval: south/images"}, "`val` is south/images, which does not"),
        ({"data.yaml": "train: east\nval: west\ntest: x.txt"}, "`test` is x.txt, which does not"),
        ({"data.yaml": "train: /a/east\nval: /b/east"}, "`val` is /b/east, which does not"),
        ({"data.yaml": "train: east\nval: ../other"}, "is outside the dataset directory"),
        ({"data.yaml": "train: east\nval: {a: b}"}, "`val` must be a path"),
        ({"data.yaml": "train: east\nval: west/labels"}, "has no image of this dataset"),
        ({"data.yaml": "train: east\nval: new", "new/5.jpg": ""}, "none of its images has labels"),
        ({"data.yaml": ""}, "data.yaml must have keys"),
        ({"obj.data": "train = train.txt"}, "`train` is train.txt, which does not exist"),
        ({"train.txt": "east/2", "val.txt": "south/7.jpg"}, "south/7.jpg: listed in"),
        ({"a.yaml": NAMES + "val: east", "b.yaml": NAMES + "val: west"}, "define different splits"),
    ],
)
def test_unresolved_split_is_an_error(files, expected_message, tmp_path):
    write_dataset(tmp_path / "set", SITES, files)
    (tmp_path / "other").mkdir()
    assert expected_message in detect_format(tmp_path / "set").issues.errors[0]


@pytest.mark.parametrize(
    ("lists", "expected", "expected_warning"),
    [
        ({"train": "1234", "val": "4"}, "train train train val", "used only in val: 4.jpg"),
        ({"train": "12", "val": "1234"}, "train train val val", "used only in train: 1.jpg, 2.jpg"),
        ({"train": "1234", "val": "1234"}, "train train train train", "val split is held out"),
        ({"train": "12", "val": "34", "test": "34"}, "train train val val", "both val and test"),
        ({"trainval": "1234", "test": "4"}, "train train train test", "both test and train"),
    ],
)
def test_image_in_two_splits_is_used_in_one(lists, expected, expected_warning, tmp_path):
    files = {f"ImageSets/Main/{name}.txt": "\n".join(ids) for name, ids in lists.items()}
    write_dataset(tmp_path, [f"images/{name}" for name in "1234"], files, ".xml")
    dataset = detect_format(tmp_path)
    assert [record.split for record in dataset.records] == expected.split()
    assert expected_warning in " ".join(dataset.issues.warnings)


def test_config_applies_to_subdirectory_and_from_other_directory(tmp_path):
    root = tmp_path / "project/set"
    write_dataset(root, SITES, {"../data.yaml": NAMES + "path: set\ntrain: east\nval: west"})
    assert get_splits(detect_format(root), root) == SITE_SPLITS
    for site, count in (("east", 2), ("west", 1), ("north", 1)):
        dataset = detect_format(root / site / "images")
        assert len(get_splits(dataset, root)) == count and dataset.classes == {0: "cat", 1: "dog"}
    config = tmp_path / "a/b/c/pets.yaml"
    write_text_file(config, f"{NAMES}train: {root}/east/images\nval: {root}/west/images")
    assert get_splits(detect_format(config), root) == SITE_SPLITS


def test_each_nested_dataset_keeps_its_own_splits(tmp_path):
    for name, train, val in (("a", "east", "west"), ("b", "west", "east")):
        files = {"data.yaml": f"{NAMES}train: {train}\nval: {val}"}
        write_dataset(tmp_path / name, ["east/images/1", "west/images/1"], files)
    splits = get_splits(detect_format(tmp_path), tmp_path)
    assert list(splits.values()) == ["train", "val", "val", "train"]


@pytest.mark.parametrize(
    ("files", "expected_name"),
    [
        ({"north/old/7.txt": LABELS[".txt"]}, "old/7.txt"),
        ({"north/labels/8.txt": LABELS[".txt"]}, "labels/8.txt"),
        ({"north/labels/8.txt": LABELS[".txt"], "b.txt": "7.jpg\n8.jpg"}, "8.jpg: listed"),
    ],
)
@pytest.mark.parametrize("directory", ["north", "val"])
def test_skipped_label_is_counted_once_under_its_split(files, expected_name, directory, tmp_path):
    files = {"data.yaml": NAMES + "train: east\nval: b.txt", "b.txt": "7.jpg"} | files
    write_dataset(tmp_path, ["east/images/1", "north/images/7"], files)
    (tmp_path / "north").rename(tmp_path / directory)
    issues = {
        split: open_custom_dataset(DatasetSpec("d", "d", split, tmp_path), "detection")[0].issues
        for split in ("train", "val")
    }
    (message,) = issues["val"].skipped
    assert expected_name in message and not issues["train"].skipped


NOTES = json.dumps({"categories": [{"id": 1, "name": "dog"}, {"id": 0.0, "name": "cat"}]})


@pytest.mark.parametrize("path", ["", "images", "images/val"])
@pytest.mark.parametrize(
    "files",
    [
        {"Classes.txt": "\ufeffcat\r\ndog\r\n"},
        {"pets.names": "cat\ndog"},
        {"_darknet.labels": "cat\ndog"},
        {"notes.json": NOTES},
        {"notes.json": "[]", "labels.txt": "cat\ndog"},
        {"dataset.yaml": NAMES, "camera.yaml": "%YAML:1.0\n["},
        {"data.yaml": "nc: 2", "obj.names": "cat\ndog"},
        {"obj.data": "names = data/cfg/a.list", "cfg/a.list": "cat\ndog", "coco.names": "person"},
        {"classes.txt": "cat\ndog", "../classes.txt": "bus", "../notes.json": "{"},
    ],
    ids=" ".join,
)
def test_class_names_are_found_in_and_above_dataset_path(files, path, tmp_path):
    write_dataset(tmp_path / "set", ["images/val/1"], files)
    dataset = detect_format(tmp_path / "set" / path)
    assert dataset.classes == {0: "cat", 1: "dog"} and not dataset.issues.errors


@pytest.mark.parametrize("text", ["{", '{"categories": [{"id": 0}]}', '{"categories": 1}'])
def test_invalid_notes_file_is_an_error(text, tmp_path):
    write_dataset(tmp_path, ["images/1"], {"notes.json": text})
    assert "notes.json" in detect_format(tmp_path / "images").issues.errors[0]
