"""Loading detection benchmarks: VOC annotations, images and registered datasets."""

import logging
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from clipgap.data.class_names import ClassMatcher
from clipgap.data.formats.voc import read_annotation
from clipgap.data.images import read_rgb
from clipgap.errors import UserError
from tests.helpers import load_boxes

CLASSES = ["bus", "car", "person", "truck"]


def load_labels(name="daytime_clear_test"):
    return [sample.serialize_labels() for sample in load_boxes(name, CLASSES).samples]


def build_annotation_xml(object_xml, size=""):
    return f"<annotation>{size}<object>{object_xml}</object></annotation>"


def build_box_xml(*corners):
    tags = ("xmin", "ymin", "xmax", "ymax")
    values = (f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, corners, strict=False))
    return f"<bndbox>{''.join(values)}</bndbox>"


@given(
    corner=st.tuples(st.floats(-50, 500), st.floats(-50, 500)),
    size=st.tuples(st.floats(0, 300), st.floats(0, 300)),
    swap_corners=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    whitespace=st.sampled_from(["", " ", "\r\n\t"]),
)
def test_read_annotation_normalizes_encoding_whitespace_and_corner_order(
    corner, size, swap_corners, encoding, whitespace
):
    x0, y0, x1, y1 = (*corner, corner[0] + size[0], corner[1] + size[1])
    corners = (x1, y1, x0, y0) if swap_corners else (x0, y0, x1, y1)
    part_xml = f"<part><name>head</name>{build_box_xml(1, 2, 3, 4)}</part>"
    box_xml = build_box_xml(*(f"{whitespace}{value}" for value in corners))
    object_xml = f"{part_xml}<name>{whitespace}vélo{whitespace}</name>{box_xml}"
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "a.xml")
        path.write_bytes(
            (whitespace + build_annotation_xml(object_xml) + whitespace).encode(encoding)
        )
        actual = read_annotation(path)
    assert (actual.names, actual.difficult.tolist()) == (["vélo"], [False])
    assert actual.boxes.tolist() == [[x0 - 1, y0 - 1, x1, y1]]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "as XML"),
        ("<annotation><object>", "as XML"),
        ("<html/>", "not a VOC file"),
        (build_annotation_xml(build_box_xml(1, 2, 3, 4)), "object 1 has no <name>"),
        (build_annotation_xml("<name>car</name>" + build_box_xml(1, 2, 3)), "has no <ymax>"),
        (
            build_annotation_xml("<name>car</name>" + build_box_xml(1, 2, "3,5", 4)),
            "'3,5', which is not a number",
        ),
        (build_annotation_xml("<name>car</name>" + build_box_xml(1, "nan", 3, 4)), "not a number"),
        (build_annotation_xml("<name>car</name><difficult>2</difficult>"), "expected 0 or 1"),
    ],
)
def test_load_split_reports_file_and_cause_for_invalid_annotation(
    weather_directory, text, expected_message
):
    (weather_directory / "daytime_clear/Annotations/test_0001.xml").write_text(text)
    with pytest.raises(UserError, match=rf"test_0001\.xml.*{expected_message}"):
        load_labels()


def test_load_split_tolerates_case_unicode_and_line_ending_variants(weather_directory):
    expected, directory = load_labels(), weather_directory / "daytime_clear"
    lines = "\ufefftest_0000\r\n\r\n TEST_0001.jpg \r\ntest 2.é\r\ntest_0000\r\n"
    (directory / "ImageSets/Main/test.txt").write_bytes(lines.encode())
    (directory / "JPEGImages/test_0002.jpg").rename(directory / "JPEGImages/test 2.e\u0301.JPEG")
    (directory / "Annotations/test_0002.xml").rename(directory / "Annotations/Test 2.é.XML")
    (directory / "JPEGImages/.DS_Store").write_bytes(b"\0")
    uppercase_path = directory / "Annotations/test_0000.xml"
    uppercase_path.write_text(uppercase_path.read_text().upper())
    (directory / "Annotations").rename(directory / "annotations")
    assert load_labels() == expected


@pytest.mark.parametrize(
    ("name", "archive_path"),
    [
        ("daytime_clear_test", "Daytime_Sunny/daytime_clear/VOC2007"),
        ("night_sunny_train", "Night-Sunny/Night-Sunny"),
        ("dusk_rainy_train", "Dusk-rainy/dusk_rainy/VOC2007"),
        ("night_rainy_train", "Night_rainy/night_rainy/VOC2007"),
        ("daytime_foggy_train", "Daytime-Foggy/daytime_foggy/VOC2007"),
    ],
)
def test_load_split_finds_diverse_weather_in_archive_layout(weather_directory, name, archive_path):
    expected = load_labels(name)
    moved_directory = (weather_directory / name.rpartition("_")[0]).rename(
        weather_directory / "moved"
    )
    shutil.copytree(moved_directory, weather_directory / archive_path)
    assert load_labels(name) == expected


def test_load_split_skips_and_reports_missing_and_corrupt_images(weather_directory, caplog):
    (weather_directory / "daytime_clear/JPEGImages/test_0000.jpg").unlink()
    (weather_directory / "daytime_clear/JPEGImages/test_0002.jpg").write_text("not an image")
    split = load_boxes("daytime_clear_test", CLASSES)
    assert [sample.image_id for sample in split.samples] == ["test_0001"]
    assert len(split.skipped) == 2
    assert "test_0000: listed" in caplog.text and "test_0002.jpg: not an image" in caplog.text


def test_load_split_raises_when_annotation_is_missing(weather_directory):
    (weather_directory / "daytime_clear/Annotations/test_0001.xml").unlink()
    with pytest.raises(UserError, match=r"no test_0001\.xml"):
        load_labels()


def test_load_split_raises_when_image_stem_is_ambiguous(weather_directory):
    image_directory = weather_directory / "daytime_clear/JPEGImages"
    shutil.copy(image_directory / "test_0000.jpg", image_directory / "test_0000.png")
    with pytest.raises(UserError, match=r"ambiguous.*test_0000\.jpg and .*test_0000\.png"):
        load_labels()


def test_class_matcher_normalizes_case_whitespace_and_unicode():
    names = ["Ve\u0301lo\xa0rouge", " CAR", "vélorouge"]
    assert ClassMatcher(["car", "vélo rouge"]).match(names).tolist() == [1, 0, -1]


def test_load_split_counts_unmatched_classes_and_keeps_their_images(caplog):
    car_count = sum(classes.count(1) for _, classes, _ in load_labels("daytime_clear_train"))
    with caplog.at_level(logging.WARNING):
        split = load_boxes("daytime_clear_train", ["Bus"])
    assert len(split.samples) == 10 and f"car ({car_count})" in caplog.text


@pytest.mark.parametrize(
    ("annotated_size", "expected_shape", "expects_warning"),
    [((20, 40), (40, 20), False), ((40, 20), (20, 40), False), ((99, 99), (40, 20), True)],
)
def test_load_split_selects_exif_orientation_from_annotated_size(
    weather_directory, caplog, annotated_size, expected_shape, expects_warning
):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 20)).save(
        weather_directory / "daytime_clear/JPEGImages/test_0000.jpg", exif=exif
    )
    size_xml = "<size><width>{}</width><height>{}</height></size>".format(*annotated_size)
    xml = build_annotation_xml("<name>car</name>" + build_box_xml(1, 1, 9, 9), size_xml)
    (weather_directory / "daytime_clear/Annotations/test_0000.xml").write_text(xml)
    sample = load_boxes("daytime_clear_test", CLASSES).samples[0]
    assert read_rgb(sample.path, sample.apply_exif).shape[:2] == expected_shape
    assert (sample.height, sample.width) == expected_shape
    assert ("differs from the actual" in caplog.text) == expects_warning


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.new("L", (2, 2), 100), 100),
        (Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)), 100),
        (Image.new("RGB", (2, 2), (102, 102, 102)).convert("P"), 102),
        (Image.new("RGBA", (2, 2), (9, 9, 9, 0)), 255),
    ],
)
def test_read_rgb_converts_every_image_mode(tmp_path, image, expected):
    image.save(tmp_path / "a.png")
    assert read_rgb(tmp_path / "a.png").tolist() == np.full((2, 2, 3), expected).tolist()


def test_load_split_matches_registered_dataset_classes_by_name(dataset_root, request):
    path = dataset_root / "diverseWeather/daytime_clear/JPEGImages/test_0000.jpg"
    box = {"bbox": [1, 2, 10, 20], "bbox_mode": BoxMode.XYWH_ABS}
    objects = [box | {"category_id": 0}, box | {"category_id": 1}]
    record = {"file_name": str(path), "image_id": 7, "annotations": objects}
    DatasetCatalog.register("registered", lambda: [record, {"file_name": "absent.jpg"}])
    request.addfinalizer(lambda: DatasetCatalog.remove("registered"))
    MetadataCatalog.get("registered").set(thing_classes=["Truck", "tram"], domain="town")
    split = load_boxes("registered", CLASSES)
    assert (split.domain, len(split.skipped)) == ("town", 1)
    assert split.samples[0].serialize_labels() == [[[1, 2, 11, 22]], [3], [False]]
    DatasetCatalog.register("duplicates", lambda: [record, record])
    request.addfinalizer(lambda: DatasetCatalog.remove("duplicates"))
    MetadataCatalog.get("duplicates").set(thing_classes=["truck", "tram"])
    with pytest.raises(UserError, match="duplicate image_id 7"):
        load_boxes("duplicates", CLASSES)
