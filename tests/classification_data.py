"""Synthetic classification datasets, and tiny configs that train on them."""

import json
import zlib

import numpy as np
from PIL import Image, ImageDraw

from clipgap import evaluate, load_config
from tests.helpers import TINY_CLIP, load_config_with_defaults

CLASSES = ["bar", "disc", "red_ring", "square"]
DOMAIN_BACKGROUNDS = {"dark": 40, "grey": 110, "light": 200}
TINY_RUN = """MODEL.DEVICE cpu  DATALOADER.NUM_WORKERS 0  EVAL.RESAMPLES 20  RUN.PRECISION fp32
    SOLVER.MAX_ITER 6  SOLVER.CHECKPOINT_PERIOD 2  SOLVER.IMS_PER_BATCH 4
    PROMPTSTYLER.STYLES 3  PROMPTSTYLER.STEPS 3  CLASSIFIER.IMAGE_SIZE 64
    CLASSIFIER.WARMUP_EPOCHS 0
"""
VIT = ["MODEL.CLIP.CUSTOM.LAYERS", "[2]"]


def draw_shape(path, class_index=0, background=110):
    rng = np.random.default_rng(zlib.crc32(f"{path.parent.name}{path.name}{background}".encode()))
    noise = rng.normal(background, 8, (72, 80, 3)).clip(0, 255).astype(np.uint8)
    image, (x, y) = Image.fromarray(noise), rng.integers(12, 24, 2).tolist()
    draw, color = ImageDraw.Draw(image), ["blue", "yellow", "red", "green"][class_index % 4]
    box = (x, y, x + 40, y + (12 if class_index == 0 else 40))
    (draw.ellipse if class_index in (1, 2) else draw.rectangle)(box, fill=color)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write_classes(directory, count=2, classes=CLASSES, background=110, first=0):
    """Write `count` images per class, numbered from `first`; return their relative paths."""
    paths = []
    for class_index, name in enumerate(classes):
        for image_index in range(first, first + count):
            paths.append(f"{name}/{image_index}.png")
            draw_shape(directory / paths[-1], class_index, background)
    return paths


def write_shapes(root):
    for domain, background in DOMAIN_BACKGROUNDS.items():
        write_classes(root / "shapes" / domain, 4, background=background)


def write_json_split_dataset(directory, classes, background=110):
    """Write a remote-sensing dataset whose JSON split file has the class order of `classes`."""
    splits = {}
    for split_index, split in enumerate(("train", "val", "test")):
        paths = write_classes(directory / "images", 2, classes, background, 2 * split_index)
        splits[split] = [[p, classes.index(p.split("/")[0]), p.split("/")[0]] for p in paths]
    (directory / f"{directory.name.lower()}.json").write_text(json.dumps(splits))


def build_tiny_overrides(*overrides):
    return [*TINY_CLIP, "MODEL.ENCODER.SOURCE", "clip", *TINY_RUN.split(), *map(str, overrides)]


def build_classifier_config(name, output_directory, *overrides):
    defaults = build_tiny_overrides("OUTPUT_DIR", output_directory, *overrides)
    return load_config_with_defaults(name, defaults)


def build_linear_config(output_directory, *overrides):
    data_overrides = "DATASETS.TRAIN [shapes/dark,shapes/grey]  DATASETS.TEST [shapes/light]"
    no_cross_validation = "CLASSIFIER.LEAVE_ONE_OUT False"
    return build_classifier_config(
        "mixstyle/pacs",
        output_directory,
        *f"{data_overrides} {no_cross_validation}".split(),
        *overrides,
    )


def build_few_shot_config(output_directory, *overrides, name="applenet/ucmerced"):
    data_overrides = [
        "DATASETS.TRAIN",
        ["shapes/grey:base"],
        "DATA.SHOTS",
        2,
        "CLASSIFIER.VIEWS",
        2,
    ]
    data_overrides += ["DATASETS.TEST", ["shapes/grey:base", "shapes/grey:new", "shapes/dark"]]
    return build_classifier_config(name, output_directory, *VIT, *data_overrides, *overrides)


def build_styler_config(output_directory, *overrides):
    return build_classifier_config(
        "promptstyler/base", output_directory, "DATASETS.TEST", "[shapes]", *overrides
    )


def evaluate_model(model_path, *overrides, **options):
    all_overrides = [
        "OUTPUT_DIR",
        model_path.parent,
        "MODEL.DEVICE",
        "cpu",
        "RUN.PRECISION",
        "fp32",
    ]
    all_overrides += ["DATALOADER.NUM_WORKERS", 0, *overrides]
    return evaluate(load_config(overrides=all_overrides, weights=model_path), **options)
