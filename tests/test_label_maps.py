"""Loading, augmenting, caching and sampling segmentation data."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from clipgap.data.formats.label_maps import IGNORE_INDEX, LabelFormat
from clipgap.data.samplers import sample_balanced_indices
from clipgap.data.transforms.photometric import ColorAugmentation
from clipgap.engine.task import load_split
from clipgap.errors import UserError
from clipgap.utils.palette import get_mask_palette, to_palette_image
from proca_seg.data.cache import ResizedCache, read_resized
from proca_seg.data.datasets import load_sources, load_unlabeled
from proca_seg.data.mappers import AugmentingMapper
from tests.helpers import truncate_image
from tests.segmentation_data import (
    CAMVID_IGNORE_ID,
    CITYSCAPES_IDS,
    PALETTE,
    SYNTHIA_IDS,
    build_proca_config,
    generate_scene,
    save_image,
    save_rgb16,
)


def read_first_label_map(name, *overrides, config="proca/camvid_mini"):
    return (
        load_split(build_proca_config("", *overrides, name=config), name).samples[0].read_labels()
    )


def to_class_indices(raw_labels, ids):
    return np.vectorize(lambda value: ids.index(value) if value in ids else IGNORE_INDEX)(
        raw_labels
    )


def test_load_split_maps_benchmark_ids_to_training_ids():
    gta5, synthia = "proca/gta5_to_cityscapes", "proca/synthia_to_cityscapes"
    synthia_subset_ids = [value for value in CITYSCAPES_IDS if value not in (22, 27, 31)]
    cityscapes = generate_scene([0, 4, *CITYSCAPES_IDS], 0, shape=(3, 6))[1]
    for config, name, raw_labels, ids in [
        (gta5, "gta5_train", generate_scene([0, 34, *CITYSCAPES_IDS], 0)[1], CITYSCAPES_IDS),
        (gta5, "cityscapes_val", cityscapes, CITYSCAPES_IDS),
        (synthia, "synthia_train", generate_scene([0, 22, *SYNTHIA_IDS], 0)[1], SYNTHIA_IDS),
        (synthia, "cityscapes_val", cityscapes, synthia_subset_ids),
    ]:
        assert (
            read_first_label_map(name, config=config) == to_class_indices(raw_labels, ids)
        ).all()
        samples = load_split(build_proca_config("", name=config), name).samples
        id_to_index = samples[0].label_format.classes
        assert [id_to_index[value] for value in ids] == list(range(len(ids)))
        assert sum(index != IGNORE_INDEX for index in id_to_index.values()) == len(ids)


def save_palette_image(ids, path):
    image = Image.fromarray(ids)
    image.putpalette(PALETTE.astype(np.uint8).tobytes())
    image.save(path)


ENCODINGS = {
    "gray.png": lambda ids, path: save_image(ids, path),
    "gray.bmp": lambda ids, path: save_image(ids, path),
    "palette.png": save_palette_image,
    "gray_alpha.png": lambda ids, path: Image.fromarray(ids).convert("LA").save(path),
    "rgb.png": lambda ids, path: Image.fromarray(ids).convert("RGB").save(path),
    "rgba.png": lambda ids, path: Image.fromarray(ids).convert("RGBA").save(path),
    "gray16.png": lambda ids, path: save_image(ids.astype(np.uint16), path),
    "rgb16.png": lambda ids, path: save_rgb16(np.dstack([ids] * 3), path),
    "int32.tif": lambda ids, path: save_image(ids.astype(np.int32), path),
    "float.tif": lambda ids, path: save_image(ids.astype(np.float32), path),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(seed=st.integers(0, 999), height=st.integers(1, 9), width=st.integers(1, 9))
def test_label_format_reads_same_ids_from_every_encoding(
    tmp_path_factory, encoding, seed, height, width
):
    ids = np.random.default_rng(seed).choice([0, 1, 7, 200], (height, width)).astype(np.uint8)
    path = tmp_path_factory.getbasetemp() / encoding
    ENCODINGS[encoding](ids, path)
    actual = LabelFormat({1: 0, 7: 1, 200: 2, 0: IGNORE_INDEX}, "").read(path)
    assert (actual == to_class_indices(ids, [1, 7, 200])).all()


@given(st.sets(st.sampled_from([*range(11), IGNORE_INDEX]), min_size=1, max_size=3))
@example({IGNORE_INDEX})
@example({1, 2, IGNORE_INDEX})
def test_palette_label_map_round_trips(tmp_path_factory, label_ids):
    labels, path = (
        np.array([list(label_ids)], np.uint8),
        tmp_path_factory.getbasetemp() / "round_trip.png",
    )
    to_palette_image(labels, get_mask_palette(build_proca_config("").DATA.CLASSES)).save(path)
    assert (LabelFormat({i: i for i in (*range(11), IGNORE_INDEX)}, "").read(path) == labels).all()


def test_label_format_reads_one_bit_mask_as_ids_0_and_1(tmp_path):
    save_image(np.eye(3, dtype=bool), tmp_path / "mask.png")
    assert (LabelFormat({0: 0, 1: 1}, "").read(tmp_path / "mask.png") == np.eye(3)).all()


def build_grayscale_palette_image():
    image = Image.fromarray(np.arange(48 * 64, dtype=np.uint8).reshape(48, 64) % 2)
    image.putpalette([200, 200, 200, 100, 100, 100])
    return image


@pytest.mark.parametrize(
    ("labels", "expected_message"),
    [
        (np.full((48, 64), 12, np.uint8), r"2\.png has the label ids 12, but .* 0 to 10"),
        (np.full((48, 64), 255, np.uint8), "ids 255, but .* DATA.VOID_ID is 11"),
        (np.full((48, 64), 259, np.uint16), "ids 259"),
        (generate_scene(range(5), 0)[0], r"2\.png is a color mask"),
        (build_grayscale_palette_image(), "gray palette"),
        (np.zeros((64, 64), np.uint8), "64×64, which does not match the aspect ratio of its image"),
        (None, r"1 of 4 images have no label file: .*2\.jpg"),
    ],
)
def test_load_split_raises_for_invalid_label_map(camvid_directory, labels, expected_message):
    (camvid_directory / "day_train/labels/2.png").unlink()
    if labels is not None:
        save_image(labels, camvid_directory / "day_train/labels/2.png")
    with pytest.raises(UserError, match=expected_message):
        read_first_label_map("day_train")


def test_load_split_tolerates_label_directory_variants(camvid_directory):
    expected = read_first_label_map("day_train")
    directory = camvid_directory / "day_train"
    (directory / "images/0.jpg").rename(directory / "images/0.JPEG")
    Image.open(directory / "labels/0.png").resize((128, 96), Image.NEAREST).save(
        directory / "labels/0.PNG"
    )
    (directory / "labels/0.png").unlink()
    for unrelated_file in (
        "images/._1.jpg",
        "images/Thumbs.db",
        "labels/.DS_Store",
        "labels/9.png",
    ):
        (directory / unrelated_file).write_text("")
    (directory / "labels").rename(directory / "Labels")
    assert (read_first_label_map("day_train") == expected).all()

    for path in (directory / "Labels").glob("[0-3].*"):
        path.rename(directory / "images" / f"{path.stem}_Mask.png")
    entry = {"name": "one", "images": str(directory / "images"), "label_suffix": "_mask"}
    entry["labels"] = entry["images"]
    assert (read_first_label_map("one", "DATA.SETS", [entry]) == expected).all()


@pytest.mark.parametrize("labels_follow_exif", [True, False])
def test_load_split_aligns_exif_rotated_image_with_labels(camvid_directory, labels_follow_exif):
    image, ids = generate_scene(range(11), 0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(camvid_directory / "day_train/images/0.jpg", exif=exif, quality=95, subsampling=0)
    save_image(
        np.rot90(ids, -1) if labels_follow_exif else ids,
        camvid_directory / "day_train/labels/0.png",
    )
    sample = load_split(build_proca_config(""), "day_train").samples[0]
    pixels = read_resized(sample, (sample.width, sample.height))
    assert np.abs(PALETTE[pixels[..., 3]] - pixels[..., :3]).mean() < 15


def test_load_split_skips_and_reports_truncated_label_map(camvid_directory):
    save_image(
        np.random.default_rng(0).integers(11, size=(96, 128), dtype=np.uint8),
        path := camvid_directory / "day_train/labels/1.png",
    )
    truncate_image(path)
    split = load_split(build_proca_config(""), "day_train")
    assert len(split.samples) == 3 and "1.png" in split.skipped[0]


def remap_labels(directory, remap):
    for path in directory.iterdir():
        save_image(remap(np.array(Image.open(path))).astype(np.uint8), path)


def test_class_ids_exclude_void_id(camvid_directory):
    expected = read_first_label_map("day_train")
    remap_labels(
        camvid_directory / "day_train/labels", lambda ids: (ids + 1) % (CAMVID_IGNORE_ID + 1)
    )
    assert (read_first_label_map("day_train", "DATA.VOID_ID", 0) == expected).all()
    classes = ["unlabeled", *build_proca_config("").DATA.CLASSES]
    with pytest.raises(UserError, match="off by one"):
        load_sources(build_proca_config("", "DATA.VOID_ID", 0, "DATA.CLASSES", classes))


def test_load_sources_reads_white_as_the_second_of_two_classes(camvid_directory):
    is_road = np.array(Image.open(camvid_directory / "day_train/labels/0.png")) > 5
    remap_labels(camvid_directory / "day_train/labels", lambda ids: 255 * (ids > 5))
    cfg = build_proca_config("", "DATA.VOID_ID", 255, "DATA.CLASSES", ["other", "road"])
    assert (load_sources(cfg)[0].samples[0].read_labels() == is_road).all()


def test_load_sources_raises_when_only_one_class_has_pixels(camvid_directory):
    remap_labels(camvid_directory / "day_train/labels", lambda ids: 11 * (ids > 5))
    with pytest.raises(UserError, match=r"is labeled road.*11 is DATA.VOID_ID"):
        load_sources(build_proca_config("", "DATA.CLASSES", ["other", "road"]))


def test_load_unlabeled_does_not_require_labels(camvid_directory):
    shutil.rmtree(camvid_directory / "dusk_test/labels")
    assert len(load_unlabeled(build_proca_config(""), "dusk_test").samples) == 4


@given(st.integers(0, 999), st.sampled_from([[], [32, 32], [40, 500]]), st.floats(0.5, 2))
def test_augmenting_mapper_keeps_labels_aligned_with_pixels(tmp_path_factory, seed, crop, scale):
    cfg = build_proca_config("", name="proca/gta5_to_cityscapes")
    sample = load_split(cfg, "cityscapes_val").samples[0]
    cache = ResizedCache(tmp_path_factory.getbasetemp() / "stage/cache", 0)
    color_augmentation = ColorAugmentation(0.5, 0.5, 0.5, 0.2, 0.2, 1, 2)
    np.random.seed(seed)
    inputs = AugmentingMapper(cache, [60], [scale, scale], crop, True, color_augmentation, True)(
        sample
    )
    labels, size = inputs["sem_seg"], [round(scale * side) for side in (120, 60)]
    assert labels.shape[::-1] == tuple(np.minimum(size, crop or size))
    assert inputs["image"].shape == (3, *labels.shape) and not inputs["image"].equal(
        inputs["original_image"]
    )
    expected_colors = torch.tensor(PALETTE[CITYSCAPES_IDS])[labels[labels != IGNORE_INDEX].long()]
    assert (
        (inputs["original_image"].permute(1, 2, 0)[labels != IGNORE_INDEX] - expected_colors).abs()
        > 40
    ).sum() <= 0.05 * 3 * labels.numel()


def test_resized_cache_respects_size_limit_and_preserves_pixels(tmp_path):
    samples = load_split(build_proca_config(""), "day_train").samples
    cache = ResizedCache(tmp_path / "stage/cache", 2.5 * 4 * 40 * 32 / 1e9)
    cache.reserve(samples, [40, 32])
    with cache.open():
        for sample in samples * 2:
            assert (cache.read(sample, (40, 32)) == read_resized(sample, (40, 32))).all()
        assert len(list(cache.directory.iterdir())) == 2
    assert not cache.directory.exists()


def test_sample_balanced_indices_favors_rare_classes_and_covers_every_image():
    classes = [[0, 1]] * 97 + [[0, 2]] * 3
    counts = np.bincount(sample_balanced_indices(classes, 3000, np.random.default_rng(0)))
    assert counts.min() > 0 and 0.35 < counts[97:].sum() / 3000 < 0.5
