"""Synthetic segmentation datasets, with the encodings and layouts of the benchmarks."""

import struct
import zlib
from itertools import batched, chain, groupby

import numpy as np
from PIL import Image

from clipgap import load_config
from clipgap.api.workflows import read_config
from clipgap.config.loading import merge_overrides
from clipgap.data.catalog import DatasetSpec
from proca_seg.config import TRAINED_STAGES
from proca_seg.data.datasets import SegmentationDatasets
from proca_seg.schedule import find_inactive_keys

# The published label ids, ordered by training id.
CITYSCAPES_IDS = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]
SYNTHIA_IDS = [3, 4, 2, 21, 5, 7, 15, 9, 6, 1, 10, 17, 8, 19, 12, 11]
CAMVID_IGNORE_ID = 11
PALETTE = np.random.default_rng(0).integers(30, 226, (256, 3))
TINY_RUN = """
    MODEL.DEVICE cpu  DATALOADER.NUM_WORKERS 0  EVAL.RESAMPLES 20  SEGMENTER.TEST_SCALES [1,1.5]
    MODEL.TIMM.NAME resnet18  MODEL.TIMM.WEIGHTS random
    SOLVER.WARMUP_ITERS 0  SOLVER.CHECKPOINT_PERIOD 99  SOLVER.IMS_PER_BATCH 2
    PROCA.SOURCE_SIZE [48]
"""
TINY_STAGE = " PROCA.{0}.MAX_ITER 3  PROCA.{0}.IMS_PER_BATCH 0  PROCA.{0}.CROP [41,41] "
TINY_PROCA = (TINY_RUN + TINY_STAGE.format("SOURCE")).split()
TINY_LATER_STAGES = (
    "PROCA.TARGET_SIZE [48]  PROCA.SELF_TRAIN.TARGET_SIZE []  PROCA.ADAPT.THRESHOLD 0"
    + "".join(map(TINY_STAGE.format, TRAINED_STAGES[1:]))
).split()


def build_tiny_overrides(name, overrides):
    """Return TINY_PROCA, the tiny settings of the later stages that run, and `overrides`."""
    cfg = read_config(name)
    merge_overrides(cfg, overrides)
    inactive_keys = tuple(key for keys, _ in find_inactive_keys(cfg) for key in keys.split())
    pairs = (p for p in batched(TINY_LATER_STAGES, 2, strict=True) if p[0] not in inactive_keys)
    return [*TINY_PROCA, *chain.from_iterable(pairs), *overrides]


def build_proca_config(output_directory, *overrides, name="proca/camvid_mini"):
    overrides = ["OUTPUT_DIR", output_directory, *overrides]
    return load_config(name, build_tiny_overrides(name, overrides))


def build_proca_command(command, output_directory, *args, name="proca/camvid_mini"):
    options = ["--config-file", name, "--output", str(output_directory)]
    return [command, *options, *TINY_PROCA, *TINY_LATER_STAGES, *map(str, args)]


def generate_scene(ids, seed, shape=(3, 4), cell_size=16, brightness=1.0):
    """Return a grid image whose cells are colored by label id, and its label map."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.resize(np.roll(ids, -seed * np.prod(shape)), np.prod(shape)))
    labels = labels.reshape(shape).repeat(cell_size, 0).repeat(cell_size, 1).astype(np.uint8)
    pixels = brightness * (PALETTE[labels] + rng.integers(-20, 20, (*labels.shape, 3)))
    return Image.fromarray(pixels.astype(np.uint8)), labels


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path)


def save_rgb16(pixels, path):
    """Encode a 16-bit RGB PNG directly: Pillow cannot, and OpenCV is the decoder under test."""

    def encode_chunk(chunk_type, data):
        return (
            struct.pack(">I", len(data))
            + chunk_type
            + data
            + struct.pack(">I", zlib.crc32(chunk_type + data))
        )

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = (
        encode_chunk(b"IHDR", header),
        encode_chunk(b"IDAT", zlib.compress(rows)),
        encode_chunk(b"IEND", b""),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def write_camvid(root, count=4):
    for split_index, split in enumerate(("day_train", "day_test", "dusk_train", "dusk_test")):
        for index in range(count):
            brightness = 0.7 if "dusk" in split else 1.0
            image, labels = generate_scene(
                range(CAMVID_IGNORE_ID + 1), count * split_index + index, brightness=brightness
            )
            save_image(image, root / f"camvid/{split}/images/{index}.jpg")
            if split != "dusk_train":
                save_image(labels, root / f"camvid/{split}/labels/{index}.png")


def write_benchmarks(root, count=3):
    for index in range(count):
        image, labels = generate_scene([0, 34, *CITYSCAPES_IDS], index)
        save_image(image, root / f"gta5/images/{index:05}.png")
        palette_image = Image.fromarray(labels)
        palette_image.putpalette(PALETTE.astype(np.uint8).tobytes())
        save_image(palette_image, root / f"gta5/labels/{index:05}.png")

        image, labels = generate_scene([0, 22, *SYNTHIA_IDS], index)
        save_image(image, root / f"RAND_CITYSCAPES/RGB/{index:07}.png")
        instances = np.full(labels.shape, 1000 + index)
        channels = np.dstack([labels, instances, 0 * labels])
        save_rgb16(channels, root / f"RAND_CITYSCAPES/GT/LABELS/{index:07}.png")

        image, labels = generate_scene([0, 4, *CITYSCAPES_IDS], index, shape=(3, 6))
        name = f"ulm/ulm_{index:06}_000019"
        for split, pixels in ("train", np.asarray(image)[::-1]), ("val", image):
            save_image(pixels, root / f"cityscapes/leftImg8bit/{split}/{name}_leftImg8bit.png")
        save_image(labels, root / f"cityscapes/gtFine/val/{name}_gtFine_labelIds.png")
        save_image(image, root / f"cityscapes/gtFine/val/{name}_gtFine_color.png")


def write_mask_dataset(root, mask, files=None, suffix=".png"):
    """Write two train and two val images with `mask`, and the text `files` by relative path."""
    mask = Image.fromarray(mask) if isinstance(mask, np.ndarray) else mask
    for index, split in enumerate(("train", "train", "val", "val")):
        save_photo(root / f"images/{split}/{index}.jpg", mask.size)
        save_image(mask, root / f"masks/{split}/{index}{suffix}")
    for name, text in (files or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


def save_photo(path, size=(48, 32)):
    """Save noise that differs for each path."""
    rng = np.random.default_rng(zlib.crc32("/".join(path.parts[-5:]).encode()))
    save_image(rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8), path)


def draw_regions(values, dtype=np.uint8):
    """Return a mask [32, 48] whose vertical stripes of equal width have `values`."""
    return np.array(values, dtype)[np.tile(np.arange(48) * len(values) // 48, (32, 1))]


def read_class_names(cfg, path):
    """Return the class name of each stripe of `draw_regions` as `cfg` reads it; None if ignored."""
    spec = DatasetSpec("dataset", "dataset", path=path)
    (split,) = SegmentationDatasets().load_splits(cfg, spec, None)
    (row,) = {tuple(sample.read_labels()[0].tolist()) for sample in split.samples}
    return [None if index == 255 else cfg.DATA.CLASSES[index] for index, _ in groupby(row)]
