"""The box formats of annotation tools and public datasets."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from clipgap.data.class_names import ClassMatcher
from clipgap.data.formats.box_collector import compute_ellipse_box
from clipgap.data.formats.discovery import detect_format
from clipgap.detection.data.custom import build_box_samples, list_class_names, read_annotations
from clipgap.errors import UserError
from clipgap.evaluation.average_precision import Detections, rank_detections
from tests import box_format_data as formats
from tests.box_format_data import FORMAT_NAMES, format_cvat_box, write_cvat_file, write_lines
from tests.detection_data import (
    WRITERS,
    add_formatting_noise,
    write_images,
    write_text_file,
    write_voc,
    write_yolo,
)

IMAGE = Image.new("RGB", (100, 50))
SCENES = {
    "frame 1": (IMAGE, [("bus", [3, 4, 30, 20]), ("traffic light", [50, 10, 60, 45])]),
    "frame 2": (IMAGE, [("bus", [0, 0, 100, 50])]),
    "frame 3": (IMAGE, []),
}


def write_blank_images(directory, *stems):
    write_images(directory, dict.fromkeys(stems, (IMAGE, [])))


def load_samples(path):
    dataset = detect_format(path)
    read_annotations(dataset, dataset.records)
    assert dataset.issues.errors == dataset.issues.skipped == []
    classes = list_class_names(dataset, dataset.records)
    return build_box_samples(dataset, dataset.records, ClassMatcher(classes)), classes


def load_boxes(path):
    """Return {image stem: [(class name, box), ...]}."""
    samples, classes = load_samples(path)
    return {
        sample.path.stem: [
            (classes[index], box.round(5).tolist())
            for index, box in zip(sample.classes, sample.boxes, strict=True)
        ]
        for sample in samples
    }


def get_boxes(scenes):
    return {stem: boxes for stem, (_, boxes) in scenes.items()}


def get_splits(path):
    return {record.image.stem: record.split for record in detect_format(path).records}


def count_false_positives(path, class_name, box):
    """Evaluate one detection on the first image."""
    samples, classes = load_samples(path)
    index = classes.index(class_name)
    detections = Detections(np.zeros(1, int), np.array([box], float), np.ones(1), np.array([index]))
    return np.sum(~rank_detections(samples, detections, len(classes))[index].is_true_positive)


@pytest.mark.parametrize("writer", FORMAT_NAMES)
def test_reader_returns_same_boxes_with_formatting_noise_and_from_label_file(writer, tmp_path):
    writer(tmp_path / "set", SCENES)
    dataset = detect_format(tmp_path / "set")
    assert (dataset.format, dataset.issues.warnings) == (FORMAT_NAMES[writer], [])
    assert load_boxes(dataset.records[0].source) == get_boxes(SCENES)
    root = add_formatting_noise(tmp_path / "set")
    assert load_boxes(root) == get_boxes(SCENES)
    assert detect_format(root).issues.warnings == []


NAMES = st.sampled_from(["bus", "traffic light", "3d-printer", "行人", 'a,"b"&c', "e5"])
COORDINATES, LENGTHS = st.integers(0, 80).map(lambda x: x / 4), st.integers(1, 25)
OBJECTS = st.builds(
    lambda name, x, y, width, height: (name, [x, y, x + width, y + height]),
    *(NAMES, COORDINATES, COORDINATES, LENGTHS, LENGTHS),
)


@settings(max_examples=12)
@given(*(st.lists(OBJECTS, min_size=count, max_size=4, unique_by=str) for count in (2, 0)))
def test_arbitrary_boxes_round_trip_through_every_reader(tmp_path_factory, first, second):
    scenes = {"a1": (IMAGE, first), "a2": (IMAGE, second)}
    expected = {stem: sorted(boxes) for stem, boxes in get_boxes(scenes).items()}
    for writer in FORMAT_NAMES:
        writer(root := tmp_path_factory.mktemp("any"), scenes)
        assert {stem: sorted(boxes) for stem, boxes in load_boxes(root).items()} == expected


@settings(max_examples=12)
@given(st.data())
def test_corrupt_label_file_raises_only_user_errors(tmp_path_factory, data):
    for writer in FORMAT_NAMES:
        writer(root := tmp_path_factory.mktemp("any"), SCENES)
        path = detect_format(root).records[0].source
        content = path.read_bytes()
        start = data.draw(st.integers(0, len(content)))
        replacement = data.draw(st.sampled_from([b"", b"null", b"\xff", b"1e999", b'"', b"\n"]))
        path.write_bytes(content[:start] + replacement + content[start + 3 :])
        try:
            assert detect_format(root).task == "detection"
        except UserError as error:
            assert path.name in str(error)


@pytest.mark.parametrize(
    ("writer", "old", "new", "expected_message"),
    [
        (formats.write_kitti, " 50 10 ", " 50 ", "frame 1.txt, line 2: expected a class name"),
        (formats.write_dota, "bus 0", "", "frame 1.txt, line 3: expected 8 coordinates"),
        (formats.write_exdark, "3 4", "3 x", "frame 1.png.txt, line 2: expected a class name"),
        (formats.write_mot, "35,1,1", "35,1,3", "gt.txt, line 2: class id 3 is not between 1"),
        (formats.write_wider_face, "\n2\n", "\n3\n", "frame 1.png: the face count is '3', but 2"),
        (formats.write_labelme, '"points"', '"p"', "frame 1.json, shape 1: 'points' is missing"),
        (formats.write_labelme, "rectangle", "star", "shape 1: unknown shape_type 'star'"),
        (formats.write_labelme, "{", "", "frame 1.json as JSON"),
        (formats.write_cvat, 'xtl="3"', 'xtl="a"', "image frame 1.png: 'a' is not a number"),
        (formats.write_label_studio, '"y"', '"z"', "export.json, task 1: 'y' is missing"),
        (formats.write_tensorflow_csv, "50,10,60,45", "50,10,10,35", "line 3: [50.0, 10.0, 10.0"),
        (formats.write_tensorflow_csv, ",30,", ',"1,030",', "could separate decimals or thousands"),
    ],
)
def test_reader_reports_location_of_invalid_label(writer, old, new, expected_message, tmp_path):
    writer(tmp_path, SCENES)
    path = detect_format(tmp_path).records[0].source
    path.write_text(path.read_text().replace(old, new, 1))
    (error,) = detect_format(tmp_path).issues.errors
    assert expected_message in error


@pytest.mark.parametrize("writer", FORMAT_NAMES)
def test_reader_reports_missing_image(writer, tmp_path):
    writer(tmp_path, SCENES)
    next(tmp_path.rglob("frame 2.png")).unlink()
    dataset = detect_format(tmp_path)
    (message,) = dataset.issues.skipped
    assert "frame 2" in message.replace("_", " ") and len(dataset.records) == 2


@pytest.mark.parametrize("value_count", [4, 8, 10, 12, 14])
def test_yolo_rows_are_not_read_as_another_text_format(value_count, tmp_path):
    write_blank_images(tmp_path, "a")
    write_lines(tmp_path / "a.txt", [f"0{' 0.5' * value_count} # checked"])
    assert detect_format(tmp_path).format == "YOLO"


@pytest.mark.parametrize("writer", [formats.write_kitti, formats.write_dota, formats.write_exdark])
def test_text_format_with_class_list_is_not_read_as_yolo(writer, tmp_path):
    writer(tmp_path, SCENES)
    write_lines(tmp_path / "classes.txt", ["bus", "traffic light"])
    assert load_boxes(tmp_path) == get_boxes(SCENES)
    assert detect_format(tmp_path).issues.warnings == []


@pytest.mark.parametrize("writer", [write_voc, write_yolo, WRITERS["coco"]])
def test_label_file_selects_its_format_among_several(writer, tmp_path):
    writer(tmp_path / "only", SCENES, "images")
    expected = detect_format(tmp_path / "only")
    writer(tmp_path / "both", SCENES, "images")
    formats.write_dota(tmp_path / "both", SCENES)
    label_path = tmp_path / "both" / expected.records[0].source.relative_to(tmp_path / "only")
    assert detect_format(label_path).format == expected.format
    assert load_boxes(label_path) == get_boxes(SCENES)
    assert detect_format(tmp_path / "both/labelTxt/frame 1.txt").format == "DOTA"


def test_format_with_splits_wins_tie(tmp_path):
    scenes = {stem: SCENES[stem] for stem in ("frame 1", "frame 2")}
    formats.write_labelme(tmp_path / "JPEGImages", scenes)
    write_voc(tmp_path, scenes)
    write_lines(tmp_path / "ImageSets/Main/val.txt", ["frame 2"])
    assert get_splits(tmp_path) == {"frame 1": "train", "frame 2": "val"}


def test_kitti_reads_official_layout_with_split_lists(tmp_path):
    scenes = {f"{index:06}": SCENES["frame 1"] for index in range(4)}
    formats.write_kitti(tmp_path / "training", scenes)
    for directory in ("training/image_3", "testing/image_2"):
        write_images(tmp_path / directory, {stem: (IMAGE.convert("L"), []) for stem in scenes})
    write_blank_images(tmp_path / "testing/image_2", "000004")
    for path in list(tmp_path.glob("*/image_2/*")):
        write_lines(path.parents[1] / f"calib/{path.stem}.txt", ["P0:" + " 7.07e+02" * 12])
    lists = {"train": [0, 1], "val": [2], "trainval": [0, 1, 2], "test": range(5)}
    for split, indices in lists.items():
        write_lines(tmp_path / f"ImageSets/{split}.txt", [f"{index:06}" for index in indices])
    assert get_splits(tmp_path) == {"000000": "train", "000001": "train", "000002": "val"}
    samples, _ = load_samples(tmp_path)
    assert {sample.path.parent for sample in samples} == {tmp_path / "training/image_2"}


def test_kitti_dont_care_is_ignore_region_for_every_class(tmp_path):
    boxes = [*SCENES["frame 1"][1], ("DontCare", [70, 0, 100, 30])]
    formats.write_kitti(tmp_path, {"a": (IMAGE, boxes)})
    assert load_samples(tmp_path)[1] == ["bus", "traffic light"]
    for name in ("bus", "traffic light"):
        assert count_false_positives(tmp_path, name, [75, 5, 85, 15]) == 0
    assert count_false_positives(tmp_path, "bus", [75, 35, 85, 45]) == 1


def test_dota_reads_difficult_flag_without_header(tmp_path):
    write_blank_images(tmp_path / "images", "a")
    rows = [f"5 5 20 5 20 30 5 30 ship{flag}" for flag in ("", " 0", " 1", " 2")]
    write_lines(tmp_path / "labelTxt/a.txt", rows)
    assert load_samples(tmp_path)[0][0].difficult.tolist() == [False, False, True, True]


def test_exdark_reads_splits_and_lighting_from_image_list(tmp_path):
    formats.write_exdark(tmp_path, SCENES)
    rows = ["frame 1.png 4 2 1 1", "frame 2.JPG 4 10 2 3", "frame 3.png 4 1 2 2"]
    write_lines(tmp_path / "imageclasslist.txt", ["Name | Class | Light | In/Out | Set", *rows])
    assert get_splits(tmp_path) == {"frame 1": "train", "frame 2": "test", "frame 3": "val"}
    attributes = detect_format(tmp_path).records[1].attributes
    assert attributes == {"lighting": "twilight", "location": "outdoor"}


def test_mot_reads_one_based_boxes_ignore_regions_and_sequences(tmp_path):
    rows = ["1,1,11,6,10,20,1,1,0.5", "1,2,41,1,20,20,0,7,1", "1,3,71,1,20,20,0,3,1"]
    for name in ("MOT17-02-DPM", "MOT17-02-SDP", "MOT17-05-DPM"):
        write_blank_images(tmp_path / "train" / name / "img1", "000001", "000002")
        write_lines(tmp_path / "train" / name / "gt/gt.txt", rows)
        write_lines(tmp_path / "train" / name / "det/det.txt", ["2,-1,5,5,9,9,0.9"])
    assert load_boxes(tmp_path) == {"000001": [("pedestrian", [10, 5, 20, 25])], "000002": []}
    first, second, third = (record.sequence for record in detect_format(tmp_path).records[:3])
    assert first == second != third
    assert count_false_positives(tmp_path, "pedestrian", [40, 0, 60, 20]) == 0  # A static person.
    assert count_false_positives(tmp_path, "pedestrian", [70, 0, 90, 20]) == 1  # A car.


def test_mot_reads_world_coordinates_and_frames_numbered_from_zero(tmp_path):
    write_blank_images(tmp_path / "frames", "frame_0", "frame_1")
    write_lines(tmp_path / "gt/gt.txt", ["2,1,11,6,10,20,1,4.48,5.5,0"])
    assert load_boxes(tmp_path) == {"frame_0": [], "frame_1": [("pedestrian", [10, 5, 20, 25])]}


def test_wider_face_reads_invalid_flag_and_images_without_faces(tmp_path):
    write_blank_images(tmp_path / "WIDER_train/images/0--Parade", "a", "b")
    write_blank_images(tmp_path / "WIDER_val/images/0--Parade", "c")
    lines = ["0--Parade/a.png", 2, "1 2 9 9 0 0 0 0 0 0 ", "50 2 9 9 0 0 0 1 0 0 "]
    write_lines(tmp_path / "split/wider_face_train_bbx_gt.txt", [*lines, "0--Parade/b.png", 0])
    write_lines(tmp_path / "split/wider_face_val_bbx_gt.txt", ["0--Parade/c.png", 0, "0 " * 10])
    assert load_boxes(tmp_path) == {"a": [("face", [1, 2, 10, 11])], "b": [], "c": []}
    assert get_splits(tmp_path) == {"a": "train", "b": "train", "c": "val"}
    assert count_false_positives(tmp_path, "face", [50, 2, 59, 11]) == 0


def test_labelme_converts_shapes_and_pairs_renamed_files(tmp_path):
    write_blank_images(tmp_path, "a", "b")
    shapes = [
        {"label": "sofa", "points": [[1, 1], [9, 1], [5, 8]], "group_id": 0},
        {"label": "sofa", "points": [[20, 3], [29, 3], [25, 12]], "group_id": 0},
        {"label": "ball", "shape_type": "circle", "points": [[50, 20], [53, 24]]},
        {"label": "cup", "shape_type": "mask", "points": [[60, 10], [64, 14]]},
        {"label": "nose", "shape_type": "point", "points": [[5, 5]]},
        {"label": "__ignore__", "points": [[80, 0], [99, 0], [99, 30]]},
    ]
    formats.write_labelme_file(tmp_path / "a.json", shapes, "b.png")
    formats.write_labelme_file(tmp_path / "saved_as.json", [], "..\\photos\\b.png")
    expected = [("sofa", [1, 1, 29, 12]), ("ball", [45, 15, 55, 25]), ("cup", [60, 10, 65, 15])]
    assert load_boxes(tmp_path) == {"a": expected, "b": []}
    (warning,) = detect_format(tmp_path).issues.warnings
    assert "a.json: ignoring 1 shapes of type point" in warning


def test_cvat_converts_shapes_and_reads_project_subsets(tmp_path):
    for subset in ("Train", "Validation"):
        write_blank_images(tmp_path / "images" / subset, "a")
    shapes = [
        format_cvat_box([30, 20, 70, 30], 'label="bus" rotation="90.00"'),
        '<polygon label="bus" points="1.0,2.0;9.5,3.0;4.0,8.0"/>',
        '<ellipse label="ball" cx="20" cy="20" rx="10" ry="5" rotation="270"/>',
        '<mask label="ball" rle="0, 12" left="5" top="6" width="3" height="4"/>',
        '<tag label="night"/>',
    ]
    labels = "<labels><label><name>bus</name></label><label><name>ball</name></label></labels>"
    write_cvat_file(
        tmp_path / "annotations.xml",
        f"<meta><project>{labels}</project></meta>",
        '<image name="a.png" subset="Train" task_id="1"/>',
        f'<image name="a.png" subset="Validation" task_id="2">{"".join(shapes)}</image>',
    )
    (train, val), classes = load_samples(tmp_path)
    expected = [[45, 5, 55, 45], [1, 2, 9.5, 8], [15, 10, 25, 30], [5, 6, 8, 10]]
    np.testing.assert_allclose(val.boxes, expected, atol=1e-9)
    assert classes == ["bus", "ball"] and len(train.boxes) == 0
    assert [record.split for record in detect_format(tmp_path).records] == ["train", "val"]


def test_cvat_reads_video_tracks_within_frame_range(tmp_path):
    for clip in ("east", "west"):
        write_blank_images(tmp_path / clip / "images", *(f"frame_{i:06}" for i in range(5)))
        write_cvat_file(
            tmp_path / clip / "annotations.xml",
            "<meta><job><start_frame>0</start_frame><stop_frame>3</stop_frame></job></meta>",
            '<track id="0" label="bus">',
            *(format_cvat_box([i, 0, 9, 9], f'frame="{i}" outside="{i // 3}"') for i in (1, 2, 3)),
            "</track>",
        )
    boxes = load_boxes(tmp_path)
    assert list(boxes.values()) == [[], [("bus", [1, 0, 9, 9])], [("bus", [2, 0, 9, 9])], []]
    pairs = {(r.image.parents[1].name, r.sequence) for r in detect_format(tmp_path).records}
    assert len(pairs) == len({sequence for _, sequence in pairs} - {""}) == 2


def test_label_studio_converts_shapes_in_pixel_space(tmp_path):
    write_blank_images(tmp_path, "a b")
    rectangle = {"x": 50, "y": 20, "width": 20, "height": 20, "rotation": 90}
    values = [
        rectangle,  # The Rectangle and Labels tags each write a result.
        rectangle | {"labels": ["bus"]},
        {"points": [[10, 10], [30, 20], [20, 50]], "polygonlabels": ["sofa"]},
        {"x": 50, "y": 50, "radiusX": 10, "radiusY": 10, "ellipselabels": ["ball"]},
        {"x": 5, "y": 5, "width": 0.3, "keypointlabels": ["nose"]},
        {"choices": ["night"]},
    ]
    task = formats.build_label_studio_task("s3://bucket/day/a%20b.png?signature=1", values)
    write_text_file(tmp_path / "export.json", json.dumps([task]))
    expected = [("bus", [40, 10, 50, 30]), ("sofa", [10, 5, 30, 25]), ("ball", [40, 20, 60, 30])]
    assert load_boxes(tmp_path) == {"a b": expected}


def test_label_studio_selects_one_annotation_and_excludes_unlabeled_tasks(tmp_path):
    write_blank_images(tmp_path, "a", "b", "c", "d")

    def build_annotation(name, **fields):
        values = formats.list_label_studio_regions(IMAGE, [(name, [0, 0, 10, 10])])
        return formats.build_label_studio_task("", values)["annotations"][0] | fields

    annotations = {
        "a": [build_annotation("new", updated_at="2025"), build_annotation("x", updated_at="2024")],
        "b": [build_annotation("true", ground_truth=True), build_annotation("x")],
        "c": [build_annotation("x", was_cancelled=True)],
        "d": [],
    }
    tasks = [{"data": {"image": f"{k}.png"}, "annotations": v} for k, v in annotations.items()]
    write_text_file(tmp_path / "export.json", json.dumps(tasks))
    box = [0, 0, 10, 10]
    assert load_boxes(tmp_path) == {"a": [("new", box)], "b": [("true", box)]}


@pytest.mark.parametrize("degrees", [0, 30, 135])
def test_ellipse_box_matches_sampled_outline(degrees):
    angles = np.linspace(0, 2 * np.pi, 10_000)
    points = 5 + 7j + (4 * np.cos(angles) + 1j * np.sin(angles)) * np.exp(1j * np.radians(degrees))
    expected = points.real.min(), points.imag.min(), points.real.max(), points.imag.max()
    np.testing.assert_allclose(compute_ellipse_box(5, 7, 4, 1, degrees), expected, atol=1e-5)


@pytest.mark.parametrize(
    "lines",
    [
        ["sep=;", "Label;X Min;Y Min;X Max;Y Max;Image;", "bus;2,5;5;50;25;a.png;", ";;;;;;"],
        ["Boxes", "", "filename\tclass\tx1\ty1\tx2\ty2", "a.png\tbus\t0.025\t0.1\t0.5\t0.5"],
        ["sep=,", "C:\\data\\a.png, 2.5, 5, 50, 25, bus"],
    ],
)
def test_csv_accepts_spreadsheet_variants(lines, tmp_path):
    write_blank_images(tmp_path, "a")
    write_lines(tmp_path / "boxes.csv", lines)
    assert load_boxes(tmp_path) == {"a": [("bus", [2.5, 5, 50, 25])]}


def test_csv_takes_splits_from_file_names_and_rejects_conflicts(tmp_path):
    formats.write_tensorflow_csv(tmp_path, SCENES)
    header, *rows = (tmp_path / "_annotations.csv").read_text().splitlines()
    write_lines(tmp_path / "train_labels.csv", [header, *rows[:2]])
    write_lines(tmp_path / "test_labels.csv", [header, *rows[2:]])
    assert get_splits(tmp_path) == {"frame 1": "train", "frame 2": "test", "frame 3": "test"}
    assert load_boxes(tmp_path) == get_boxes(SCENES)
    write_lines(tmp_path / "val_labels.csv", [header, rows[2]])
    (error,) = detect_format(tmp_path).issues.errors
    assert "frame 2.png is listed in" in error and "val_labels.csv" in error
