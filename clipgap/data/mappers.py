"""Mappers, which convert a sample to a model input.

Like detectron2's augmentations, they use NumPy's global RNG, which the loader seeds per sample.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances
from PIL import Image

from clipgap.data.images import resize_image
from clipgap.data.resizing import check_detector_size
from clipgap.data.structures import IGNORED_CLASS, BoxSample, Sample

Mapper = Callable[[Sample], dict[str, Any]]


@dataclass
class BoxMapper:
    """Returns "image" (uint8 RGB [3, H, W]), the original "height" and "width", and "instances".

    `pixel_transform` is applied after `augmentations`. With `two_views`, its result is returned as
    "second_view" and is not applied to "image".
    """

    augmentations: list[T.Augmentation]
    with_labels: bool
    pixel_transform: Callable[[np.ndarray], np.ndarray] | None = None
    two_views: bool = False
    min_visible_fraction: float = 0.0  # Drop boxes with less of their area inside the image.
    min_box_side: float = 0.0  # Drop boxes whose longer side is shorter, after `augmentations`.
    # If set, returned as "padded_shape": the maximum height, width and box count of any output.
    padded_shape: tuple[int, int, int] | None = None

    def __call__(self, sample: Sample) -> dict[str, Any]:
        aug_input = T.AugInput(sample.read())
        aug_input.sample = sample  # For augmentations that use the labels.
        height, width = aug_input.image.shape[:2]
        transform = T.AugmentationList(self.augmentations)(aug_input)
        check_detector_size(aug_input.image.shape[:2], sample.path)
        views = {"image": aug_input.image}
        if self.pixel_transform is not None:
            key = "second_view" if self.two_views else "image"
            views[key] = self.pixel_transform(aug_input.image)
        inputs: dict[str, Any] = {"height": height, "width": width}
        inputs |= {name: torch.from_numpy(x.copy()).permute(2, 0, 1) for name, x in views.items()}
        if self.with_labels:
            assert isinstance(sample, BoxSample)
            size = aug_input.image.shape[:2]
            all_boxes = np.concatenate([sample.boxes, sample.ignored_boxes])
            classes = np.r_[sample.classes, np.full(len(sample.ignored_boxes), IGNORED_CLASS)]
            boxes = Boxes(torch.from_numpy(transform.apply_box(all_boxes)).float())
            unclipped_areas = boxes.area()
            boxes.clip(size)
            instances = Instances(size, gt_boxes=boxes, gt_classes=torch.from_numpy(classes))
            keep = boxes.nonempty() & (boxes.area() >= self.min_visible_fraction * unclipped_areas)
            keep &= (boxes.tensor[:, 2:] - boxes.tensor[:, :2] >= self.min_box_side).any(dim=1)
            inputs["instances"] = instances[keep]
        if self.padded_shape:
            inputs["padded_shape"] = self.padded_shape
        return inputs


@dataclass
class CropMapper:
    """Returns "crops": random square crops of the image, as uint8 RGB [count, 3, size, size].

    At the scale that `resize` selects, a crop's side is `side` or the image's shorter side,
    whichever is smaller.
    """

    resize: T.Augmentation
    count: int
    side: int
    size: int

    def __call__(self, sample: Sample) -> dict[str, Any]:
        pixels = sample.read()
        image = Image.fromarray(pixels)
        scale = self.resize.get_transform(pixels).new_h / image.height
        side = min(self.side / scale, *image.size)
        # Crop and resize in a single resampling pass over the original pixels.
        corners = np.random.rand(self.count, 2) * (np.array(image.size) - side)
        crops = [
            resize_image(
                image, (self.size, self.size), Image.Resampling.BILINEAR, (x, y, x + side, y + side)
            )
            for x, y in corners
        ]
        return {"crops": torch.from_numpy(np.array(crops)).permute(0, 3, 1, 2)}
