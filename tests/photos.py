"""Synthetic photos and video frames, for tests that identify images by content."""

import numpy as np
from PIL import Image

from tests.detection_data import write_yolo

SIZE = 96, 64
BOXES = [("car", [8, 8, 48, 40]), ("bus", [52, 20, 92, 60])]


def generate_photo(seed, offset=0):
    """Return a smooth random image. `offset` pans the camera by that many pixels."""
    colors = np.random.default_rng(seed).integers(0, 256, (8, 48, 3), np.uint8)
    panorama = Image.fromarray(colors).resize((4 * SIZE[0], SIZE[1]), Image.Resampling.BICUBIC)
    return panorama.crop((offset, 0, offset + SIZE[0], SIZE[1]))


def generate_photos(seeds, pattern="{:03}"):
    return {pattern.format(seed): generate_photo(seed) for seed in seeds}


def write_photos(root, photos, split=""):
    """Write `photos`, by name, as a YOLO dataset with the same boxes in every image."""
    scenes = {name: (image, BOXES) for name, image in photos.items()}
    write_yolo(root, scenes, f"images/{split}", f"labels/{split}")
    return root
