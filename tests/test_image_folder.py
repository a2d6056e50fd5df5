"""Loading classification datasets from class directories, and their image transforms."""

import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from clipgap.classification.data.datasets import collect_classes, load_selection
from clipgap.classification.data.provider import select_domains
from clipgap.classification.data.transforms import TEST_VIEW, TRAINING_VIEWS, SquareMapper
from clipgap.classification.stages import load_training_splits
from clipgap.data.structures import Sample
from clipgap.errors import UserError
from tests.classification_data import (
    CLASSES,
    build_linear_config,
    write_classes,
    write_json_split_dataset,
)

CLASS_NAMES = ["bar", "disc", "red ring", "square"]


def load_splits(name, *overrides, **options):
    cfg = build_linear_config("unused", *overrides)
    selections = select_domains(cfg, str(name))
    classes = cfg.DATA.CLASSES or collect_classes(cfg, selections)
    return [load_selection(cfg, selection, classes, **options) for selection in selections]


def count_by_class(split):
    return dict(Counter(split.classes[sample.label] for sample in split.samples))


def count_by_domain(name):
    return {split.domain: len(split.samples) for split in load_splits(name)}


def test_select_domains_accepts_dataset_root_or_single_domain(dataset_root):
    assert count_by_domain("shapes") == {"dark": 16, "grey": 16, "light": 16}
    assert (
        count_by_domain("Shapes/GREY")
        == count_by_domain(dataset_root / "shapes/grey")
        == {"grey": 16}
    )
    assert count_by_class(load_splits("shapes/grey", limit=6)[0]) == dict(
        zip(CLASS_NAMES, [2, 2, 1, 1], strict=True)
    )


def test_load_selection_ignores_unrelated_files(shapes_directory):
    image_path = shapes_directory / "grey/bar/0.png"
    for relative_path in ("", "grey", "grey/bar"):
        for name in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt"):
            (shapes_directory / relative_path / name).write_text("unrelated")
    for relative_path in (
        "cover.png",
        "grey/cover.png",
        "grey/.thumbnails/0.png",
        "__MACOSX/a/b/0.png",
    ):
        (shapes_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image_path, shapes_directory / relative_path)
    image_path.rename(image_path.with_name("Ünï 0.PNG"))
    (shapes_directory / "grey/disc/more").mkdir()
    (shapes_directory / "grey/disc/1.png").rename(shapes_directory / "grey/disc/more/1.png")
    assert [count_by_class(split) for split in load_splits("shapes")] == [
        dict.fromkeys(CLASS_NAMES, 4)
    ] * 3


def test_load_selection_matches_classes_by_name_not_index(shapes_directory, caplog):
    (shapes_directory / "grey/red_ring").rename(shapes_directory / "grey/Red Ring")
    (shapes_directory / "grey/square").rename(shapes_directory / "grey/a_box")
    shutil.rmtree(shapes_directory / "grey/bar")
    (split,) = load_splits("shapes/grey", "DATA.CLASSES", CLASSES)
    assert count_by_class(split) == {"disc": 4, "red_ring": 4}
    assert "the model does not have: a_box (4)" in caplog.text
    assert "no image of bar, square" in caplog.text
    (split,) = load_splits(
        "shapes/grey", "DATA.CLASSES", CLASSES, "DATA.NAMES", [{"A box": "square"}]
    )
    assert {s.path.parent.name: s.label for s in split.samples} == {
        "disc": 1,
        "Red Ring": 2,
        "a_box": 3,
    }
    with pytest.raises(UserError, match=r"has the classes a_box.*DATA\.NAMES"):
        load_splits("shapes/grey", "DATA.CLASSES", ["cat", "dog"])


def test_load_selection_reports_empty_class_and_corrupt_image(shapes_directory, caplog):
    (shapes_directory / "grey/cone").mkdir()
    (shapes_directory / "grey/bar/1.png").write_text("not an image")
    (split,) = load_splits("shapes/grey")
    assert count_by_class(split) == dict(zip(CLASS_NAMES, [3, 4, 4, 4], strict=True))
    assert "no image of cone" in caplog.text and "1.png: not an image" in split.skipped[0]


def test_few_shot_sampling_depends_on_seed_but_not_on_other_classes(caplog):
    def sample_image_ids(name, seed, shots=2):
        return {
            sample.image_id for sample in load_splits(name, "SEED", seed, shots=shots)[0].samples
        }

    assert len(sample_image_ids("shapes/grey", 1)) == 8
    assert (
        sample_image_ids("shapes/grey:base", 1)
        < sample_image_ids("shapes/grey", 1)
        != sample_image_ids("shapes/grey", 2)
    )
    assert len(sample_image_ids("shapes/grey", 1, shots=16)) == 16
    assert "bar has 4 images, fewer than DATA.SHOTS (16)" in caplog.text


@pytest.mark.parametrize(
    "format_text", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n")]
)
def test_load_selection_reads_dassl_pacs_split_files(weather_directory, format_text):
    root = weather_directory.parent / "pacs"
    (root / "splits").mkdir(parents=True)
    for domain in ("art_painting", "sketch"):
        lines = [f"{domain}/{path} 9\n" for path in write_classes(root / "images" / domain)]
        lines[0] = lines[0].replace(".png", ".PNG").replace("/", "\\")
        for split_name, split_lines in {
            "train": lines[:-2],
            "crossval": lines[-2:],
            "test": lines,
        }.items():
            (root / f"splits/{domain}_{split_name}_kfold.txt").write_bytes(
                format_text("".join(split_lines)).encode()
            )
    assert count_by_domain("pacs") == {"art_painting": 8, "sketch": 8}
    assert count_by_domain("pacs/sketch:val") == {"sketch": 2}
    _, splits = load_training_splits(build_linear_config("unused", "DATASETS.TRAIN", "[pacs]"))
    assert [count_by_class(split) for split in splits] == [dict.fromkeys(CLASS_NAMES[:3], 2)] * 2


def test_load_selection_reads_dassl_domainnet_split_files(weather_directory):
    root = weather_directory.parent / "domainnet"
    lines = [f"real/{path} 0\n" for path in write_classes(root / "real")]
    (root / "splits").mkdir()
    (root / "splits/real_train.txt").write_text("".join(lines[:5]) + "real/bar/absent.jpg 0")
    (root / "splits/real_test.txt").write_text("".join(lines[5:7]))
    assert count_by_domain("domainnet:test") == {"real": 2}
    (split,) = load_splits("domainnet/real:train")
    assert len(split.samples) == 5 and "absent.jpg" in split.skipped[0]


def test_load_selection_reads_dassl_vlcs_and_office_home_split_directories(weather_directory):
    for split_name, count in {"train": 3, "crossval": 1, "test": 2, "full": 4}.items():
        write_classes(weather_directory.parent / "VLCS/SUN" / split_name, count, "01")
    write_classes(weather_directory.parent / "office_home_dg/art/train")
    assert count_by_domain("vlcs") == {"SUN": 12} and count_by_domain("vlcs:val") == {"SUN": 2}
    assert count_by_domain("vlcs/sun/test") == {"SUN": 4} and count_by_domain("office_home") == {
        "art": 8
    }
    assert load_splits("vlcs", "DATA.NAMES", [{0: "bird", "1": "car"}])[0].classes == (
        "bird",
        "car",
    )
    with pytest.raises(UserError, match=r"requests the test split.*only: train"):
        load_splits("office_home:test")


def test_load_selection_accepts_class_named_train(tmp_path):
    write_classes(tmp_path / "vehicles", classes=["bus", "test", "train"])
    assert load_splits(tmp_path / "vehicles")[0].classes == ("bus", "test", "train")


def test_json_split_file_defines_class_order_and_is_validated(weather_directory):
    write_json_split_dataset(
        weather_directory.parent / "PatternNet", ["oil_well", "runway", "beach"]
    )
    assert count_by_class(load_splits("patternnet:test:base")[0]) == {"oil well": 2, "runway": 2}
    assert count_by_class(load_splits("patternnet:new")[0]) == {"beach": 6}
    for text in ("{", "[]", '{"train": [["a.jpg"]]}', '{"train": [[1, 2, 3]]}', "3"):
        (weather_directory.parent / "PatternNet/patternnet.json").write_text(text)
        with pytest.raises(UserError, match=r"patternnet\.json must contain"):
            load_splits("PatternNet")


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("absent", "There is no directory"), ("shapes/grey/bar", "no class directories")],
)
def test_select_domains_raises_for_invalid_directory(name, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_splits(name)


@given(st.dictionaries(st.sampled_from(["a", "B b", "ç", "val"]), st.integers(1, 3), min_size=1))
def test_select_domains_indexes_every_image_once_under_its_class(expected_counts):
    with tempfile.TemporaryDirectory() as directory:
        for name, count in expected_counts.items():
            write_classes(Path(directory, "only"), count, [name])
        (tree,) = (
            selection.tree for selection in select_domains(build_linear_config("unused"), directory)
        )
    assert (
        Counter(name for _, name in tree.splits["all"]) == expected_counts and tree.domain == "only"
    )


def apply_view(path, view=TEST_VIEW):
    mapper = SquareMapper(64, view, Image.Resampling.BICUBIC)
    return mapper(Sample("", path, 0, 0, True))["image"]


@pytest.mark.parametrize("size", [(200, 200), (256, 128), (32, 48)])
def test_square_mapper_test_view_matches_torchvision(tmp_path, size):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    image.save(tmp_path / "a.png")
    resized = transforms.Resize(64, transforms.InterpolationMode.BICUBIC)(image)
    expected = transforms.functional.pil_to_tensor(transforms.CenterCrop(64)(resized))
    assert (apply_view(tmp_path / "a.png").int() - expected).abs().max() <= 1


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGBA", "1"])
def test_square_mapper_converts_every_image_mode_to_rgb(tmp_path, mode):
    Image.new("RGBA", (9, 70), (0, 0, 0, 0) if "A" in mode else "white").convert(mode).save(
        tmp_path / "a.png"
    )
    for view in (TEST_VIEW, *TRAINING_VIEWS):
        assert torch.equal(
            apply_view(tmp_path / "a.png", view), torch.full((3, 64, 64), 255).byte()
        )


def test_resized_crop_distribution_matches_torchvision():
    np.random.seed(0)
    torch.manual_seed(0)
    actual = np.array([TRAINING_VIEWS["resized_crop"](300, 200) for _ in range(3000)])
    get_params, image = transforms.RandomResizedCrop.get_params, Image.new("L", (300, 200))
    expected = np.array([get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    assert actual.min() >= 0 and (actual[:, 2:] <= (300, 200)).all()
    assert np.allclose(
        (actual[:, 2:] - actual[:, :2]).mean(0), expected[:, :1:-1].mean(0), rtol=0.03
    )
