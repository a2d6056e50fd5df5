"""Recognizing label maps in an unknown layout, so that they are not read as a class."""

import re
from collections import defaultdict
from functools import cache
from itertools import islice
from pathlib import Path

from clipgap.data.formats.file_index import FileIndex, ImageRecord
from clipgap.data.images import UnreadableImageError, open_image

IMAGE_DIRECTORY_NAME = re.compile(r"(?i)(jpeg|png)?(images|imgs)|image_\d+")
LOSSLESS_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff")
MAX_COLOR_COUNT = 32
MIN_PIXELS_PER_COLOR = 64  # A thumbnail has few colors too.
PROBE_COUNT = 3  # Images per group, and counterparts per image.


def find_label_maps(file_index: FileIndex, records: list[ImageRecord]) -> list[Path]:
    """Return the images that appear to label others. `records` reads the directories as classes."""
    image_classes = set(filter(IMAGE_DIRECTORY_NAME.fullmatch, {r.category for r in records}))
    if image_classes:  # Whatever is next to images/ describes those images.
        return [record.image for record in records if record.category not in image_classes]
    return _find_by_pixels(file_index.images + file_index.masks)


def _find_by_pixels(images: list[Path]) -> list[Path]:
    """Return the groups of images with few colors that pair with photographs by number and size.

    A group is the images with the same directory and the same text after their last digit.
    """
    if not any(image.suffix.lower() in LOSSLESS_SUFFIXES for image in images):
        return []
    groups: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    images_by_id: dict[str, dict[tuple[Path, str], Path]] = defaultdict(dict)
    for image in images:
        ending = re.search(r"(?<=\d)\D*$", image.name)
        key = image.parent, ending[0] if ending else image.suffix
        groups[key].append(image)
        images_by_id[_get_image_id(image)].setdefault(key, image)
    probe = cache(_probe_image)

    def is_label_map(path: Path) -> bool:
        counterparts = images_by_id[_get_image_id(path)].values()
        if len(counterparts) < 2 or path.suffix.lower() not in LOSSLESS_SUFFIXES:
            return False
        size, color_count = probe(path)
        others = islice((other for other in counterparts if other != path), PROBE_COUNT)
        return color_count > 1 and any(probe(other) == (size, 0) for other in others)

    return [
        path
        for group in groups.values()
        if len(group) >= PROBE_COUNT and all(map(is_label_map, group[:PROBE_COUNT]))
        for path in group
    ]


def _get_image_id(path: Path) -> str:
    """Return the first number in the stem, as in `21_manual1`, or else the entire stem."""
    number = re.search(r"\d+", path.stem)
    return number[0] if number else path.stem


def _probe_image(path: Path) -> tuple[tuple[int, int] | None, int]:
    """Return the size, and the number of colors or 0 if that is too large for a label map."""
    try:
        with open_image(path) as image:
            limit = min(MAX_COLOR_COUNT, image.width * image.height // MIN_PIXELS_PER_COLOR)
            # Converting a 16-bit image to RGB would clip it.
            converted = image.convert("I" if image.mode.startswith("I") else "RGB")
            return image.size, len(converted.getcolors(max(1, limit)) or ())
    except UnreadableImageError:
        return None, 0
