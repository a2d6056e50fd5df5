"""Matching labels to images that share a name, and the growth of indexing."""

import gc
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clipgap.data.formats import voc, yolo
from clipgap.data.formats.discovery import detect_format
from clipgap.data.formats.file_index import DatasetIssues, FileIndex
from clipgap.errors import UserError
from clipgap.utils.garbage import defer_full_collections
from tests.detection_data import write_text_file

YOLO_LABEL, VOC_LABEL = "0 0.5 0.5 0.2 0.2", "<annotation/>"


def index_files(root, files):
    """Write `files`, given as names or as {name: text}. Indexing opens no image."""
    for name in files:
        write_text_file(root / name, files[name] if isinstance(files, dict) else name)
    return FileIndex(root)


@pytest.mark.parametrize(
    ("images", "source", "reference", "expected"),
    [
        ("day/1 night/2", "a.json", "night/1.jpg", None),
        ("day/1", "a.json", "night/1.jpg", None),
        ("day/1 night/2", "a.json", "C:\\x\\Night\\1.jpg", None),
        ("day/1", "a.json", "/home/x/set/night/1.jpg", None),
        ("1 night/2", "a.json", "night/1.jpg", None),
        ("train/1", "a.json", "val/1.jpg", None),
        ("a/cam/1 b/cam/2", "a.json", "b/cam/1.jpg", None),
        ("a/cam/1", "a.json", "b/cam/1.jpg", None),
        ("a/cam/1 a/cam/2 b/cam/2", "b/a.json", "cam/1.jpg", None),
        ("train/1 train/2 val/2", "val.json", "1.jpg", None),
        ("v1/1 v1/2 v2/2", "labels/v2.json", "1.jpg", None),
        ("day/1 night/1", "a.json", "night\\1.jpg", "night/1"),
        ("1/2/1 2/1/1 1/1/1", "a.json", "2/1/1.jpg", "2/1/1"),
        ("v1/img1/1 v2/img1/1", "a.json", "v2/1.jpg", "v2/img1/1"),
        ("a/images/1 b/images/1", "b/labels/1.json", "../images/1.jpg", "b/images/1"),
        ("images/1 preview/1", "a.json", "1.jpg", "images/1"),
        ("images/1", "a.json", "upload/3/1.jpg", "images/1"),
        ("train2017/1", "a.json", "train/1.jpg", "train2017/1"),
        ("renamed/1", "a.json", "/home/x/export/1.jpg", "renamed/1"),
        ("train/1 val/2", "val.json", "1.jpg", "train/1"),
    ],
)
def test_find_image_respects_path_in_label(images, source, reference, expected, tmp_path):
    root = tmp_path / "set"
    file_index = index_files(root, [source, *(f"{name}.jpg" for name in images.split())])
    actual = file_index.find_image(reference, root / source, "val" * (source == "val.json"))
    assert actual == (expected and root / f"{expected}.jpg")


def test_find_image_raises_when_name_is_ambiguous(tmp_path):
    file_index = index_files(tmp_path, ["day/1.jpg", "night/1.jpg"])
    for source in ("a.json", "b.json"):
        with pytest.raises(UserError, match=rf"{source}.*ambiguous.*day/1.jpg and .*night/1.jpg"):
            file_index.find_image("1.jpg", tmp_path / source)


IMAGE_IDS = st.tuples(*[st.sampled_from("12")] * 3).map("/".join)


@settings(max_examples=30)
@given(st.sets(IMAGE_IDS, min_size=1), st.sets(IMAGE_IDS, min_size=1))
def test_label_with_full_path_matches_only_that_image(tmp_path_factory, image_ids, label_ids):
    root = tmp_path_factory.mktemp("set")
    file_index = index_files(root, ["a.json", *(f"images/{name}.jpg" for name in image_ids)])
    for name in label_ids:
        expected = root / f"images/{name}.jpg" if name in image_ids else None
        assert file_index.find_image(f"{name}.jpg", root / "a.json") == expected


def test_pair_labels_does_not_use_image_of_directory_with_its_own_labels(tmp_path):
    names = ["images/day/1.jpg", "images/day/2.jpg", "labels/day/2.txt", "labels/night/1.txt"]
    file_index, issues = index_files(tmp_path, names), DatasetIssues()
    (record,) = file_index.pair_labels(((p, p.stem) for p in file_index.files[".txt"]), issues)
    assert record.image.stem == "2" and "night/1.txt" in issues.skipped[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("1.txt", "Van 0.0 0 1.2 5 6 20 30 1.5 1.6 3.9 2.1 1.7 25.0 1.5"),
        ("1.txt", "5 6 20 6 20 30 5 30 ship 0"),
        ("1.txt", "% bbGt version=3\nBus 5 6 20 30 0 0 0 0 0 0 0"),
        ("1.txt", "2 dogs on a beach"),
        ("1.xml", "<annotations><image name='1.jpg'/></annotations>"),
    ],
)
def test_yolo_and_voc_readers_ignore_other_formats(name, text, tmp_path):
    file_index = index_files(tmp_path, {"1.jpg": "", "classes.txt": "ship", name: text})
    assert yolo.index_yolo(file_index, None) == voc.index_voc(file_index, None) == []


def format_coco(names):
    images = [{"id": index, "file_name": f"{name}.jpg"} for index, name in enumerate(names)]
    return json.dumps({"images": images, "annotations": [], "categories": []})


def list_directories(names):
    return sorted({name.rpartition("/")[0] for name in names})


# Each returns the label files for the images `jpgs/{name}.jpg`.
LABEL_LAYOUTS = {
    "coco": lambda names: {"a.json": format_coco(names)},
    "coco with absolute paths": lambda names: {"a.json": format_coco(f"/x/{n}" for n in names)},
    "coco with ambiguous names": lambda names: {"a.json": format_coco(n[-1] for n in names)},
    "coco per video": lambda names: {
        f"{d}.json": format_coco("12") for d in list_directories(names)
    },
    "json per image": lambda names: {f"jsons/{n}.json": format_coco(n[-1]) for n in names},
    "voc with list": lambda names: (
        {f"xmls/{name}.xml": VOC_LABEL for name in names} | {"train.txt": "\n".join(names)}
    ),
    "yolo with directories": lambda names: (
        {f"jpgs/{name}.txt": YOLO_LABEL for name in names}
        | {"data.yaml": f"train: {[f'jpgs/{d}' for d in list_directories(names)]}"}
    ),
}


def count_lines_executed(function, *args):
    """Return the result of `function`, and the number of Python lines that it executes."""
    line_count = 0

    def trace_line(frame, event, argument):
        nonlocal line_count
        line_count += 1
        return trace_line

    previous_tracer = sys.gettrace()
    sys.settrace(trace_line)
    try:
        return function(*args), line_count
    finally:
        sys.settrace(previous_tracer)


@pytest.mark.parametrize("layout", LABEL_LAYOUTS)
def test_indexing_is_linear_when_names_repeat(layout, tmp_path):
    line_counts = []
    for video_count in (12, 60):
        names = [f"video_{video}/{frame}" for video in range(video_count) for frame in "12"]
        root = tmp_path / str(video_count)
        index_files(root, {f"jpgs/{n}.jpg": n for n in names} | LABEL_LAYOUTS[layout](names))
        dataset, line_count = count_lines_executed(detect_format, root, "detection")
        line_counts.append(line_count)
        results = dataset.issues.errors if "ambiguous" in layout else dataset.records
        assert len(results) == len(names)
    assert line_counts[1] < 5.2 * line_counts[0]


def test_defer_full_collections_restores_thresholds():
    thresholds = gc.get_threshold()
    with defer_full_collections():
        assert gc.get_threshold()[2] > 10**9
    assert gc.get_threshold() == thresholds
