"""Color augmentation that preserves geometry."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFilter
from torchvision.transforms.v2 import functional as F

BLUR_SIGMAS = (0.1, 2.0)


@dataclass(frozen=True)
class ColorAugmentation:
    """torchvision's color jitter, then a gamma curve, grayscale and a 3×3 Gaussian blur.

    Uses NumPy's global RNG, which the loader seeds. The field names mirror config keys.
    """

    brightness: float
    contrast: float
    saturation: float
    hue: float
    greyscale: float  # The probability of converting to grayscale.
    blur: float  # The probability of blurring.
    gamma: float = 1.0  # The exponent is sampled between 1 and this value. Above 1 darkens.

    def __call__(self, image: Image.Image) -> Image.Image:
        """Return an augmented version of the RGB `image`."""
        jitters = [
            (F.adjust_brightness, _sample_factor(self.brightness)),
            (F.adjust_contrast, _sample_factor(self.contrast)),
            (F.adjust_saturation, _sample_factor(self.saturation)),
            (F.adjust_hue, np.random.uniform(-self.hue, self.hue)),
        ]
        for index in np.random.permutation(len(jitters) if self.hue else len(jitters) - 1):
            adjust, factor = jitters[index]
            image = adjust(image, factor)
        if self.gamma != 1:
            image = F.adjust_gamma(image, self.gamma ** np.random.rand())
        if np.random.rand() < self.greyscale:
            image = image.convert("L").convert("RGB")
        if np.random.rand() < self.blur:
            taps = np.exp(-0.5 * (np.array([-1, 0, 1]) / np.random.uniform(*BLUR_SIGMAS)) ** 2)
            image = image.filter(ImageFilter.Kernel((3, 3), np.outer(taps, taps).ravel().tolist()))
        return image


def _sample_factor(strength: float) -> float:
    return np.random.uniform(max(0, 1 - strength), 1 + strength)
