"""Boxes that are rotated, ignored, or labeled at another image size."""

import json
import math

import cv2
import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from clipgap.api.check_data import check_data
from clipgap.data.class_names import ClassMatcher
from clipgap.data.formats.annotation import compute_rotated_bounding_box
from clipgap.data.formats.discovery import detect_format
from clipgap.detection.data.custom import build_box_samples, list_class_names, read_annotations
from clipgap.evaluation.average_precision import Detections, rank_detections
from clipgap.evaluation.coco import compute_coco_metrics
from tests.detection_data import write_text_file
from tests.helpers import load_boxes
from tests.test_dataset_formats import load_samples

SIZE = (120, 80)
BOXES = np.array([[10, 20, 50, 60], [70, 30, 110, 76]])


def write_coco_items(root, items, size=SIZE):
    images = [{"id": 0, "file_name": "a.png", "width": size[0], "height": size[1]}]
    annotations = [{"image_id": 0, "category_id": 1} | item for item in items]
    categories = [{"id": 1, "name": "car"}, {"id": 2, "name": "ignored region"}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    write_text_file(root / "labels.json", json.dumps(content))


def write_coco_boxes(root, boxes, size):
    write_coco_items(root, [{"bbox": [x0, y0, x1 - x0, y1 - y0]} for x0, y0, x1, y1 in boxes], size)


def to_xml(**children):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in children.items())


def write_voc_objects(root, objects, size=SIZE, stem="a"):
    body = "".join(to_xml(object=to_xml(name="car") + content) for content in objects)
    body += to_xml(size=to_xml(width=size[0], height=size[1]))
    write_text_file(root / f"{stem}.xml", to_xml(annotation=body))


def to_bndbox(x0, y0, x1, y1):
    return to_xml(bndbox=to_xml(xmin=x0 + 1, ymin=y0 + 1, xmax=x1, ymax=y1))


def write_voc_boxes(root, boxes, size, stem="a"):
    write_voc_objects(root, [to_bndbox(*box) for box in boxes], size, stem)


def write_bdd_boxes(root, boxes, size):
    corners = [dict(zip(("x1", "y1", "x2", "y2"), box, strict=True)) for box in boxes]
    frame = {"name": "a.png", "labels": [{"category": "car", "box2d": box} for box in corners]}
    content = {"frames": [frame], "config": {"imageSize": {"width": size[0], "height": size[1]}}}
    write_text_file(root / "labels.json", json.dumps(content))


@pytest.fixture
def root(tmp_path):
    Image.new("RGB", SIZE).save(tmp_path / "a.png")
    return tmp_path


@pytest.fixture(params=[write_coco_boxes, write_voc_boxes, write_bdd_boxes])
def write_boxes(request):
    return request.param


def load_sample(root):
    (sample,), dataset = load_samples(root, ["car"])
    assert not dataset.issues.errors
    return sample, dataset.issues.warnings


@pytest.mark.parametrize("factor", [0.5, 1.5, 16])
def test_boxes_follow_resized_image(root, write_boxes, factor):
    write_boxes(root, (BOXES * factor).tolist(), np.multiply(SIZE, factor).tolist())
    sample, (warning,) = load_sample(root)
    np.testing.assert_allclose(sample.boxes, BOXES)
    assert "a.png is 120×80" in warning and "rescaled" in warning


@pytest.mark.parametrize("size", [(0, 0), (1, 1), (60, 40), (80, 120)])
def test_boxes_outside_declared_size_are_unchanged(root, write_boxes, size):
    write_boxes(root, BOXES.tolist() * 2, size)
    sample, warnings = load_sample(root)
    assert sample.boxes.tolist() == BOXES.tolist() * 2
    assert ["unchanged" in warning for warning in warnings] == [True] * (size != (0, 0))


@pytest.mark.parametrize("size", [(120, 120), (160, 80), (160, 240)])
def test_image_with_another_aspect_ratio_is_an_error(root, write_boxes, size):
    write_boxes(root, BOXES.tolist(), size)
    (error,) = check_data(root).errors
    assert "a.png is 120×80" in error and f"declares {size[0]}×{size[1]}" in error


@pytest.mark.parametrize("factor", [1, 2])
def test_all_splits_decide_whether_declared_size_is_outdated(root, factor):
    """With factor 1, the boxes were resized with the images, but the declared size was not."""
    Image.new("RGB", SIZE).save(root / "b.png")
    write_voc_boxes(root, factor * BOXES[:1], (240, 160))
    write_voc_boxes(root, [factor * (BOXES[1] - i / 2) for i in range(40)], (240, 160), "b")
    dataset = detect_format(root)
    read_annotations(dataset, dataset.records[:1])
    (sample,) = build_box_samples(dataset, dataset.records[:1], ClassMatcher(["car"]))
    np.testing.assert_allclose(sample.boxes, BOXES[:1])


@pytest.mark.parametrize("is_labeled_upright", [False, True])
def test_declared_aspect_ratio_selects_orientation_of_resized_image(root, is_labeled_upright):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", SIZE[::-1] if is_labeled_upright else SIZE).save(root / "a.png", exif=exif)
    write_voc_boxes(root, 3 * BOXES, (360, 240))
    sample, _ = load_sample(root)
    assert sample.read().shape == (80, 120, 3) and sample.apply_exif == is_labeled_upright
    np.testing.assert_allclose(sample.boxes, BOXES)


def test_registered_dataset_rescales_boxes_and_keeps_crowds(root, request):
    objects = [
        {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category_id": 0, "iscrowd": index}
        for index, box in enumerate((2 * BOXES).tolist())
    ]
    record = {"file_name": root / "a.png", "width": 240, "height": 160, "annotations": objects}
    DatasetCatalog.register("resized", lambda: [record])
    request.addfinalizer(lambda: DatasetCatalog.remove("resized"))
    MetadataCatalog.get("resized").thing_classes = ["car"]
    (sample,) = load_boxes("resized", ["car"]).samples
    assert np.vstack([sample.boxes, sample.crowds[0]]).tolist() == BOXES.tolist()
    assert len(sample.boxes) == 1


def rotate_with_opencv(box, degrees, pivot):
    x0, y0, x1, y1 = box
    corners = np.array([(x, y, 1) for x in (x0, x1) for y in (y0, y1)])
    points = corners @ cv2.getRotationMatrix2D(pivot, -degrees, 1).T
    return [*points.min(axis=0), *points.max(axis=0)]


@given(
    st.lists(st.integers(0, 500), min_size=4, max_size=4).map(sorted),
    st.floats(-720, 720),
    st.none() | st.tuples(st.integers(0, 500), st.integers(0, 500)),
)
def test_compute_rotated_bounding_box_matches_opencv(box, degrees, pivot):
    center = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    expected = rotate_with_opencv(box, degrees, pivot or center)
    actual = compute_rotated_bounding_box(box, degrees, pivot)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("degrees", [30, 90, 300])
def test_every_rotated_box_layout_gives_enclosing_box(root, degrees):
    box, center = (40, 35, 80, 45), (60, 40)
    corners = cv2.boxPoints((center, (40, 10), degrees)).ravel().tolist()
    items = [
        {"bbox": [40, 35, 40, 10], "segmentation": [], "attributes": {"rotation": degrees}},
        {"bbox": [*center, 40, 10, -degrees]},
        {"bbox": [40, 35, 40, 10, math.radians(degrees)], "segmentation": [corners]},
    ]
    write_coco_items(root, items)
    coco_boxes = load_sample(root)[0].boxes
    (root / "labels.json").unlink()
    names = ("left_bottom", "left_top", "right_top", "right_bottom")
    tags = [f"{axis}_{name}" for name in names for axis in "xy"]
    rotation = to_xml(attributes=to_xml(attribute=to_xml(name="rotation", value=degrees)))
    objects = [
        to_bndbox(*box) + rotation,
        to_xml(robndbox=to_xml(cx=60, cy=40, w=40, h=10, angle=math.radians(degrees))),
        to_xml(robndbox=to_xml(**dict(zip(tags, corners, strict=True)))),
    ]
    write_voc_objects(root, objects)
    actual = np.vstack([coco_boxes, load_sample(root)[0].boxes])
    np.testing.assert_allclose(actual, [rotate_with_opencv(box, degrees, center)] * 6, atol=1e-4)


@pytest.mark.parametrize("fifth_numbers", [(0.5, -3.1), (0.9, 0.3), (0, 0)])
def test_five_number_bbox_that_may_not_be_in_degrees_is_an_error(root, fifth_numbers):
    write_coco_items(root, [{"bbox": [40, 35, 40, 10, number]} for number in fifth_numbers])
    (error,) = detect_format(root).issues.errors
    assert "labels.json" in error and "radians" in error


@pytest.mark.parametrize("flag", [1, True, "1"])
@pytest.mark.parametrize("detection_count", [1, 2])
def test_ignored_box_is_neither_false_negative_nor_false_positive(root, flag, detection_count):
    items = [{"bbox": [10, 20, 40, 40], "ignore": 0}, {"bbox": [70, 30, 40, 46], "ignore": flag}]
    write_coco_items(root, items)
    sample, _ = load_sample(root)
    zeros = np.zeros(detection_count, int)
    detections = Detections(zeros, BOXES[:detection_count], np.arange(detection_count), zeros)
    (ranking,) = rank_detections([sample], detections, 1)
    assert ranking.gt_counts.tolist() == [1] and ranking.order.tolist() == [0]
    assert compute_coco_metrics([sample], detections, 1)["COCO AP"] == pytest.approx(100)


def test_ignored_boxes_define_no_class(root, caplog):
    items = [{"bbox": [10, 20, 40, 40]}, {"bbox": [0, 0, 9, 9], "ignore": 1, "category_id": 2}]
    write_coco_items(root, items)
    dataset, matcher = detect_format(root), ClassMatcher(["car"])
    (sample,) = build_box_samples(dataset, dataset.records, matcher)
    matcher.warn_unmatched("set")
    assert list_class_names(dataset, dataset.records) == ["car"] and not caplog.text
    assert sample.serialize_labels() == [[[10, 20, 50, 60]], [0], [False]]
