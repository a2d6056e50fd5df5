"""Drawing helpers shared by the visualizations of all tasks."""

from functools import cache, lru_cache
from typing import TYPE_CHECKING

from PIL import Image, ImageDraw, ImageFont

from clipgap.utils.fonts import FontFace, select_font

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Color = tuple[int, int, int]


@cache
def _load_font(face: FontFace | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return (
        ImageFont.truetype(face.path, size, face.face_index)
        if face
        else ImageFont.load_default(size)
    )


def create_thumbnail(image: Image.Image, max_size: int | None) -> Image.Image:
    """Return a copy of `image`, downscaled so that no side exceeds `max_size` pixels."""
    thumbnail = image.copy()
    if max_size:
        thumbnail.thumbnail((max_size, max_size))
    return thumbnail


def draw_label(
    draw: ImageDraw.ImageDraw,
    text: str,
    anchor: tuple[float, float],
    font_size: int,
    background: Color,
) -> None:
    """Draw black text on `background` above the point `anchor`, clamped to the image's top edge."""
    mask = _render_text(*select_font(text), font_size)
    x, y = int(anchor[0]), max(0, int(anchor[1]) - mask.height + 1)
    draw.rectangle((x, y, x + mask.width - 1, y + mask.height - 1), fill=background)
    draw.bitmap((x, y), mask, "black")


def measure_label(text: str, font_size: int) -> tuple[int, int]:
    """Return the (width, height) that `draw_label` covers."""
    return _render_text(*select_font(text), font_size).size


@lru_cache(2048)
def _render_text(text: str, face: FontFace | None, font_size: int) -> Image.Image:
    """Return the alpha mask of `text` with a margin. Cached, as a video repeats its labels."""
    font = _load_font(face, font_size)
    _, _, width, height = map(int, font.getbbox(text))
    mask = Image.new("L", (width + 3, height + 2))
    ImageDraw.Draw(mask).text((1, 0), text, 255, font)
    return mask


def set_figure_fonts(figure: Figure) -> None:
    """Give each text in a matplotlib figure a font that has its glyphs."""
    from matplotlib.font_manager import FontPath
    from matplotlib.text import Text

    for artist in figure.findobj(Text):
        text, face = select_font(artist.get_text())
        artist.set_text(text)
        if face:
            artist.get_fontproperties().set_file(FontPath(*face))
