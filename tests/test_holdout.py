"""Automatic splits, and identifying images by content."""

import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clipgap.data import grouping
from clipgap.data.formats.discovery import detect_format
from clipgap.data.holdout import select_records
from clipgap.data.identity import IDENTITY, find_copies, find_similar_pairs, identify_images
from clipgap.data.scan_cache import cache_scans
from tests.photos import generate_photo, generate_photos, write_photos


def list_names(root, *splits, by_content=True):
    index = detect_format(root)
    return [
        {record.image.relative_to(root).as_posix() for record in records}
        for records in (select_records(index, split, by_content) for split in splits)
    ]


def test_validation_split_is_stable_when_dataset_grows(tmp_path):
    def split_dataset(count):
        photos = {
            f"{i}_jpg.rf.{suffix}": generate_photo([i, ord(suffix)])
            for i in range(count)
            for suffix in "ab"
        }
        splits = list_names(write_photos(tmp_path, photos), "train", "val")
        train, val = ({name.partition(".rf.")[0] for name in names} for names in splits)
        assert not train & val and len(train | val) == count
        return train, val

    assert len(split_dataset(2)[1]) == 1
    (initial_train, _), (_, final_val) = split_dataset(60), split_dataset(200)
    assert not initial_train & final_val and 10 <= len(final_val) <= 30


@pytest.mark.parametrize("count", [3, 12, 50])
def test_unrelated_images_are_held_out_by_name(tmp_path, count):
    write_photos(tmp_path, generate_photos(range(count)))
    assert list_names(tmp_path, "val") == list_names(tmp_path, "val", by_content=False)


@pytest.mark.parametrize(
    ("pattern", "speed"),
    [
        ("clip{0}_{1:04}", 1),
        ("clip{0}/frame_{1}", 3),
        ("clip{0}-{1}_png.rf.x{1}", 3),
        ("frame{1}_cam{0}", 3),
        ("clip{0}_{1}_640x480", 3),
        ("", 0.3),
    ],
)
def test_frames_of_one_video_share_a_split(tmp_path, pattern, speed):
    clips = {}
    for clip, frame in np.ndindex(6, 12):
        name = pattern.format(clip, frame) or np.random.default_rng([clip, frame]).bytes(4).hex()
        directory, _, stem = name.rpartition("/")
        write_photos(tmp_path, {stem: generate_photo(clip, int(speed * frame))}, directory)
        clips[f"images/{name}.png"] = clip
    train, val = list_names(tmp_path, "train", "val")
    assert (len(train), len(val)) == (60, 12)
    assert len({clips[name] for name in val}) == 1


def test_clips_of_two_frames_share_a_split(tmp_path):
    photos = {f"v{clip}_{i}": generate_photo(clip, 3 * i) for clip, i in np.ndindex(30, 2)}
    [val] = list_names(write_photos(tmp_path, photos), "val")
    assert val and len(val) == 2 * len({name.partition("_")[0] for name in val})


@pytest.mark.parametrize("offset", [0, 1])
def test_related_images_of_different_classes_share_a_split(tmp_path, offset):
    for class_index, name in enumerate(("open", "closed")):
        (tmp_path / name).mkdir()
        for seed in range(20):
            generate_photo(seed, offset * class_index).save(tmp_path / name / f"{name}_{seed}.png")
    [val] = list_names(tmp_path, "val")
    assert val and len(val) == 2 * len({name.partition("_")[2] for name in val})


def test_each_class_of_a_fixed_camera_is_in_both_splits(tmp_path):
    for name in ("empty", "occupied"):
        (tmp_path / name).mkdir()
        for index in range(10):
            generate_photo(0, index % 2).save(tmp_path / name / f"{index}.png")
    for names in list_names(tmp_path, "train", "val"):
        assert {name.partition("/")[0] for name in names} == {"empty", "occupied"}


def test_images_are_grouped_once_per_scan_cache(tmp_path, monkeypatch):
    index = detect_format(write_photos(tmp_path, generate_photos(range(5))))
    monkeypatch.setattr(grouping, "identify_images", spy := Mock(wraps=identify_images))
    with cache_scans():
        assert len(select_records(index, "train") + select_records(index, "val")) == 5
    assert spy.call_count == 1


def test_single_video_holds_out_its_last_frames(tmp_path):
    write_photos(tmp_path, {f"frame{i}": generate_photo(0, 2 * i) for i in range(40)})
    assert list_names(tmp_path, "val") == [{f"images/frame{i}.png" for i in range(36, 40)}]


def test_larger_of_two_videos_is_trained_on(tmp_path):
    for seed, count in enumerate((14, 26)):
        write_photos(tmp_path, {f"{seed}_{i}": generate_photo(seed, i) for i in range(count)})
    assert list_names(tmp_path, "val") == [{f"images/0_{i}.png" for i in range(14)}]


def test_near_duplicates_with_unrelated_names_share_a_split(tmp_path):
    photos = generate_photos(range(40), "{}a")
    brightened = {f"{name}_copy": image.point(lambda x: x + 6) for name, image in photos.items()}
    [val] = list_names(write_photos(tmp_path, photos | brightened), "val")
    assert val and len(val) == 2 * len({name.replace("_copy", "") for name in val})


def test_dev_split_is_disjoint_from_training_and_reported_splits(tmp_path):
    write_photos(tmp_path / "flat", generate_photos(range(130)))
    train, fit, dev, val = list_names(tmp_path / "flat", "train", "fit", "dev", "val")
    assert fit | dev == train and len(fit | dev | val) == len(fit) + len(dev) + len(val) == 130
    assert 10 <= len(dev) <= 25

    for split, seeds in ("train", range(4)), ("val", range(10, 22)), ("test", range(30, 32)):
        write_photos(tmp_path / "split", generate_photos(seeds), split)
    assert list_names(tmp_path / "split", "fit", "dev") == list_names(
        tmp_path / "split", "train", "val"
    )


def test_find_copies_recognizes_renamed_reencoded_and_resized_images(tmp_path):
    photos = [generate_photo(seed).resize((333, 222)) for seed in range(8)]
    for index, photo in enumerate(photos[:6]):
        photo.save(tmp_path / f"train{index}.jpg")
    exif = Image.Exif()
    exif[0x0112] = 6
    shutil.copy(tmp_path / "train0.jpg", tmp_path / "0.jpg")
    photos[1].save(tmp_path / "1.png")
    photos[2].resize((200, 133)).save(tmp_path / "2.webp")
    photos[3].transpose(Image.Transpose.ROTATE_90).save(tmp_path / "3.jpg", exif=exif)
    photos[4].point(lambda x: x // 3).save(tmp_path / "4.jpg")  # The same scene at night.
    photos[6].save(tmp_path / "5.jpg")
    (tmp_path / "6.jpg").write_bytes(b"not an image")
    references = identify_images([*tmp_path.glob("train*"), tmp_path / "missing.jpg"])
    is_copy = find_copies(identify_images(sorted(tmp_path.glob("?.*"))), references)
    assert is_copy.tolist() == [True] * 4 + [False] * 3


def test_find_copies_does_not_confuse_images_of_a_fixed_camera(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(12)]
    for index, path in enumerate(paths):
        image = generate_photo(0).resize((480, 320))
        image.paste("red", (30 * index, 50, 30 * index + 3, 53))
        image.save(path)
    is_copy = find_copies(identify_images(paths[7:]), identify_images(paths[:8]))
    assert is_copy.tolist() == [True] + [False] * 4


@given(st.integers(0, 60), st.integers(0, 24), st.integers(0, 2**32))
def test_find_similar_pairs_matches_exhaustive_search(count, flip_count, seed):
    rng = np.random.default_rng(seed)
    bits = rng.random((count, 256)) < 0.5
    flips = rng.permuted(np.tile(np.arange(256) < flip_count, (count, 1)), axis=1)
    bits = rng.permutation(np.r_[bits, (bits ^ flips)[::2]])
    identities = np.ones(len(bits), IDENTITY)
    identities["hash"] = np.packbits(bits, axis=1)
    expected = np.nonzero(np.triu((bits[:, None] != bits).sum(axis=2) <= 24, 1))
    np.testing.assert_array_equal(find_similar_pairs(identities, 24), expected)
