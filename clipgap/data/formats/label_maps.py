"""Reading and writing label maps: images that store a class id per pixel."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from clipgap.data.images import open_image
from clipgap.errors import UserError, format_names

IGNORE_INDEX = 255  # The label of a pixel that has no class.
LABEL_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".gif")  # The lossless formats.
WHITE = 255
MIN_VISIBLE_LEVEL = 50  # A gray level below this looks black, so it was not chosen for display.
MAX_LABEL_ID = 2**16 - 1
BLENDED_COLOR_ID = MAX_LABEL_ID  # The id of an edge pixel whose color is not in the color table.
NEIGHBORHOOD = np.ones((3, 3), np.uint8)
_UNKNOWN_ID = -1

# (0xRRGGBB, id) pairs, sorted by color.
type ColorTable = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class LabelFormat:
    """The encoding of classes in a dataset's label maps."""

    classes: dict[int, int]  # Valid id -> index into DATA.CLASSES, or IGNORE_INDEX.
    id_description: str  # Describes the valid ids. Completes an error message after "but".
    red_channel: bool = False  # The id is in the red channel; the others hold unrelated data.
    colors: ColorTable = ()

    def read(self, path: Path) -> np.ndarray:
        """Return uint8 class indices [H, W], with IGNORE_INDEX for unlabeled pixels."""
        ids = read_ids(path, self.colors, self.red_channel)
        lookup_table = np.full(max(self.classes) + 2, _UNKNOWN_ID, np.int16)
        lookup_table[list(self.classes)] = list(self.classes.values())
        # Out-of-range ids are clipped to the last entry, which is _UNKNOWN_ID.
        labels = lookup_table.take(ids, mode="clip")
        if labels.min() == _UNKNOWN_ID:
            unknown_ids = [str(i) for i in np.unique(ids).tolist() if i not in self.classes]
            raise UserError(
                f"{path} has the label ids {format_names(unknown_ids)}, but {self.id_description}."
            )
        return labels.astype(np.uint8)


def read_ids(path: Path, colors: ColorTable = (), red_channel: bool = False) -> np.ndarray:
    """Return the ids [H, W] stored in the file, as uint8 or uint16."""
    with open_image(path) as image:
        # Pillow keeps only the high byte of 16-bit color channels, which is 0 for an id.
        is_16_bit_color = len(image.getbands()) > 1 and any(";16" in str(t[3]) for t in image.tile)
        ImageOps.exif_transpose(image, in_place=True)
        if colors and (ids := _decode_colors(path, image, colors)) is not None:
            return ids
        pixels = _decode_palette(path, image) if image.mode == "P" else np.asarray(image)
    if is_16_bit_color:
        flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR_RGB
        pixels = np.asarray(cv2.imdecode(np.fromfile(path, np.uint8), flags))
    if pixels.ndim == 3:
        pixels = pixels[..., 0] if red_channel else _select_gray_channel(path, pixels)
    if pixels.dtype.itemsize == 1:
        return pixels.astype(np.uint8, copy=False)
    if not 0 <= pixels.min() <= pixels.max() <= MAX_LABEL_ID or (pixels % 1).any():
        raise UserError(f"{path} has values that are not integers from 0 to {MAX_LABEL_ID}.")
    return pixels.astype(np.uint16)


def _has_color(pixels: np.ndarray) -> bool:
    return pixels.shape[-1] >= 3 and bool((pixels[..., 1:3] != pixels[..., :1]).any())


def _select_gray_channel(path: Path, pixels: np.ndarray) -> np.ndarray:
    """Return the gray levels [H, W] of LA, RGB or RGBA `pixels` [H, W, C]."""
    if _has_color(pixels):
        raise UserError(
            f"{path} is a color mask, but the dataset has no color table. Add a class_dict.csv "
            "with the columns name,r,g,b, or save class ids as a grayscale or palette PNG."
        )
    if pixels.shape[2] % 2 == 0 and np.ptp(pixels[..., -1]) and not np.ptp(pixels[..., 0]):
        raise UserError(
            f"{path} stores its mask in the alpha channel. Save that channel as a grayscale PNG."
        )
    return pixels[..., 0]


def _decode_palette(path: Path, image: Image.Image) -> np.ndarray:
    """Return the palette indices [H, W], or the levels if the entire palette is gray.

    PNG optimizers and GIF encoders convert grayscale images to a gray palette in any order.
    """
    indices, used_indices = np.asarray(image), np.flatnonzero(image.histogram())
    palette = np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)
    if used_indices[-1] >= len(palette) or _has_color(palette):
        return indices
    levels = palette[used_indices, 0].astype(int)
    # A display palette and an optimizer's give the same class order only if the levels increase.
    has_visible_gray = ((levels >= MIN_VISIBLE_LEVEL) & (levels < WHITE)).any()
    is_visible = has_visible_gray and np.sum(levels < MIN_VISIBLE_LEVEL) <= 1
    if len(set(levels)) < len(levels) or (is_visible and (np.diff(levels) < 0).any()):
        raise UserError(
            f"{path} has a gray palette whose levels are in a different order than its indices, "
            "so either could be the class ids. Save the ids as a grayscale PNG without a palette."
        )
    return palette[:, 0].take(indices)


def _decode_colors(path: Path, image: Image.Image, colors: ColorTable) -> np.ndarray | None:
    """Return the ids [H, W] of the colors, or None if `image` stores ids rather than colors."""
    pixels = np.asarray(image.convert("RGB"))
    packed_colors = pixels @ np.array([1 << 16, 1 << 8, 1], np.int32)
    table_colors, table_ids = np.array(colors, np.int32).T
    rows = table_colors.searchsorted(packed_colors).clip(max=len(colors) - 1)
    is_unknown = table_colors[rows] != packed_colors
    if is_unknown.any() and (image.mode == "P" or not _has_color(pixels)):
        return None
    if (is_inside_region := cv2.erode(is_unknown.view(np.uint8), NEIGHBORHOOD)).any():
        color = tuple(pixels.reshape(-1, 3)[is_inside_region.argmax()].tolist())
        raise UserError(f"{path} has the color {color}, which is not in the color table. Add it.")
    return np.where(is_unknown, BLENDED_COLOR_ID, table_ids[rows]).astype(np.uint16)


def resize_labels(labels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `labels` [H, W] to `size` (width, height) with nearest-neighbor sampling."""
    if labels.shape[::-1] == size:
        return labels
    return np.asarray(Image.fromarray(labels).resize(size, Image.Resampling.NEAREST))
