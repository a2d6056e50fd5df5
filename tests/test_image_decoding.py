"""Bit depths, file types and orientations of images."""

import subprocess
import sys

import cv2
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from clipgap import Predictor
from clipgap.api.check_data import check_data
from clipgap.data.images import (
    IMAGE_SUFFIXES,
    UnreadableImageError,
    convert_to_8_bit,
    read_rgb,
    read_sizes,
    verify_image,
)

# Four uniform quadrants, which survive lossy compression and differ under every orientation.
QUADRANTS = np.array([[(250, 10, 10), (10, 200, 10)], [(10, 10, 200), (130, 130, 130)]], np.uint8)
PIXELS = QUADRANTS.repeat(16, axis=0).repeat(32, axis=1)
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
# The stored pixels that each EXIF orientation displays as `pixels`.
INVERSE_ORIENTATIONS = {3: lambda p: np.rot90(p, 2), 5: lambda p: p.swapaxes(0, 1), 6: np.rot90}


def write_16_bit(path, values, orientation=None):
    """Write RGB, RGBA or gray `values` with OpenCV, since Pillow cannot write 16-bit color."""
    path.parent.mkdir(exist_ok=True)
    values = values if values.ndim == 2 else values[..., [2, 1, 0, 3][: values.shape[2]]]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation or 1
    metadata = [cv2.IMAGE_METADATA_EXIF], [np.frombuffer(exif.tobytes()[6:], np.uint8)]
    assert cv2.imwriteWithMetadata(str(path), values, *(metadata if orientation else ([], [])))


def write_8_bit(path, pixels, **options):
    image = Image.fromarray(np.ascontiguousarray(pixels))
    if path.suffix in HEIF_SUFFIXES:  # Without registering the Pillow plugin.
        image.info |= options
        pillow_heif.from_pillow(image).save(path, quality=90)
    else:
        image.save(path, **options)


def assert_quadrants_match(path):
    pixels = read_rgb(path)
    assert pixels.shape == PIXELS.shape
    assert read_sizes(path)[1] == verify_image(path)[0] == (64, 32)
    np.testing.assert_allclose(pixels[8::16, 16::32], QUADRANTS.astype(int), atol=12)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("is_gray", [False, True])
def test_read_rgb_scales_16_bit_file_by_data_depth(bit_depth, suffix, is_gray, tmp_path):
    expected = PIXELS[..., [0, 0, 0]] if is_gray else PIXELS
    step = 2 ** (bit_depth - 8)
    low_bits = np.random.default_rng(0).integers(step, size=expected.shape)
    values = (expected.astype(int) * step + low_bits).astype(np.uint16)
    write_16_bit(path := tmp_path / f"image{suffix}", values[..., 0] if is_gray else values)
    np.testing.assert_array_equal(read_rgb(path), expected)
    assert verify_image(path) == ((64, 32), bit_depth)


@pytest.mark.parametrize("opaque", [4095, 65535])
def test_read_rgb_scales_alpha_separately_from_color(opaque, tmp_path):
    values = np.dstack([PIXELS.astype(np.uint16) * 16, np.full((32, 64), opaque, np.uint16)])
    values[0, :, 3] = 0
    write_16_bit(tmp_path / "image.png", values)
    pixels = read_rgb(tmp_path / "image.png")
    assert (pixels[0] == 255).all() and (pixels[1:] == PIXELS[1:]).all()


@given(arrays(np.uint8, (3, 4, 3)), st.integers(0, 8))
def test_convert_to_8_bit_restores_full_range_8_bit_data_however_dark(pixels, shift):
    pixels = pixels >> shift
    np.testing.assert_array_equal(convert_to_8_bit(pixels.astype(np.uint16) * 257), pixels)


@given(arrays(np.uint16, 12), st.integers(0, 15))
def test_convert_to_8_bit_never_clips_or_darkens(values, shift):
    values = np.sort(values >> shift).reshape(3, 4)
    pixels = convert_to_8_bit(values).astype(int)
    assert (np.diff(pixels.ravel()) >= 0).all() and (pixels >= values // 256).all()


def test_predictor_scales_uint16_array_like_file(detector_path, tmp_path):
    write_16_bit(tmp_path / "image.png", values := PIXELS.astype(np.uint16) * 16)
    for prediction in Predictor(detector_path)([values, tmp_path / "image.png"]):
        np.testing.assert_array_equal(prediction.image, PIXELS)


def test_check_data_names_dark_frame_among_16_bit_images(tmp_path):
    for name, scale in (("a/bright", 256), ("b/bright", 255), ("b/dark", 16)):
        write_16_bit(tmp_path / f"{name}.png", PIXELS.astype(np.uint16) * scale)
    (warning,) = check_data(tmp_path).dataset.issues.warnings
    assert "12-bit" in warning and "dark.png" in warning and "16 times" in warning
    assert "bright.png" not in warning


@pytest.mark.parametrize("suffix", sorted(set(IMAGE_SUFFIXES) - {".pbm", ".pgm"}))
def test_read_rgb_decodes_every_suffix_and_reports_truncation(suffix, tmp_path):
    write_8_bit(path := tmp_path / f"image{suffix}", PIXELS)
    assert_quadrants_match(path)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) - max(40, len(content) // 20)])
    for read in (read_rgb, verify_image):
        with pytest.raises(UnreadableImageError, match=f"image{suffix}: ."):
            read(path)


@pytest.mark.parametrize("orientation", INVERSE_ORIENTATIONS)
@pytest.mark.parametrize("suffix", [".jfif", ".heic", ".avif", ".webp", ".tif", ".png"])
def test_read_rgb_applies_orientation_once(suffix, orientation, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path, stored = tmp_path / f"image{suffix}", INVERSE_ORIENTATIONS[orientation](PIXELS)
    if suffix == ".heic":  # As a phone writes it: in both the container and the EXIF data.
        pillow_heif.encode("RGB", stored.shape[1::-1], stored.tobytes(), path, exif=exif.tobytes())
    else:
        write_8_bit(path, stored, exif=exif)
    assert_quadrants_match(path)


def test_read_rgb_applies_orientation_of_16_bit_color_png(tmp_path):
    write_16_bit(path := tmp_path / "image.png", np.rot90(PIXELS).astype(np.uint16) * 16, 6)
    assert_quadrants_match(path)
    np.testing.assert_array_equal(read_rgb(path, apply_exif=False), np.rot90(PIXELS))


def test_read_rgb_applies_orientation_of_16_bit_color_tiff(tmp_path):
    write_16_bit(path := tmp_path / "image.tif", np.rot90(PIXELS).astype(np.uint16) * 16)
    # Replace the entry PlanarConfiguration = 1, which is the default, with Orientation = 6.
    old_entry, new_entry = (
        np.array([t, 3, 1, 0, v], "<u2").tobytes() for t, v in ((284, 1), (274, 6))
    )
    assert old_entry in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old_entry, new_entry))
    assert_quadrants_match(path)


@pytest.mark.parametrize("is_planar", [False, True])
def test_read_rgb_decodes_16_bit_tiff_with_color_planes_or_extra_channel(is_planar, tmp_path):
    values = PIXELS.astype("<u2") * 256
    strips = values.transpose(2, 0, 1) if is_planar else [np.pad(values, ((0, 0), (0, 0), (0, 1)))]
    tags, channel_count = ImageFileDirectory_v2(), 3 if is_planar else 4
    for name, value in {
        "ImageWidth": 64,
        "ImageLength": 32,
        "BitsPerSample": (16,) * channel_count,
        "PhotometricInterpretation": 2,
        "SamplesPerPixel": channel_count,
        "StripOffsets": tuple(index * strip.nbytes for index, strip in enumerate(strips)),
        "StripByteCounts": tuple(strip.nbytes for strip in strips),
        **({"PlanarConfiguration": 2} if is_planar else {"ExtraSamples": 0}),
    }.items():
        tags[ExifTags.Base[name]] = value
    with (tmp_path / "image.tif").open("wb") as file:
        tags.save(file)
        file.writelines(strip.tobytes() for strip in strips)
    np.testing.assert_array_equal(read_rgb(tmp_path / "image.tif"), PIXELS)


def test_read_rgb_returns_first_frame_of_animation(tmp_path):
    frames = [Image.new("RGB", (64, 32))]
    write_8_bit(tmp_path / "image.gif", PIXELS, save_all=True, append_images=frames)
    assert_quadrants_match(tmp_path / "image.gif")


def test_heif_plugin_loads_on_demand_for_any_suffix(tmp_path):
    write_8_bit(tmp_path / "image.heic", PIXELS)
    path = (tmp_path / "image.heic").rename(tmp_path / "image.jpg")
    script = (
        "import sys; from clipgap.data.images import read_rgb;"
        "print('pillow_heif' in sys.modules, read_rgb(sys.argv[1]).shape)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert output == "False (32, 64, 3)\n"
