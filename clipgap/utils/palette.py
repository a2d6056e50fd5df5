"""Class colors for visualization."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image

from clipgap.utils.strings import normalize_name

# The standard Cityscapes colors, under the class names of Cityscapes and CamVid.
_CITYSCAPES_COLORS = {
    (128, 64, 128): ("road",),
    (244, 35, 232): ("sidewalk", "pavement"),
    (70, 70, 70): ("building",),
    (102, 102, 156): ("wall",),
    (190, 153, 153): ("fence",),
    (153, 153, 153): ("pole",),
    (250, 170, 30): ("traffic light",),
    (220, 220, 0): ("traffic sign", "sign"),
    (107, 142, 35): ("vegetation", "tree"),
    (152, 251, 152): ("terrain",),
    (70, 130, 180): ("sky",),
    (220, 20, 60): ("person", "pedestrian"),
    (255, 0, 0): ("rider", "bicyclist"),
    (0, 0, 142): ("car",),
    (0, 0, 70): ("truck",),
    (0, 60, 100): ("bus",),
    (0, 80, 100): ("train",),
    (0, 0, 230): ("motorcycle",),
    (119, 11, 32): ("bicycle",),
}
_COLOR_BY_NAME = {name: color for color, names in _CITYSCAPES_COLORS.items() for name in names}
# Hue steps of this fraction of the color wheel keep any number of hues well separated.
_GOLDEN_RATIO_CONJUGATE = 0.618034


def generate_colors(count: int) -> np.ndarray:
    """Return bright RGB colors [count, 3] in uint8."""
    colors = [
        colorsys.hsv_to_rgb(index * _GOLDEN_RATIO_CONJUGATE % 1, 0.7, 1) for index in range(count)
    ]
    return (255 * np.array(colors)).astype(np.uint8)


def get_mask_palette(classes: Sequence[str]) -> np.ndarray:
    """Return RGB colors [classes, 3] in uint8 for label maps."""
    colors = [_COLOR_BY_NAME.get(normalize_name(name)) for name in classes]
    if None in colors or len(set(colors)) < len(colors):
        return generate_colors(len(classes))
    return np.array(colors, np.uint8)


def to_palette_image(labels: np.ndarray, colors: np.ndarray) -> Image.Image:
    """Convert class indices [H, W] to an image with the RGB palette `colors` [classes, 3]."""
    image = Image.fromarray(labels)
    # Unused entries are magenta, because an all-gray palette is decoded by level, not by index.
    palette = np.full((256, 3), (255, 0, 255), np.uint8)
    palette[: len(colors)], palette[-1] = colors, 255  # The last index is the ignore index.
    image.putpalette(palette.tobytes())
    return image
