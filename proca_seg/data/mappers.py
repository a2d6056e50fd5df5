"""Mappers from samples to segmenter inputs.

"image" is RGB [3, H, W] in uint8. For a labeled sample, "sem_seg" is [H, W] in uint8.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from clipgap.data.images import resize_image
from clipgap.data.structures import Sample
from clipgap.data.transforms.photometric import ColorAugmentation
from proca_seg.data.cache import ResizedCache, read_resized, resolve_size


@dataclass
class FullImageMapper:
    """Resize the full image to `size`, and record its original "height" and "width"."""

    size: Sequence[int]
    with_labels: bool = False

    def __call__(self, sample: Sample) -> dict[str, Any]:
        sample = sample if self.with_labels else sample.strip_labels()
        pixels = torch.tensor(read_resized(sample, resolve_size(self.size, sample)))
        inputs = {"image": pixels[..., :3].permute(2, 0, 1)}
        if self.with_labels:
            inputs["sem_seg"] = pixels[..., 3]
        return inputs | {"height": sample.height, "width": sample.width, "labels_only": True}


@dataclass
class AugmentingMapper:
    """Apply random scaling, cropping, horizontal flipping and color augmentation.

    The crop is never larger than the scaled image.
    """

    cache: ResizedCache
    size: Sequence[int]
    scale_range: tuple[float, float]
    crop_size: Sequence[int]
    flip: bool
    color_augmentation: ColorAugmentation | None
    keep_original: bool = (
        False  # Also return the image before color augmentation, as "original_image".
    )

    def __call__(self, sample: Sample) -> dict[str, Any]:
        size = resolve_size(self.size, sample)
        pixels = self.cache.read(sample, size)
        scale = np.random.uniform(*self.scale_range)
        scaled_size = np.rint(scale * np.array(size)).clip(1).astype(int)
        crop_size = np.minimum(self.crop_size or scaled_size, scaled_size)
        offset = np.random.randint(scaled_size - crop_size + 1)
        box = tuple((np.stack([offset, offset + crop_size]) * size / scaled_size).ravel().tolist())
        should_flip = self.flip and np.random.rand() < 0.5

        def apply_geometry(array: np.ndarray, resampling: Image.Resampling) -> Image.Image:
            # Resize only the cropped region.
            region = resize_image(
                Image.fromarray(array), tuple(crop_size.tolist()), resampling, box
            )
            return region.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if should_flip else region

        image = apply_geometry(pixels[..., :3], Image.Resampling.BICUBIC)
        augmented = self.color_augmentation(image) if self.color_augmentation else image
        inputs = {"image": _to_tensor(augmented)}
        if self.keep_original:
            inputs["original_image"] = _to_tensor(image)
        if pixels.shape[2] > 3:
            labels = apply_geometry(pixels[..., 3], Image.Resampling.NEAREST)
            inputs["sem_seg"] = torch.from_numpy(np.array(labels))
        return inputs


def _to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
