"""The layouts and class tables of segmentation datasets."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clipgap import config_for_data
from clipgap.api.check_data import check_data
from clipgap.data.formats.class_tables import LabelMapIndex, read_class_table
from clipgap.data.formats.discovery import detect_format
from clipgap.data.formats.file_index import FileIndex
from clipgap.data.formats.label_maps import read_ids
from clipgap.data.holdout import count_splits
from clipgap.errors import UserError
from proca_seg.data.datasets import list_custom_images
from tests.segmentation_data import (
    draw_regions,
    read_class_names,
    save_image,
    save_photo,
    write_mask_dataset,
)

EXPECTED_NAMES = ["road", "sky", None, "bicycle"]
LABEL_IDS, TRAIN_IDS = draw_regions([7, 23, 4, 33]), draw_regions([0, 10, 255, 18])
COLORS = draw_regions([(128, 64, 128), (70, 130, 180), (0, 0, 0), (119, 11, 32)])
SPLITS = ("train", "train", "val", "test")


def write_cityscapes(root, encodings=("labelIds", "labelTrainIds"), image_suffix=""):
    masks = {"labelIds": LABEL_IDS, "labelTrainIds": TRAIN_IDS}
    masks = {name: masks[name] for name in encodings} | {"color": COLORS}
    masks["instanceIds"] = draw_regions([7, 23, 4, 33001], np.uint16)
    for index, split in enumerate(SPLITS):
        name = f"{split}/ulm/ulm_{index:06}_000019"
        save_photo(root / f"leftImg8bit{image_suffix[:6]}/{name}_leftImg8bit{image_suffix}.png")
        for kind, mask in masks.items():
            save_image(mask * (split != "test"), root / f"gtFine/{name}_gtFine_{kind}.png")


def write_acdc(root):
    masks = {"labelIds": LABEL_IDS, "labelColor": COLORS, "invGray": 0 * LABEL_IDS}
    for index, (split, weather) in enumerate(zip(SPLITS, ("fog", "night") * 2, strict=True)):
        name = f"GP0{index}/GP0{index}_frame_000001"
        save_photo(root / f"rgb_anon/{weather}/{split}/{name}_rgb_anon.png")
        save_photo(root / f"rgb_anon/{weather}/{split}_ref/{name}_rgb_ref_anon.png")
        for kind, mask in masks.items() if split != "test" else ():
            save_image(mask, root / f"gt/{weather}/{split}/{name}_gt_{kind}.png")
            save_image(mask, root / f"gt/{weather}/{split}_ref/{name}_gt_ref_{kind}.png")


def write_bdd(root, images, masks, colors):
    for index, split in enumerate(SPLITS):
        name = f"{split}/b1c66a4{index}-6f7d68ca"
        for directory in images:
            save_photo(root / directory / f"{name}.jpg")
        if split != "test":
            save_image(TRAIN_IDS, root / masks.format(name))
            save_image(COLORS, root / colors.format(name))


LAYOUTS = {
    "cityscapes": write_cityscapes,
    "cityscapes_train_ids": lambda root: write_cityscapes(root, ["labelTrainIds"]),
    "foggy_cityscapes": lambda root: write_cityscapes(root, image_suffix="_foggy_beta_0.02"),
    "acdc": write_acdc,
    "bdd100k": lambda root: write_bdd(
        root,
        ["images/100k", "images/10k"],
        "labels/sem_seg/masks/{}.png",
        "labels/sem_seg/colormaps/{}.png",
    ),
    "bdd100k_2018": lambda root: write_bdd(
        root, ["seg/images"], "seg/labels/{}_train_id.png", "seg/color_labels/{}_train_color.png"
    ),
}


@pytest.fixture(scope="module")
def cityscapes_cfg(tmp_path_factory):
    write_cityscapes(root := tmp_path_factory.mktemp("cityscapes"))
    return config_for_data({"city": root})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_street_scene_layouts_give_the_same_classes(cityscapes_cfg, tmp_path, layout):
    LAYOUTS[layout](tmp_path)
    check = check_data(tmp_path)
    assert not check.errors and count_splits(check.dataset) == {"train": 2, "val": 1}
    assert [name.split()[1] for name in check.statistics.label_counts] == ["road", "sky", "bicycle"]
    assert read_class_names(cityscapes_cfg, tmp_path) == EXPECTED_NAMES
    # A photograph has more colors than a label map.
    assert not any(Image.open(path).getcolors(9) for _, path in list_custom_images(tmp_path))


def test_acdc_conditions_are_attributes_and_subdirectories(cityscapes_cfg, tmp_path):
    write_acdc(tmp_path)
    attributes = [record.attributes for record in detect_format(tmp_path).records]
    assert [item["weather"] for item in attributes] == ["fog", "night", "fog"]
    assert [item["timeofday"] for item in attributes] == ["daytime", "night", "daytime"]
    assert len(detect_format(tmp_path / "rgb_anon/fog").records) == 2
    assert read_class_names(cityscapes_cfg, tmp_path / "rgb_anon/fog/val") == EXPECTED_NAMES


def test_cityscapes_reports_a_label_without_image_and_an_undefined_id(tmp_path):
    write_cityscapes(tmp_path, ["labelIds"])
    with pytest.raises(UserError, match="--void has no effect"):
        config_for_data({"city": tmp_path}, void=7)
    next(tmp_path.glob("leftImg8bit/train/*/*.png")).unlink()
    assert "labelIds.png: no image" in detect_format(tmp_path).issues.skipped[0]
    save_image(LABEL_IDS + 30, next(tmp_path.glob("gtFine/val/*/*_labelIds.png")))
    with pytest.raises(UserError, match="Cityscapes defines no such id"):
        read_class_names(config_for_data({"city": tmp_path}), tmp_path)


@pytest.mark.parametrize("directory", ["ImageSets/Segmentation", "splits"])
def test_split_lists_apply_to_masks(tmp_path, directory):
    for name in "abcd":
        save_photo(tmp_path / f"JPEGImages/{name}.jpg")
        save_image(draw_regions([0, 1]), tmp_path / f"SegmentationClass/{name}.png")
        save_image(draw_regions([0, 1, 2]), tmp_path / f"SegmentationObject/{name}.png")
    lists = {f"{directory}/trainval": "a b c", f"{directory}/train": "a c", f"{directory}/val": "b"}
    if directory != "splits":
        lists["ImageSets/Main/val"] = "a d"
    for name, image_ids in lists.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.txt").write_text("\r\n".join(image_ids.split()))
    dataset = detect_format(tmp_path)
    assert [(r.image.name, r.source.parent.name, r.split) for r in dataset.records] == [
        (f"{name}.jpg", "SegmentationClass", split)
        for name, split in zip("abc", ("train", "val", "train"), strict=True)
    ]
    assert "SegmentationObject" not in "".join(dataset.issues.warnings)


@pytest.mark.parametrize(
    "files",
    [
        {"labelmap.txt": "# label:color_rgb:parts:actions\nsky:0,0,9::\nvoid:0,0,0::\nb c:9,0,0::"},
        {"label_colors.txt": "0 0 9\tsky\n0 0 0\t\tVoid\n9 0 0\tb c\n"},
        {"label_colors.txt": '"0 0 9";"sky"\n0 0 0,Void\n9.0 0 0\tb c\tremark'},
        {"class_dict.csv": "\ufeffname, r, g, b\r\nsky,0,0,9\r\nVoid,0,0,0\r\n\r\nb c,9,0,0\r\n"},
        {"label_class_dict.csv": "id;B;G;R;name\n5;9;0;0;sky\n6;0;0;0;Void\n7;0;0;9;b c"},
    ],
)
@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_color_tables_name_the_colors(tmp_path, files, mode):
    mask = Image.fromarray(draw_regions([(9, 0, 0), (0, 0, 0), (0, 0, 9)]))
    write_mask_dataset(tmp_path, mask.convert(mode, palette=Image.Palette.ADAPTIVE), files)
    assert read_class_names(config_for_data({"d": tmp_path}), tmp_path) == ["b c", None, "sky"]


def test_camvid_layout_ignores_blended_edges_but_not_unknown_regions(tmp_path):
    mask = draw_regions([(0, 0, 0), (200, 0, 0)])
    mask[:, 23] = 100, 0, 0
    for split in ("train", "val"):
        save_photo(tmp_path / f"{split}/0006R0_f1.png")
        save_image(mask, tmp_path / f"{split}_labels/0006R0_f1_L.png")
    (tmp_path / "class_dict.csv").write_text("name,r,g,b\nroad,0,0,0\ncar,200,0,0\n")
    cfg = config_for_data({"d": tmp_path})
    assert read_class_names(cfg, tmp_path) == ["road", None, "car"]
    mask[9:13, 9:13] = 1, 2, 3
    save_image(mask, tmp_path / "val_labels/0006R0_f1_L.png")
    assert "has the color (1, 2, 3), which is not in" in check_data(tmp_path).errors[0]


def read_table(directory, name, text):
    directory.mkdir(exist_ok=True)
    (directory / name).write_bytes(text.encode())
    read_class_table(FileIndex(directory), dataset := LabelMapIndex("segmentation", ""))
    return dataset


def format_csv(rows, delimiter):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows(rows)
    return buffer.getvalue()


NAMES = st.from_regex(r"[a-zé路][a-z0-9 ,;'_-]{0,8}[a-z]", fullmatch=True).map("x{}".format)
DELIMITERS = st.sampled_from(",;\t|")


@given(st.dictionaries(st.integers(0, 999), NAMES, min_size=1, max_size=4), DELIMITERS, st.data())
def test_id_table_round_trips(tmp_path_factory, classes, delimiter, data):
    column_step, header_start = data.draw(st.sampled_from([1, -1])), data.draw(st.integers(0, 3))
    rows = [*[("Classes",), (), ("Pixel Value", "Class")][header_start:], *classes.items()]
    text = format_csv([row[::column_step] for row in rows], delimiter)
    dataset = read_table(tmp_path_factory.getbasetemp() / "id_table", "_classes.csv", text)
    assert dataset.classes == classes and not dataset.issues.errors


@given(
    st.dictionaries(st.tuples(*[st.integers(0, 255)] * 3), NAMES, min_size=1, max_size=4),
    DELIMITERS,
)
def test_color_table_round_trips(tmp_path_factory, classes, delimiter):
    directory = tmp_path_factory.getbasetemp() / "color_table"
    rows = [("name", *"rgb"), *((name, *color) for color, name in classes.items())]
    dataset = read_table(directory, "class_dict.csv", format_csv(rows, delimiter))
    save_image(np.array([list(classes)], np.uint8), directory / "mask.png")
    (ids,) = read_ids(directory / "mask.png", dataset.colors).tolist()
    assert [dataset.classes[i] for i in ids] == list(classes.values())


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("_classes.csv", "background\ncar", "has no row with a pixel value and a name"),
        ("_classes.csv", "0,a\none,b", "the row 'one,b' must have"),
        ("_classes.csv", "0,a\n0,b", "The pixel value 0 is a in"),
        ("class_dict.csv", "name,r,g,b\na,0,0,0\nb,0,300,0", "outside 0 to 255"),
        ("class_dict.csv", "name,r,g,b\na,0,0\nb,0,9,0", "the row 'a,0,0' must have"),
        ("labelmap.txt", "a:0,0,0::\nb:red::", "the row 'b:red::' must have"),
    ],
)
def test_malformed_table_is_an_error(tmp_path, name, text, expected_message):
    (message,) = read_table(tmp_path, name, text).issues.errors
    assert expected_message in message and name in message
