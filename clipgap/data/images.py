"""Reading image files."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"),
    *(".heic", ".heif", ".hif", ".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
)
BIT_DEPTHS = (8, 10, 12, 14, 16)  # Of the data that cameras store in 16-bit files.
MAX_FILTER_SUPPORT = 3  # Of Pillow's resampling filters, in output pixels.
MAX_PIXELS = 178_956_970  # Pillow's decompression bomb limit.
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap width and height.
# Pillow's decoder arguments for 16 bits per channel: a raw mode, or a PPM file's maximum.
_16_BIT_DECODER_ARGS = re.compile(r";16[BLN]|'RGB', 65535")
# The decoders raise any of these for a corrupt file.
_DECODER_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, cv2.error)

type Size = tuple[int, int]  # (width, height)


class UnreadableImageError(Exception):
    """An image cannot be read. The message names the file and the cause."""


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with _open_with_plugins(path) as image:
            if image.format == "EPS":  # With any extension. Pillow would execute it in Ghostscript.
                raise UnidentifiedImageError
            yield image
    except UnidentifiedImageError as error:
        raise UnreadableImageError(f"{path}: not an image") from error
    except (*_DECODER_ERRORS, Image.DecompressionBombError) as error:
        raise UnreadableImageError(f"{path}: {str(error).strip()}") from error


def _open_with_plugins(path: Path) -> ImageFile.ImageFile:
    try:
        return Image.open(path)
    except UnidentifiedImageError:
        import pillow_heif  # Imported lazily: it would add 50 ms to the startup of every command.

        pillow_heif.register_heif_opener()
        return Image.open(path)


def read_sizes(path: Path) -> tuple[Size, Size]:
    """Return (width, height) as stored and after EXIF rotation. Reads only the header."""
    with open_image(path) as image:
        return image.size, _get_display_size(image)


def _get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that remains to be applied to the decoded pixels."""
    if image.format == "TIFF":  # Its decoders apply the orientation, and `size` reflects that.
        return 1
    # The PNG plugin's override of getexif would decode the entire image.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _get_display_size(image: Image.Image) -> Size:
    is_transposed = _get_orientation(image) in _TRANSPOSED_ORIENTATIONS
    return (image.height, image.width) if is_transposed else image.size


def is_plain_image(path: Path) -> bool:
    """Return True for an 8-bit JPEG or PNG file that every program displays in the same way."""
    with open_image(path) as image:
        suffixes = {"JPEG": (".jpg", ".jpeg"), "PNG": (".png",)}.get(image.format or "", ())
        is_8_bit = image.mode in ("L", "RGB") and not _is_16_bit_color_file(image)
        return path.suffix.lower() in suffixes and is_8_bit and _get_orientation(image) == 1


def read_rgb(path: Path, apply_exif: bool = True) -> np.ndarray:
    """Read an image's first frame as uint8 RGB [H, W, 3]. Transparent pixels become white."""
    with open_image(path) as image:
        return to_rgb(image, apply_exif)


def verify_image(path: Path) -> tuple[Size, int | None]:
    """Decode an image. Return its display size and, for a 16-bit file, its data's bit depth."""
    with open_image(path) as image:
        size = _get_display_size(image)
        if image.format == "JPEG":
            image.draft("L", (1, 1))  # Parses the entire file, but computes few pixels.
        if (values := _decode_16_bit(image)) is not None:
            return size, infer_bit_depth(values)
        image.load()
        return size, None


def to_rgb(image: Image.Image, apply_exif: bool = True) -> np.ndarray:
    """Convert an open image as `read_rgb` does. May modify `image` in place."""
    if (values := _decode_16_bit(image)) is not None:
        orientation, image = _get_orientation(image), Image.fromarray(convert_to_8_bit(values))
        image.getexif()[ExifTags.Base.Orientation] = orientation
    if apply_exif:
        ImageOps.exif_transpose(image, in_place=True)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _decode_16_bit(image: Image.Image) -> np.ndarray | None:
    """Return the values [H, W] or [H, W, C] of a 16-bit image, or None for an 8-bit image."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise ValueError("its pixels are neither 8-bit nor 16-bit, so their range is unknown")
        return values
    if not isinstance(image, ImageFile.ImageFile) or not _is_16_bit_color_file(image):
        return None
    # Pillow would keep only the high byte of each channel.
    bgr_values = cv2.imdecode(np.fromfile(image.filename, np.uint8), cv2.IMREAD_UNCHANGED)
    if bgr_values is None:
        raise ValueError("its 16-bit pixels cannot be decoded")
    has_alpha = image.has_transparency_data and bgr_values.shape[2] == 4
    return bgr_values[..., [2, 1, 0, 3] if has_alpha else [2, 1, 0]]


def _is_16_bit_color_file(image: ImageFile.ImageFile) -> bool:
    if image.mode not in ("RGB", "RGBA") or not image.filename or not image.tile:
        return False
    if image.format == "TIFF" and image.getexif().get(ExifTags.Base.PlanarConfiguration) == 2:
        return False  # OpenCV misreads separate color planes.
    return bool(_16_BIT_DECODER_ARGS.search(str(image.tile[0].args)))


def infer_bit_depth(values: np.ndarray) -> int:
    """Return the smallest of BIT_DEPTHS that holds the color of 16-bit `values` [H, W(, C)].

    Files rarely declare it, so it depends on one image alone, in training as in prediction. A dark
    frame of deeper data is therefore brightened by a power of 4, and never clipped.
    """
    color = values[..., :3] if values.ndim == 3 else values
    max_value = int(color.max())
    if max_value % 257 == 0 and not (color % 257).any():  # 8-bit data, scaled to the full range.
        return 16
    return next(depth for depth in BIT_DEPTHS if max_value < 2**depth)


def convert_to_8_bit(values: np.ndarray) -> np.ndarray:
    """Convert 16-bit `values` [H, W] or [H, W, C] to uint8, by their `infer_bit_depth`."""
    bit_depth = infer_bit_depth(values)
    pixels = (values >> (bit_depth - 8)).astype(np.uint8)
    if values.shape[2:] == (4,) and values[..., 3].max() >= 2**bit_depth:
        pixels[..., 3] = values[..., 3] >> 8  # Alpha can use all 16 bits when color does not.
    return pixels


def resize_image(
    image: Image.Image,
    size: tuple[int, int],
    resampling: Image.Resampling,
    box: tuple[float, float, float, float] | None = None,
) -> Image.Image:
    """Resize the region `box` to `size` (width, height), with the horizontal pass first.

    Pillow rounds between its two passes and, since version 13, orders them by cost. A fixed order
    keeps a model's input, and so its predictions, the same in every release and in exported files.
    """
    # Pillow rounds the box to fp32, and the row offset below must not change that rounding.
    left, top, right, bottom = np.array(box or (0, 0, *image.size), np.float32).tolist()
    margin = MAX_FILTER_SUPPORT * max(1, (bottom - top) / size[1]) + 1
    start, stop = max(0, int(top - margin)), min(image.height, math.ceil(bottom + margin))
    if stop - start < image.height:  # Only these rows reach the result.
        image = image.crop((0, start, image.width, stop))
    image = image.resize((size[0], image.height), resampling, (left, 0, right, image.height))
    return image.resize(size, resampling, (0, top - start, size[0], bottom - start))
