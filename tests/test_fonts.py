"""Class names in any script, in drawings and plots."""

import warnings

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from fontTools.ttLib import TTFont
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import font_manager
from matplotlib.figure import Figure
from PIL import Image

from clipgap.classification.prediction import draw_caption
from clipgap.utils import fonts
from clipgap.utils.drawing import set_figure_fonts
from clipgap.utils.fonts import select_font

# Pairs of equal length, whose missing-glyph rectangles would be identical.
NAME_PAIRS = [
    ("汽车", "骑车"),
    ("くるま", "バイク"),
    ("자동차", "자전거"),
    ("кот", "кит"),
    ("باب", "بيت"),
    ("कार", "घास"),
    ("รถ", "คน"),
    ("汽车 باب", "骑车 باب"),
    ("\udcfe", "\udcff"),
]


@pytest.fixture
def system_fonts(monkeypatch):
    """Return the list of system fonts, with only matplotlib's default and placeholder fonts."""
    all_entries = font_manager.fontManager.ttflist
    entries = [e for e in all_entries if e.name == "DejaVu Sans" or "Last Resort" in e.name]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", entries)
    for name in ("_find_font", "_list_system_fonts"):  # Bypass the caches.
        monkeypatch.setattr(fonts, name, getattr(fonts, name).__wrapped__)
    return entries


@pytest.mark.parametrize("names", NAME_PAIRS, ids=ascii)
def test_different_names_get_different_captions(names, system_fonts):
    first, second = (draw_caption(Image.new("RGB", (200, 30)), f"{name} 0.50") for name in names)
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("name", ["пешеход", "xe máy ệ", "αυτό"])
def test_packaged_font_covers_common_scripts(name, system_fonts):
    text, face = select_font(name)
    with TTFont(face.path, fontNumber=face.face_index, lazy=True) as font:
        assert text == name and all(font.getBestCmap()[ord(c)] != ".notdef" for c in name)


def test_system_font_replaces_transliteration(system_fonts, tmp_path):
    text, face = select_font("รถ 0.50")
    assert text.startswith("rth#") and text.endswith(" 0.50") and face is None
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "glyph"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, "รถ .0123456789"), "glyph"))
    builder.setupGlyf(dict.fromkeys([".notdef", "glyph"], TTGlyphPen(None).glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys([".notdef", "glyph"], (500, 0)))
    builder.setupHorizontalHeader()
    builder.save(tmp_path / "thai.ttf")
    for name in ("removed", "thai"):
        system_fonts.append(font_manager.FontEntry(str(tmp_path / f"{name}.ttf"), name=name))
    assert select_font("รถ 0.50") == ("รถ 0.50", (str(tmp_path / "thai.ttf"), 0))


def test_right_to_left_text_is_transliterated_without_text_shaping(system_fonts, monkeypatch):
    monkeypatch.setattr(fonts.features, "check", lambda feature: False)
    assert select_font("باب")[0].startswith("bb#")


@given(st.lists(st.integers(0, 0x7F) | st.integers(0, 0x1FFFF), max_size=8))
def test_select_font_leaves_only_printable_ascii_to_default_font(code_points):
    text, face = select_font("".join(map(chr, code_points)))
    assert face or (text.isascii() and text.isprintable())


def test_figure_has_no_missing_glyph(system_fonts, tmp_path):
    figure = Figure(figsize=(2, 3))
    names = [first for first, _ in NAME_PAIRS]
    legend = figure.legend([figure.gca().scatter([0], [0]) for _ in names], names)
    set_figure_fonts(figure)
    with warnings.catch_warnings(action="error"):  # matplotlib warns about each missing glyph.
        figure.savefig(tmp_path / "plot.png")
    texts = [text.get_text() for text in legend.get_texts()]
    assert texts[0].startswith("QiChe#") and texts[3] == "кот"
