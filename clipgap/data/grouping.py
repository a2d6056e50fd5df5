"""Grouping the images that an automatic split must keep together."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from clipgap.data.formats.file_index import ImageRecord
from clipgap.data.identity import compute_distances, find_similar_pairs, identify_images
from clipgap.data.paths import get_directory
from clipgap.data.scan_cache import scan_once
from clipgap.utils.strings import normalize_name

# Limits for near-duplicates. Unrelated photos are about 128 bits apart, and rarely under 60.
MAX_HASH_DISTANCE, MAX_MOMENT_DIFFERENCE = 40, 16
# Numbered images are frames of a video if the distance between consecutive ones is at most this
# fraction of that between random ones. Only the coarse structure survives a second of motion.
MAX_FRAME_DISTANCE_RATIO, COARSE_HASH_BYTES = 0.75, 8
MIN_FRAME_COUNT = 3
MAX_NUMBER_COUNT = 6  # The frame number is one of this many last numbers in a name.
_NUMBER = re.compile(r"(\d{1,20})")


def get_original_stem(record: ImageRecord) -> str:
    """Return the stem that Roboflow's augmented copies of an image share."""
    return normalize_name(record.image.stem).partition(".rf.")[0]


def parse_frame_name(record: ImageRecord) -> tuple[str, tuple[int, ...]]:
    """Return the image's path without the numbers in its stem, and those numbers."""
    parts = _NUMBER.split(get_original_stem(record))
    return "/".join([get_directory(record.image), *parts[::2]]), tuple(map(int, parts[1::2]))


def group_related_images(records: Sequence[ImageRecord]) -> np.ndarray:
    """Return a group id [N] that near-duplicates, augmented copies and a video's frames share."""
    return scan_once(_group_images, tuple((r.image, r.category, r.sequence) for r in records))


def _group_images(images: tuple[tuple[Path, str, str], ...]) -> np.ndarray:
    """Group (path, class name, sequence) triples, which unlike records are hashable."""
    records = [
        ImageRecord(path, "", path, category=category, sequence=sequence)
        for path, category, sequence in images
    ]
    identities = identify_images(record.image for record in records)
    pairs = find_similar_pairs(identities, MAX_HASH_DISTANCE)
    first_moments, second_moments = identities["moments"].astype(int)[pairs]
    pairs = pairs[:, np.abs(first_moments - second_moments).max(axis=1) <= MAX_MOMENT_DIFFERENCE]
    chains = [
        *list_indices_by_key((get_directory(r.image), get_original_stem(r)) for r in records),
        *list_indices_by_key(r.sequence or index for index, r in enumerate(records)),
    ]
    # The images of one class resemble each other, so each class has its own distance limit.
    for indices in list_indices_by_key(record.category for record in records):
        hashes = identities["hash"][indices, :COARSE_HASH_BYTES]
        videos = _find_videos([records[index] for index in indices], hashes)
        chains += ([indices[index] for index in video] for video in videos)
    links = np.array([link for chain in chains for link in pairwise(chain)], int).reshape(-1, 2)
    first, second = np.c_[pairs, links.T]
    graph = coo_array((np.ones(len(first), bool), (first, second)), (len(records),) * 2)
    return connected_components(graph, directed=False)[1]


def list_indices_by_key(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return the indices at which each distinct key occurs."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    return list(indices_by_key.values())


def _find_videos(records: Sequence[ImageRecord], hashes: np.ndarray) -> Iterator[list[int]]:
    """Yield the indices of each series of numbered images whose content changes gradually."""
    names = list(map(parse_frame_name, records))
    shuffled_hashes = np.random.default_rng(0).permutation(hashes)
    random_distance = np.median(compute_distances(hashes, shuffled_hashes))
    for indices in list_indices_by_key(pattern for pattern, _ in names):
        if len(indices) < MIN_FRAME_COUNT:
            continue
        numbers = {index: names[index][1] for index in indices}
        # As in `frame12_cam3`, the frame number is not always the last one.
        positions = range(len(numbers[indices[0]]))[::-1][:MAX_NUMBER_COUNT]
        max_distance = MAX_FRAME_DISTANCE_RATIO * random_distance
        candidates = [_find_series(numbers, i, hashes, max_distance) for i in positions]
        yield from max(candidates, key=lambda videos: sum(map(len, videos)), default=[])


def _find_series(
    numbers: dict[int, tuple[int, ...]], position: int, hashes: np.ndarray, max_distance: float
) -> list[list[int]]:
    """Return the videos among the keys of `numbers`, if the frame number is at `position`."""
    frames_by_series: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
    for index, values in numbers.items():
        frames_by_series[values[:position] + values[position + 1 :]][values[position]] = index
    series = [[frames[key] for key in sorted(frames)] for frames in frames_by_series.values()]
    # One distance is too little evidence, so the series of two frames are judged together.
    batches = [[frames] for frames in series if len(frames) >= MIN_FRAME_COUNT]
    batches.append([frames for frames in series if 1 < len(frames) < MIN_FRAME_COUNT])
    videos = []
    for batch in batches:
        links = [link for frames in batch for link in pairwise(frames)]
        if len(links) >= MIN_FRAME_COUNT - 1:
            first, second = hashes[np.transpose(links)]
            if np.median(compute_distances(first, second)) <= max_distance:
                videos += batch
    return videos
