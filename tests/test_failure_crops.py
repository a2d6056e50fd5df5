"""The report's enlarged views of detection errors."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clipgap.detection.failure_crops import choose_window, draw_window

WHITE, RED = (255, 255, 255), (255, 0, 0)
BOXES = st.lists(
    st.tuples(st.integers(0, 600), st.integers(0, 320), st.integers(4, 12), st.integers(4, 12)),
    min_size=1,
    max_size=12,
).map(lambda rows: np.array([(x, y, x + w, y + h) for x, y, w, h in rows], float))


def test_window_shows_the_cluster_of_errors_in_a_large_image():
    errors = np.array([[10, 10, 18, 18], [3000, 900, 3008, 908], [3030, 920, 3040, 930]], float)
    x0, y0, x1, y1 = choose_window((3840, 2160), errors)
    assert x0 < 3000 and y0 < 900 and x1 > 3040 and y1 > 930 and x1 - x0 == 128


def test_window_of_a_large_error_is_the_full_image():
    assert choose_window((200, 100), np.array([[5.0, 5, 190, 90]])).tolist() == [0, 0, 200, 100]


@given(BOXES)
def test_an_error_is_enlarged_and_no_label_covers_a_small_box(boxes):
    image, window = Image.new("RGB", (640, 360), WHITE), choose_window((640, 360), boxes)
    labeled, plain = (
        np.array(draw_window(image, window, [(box, text, RED) for box in boxes]))
        for text in ("person", "")
    )
    assert labeled.shape == (400, 640, 3) and (plain == RED).all(axis=2).any()
    for x0, y0, x1, y1 in (5 * (boxes - np.tile(window[:2], 2))).clip(min=0).astype(int):
        np.testing.assert_array_equal(labeled[y0:y1, x0:x1], plain[y0:y1, x0:x1])
    assert len(boxes) > 1 or (labeled != plain).any()
