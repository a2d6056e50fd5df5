"""The letter case of class names, image attributes, and the warnings about a dataset."""

import json
import shlex

import numpy as np
import pytest
from PIL import Image

from clipgap import config_for_data
from clipgap.api.check_data import check_data
from clipgap.data.formats.discovery import detect_format
from clipgap.engine.task import load_split
from clipgap.errors import UserError
from tests.classification_data import write_classes
from tests.detection_data import WRITERS, write_coco, write_text_file, write_voc, write_yolo
from tests.segmentation_data import save_image
from tests.test_custom_dataset_runs import DETECTOR_OVERRIDES, run_cli


def build_scenes(class_names, count=4, seed=0):
    """Return scenes that each have one box of every class."""
    images = np.random.default_rng(seed).integers(256, size=(count, 48, 64, 3), dtype=np.uint8)
    boxes = [(name, [4 + 9 * i, 4, 24 + 9 * i, 30]) for i, name in enumerate(class_names)]
    return {f"{seed}_{i}": (Image.fromarray(image), boxes) for i, image in enumerate(images)}


def write_masks(root, class_names):
    for name, (image, _) in build_scenes([]).items():
        save_image(np.array(image), root / f"images/{name}.png")
        save_image(np.array(image)[..., 0] % len(class_names), root / f"masks/{name}.png")
    write_text_file(root / "classes.txt", "\n".join(class_names))


CLASS_WRITERS = {
    **{
        name: lambda root, names, name=name: WRITERS[name](root, build_scenes(names))
        for name in ("voc", "coco", "yolo")
    },
    "directories": lambda root, names: write_classes(root, 4, names),
    "masks": write_masks,
}


def load_training_labels(root, **options):
    """Return the classes that `train --data` chooses, and the class indices in its labels."""
    cfg = config_for_data({"set": f"{root}:all"}, **options)
    samples = load_split(cfg, cfg.DATASETS.TRAIN[0]).samples
    indices = [[s.label] if hasattr(s, "label") else s.classes for s in samples]
    return cfg.DATA.CLASSES, {int(index) for group in indices for index in group}


@pytest.mark.parametrize("label_format", CLASS_WRITERS)
def test_classes_that_differ_only_in_case_require_rename(label_format, tmp_path):
    CLASS_WRITERS[label_format](tmp_path, ["K", "k", "x"])
    (error,) = check_data(tmp_path).errors
    assert "differ only in case: K and k" in error
    with pytest.raises(UserError, match="K and k"):
        load_training_labels(tmp_path)
    classes, indices = load_training_labels(tmp_path, rename={"K": "big k", "k": "small k"})
    assert sorted(classes) == ["big k", "small k", "x"] and indices == {0, 1, 2}
    classes, indices = load_training_labels(tmp_path, rename={"K": "k"})
    assert sorted(classes) == ["k", "x"] and indices == {0, 1}


@pytest.mark.parametrize("rename", [{"Ж": "big"}, {"Ж": "Ж", "ж": "ж"}, {"Ж": "A", "ж": "a"}])
def test_rename_cannot_merge_case_variants_by_accident(rename, tmp_path):
    write_yolo(tmp_path, build_scenes(["Ж", "ж"]))
    with pytest.raises(UserError, match="Ж and ж"):
        load_training_labels(tmp_path, rename=rename)


def test_classes_match_case_insensitively_between_label_sets(tmp_path):
    for seed, (split, names) in enumerate((("train", ["Car", "a_b"]), ("val", ["car", "A b"]))):
        write_coco(tmp_path / "boxes", build_scenes(names, seed=seed), split, f"{split}.json")
        write_classes(tmp_path / f"directories/domain_{seed}", 2, names, first=2 * seed)
    for root in tmp_path.iterdir():
        classes, indices = load_training_labels(root)
        assert len(classes) == 2 and indices == {0, 1} and not check_data(root).errors


def test_train_shows_each_warning_once_with_complete_count(tmp_path, capsys):
    write_yolo(tmp_path / "day", build_scenes(["car"]))
    write_voc(tmp_path / "night", build_scenes(["car", "tram"], 5, seed=1))
    Image.new("RGB", (64, 48)).save(tmp_path / "night/JPEGImages/unlabeled.png")
    (tmp_path / "night/JPEGImages/1_0.png").write_text("corrupt")
    tests = [f"{name}={tmp_path}/night" for name in ("night", "again")]
    args = ["--data", f"day={tmp_path}/day", "--output", tmp_path / "run", "--image-size", 64]
    run_cli("train", "--test", *tests, *args, *DETECTOR_OVERRIDES, "SOLVER.MAX_ITER", 1)
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning: " in line]
    for text, expected_count in (("tram", 2), ("tram (4)", 2), ("unlabeled", 1), ("1_0.png", 1)):
        assert sum(text in warning for warning in warnings) == expected_count


FRAME_ATTRIBUTES = [
    {"timeofday": "dawn/dusk", "Weather": "Partly Cloudy", "tags": []},
    {"timeofday": "night", "weather": "rainy"},
    {"timeofday": "night", "weather": None},
]


@pytest.mark.parametrize("layout", ["list", "frames", "per image"])
def test_bdd100k_attributes_are_indexed_and_printed(layout, tmp_path, capsys):
    frames = []
    objects = [{"category": "car", "box2d": {"x1": 1, "y1": 1, "x2": 9, "y2": 9}}]
    for index, attributes in enumerate(FRAME_ATTRIBUTES):
        Image.new("L", (32, 32), index).save(tmp_path / f"{index}.png")
        frames.append({"name": f"{index}.png", "attributes": attributes, "labels": objects})
        if layout == "per image":
            content = {"name": str(index), "frames": [{"objects": objects}]}
            content["attributes"] = attributes
            write_text_file(tmp_path / f"{index}.json", json.dumps(content))
    if layout != "per image":
        content = frames if layout == "list" else {"frames": frames}
        write_text_file(tmp_path / "labels.json", json.dumps(content))
    check = check_data(tmp_path)
    assert [record.attributes for record in check.dataset.records] == [
        {"timeofday": "dawn/dusk", "weather": "partly cloudy"},
        {"timeofday": "night", "weather": "rainy"},
        {"timeofday": "night"},
    ]
    check.print()
    output = capsys.readouterr().out
    assert "timeofday: night (2), dawn/dusk (1)" in output
    assert shlex.quote(f"NAME={tmp_path}:timeofday=dawn/dusk,weather=partly cloudy") in output


def test_video_frames_get_their_sequence(tmp_path):
    names = ["a/0.png", "a/1.png", "b/2.png", "3.png"]
    for name in names:
        save_image(np.zeros((8, 8), np.uint8), tmp_path / name)
    images = [
        {"id": name, "file_name": name, "video_id": video_id}
        for name, video_id in zip(names, (0, 0.0, "7", -1), strict=True)
    ]
    frames = [{"name": name[-5:], "videoName": name[:-6], "labels": []} for name in names]
    for content, expected in (
        ({"images": images, "annotations": [], "categories": []}, ["0", "0", "7", ""]),
        (frames, ["a", "a", "b", ""]),
    ):
        write_text_file(tmp_path / "labels.json", json.dumps(content))
        assert [record.sequence for record in detect_format(tmp_path).records] == expected
