"""Simulating weather on clear daytime images, for the demo and for `eval --stress`.

An effect maps RGB [H, W, 3] in [0, 1] to the same shape and range, and is resolution-independent.
These effects must never be used in training, which would invalidate the stress test.
"""

import zlib
from collections.abc import Callable, Sequence

import cv2
import numpy as np

Effect = Callable[[np.ndarray, np.random.Generator], np.ndarray]
REFERENCE_SHORT_SIDE = 192  # Lengths are in pixels of an image with this shorter side.


def add_night(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Darken with a blue tint, and add local lamp illumination and sensor noise."""
    height, width, _ = pixels.shape
    lamp_positions = rng.uniform((0, height / 2), (width, height), size=(2, 2))
    falloff_x, falloff_y = (
        np.exp(-0.5 * ((np.arange(length) - centers[:, None]) / (width / 8)) ** 2, dtype=np.float32)
        for length, centers in zip((width, height), lamp_positions.T, strict=True)
    )
    illumination = _make_color(0.12, 0.14, 0.24) + (falloff_y.T @ falloff_x)[
        :, :, None
    ] * _make_color(0.4, 0.32, 0.15)
    return pixels**1.3 * illumination + 0.015 * rng.standard_normal(pixels.shape, np.float32)


def add_dusk(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return pixels * (_make_color(0.75, 0.55, 0.5) * rng.uniform(0.7, 1))


def add_rain(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    alpha = _draw_strokes(pixels, rng, 350, (6, 16), (0.4, 1), (0.12, 0.35))
    return pixels + alpha * (0.7 - pixels)


def add_wet_glass(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add drops on a windshield, each showing a blurred view of its surroundings."""
    scale = min(pixels.shape[:2]) / REFERENCE_SHORT_SIDE
    drops = _draw_strokes(pixels, rng, 120, (0, 4), (3, 10), (0.6, 1))
    alpha = cv2.GaussianBlur(drops, (0, 0), scale)[:, :, None]
    return pixels + alpha * (cv2.blur(pixels, (1 + round(7 * scale),) * 2) - pixels)


def add_snow(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    alpha = 0.2 + 0.8 * _draw_strokes(pixels, rng, 700, (0, 3), (0.4, 1.6), (0.4, 0.9))
    return pixels + alpha * (0.92 - pixels)


def add_fog(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    distance = np.linspace(1.6, 0.6, len(pixels), dtype=np.float32)[:, None, None]
    transmittance = np.exp(-rng.uniform(1.2, 2) * distance)
    return pixels * transmittance + 0.82 * (1 - transmittance)


def _make_color(*channels: float) -> np.ndarray:
    return np.array(channels, np.float32)


def _draw_strokes(
    pixels: np.ndarray, rng: np.random.Generator, count: int, *ranges: tuple[float, float]
) -> np.ndarray:
    """Return the alpha mask [H, W, 1] of slanted lines with `ranges` of length, width, opacity."""
    height, width, _ = pixels.shape
    scale, slant = min(height, width) / REFERENCE_SHORT_SIDE, rng.uniform(-0.4, 0.4)
    alpha = np.zeros((height, width, 1), np.float32)
    lows, highs = zip((0, width), (-10 * scale, height), *ranges, strict=True)
    for x, y, length, thickness, opacity in rng.uniform(lows, highs, size=(count, 5)).tolist():
        end = round(x + slant * length * scale), round(y + length * scale)
        cv2.line(alpha, (round(x), round(y)), end, (opacity,), max(1, round(thickness * scale)))
    return alpha


def apply_effects(
    pixels: np.ndarray, effects: Sequence[Effect], rng: np.random.Generator
) -> np.ndarray:
    """Apply `effects` in order to RGB [H, W, 3] in [0, 1], and return uint8 RGB."""
    for effect in effects:
        pixels = effect(pixels, rng)
    return (255 * pixels.clip(0, 1)).round().astype(np.uint8)


STRESS_WEATHERS: dict[str, list[Effect]] = {
    "night": [add_night],
    "rain": [add_dusk, add_rain, add_wet_glass],
    "fog": [add_fog],
    "snow": [add_snow],
}


def simulate_weather(pixels: np.ndarray, weather: str, image_id: str) -> np.ndarray:
    """Apply the STRESS_WEATHERS entry `weather` to uint8 RGB [H, W, 3].

    The RNG is seeded from `weather` and `image_id`, so every model is tested on the same images.
    """
    rng = np.random.default_rng(zlib.crc32(f"{weather} {image_id}".encode(errors="replace")))
    return apply_effects(pixels / np.float32(255), STRESS_WEATHERS[weather], rng)
