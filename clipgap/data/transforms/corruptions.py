"""Image diversification: corruptions that preserve geometry.

None of them simulates weather, so the effects in `weather.py` remain unseen in training. Each takes
uint8 RGB [H, W, 3] and a severity in [0, 1], and uses NumPy's global RNG, which the loader seeds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import rand, randint, uniform

Corruption = Callable[[np.ndarray, float], np.ndarray]


def adjust_exposure(pixels: np.ndarray, severity: float) -> np.ndarray:
    """Apply a random gain and gamma, biased toward darker images, with a color cast."""
    gain = 2 ** (severity * (uniform(-2.5, 0.5) + uniform(-0.5, 0.5, size=3)))
    gamma = 2 ** (severity * uniform(-0.5, 1.2))
    return _apply_curves(pixels, lambda level: gain * level**gamma)


def adjust_contrast(pixels: np.ndarray, severity: float) -> np.ndarray:
    gray_level, factor = uniform(0.1, 0.9), 1 - 0.8 * severity
    return _apply_curves(pixels, lambda level: gray_level + factor * (level - gray_level))


def adjust_saturation(pixels: np.ndarray, severity: float) -> np.ndarray:
    factor = 1 + severity * uniform(-1, 1)
    return cv2.transform(pixels, factor * np.eye(3) + (1 - factor) / 3)


def apply_defocus_blur(pixels: np.ndarray, severity: float) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (0, 0), 0.3 + 1.7 * severity)


def apply_motion_blur(pixels: np.ndarray, severity: float) -> np.ndarray:
    angle, radius = uniform(0, np.pi), 1 + round(4 * severity)
    x, y = round(radius * np.cos(angle)), round(radius * np.sin(angle))
    kernel = np.zeros((2 * radius + 1,) * 2, np.float32)
    cv2.line(kernel, (radius - x, radius - y), (radius + x, radius + y), (1,))
    return cv2.filter2D(pixels, -1, kernel / kernel.sum())


def add_noise(pixels: np.ndarray, severity: float) -> np.ndarray:
    noise = np.random.default_rng(randint(2**31)).standard_normal(pixels.shape, np.float32)
    return cv2.addWeighted(pixels, 1, noise, 20 * severity, 0, dtype=cv2.CV_8U)


def apply_jpeg_compression(pixels: np.ndarray, severity: float) -> np.ndarray:
    quality = [cv2.IMWRITE_JPEG_QUALITY, round(60 - 50 * severity)]
    _, encoded = cv2.imencode(".jpg", pixels[:, :, ::-1], quality)
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))


def pixelate(pixels: np.ndarray, severity: float) -> np.ndarray:
    scale = 1 / (1 + 2 * severity)
    downsampled = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return cv2.resize(downsampled, pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def apply_random_filter(pixels: np.ndarray, severity: float) -> np.ndarray:
    """Apply PhysAug's random convolution (Xu et al., AAAI 2025), without its plane wave."""
    kernel = 4 * severity * np.random.randn(3, 3)
    kernel[1, 1] += 1
    channels = cv2.split(np.abs(cv2.filter2D(pixels, cv2.CV_32F, kernel)))
    return cv2.merge([cv2.normalize(x, x, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U) for x in channels])


def _apply_curves(pixels: np.ndarray, curves: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply per-channel tone curves. `curves` maps levels [256, 3] in [0, 1] to new levels."""
    lookup_table = 255 * curves(np.linspace([0, 0, 0], [1, 1, 1], 256)).clip(0, 1)
    return cv2.LUT(pixels, lookup_table.round().astype(np.uint8)[:, None])


# Ordered as in a camera's imaging pipeline.
CORRUPTION_FAMILIES: dict[str, list[Corruption]] = {
    "filter": [apply_random_filter],
    "blur": [apply_defocus_blur, apply_motion_blur],
    "colour": [adjust_exposure, adjust_contrast, adjust_saturation],
    "noise": [add_noise],
    "digital": [apply_jpeg_compression, pixelate],
}


@dataclass(frozen=True)
class Diversify:
    """With `probability`, applies one corruption from each of one or two `families`."""

    families: Sequence[str]
    probability: float
    strength: float  # The maximum severity.

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Map uint8 RGB [H, W, 3] to an image of the same shape and dtype."""
        if rand() >= self.probability:
            return pixels
        selected_families = np.random.choice(self.families, 2)
        for name, family in CORRUPTION_FAMILIES.items():
            if name in selected_families:
                pixels = family[randint(len(family))](pixels, self.strength * rand())
        return pixels
