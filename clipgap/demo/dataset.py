"""Export of synthetic scenes in the Diverse Weather directory layout."""

from pathlib import Path

import numpy as np
from PIL import Image

from clipgap.data.transforms.weather import (
    Effect,
    add_dusk,
    add_fog,
    add_night,
    add_rain,
    apply_effects,
)
from clipgap.demo.scenes import Box, draw_scene
from clipgap.errors import UserError

# Keyed by Diverse Weather directory name.
WEATHERS: dict[str, list[Effect]] = {
    "daytime_clear": [],
    "night_sunny": [add_night],
    "dusk_rainy": [add_dusk, add_rain],
    "night_rainy": [add_night, add_rain],
    "daytime_foggy": [add_fog],
}


def write_scenes(root: Path, train: int = 240, test: int = 40) -> None:
    """Write `train` clear-day scenes and `test` scenes per weather condition, deterministically."""
    splits = [("daytime_clear", "train", train), ("daytime_clear", "test", test)]
    splits += [(weather, "train", test) for weather, effects in WEATHERS.items() if effects]
    try:
        for seed, (weather, split, count) in enumerate(splits):
            _write_split(
                root / "diverseWeather" / weather, split, count, np.random.default_rng(seed)
            )
    except OSError as error:
        raise UserError(f"Cannot write the scenes in {root}: {error}") from error


def _write_split(directory: Path, split: str, count: int, rng: np.random.Generator) -> None:
    for subdirectory in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    image_ids = [f"{split}_{index:04}" for index in range(count)]
    for image_id in image_ids:
        pixels, objects = draw_scene(rng)
        image = Image.fromarray(apply_effects(pixels, WEATHERS[directory.name], rng))
        image.save(directory / "JPEGImages" / f"{image_id}.jpg", quality=92)
        entries = "".join(_format_voc_object(label, box) for label, box in objects)
        xml = f"<annotation>\n{entries}</annotation>\n"
        (directory / "Annotations" / f"{image_id}.xml").write_text(xml)
    (directory / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(image_ids) + "\n")


def _format_voc_object(name: str, box: Box) -> str:
    x0, y0, x1, y1 = (round(value) for value in box)
    corners = f"<xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax>"
    return f"  <object><name>{name}</name><bndbox>{corners}</bndbox></object>\n"
