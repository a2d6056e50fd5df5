"""What the pixel values of a dataset's label maps mean, in training, evaluation and check-data."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter

from clipgap import config_for_data, config_for_scoring, load_config
from clipgap.api.check_data import check_data
from clipgap.data.formats.label_maps import read_ids
from clipgap.data.formats.label_values import is_gray_ramp, scan_label_maps
from clipgap.errors import UserError
from proca_seg.data.datasets import SegmentationDatasets
from tests.segmentation_data import draw_regions, read_class_names, write_mask_dataset

ABC = {"classes.txt": "a\nb\nc\n"}
AB = {"classes.txt": "a\nb\n"}


@pytest.mark.parametrize(
    ("values", "files", "options", "expected"),
    [
        ([0, 255], {}, {}, ["0", "255"]),
        ([0, 255], AB, {}, ["a", "b"]),
        ([0, 128, 255], {}, {}, ["0", "128", "255"]),
        ([0, 127, 255], ABC, {}, ["a", "b", "c"]),
        ([0, 100, 200], ABC, {}, ["a", "b", "c"]),
        ([0, 85, 170, 255], {}, {"classes": list("abcd")}, list("abcd")),
        ([0, 128, 255], {}, {"void": 255}, ["0", "128", None]),
        ([0, 128, 255], AB, {"void": 128}, ["a", None, "b"]),
        ([0, 1, 255], {}, {}, ["0", "1", None]),
        ([0, 1, 255], ABC, {}, ["a", "b", None]),
        ([0, 15, 255], {}, {}, ["0", "15", None]),
        ([0, 70, 71, 255], {}, {}, ["0", "70", "71", None]),
        ([0, 76, 150, 255], {}, {"classes": list("abcd")}, list("abcd")),
        ([0, 76, 150, 255], {}, {"void": 255}, ["0", "76", "150", None]),
        ([0, 1, 255], {"_classes.csv": "0,a\n1,b\n255,c"}, {}, ["a", "b", "c"]),
        ([0, 1, 255], {"_classes.csv": "0,a\n1,b\n255,c"}, {"void": 255}, ["a", "b", None]),
        ([0, 128, 255], {"_classes.csv": "0,a\n128,b\n255,Void"}, {}, ["a", "b", None]),
    ],
)
def test_training_assigns_a_class_to_each_value(tmp_path, values, files, options, expected):
    write_mask_dataset(tmp_path, draw_regions(values), files)
    assert read_class_names(config_for_data({"d": tmp_path}, **options), tmp_path) == expected
    if not options:
        counts = +check_data(tmp_path).statistics.label_counts
        assert [name.split()[-1] for name in counts] == list(filter(None, expected))
        assert set(counts.values()) == {4 * 32 * 48 // len(values)}


@pytest.mark.parametrize(
    ("train_values", "test_values", "expected"),
    [
        ([0, 1], [0, 255], ["0", "1"]),
        ([0, 255], [0, 1, 255], ["0", "255", None]),
        ([0, 1, 2, 255], [0, 128, 255], ["0", "1", "2"]),
        ([0, 128, 255], [0, 255], ["0", "255"]),
        ([0, 1, 2], [0, 2, 255], ["0", "2", None]),
    ],
)
def test_unnamed_dataset_takes_the_training_classes(tmp_path, train_values, test_values, expected):
    source = write_mask_dataset(tmp_path / "a", draw_regions(train_values))
    other = write_mask_dataset(tmp_path / "b", draw_regions(test_values))
    cfg = config_for_data({"a": source}, test={"b": other})
    assert read_class_names(cfg, other) == expected
    assert len(config_for_data({"a": source, "b": other}).DATA.CLASSES) == len(cfg.DATA.CLASSES)


@pytest.mark.parametrize(
    ("values", "files", "expected_message"),
    [
        ([0, 76, 150, 255], {}, "4 names for --classes, or with --void 255"),
        ([0, 255], ABC, "gray levels 0, 255, but the classes are 0 .a., 1 .b., 2 .c."),
        ([0, 128, 255], AB, "Add a _classes.csv"),
        ([0, 255], {"classes.txt": "crack"}, "Add a _classes.csv"),
    ],
)
def test_ambiguous_white_is_an_error(tmp_path, values, files, expected_message):
    write_mask_dataset(tmp_path, draw_regions(values), files)
    with pytest.raises(UserError, match=expected_message) as error:
        config_for_data({"d": tmp_path})
    issues = check_data(tmp_path).dataset.issues
    assert str(error.value) in issues.errors + issues.warnings


def test_binary_test_set_is_an_error_for_a_model_with_more_classes(tmp_path):
    cfg = config_for_data({"a": write_mask_dataset(tmp_path / "a", draw_regions([0, 1, 2]))})
    with pytest.raises(UserError, match="gray levels 0, 255"):
        read_class_names(cfg, write_mask_dataset(tmp_path / "b", draw_regions([0, 255])))


def test_void_without_effect_is_an_error(segmenter_path, tmp_path):
    write_mask_dataset(tmp_path, draw_regions([0, 1]), {"classes.txt": "sky\nroad"})
    with pytest.raises(UserError, match="--void has no effect"):
        config_for_data({"d": tmp_path}, weights=segmenter_path, void=1)
    cfg = load_config(overrides=["DATA.VOID_ID", 1], weights=segmenter_path)
    with pytest.raises(UserError, match=r"--void 1 .* has no effect"):
        SegmentationDatasets().load_test_splits(config_for_scoring(cfg, {"d": tmp_path}), None)


def test_models_void_id_does_not_apply_to_a_named_class(segmenter_path, tmp_path):
    write_mask_dataset(tmp_path, draw_regions([0, 11, 255]), {"_classes.csv": "0,sky\n11,road"})
    assert read_class_names(load_config(weights=segmenter_path), tmp_path) == ["sky", "road", None]


def draw_shapes(seed, levels, scale=1):
    """Return a mask of 96×64 pixels, times `scale`, with an ellipse for each of `levels[1:]`."""
    rng, image = np.random.default_rng(seed), Image.new("L", (96 * scale, 64 * scale), levels[0])
    for index, level in enumerate(levels[1:]):
        corner = rng.integers(2, 8, 2) + np.array([30 * index, 0])
        box = np.array([*corner, *corner + rng.integers((16, 24), (24, 50))]) * scale
        ImageDraw.Draw(image).ellipse(box.tolist(), level)
    return image


def recompress(image, quality):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


DEGRADATIONS = {
    "blur": lambda seed, levels: draw_shapes(seed, levels).filter(ImageFilter.GaussianBlur(1)),
    "supersampling": lambda seed, levels: draw_shapes(seed, levels, 2).reduce(2),
    "lanczos": lambda seed, levels: draw_shapes(seed, levels, 3).resize((96, 64), Image.LANCZOS),
    "jpeg": lambda seed, levels: recompress(draw_shapes(seed, levels), 100 - seed % 41),
}


@given(st.sampled_from(list(DEGRADATIONS)), st.integers(0, 999))
def test_soft_edges_are_thresholded_only_in_binary_masks(tmp_path_factory, degradation, seed):
    path = tmp_path_factory.getbasetemp() / "soft_edges.png"
    DEGRADATIONS[degradation](seed, [0, 255]).save(path)
    values = scan_label_maps([path])
    restored = np.vectorize(values.get_id)(read_ids(path))
    assert values.ids == [0, 255] and np.mean(restored == draw_shapes(seed, [0, 255])) > 0.98
    for levels in ([0, 128, 255], [0, 60, 180], [0, 1, 2, 255]):
        DEGRADATIONS[degradation](seed, levels).save(path)
        with pytest.raises(UserError, match="anti-aliased or recompressed"):
            scan_label_maps([path])


@given(st.sets(st.integers(1, 255), min_size=1, max_size=12), st.sampled_from([1, 2, 7]))
def test_exact_masks_keep_their_values_however_thin(tmp_path_factory, ids, line_width):
    mask, path = np.zeros((16, 128), np.uint8), tmp_path_factory.getbasetemp() / "lines.png"
    for index, value in enumerate(ids):
        mask[:, 10 * index + 1 : 10 * index + 1 + line_width] = value
    Image.fromarray(mask).save(path)
    assert scan_label_maps([path]).ids == [0, *sorted(ids)]


@given(st.integers(2, 16))
def test_is_gray_ramp_accepts_any_rounding_of_the_step(count):
    step = 255 / (count - 1)
    for levels in (np.arange(count) * int(step), np.round(np.arange(count) * step)):
        assert is_gray_ramp([*levels[:-1].tolist(), 255])
    assert not is_gray_ramp([*range(count), 255])


def test_jpeg_masks_are_read_only_if_binary(tmp_path):
    binary = write_mask_dataset(tmp_path / "a", draw_shapes(0, [0, 255]), AB, ".jpg")
    cfg = config_for_data({"a": binary})
    assert cfg.DATA.LABEL_NAMES == [[0, "a"], [255, "b"]]
    expected_count = 4 * np.count_nonzero(draw_shapes(0, [0, 255]))
    assert check_data(binary).statistics.label_counts["255 b"] == expected_count
    ids = write_mask_dataset(tmp_path / "b", draw_shapes(0, [0, 1]), AB, ".jpg")
    with pytest.raises(UserError, match=r"0\.jpg is in a lossy format"):
        read_class_names(cfg, ids)


def to_palette(indices, colors):
    image = Image.fromarray(draw_regions(indices))
    image.putpalette(np.array(colors, np.uint8).tobytes())
    return image


VOC_PALETTE = [(0, 0, 0), (128, 0, 0), (128, 128, 128), *[(224, 224, 192)] * 253]


@pytest.mark.parametrize(
    ("mask", "suffix", "expected"),
    [
        (to_palette([0, 1, 255], VOC_PALETTE), ".png", ["a", "b", None]),
        (to_palette([0, 2], VOC_PALETTE), ".png", ["a", "c"]),
        (to_palette([2, 0, 1], [[1] * 3, [2] * 3, [0] * 3]), ".png", ["a", "b", "c"]),
        (to_palette([0, 1, 2], [[0] * 3, [128] * 3, [255] * 3]), ".png", ["a", "b", "c"]),
        (draw_regions([0, 128, 255]), ".gif", ["a", "b", "c"]),
        (draw_regions([0, 32768, 65535], np.uint16), ".png", ["a", "b", "c"]),
    ],
)
def test_encodings_give_the_same_classes(tmp_path, monkeypatch, mask, suffix, expected):
    monkeypatch.setattr("clipgap.data.formats.file_index.IMAGE_SUFFIXES", (".jpg", suffix))
    write_mask_dataset(tmp_path, mask, ABC, suffix)
    assert read_class_names(config_for_data({"d": tmp_path}), tmp_path) == expected


def test_mask_in_alpha_channel_is_an_error(tmp_path):
    write_mask_dataset(tmp_path, draw_regions([(0, 0, 0, 0), (0, 0, 0, 255)]))
    assert "alpha channel" in check_data(tmp_path).errors[0]
