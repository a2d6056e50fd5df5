"""What the pixel values of a dataset's label maps mean.

A value is a class id, the ignore index, a gray level that stands for an id (as in 0/255), or an
artifact of anti-aliasing or compression. Only the dataset as a whole tells them apart.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from clipgap.data.formats.class_tables import VOID_NAMES
from clipgap.data.formats.label_maps import (
    IGNORE_INDEX,
    LABEL_SUFFIXES,
    MAX_LABEL_ID,
    MIN_VISIBLE_LEVEL,
    NEIGHBORHOOD,
    WHITE,
    ColorTable,
    read_ids,
)
from clipgap.data.formats.masks import map_sharded
from clipgap.data.images import UnreadableImageError, open_image
from clipgap.errors import UserError, format_names
from clipgap.utils.strings import normalize_name

THRESHOLD = 128  # Separates black from white in masks with soft edges.
NOISE_AMPLITUDE = 32  # The largest difference in gray level that is attributed to compression.
MIN_LEVEL_STEP = 16  # Between gray levels that stand for consecutive ids.
# The rows of `LabelMapSummary.counts`. A pixel is counted in FLAT if its 3×3 neighborhood is
# constant, in SMOOTH if that is so up to noise, and in SLOPE if it has a lower and a higher value.
TOTAL, FLAT, SMOOTH, SLOPE = range(4)


@dataclass(frozen=True, slots=True)
class LabelMapSummary:
    shape: tuple[int, ...]
    values: np.ndarray  # [V] the distinct pixel values.
    counts: np.ndarray  # [4, V]


@dataclass(frozen=True)
class LabelValues:
    """The pixel values of a dataset."""

    summaries: dict[Path, LabelMapSummary]  # For each readable label map.
    failures: list[UserError | UnreadableImageError]  # For each of the others.
    ids: list[int]  # Sorted. Black and white if `is_thresholded`.
    is_thresholded: bool  # The masks are black and white, with soft edges or compression noise.
    is_one_white: bool = False  # 1-bit files, whose white is 1, are among files of gray levels.

    def get_id(self, value: int) -> int:
        if self.is_thresholded:
            return WHITE * (value >= THRESHOLD)
        return WHITE if self.is_one_white and value == 1 else value

    def expand(self, indices: dict[int, int]) -> dict[int, int]:
        """Convert a mapping from ids to one from pixel values."""
        if not (self.is_thresholded or self.is_one_white):
            return indices
        ids = {value: self.get_id(value) for value in range(WHITE + 1)}
        return {value: indices[i] for value, i in ids.items() if i in indices}

    def get_class_ids(self, ignore_id: int) -> list[int]:
        """Return the ids except `ignore_id`. 255 is a class if it completes a ramp of levels."""
        is_white_a_class = ignore_id == WHITE and is_gray_ramp(self.ids)
        return [i for i in self.ids if i != ignore_id or is_white_a_class]


def scan_label_maps(
    paths: Sequence[Path], colors: ColorTable = (), declared_ids: Collection[int] = ()
) -> LabelValues:
    """Decode all `paths`. Raise `UserError` if their values cannot be mapped to classes."""
    results = map_sharded(lambda path: _summarize(path, colors), paths)
    summaries = {p: x for p, x in zip(paths, results, strict=True) if not isinstance(x, Exception)}
    failures = [result for result in results if isinstance(result, Exception)]
    counts = np.zeros((4, MAX_LABEL_ID + 1), np.int64)
    for summary in summaries.values():
        counts[:, summary.values] += summary.counts
    values = np.flatnonzero(counts[TOTAL])
    levels = sorted({*values.tolist(), WHITE} - {1})
    if not colors and is_gray_ramp(levels) and _is_one_from_bilevel_files(summaries):
        return LabelValues(summaries, failures, levels, is_thresholded=False, is_one_white=True)
    lossy_paths = [path for path in summaries if path.suffix.lower() not in LABEL_SUFFIXES]
    is_declared = bool(colors) or set(values.tolist()) <= {*declared_ids, IGNORE_INDEX}
    counts = counts[:, values]
    is_degraded = _has_soft_edges(values, counts) or _has_rounding_noise(values, counts)
    if not lossy_paths and (is_declared or not is_degraded):
        return LabelValues(summaries, failures, values.tolist(), is_thresholded=False)
    if not colors and _is_black_and_white(values, counts):
        return LabelValues(summaries, failures, [0, WHITE], is_thresholded=True)
    path = max(lossy_paths or summaries, key=lambda path: len(summaries[path].values))
    cause = "is in a lossy format" if lossy_paths else "has anti-aliased or recompressed edges"
    raise UserError(
        f"{path} {cause}, with {len(summaries[path].values)} distinct values. Only black-and-white "
        "masks can be restored from that. Export the masks as PNG, with one exact value per class, "
        "and resize them only with nearest-neighbor sampling. If every value is a class, name "
        "them in a _classes.csv."
    )


def _is_one_from_bilevel_files(summaries: Mapping[Path, LabelMapSummary]) -> bool:
    """Return True if 1 occurs only in 1-bit files, and other files have visible gray levels.

    PNG optimizers convert each file that has only 0 and 255 to 1 bit.
    """

    def is_bilevel(path: Path) -> bool:
        with open_image(path) as image:
            return image.mode == "1"

    paths = [path for path, summary in summaries.items() if 1 in summary.values]
    has_levels = any(summary.values[-1] >= MIN_VISIBLE_LEVEL for summary in summaries.values())
    return bool(paths) and has_levels and all(map(is_bilevel, paths))


def _summarize(
    path: Path, colors: ColorTable
) -> LabelMapSummary | UserError | UnreadableImageError:
    try:
        ids = read_ids(path, colors)
    except (UserError, UnreadableImageError) as error:
        return type(error)(str(error))  # Without the traceback, which refers to the pixels.
    low, high = cv2.erode(ids, NEIGHBORHOOD), cv2.dilate(ids, NEIGHBORHOOD)
    edge_indices = np.flatnonzero(low != high)
    edge_ids, low, high = (np.asarray(x, ids.dtype).take(edge_indices) for x in (ids, low, high))
    # Pillow counts 8-bit values without converting them to int64.
    total = np.bincount(ids.ravel()) if ids.itemsize > 1 else Image.fromarray(ids).histogram()
    edge, sharp, slope = (
        np.bincount(selection, minlength=len(total))
        for selection in (
            edge_ids,
            edge_ids[high - low > NOISE_AMPLITUDE],
            edge_ids[(low < edge_ids) & (edge_ids < high)],
        )
    )
    values = np.flatnonzero(total)
    counts = np.stack([total, total - edge, total - sharp, slope])[:, values]
    return LabelMapSummary(ids.shape, values, counts)


def _fills_regions(counts: np.ndarray) -> np.ndarray:
    """Return for each value of `counts` [4, V] whether it covers areas, and not only outlines."""
    return counts[FLAT] >= counts[TOTAL] / 4


def _has_soft_edges(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return True if most `values` [V] occur only in the transitions between other values.

    A thin class, such as a lane marking, is a local extremum instead, and ids are small numbers.
    """
    is_outline = ~_fills_regions(counts)
    outline_values, outline_counts = values[is_outline], counts[:, is_outline].sum(axis=1)
    return bool(
        len(outline_values) >= max(3, len(values) / 3)
        and outline_values[-1] >= max(MIN_VISIBLE_LEVEL, values[-1] / 2)
        and outline_counts[SLOPE] >= outline_counts[TOTAL] / 10
        and counts[SMOOTH].sum() >= counts[TOTAL].sum() / 4
    )


def _has_rounding_noise(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return True if an isolated gray level has stray neighbors, as 254 next to 255 after JPEG."""
    is_level = _fills_regions(counts)
    levels, outliers = values[is_level], values[~is_level]
    gaps = np.diff(levels, prepend=-MIN_LEVEL_STEP, append=2 * MAX_LABEL_ID)
    is_isolated = (np.minimum(gaps[:-1], gaps[1:]) >= MIN_LEVEL_STEP) & (
        levels >= MIN_VISIBLE_LEVEL
    )
    return bool(np.isin(levels[is_isolated] - 1, outliers).any())


def _is_black_and_white(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return True if the regions have one dark and one light level, and gray is only at edges."""
    is_dark, is_light = values < MIN_VISIBLE_LEVEL, values > WHITE - MIN_VISIBLE_LEVEL
    is_gray, is_level = ~(is_dark | is_light), _fills_regions(counts)
    return bool(
        is_dark[0]
        and is_light[-1]
        and values[-1] <= WHITE
        and is_level[is_dark].sum() <= 1
        and is_level[is_light].sum() <= 1
        and not is_level[is_gray].any()
        and counts[SMOOTH, is_gray].sum() <= counts[TOTAL, is_gray].sum() / 10
    )


def is_gray_ramp(ids: Sequence[int]) -> bool:
    """Return True if sorted `ids` are evenly spaced gray levels from 0, such as 0, 128 and 255."""
    if len(ids) < 2 or ids[0]:
        return False
    steps = np.diff(ids)  # The last one absorbs the rounding errors, as in 0, 63, 126, 189, 255.
    return bool(steps.min() >= MIN_LEVEL_STEP and np.ptp(steps) <= len(ids))


def is_white_ambiguous(ids: Sequence[int]) -> bool:
    """Return True if 255 is among uneven gray levels, where it can be a class or be ignored."""
    others = [i for i in ids if i != WHITE]
    if len(others) == len(ids) or is_gray_ramp(ids) or max(others, default=0) < MIN_VISIBLE_LEVEL:
        return False
    return bool(np.diff(others).min(initial=WHITE) >= MIN_LEVEL_STEP)


def match_names(
    values: LabelValues, names: Mapping[int, str], ignore_id: int, source: Path
) -> dict[int, str]:
    """Return `names`, keyed by the ids that the dataset at `source` uses for them.

    A ramp of gray levels and consecutive ids from 0 are interchangeable if their lengths are
    equal. Raise `UserError` if white is probably a class, but no name can be assigned to it.
    """
    named_ids = sorted(names)
    class_ids = values.get_class_ids(IGNORE_INDEX if ignore_id in names else ignore_id)
    is_comparable = all(
        is_gray_ramp(ids) or ids == list(range(len(ids))) for ids in (class_ids, named_ids)
    )
    is_white_unnamed = is_gray_ramp(class_ids) and class_ids[-1] == WHITE and WHITE not in names
    if is_comparable and len(class_ids) == len(named_ids):
        names = dict(zip(class_ids, map(names.__getitem__, named_ids), strict=True))
    elif is_white_unnamed and (len(class_ids) == 2 or not set(class_ids[:-1]) <= names.keys()):
        raise UserError(
            f"The label maps of {source} have the gray levels {format_ids(class_ids)}, but the "
            f"classes are {format_names([f'{i} ({name})' for i, name in names.items()], 30)}. "
            "Add a _classes.csv there with a row `VALUE,NAME` for each level. The row `255,void` "
            "ignores 255."
        )
    is_void = normalize_name(names.get(WHITE, "")) in (*VOID_NAMES, "unlabeled", "unlabelled")
    return {i: name for i, name in names.items() if not (i == WHITE and is_void)}


def format_ids(ids: Sequence[int]) -> str:
    return format_names(list(map(str, ids)), 30)
