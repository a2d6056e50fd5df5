"""Rendering of synthetic clear-day street scenes."""

import colorsys
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 320, 192
OVERSAMPLE = 2  # Supersampling factor, for antialiasing.
GLASS, TIRE, LAMP, SKIN, CARGO = "#b7d7ea", "#1c1c1e", "#fff3b0", "#c9966f", "#dcdcd6"

Box = tuple[float, float, float, float]


class Sprite(NamedTuple):
    """A side view of a road user.

    Each primitive is (shape, color, x0, y0, x1, y1) in the unit square. A color of None means the
    instance's random body color.
    """

    width: float  # In pixels, at the bottom of the image.
    height: float
    primitives: list[tuple[str, str | None, float, float, float, float]]


SPRITES = {
    "bus": Sprite(
        130,
        52,
        [
            ("box", None, 0, 0, 1, 0.86),
            *(("box", GLASS, 0.04 + 0.16 * i, 0.12, 0.17 + 0.16 * i, 0.45) for i in range(6)),
            *(("oval", TIRE, x, 0.68, x + 0.13, 1) for x in (0.12, 0.74)),
            ("oval", LAMP, 0.96, 0.6, 1, 0.72),
        ],
    ),
    "car": Sprite(
        78,
        32,
        [
            ("box", None, 0.2, 0, 0.74, 0.6),
            ("box", None, 0, 0.38, 1, 0.84),
            *(("box", GLASS, x, 0.09, x + 0.2, 0.38) for x in (0.25, 0.49)),
            *(("oval", TIRE, x, 0.58, x + 0.18, 1) for x in (0.12, 0.68)),
            ("oval", LAMP, 0.93, 0.46, 1, 0.62),
        ],
    ),
    "person": Sprite(
        22,
        52,
        [
            *(("box", "#2d3a55", x, 0.55, x + 0.24, 1) for x in (0.22, 0.54)),
            *(("box", None, x, 0.24, x + 0.16, 0.58) for x in (0, 0.84)),
            ("box", None, 0.18, 0.21, 0.82, 0.6),
            ("oval", SKIN, 0.26, 0, 0.74, 0.21),
        ],
    ),
    "truck": Sprite(
        108,
        56,
        [
            ("box", CARGO, 0, 0, 0.7, 0.78),
            ("box", None, 0.72, 0.26, 1, 0.86),
            ("box", TIRE, 0, 0.76, 0.74, 0.85),
            ("box", GLASS, 0.81, 0.33, 0.97, 0.54),
            *(("oval", TIRE, x, 0.72, x + 0.15, 1) for x in (0.06, 0.23, 0.76)),
            ("oval", LAMP, 0.95, 0.66, 1, 0.76),
        ],
    ),
}


class Scene(NamedTuple):
    pixels: np.ndarray  # RGB [H, W, 3] in [0, 1].
    objects: list[tuple[str, Box]]  # Boxes are x0, y0, x1, y1 in pixels.


def draw_scene(rng: np.random.Generator) -> Scene:
    image = Image.new("RGB", (WIDTH * OVERSAMPLE, HEIGHT * OVERSAMPLE))
    canvas = ImageDraw.Draw(image)
    horizon = rng.uniform(0.33, 0.45) * HEIGHT
    _draw_street(canvas, horizon, rng)
    objects = _sample_objects(horizon, rng)
    for name, box in objects:
        _draw_sprite(canvas, SPRITES[name], box, rng)
    return Scene(np.asarray(image.reduce(OVERSAMPLE)) / 255, objects)


def _draw_street(canvas: ImageDraw.ImageDraw, horizon: float, rng: np.random.Generator) -> None:
    _draw_shape(
        canvas, "flat", _to_hex_color(0.57, rng.uniform(0.2, 0.5), 0.96), (0, 0, WIDTH, horizon)
    )
    left = rng.uniform(-20, 0)
    while left < WIDTH:
        right, top = left + rng.uniform(25, 60), horizon * rng.uniform(0.1, 0.7)
        wall_color = _to_hex_color(
            rng.uniform(0, 0.15), rng.uniform(0.05, 0.35), rng.uniform(0.5, 0.85)
        )
        _draw_shape(canvas, "flat", wall_color, (left, top, right, horizon))
        for x in np.arange(left + 4, right - 7, 10):
            for y in np.arange(top + 5, horizon - 9, 12):
                _draw_shape(canvas, "flat", "#4b5d6b", (x, y, x + 5, y + 7))
        left = right + rng.uniform(0, 14)
    _draw_shape(
        canvas,
        "flat",
        _to_hex_color(0.6, 0.05, rng.uniform(0.35, 0.5)),
        (0, horizon, WIDTH, HEIGHT),
    )
    _draw_shape(canvas, "flat", "#b3aea4", (0, horizon, WIDTH, horizon + 12))
    for x in rng.uniform(0, WIDTH, size=3):
        _draw_shape(canvas, "flat", "#5d4530", (x - 1.5, horizon - 16, x + 1.5, horizon + 5))
        foliage_color = _to_hex_color(0.3, 0.6, rng.uniform(0.35, 0.6))
        _draw_shape(canvas, "oval", foliage_color, (x - 12, horizon - 36, x + 12, horizon - 10))
    for y in horizon + (HEIGHT - horizon) * np.array([0.4, 0.72]):
        for x in np.arange(rng.uniform(-40, 0), WIDTH, 44):
            _draw_shape(canvas, "flat", "#ecebe2", (x, y, x + 20, y + 1.5))


def _sample_objects(horizon: float, rng: np.random.Generator) -> list[tuple[str, Box]]:
    """Sample non-overlapping objects, whose size decreases with distance."""
    objects: list[tuple[str, Box]] = []
    for name in rng.choice(list(SPRITES), size=10).tolist():
        proximity = rng.uniform(0.15, 1)
        scale = (0.55 + 0.45 * proximity) * rng.uniform(0.9, 1.1)
        width, height = SPRITES[name].width * scale, SPRITES[name].height * scale
        x, bottom = rng.uniform(0, WIDTH - width), horizon + proximity * (HEIGHT - horizon)
        box = (x, bottom - height, x + width, bottom)
        if all(_are_disjoint(box, other) for _, other in objects):
            objects.append((name, box))
    return objects


def _are_disjoint(a: Box, b: Box) -> bool:
    return a[2] < b[0] or b[2] < a[0] or a[3] < b[1] or b[3] < a[1]


def _draw_sprite(
    canvas: ImageDraw.ImageDraw, sprite: Sprite, box: Box, rng: np.random.Generator
) -> None:
    body_color = _to_hex_color(rng.random(), rng.uniform(0.3, 0.9), rng.uniform(0.5, 0.95))
    is_flipped = rng.random() < 0.5
    x, y, width, height = box[0], box[1], box[2] - box[0], box[3] - box[1]
    for shape, color, x0, y0, x1, y1 in sprite.primitives:
        left, right = (1 - x1, 1 - x0) if is_flipped else (x0, x1)
        primitive_box = (x + left * width, y + y0 * height, x + right * width, y + y1 * height)
        _draw_shape(canvas, shape, color or body_color, primitive_box)


def _draw_shape(canvas: ImageDraw.ImageDraw, shape: str, color: str, box: Box) -> None:
    corners = [round(value * OVERSAMPLE) for value in box]
    if shape == "oval":
        canvas.ellipse(corners, fill=color)
    else:
        canvas.rounded_rectangle(corners, radius=0 if shape == "flat" else 4, fill=color)


def _to_hex_color(hue: float, saturation: float, value: float) -> str:
    return "#" + "".join(
        f"{round(255 * c):02x}" for c in colorsys.hsv_to_rgb(hue, saturation, value)
    )
