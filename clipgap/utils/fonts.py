"""Font selection for text in any script, for both Pillow and matplotlib."""

import string
import unicodedata
import zlib
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from anyascii import anyascii
from PIL import features

from clipgap.utils.strings import normalize_name, normalize_text

# Always required, so that a class keeps its font and its cache entry at every score.
_SCORE_CHARACTERS = frozenset(string.digits + ". ")


class FontFace(NamedTuple):
    path: str
    face_index: int = 0  # In a font collection.


def select_font(text: str) -> tuple[str, FontFace | None]:
    """Return the text to draw, and a font that has all its glyphs: None for the default font.

    If there is no such font, non-ASCII characters are transliterated. A checksum follows them,
    because different names can have the same transliteration.
    """
    text = normalize_text(text)
    if text.isascii() and text.isprintable():
        return text, None
    if face := _find_font(_SCORE_CHARACTERS.union(text)):
        return text, face
    runs = ((is_ascii, "".join(run)) for is_ascii, run in groupby(text, _is_printable_ascii))
    return "".join(run if is_ascii else _transliterate(run) for is_ascii, run in runs), None


def _is_printable_ascii(character: str) -> bool:
    return " " <= character <= "~"


def _transliterate(text: str) -> str:
    checksum = zlib.crc32(text.encode(errors="surrogatepass")) % 16**4
    return f"{''.join(filter(_is_printable_ascii, anyascii(text)))}#{checksum:04x}"


@lru_cache(4096)
def _find_font(characters: frozenset[str]) -> FontFace | None:
    if not features.check("raqm") and any(map(_requires_shaping, characters)):
        return None  # Pillow would draw the glyphs unjoined or in the wrong order.
    code_points = set(map(ord, characters))
    return next((face for face in _iterate_fonts() if code_points <= _read_code_points(face)), None)


def _requires_shaping(character: str) -> bool:
    is_right_to_left = unicodedata.bidirectional(character) in ("R", "AL")
    return is_right_to_left or unicodedata.category(character) == "Mc"


def _iterate_fonts() -> Iterator[FontFace]:
    """Yield the font that matplotlib ships, and then those of the system."""
    # Imported lazily: ASCII text does not need it, and it takes about 0.3 s.
    import matplotlib

    yield FontFace(str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")))
    yield from _list_system_fonts()


@cache
def _list_system_fonts() -> list[FontFace]:
    """Return the most regular face of each font family that matplotlib has found."""
    from matplotlib.font_manager import fontManager

    faces: dict[str, FontFace] = {}
    entries = sorted(
        fontManager.ttflist,
        key=lambda entry: (
            entry.style != "normal",
            entry.weight not in (400, "normal"),
            entry.fname,
        ),
    )
    for entry in entries:
        # A Last Resort font maps every character to a placeholder glyph.
        if "lastresort" not in normalize_name(entry.name).replace(" ", ""):
            faces.setdefault(entry.name, FontFace(entry.fname, entry.index))
    return list(faces.values())


@cache
def _read_code_points(face: FontFace) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        return frozenset(FT2Font(face.path, face_index=face.face_index).get_charmap())
    except OSError, RuntimeError:  # matplotlib's cached list can name a font that was removed.
        return frozenset()
