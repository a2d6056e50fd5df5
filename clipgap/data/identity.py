"""Identifying images by content: a file digest, and a perceptual hash that survives re-encoding."""

import base64
import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from clipgap.data.images import UnreadableImageError, open_image, to_rgb

THUMBNAIL_SIDE, HASH_SIDE = 64, 16
HASH_BYTES = HASH_SIDE**2 // 8
# Model files store this layout. `moments` are the mean R, G and B, and the standard deviation.
# `hash` has one bit for each of the lowest DCT frequencies, in ascending order.
IDENTITY = np.dtype([("digest", "<u8"), ("moments", "u1", 4), ("hash", "u1", HASH_BYTES)])
NO_IMAGES = np.empty(0, IDENTITY)
UNREADABLE = 0  # The digest of an image that cannot be decoded.
# Limits on the Hamming distance between hashes, and on the difference of each moment.
COPY_DISTANCE, COPY_MOMENT_DIFFERENCE = 24, 3
# If more training images than this match an image, the hash cannot tell them apart.
MAX_COPY_COUNT = 3
SEARCH_WINDOW = 4
_FREQUENCY_ORDER = np.argsort(np.hypot(*np.indices((HASH_SIDE, HASH_SIDE))), None, stable=True)


def identify_images(paths: Iterable[Path]) -> np.ndarray:
    """Return the `IDENTITY` [N] of each image."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return np.frombuffer(b"".join(pool.map(_identify_image, paths, buffersize=256)), IDENTITY)


def _identify_image(path: Path) -> bytes:
    try:
        stat = path.stat()
        return _compute_identity(path, stat.st_size, stat.st_mtime_ns)
    except OSError, UnreadableImageError:
        return bytes(IDENTITY.itemsize)


@lru_cache(2**20)
def _compute_identity(path: Path, *_file_stats: int) -> bytes:
    size = THUMBNAIL_SIDE, THUMBNAIL_SIDE
    with open_image(path) as image:
        draft = image.draft(None, size)  # Decodes a JPEG at up to 1/8 of its size.
        pixels = to_rgb(image.resize(size, Image.Resampling.BOX, draft[1]) if draft else image)
    thumbnail = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    gray = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)
    moments = np.rint([*cv2.mean(thumbnail)[:3], float(gray.std())]).astype(np.uint8)
    # The margin keeps the sign of a zero coefficient from depending on rounding.
    bits = cv2.dct(gray)[:HASH_SIDE, :HASH_SIDE].ravel()[_FREQUENCY_ORDER] > 1
    digest = hashlib.sha256(path.read_bytes()).digest()[:8]
    return digest + moments.tobytes() + np.packbits(bits).tobytes()


def encode_identities(identities: np.ndarray) -> str:
    """Return the distinct `identities` as text, in an order that depends only on content."""
    _, indices = np.unique(identities["digest"], return_index=True)
    return base64.b64encode(identities[indices].tobytes()).decode()


def decode_identities(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), IDENTITY)


def compute_distances(hashes: np.ndarray, other_hashes: np.ndarray) -> np.ndarray:
    """Return the Hamming distances [N] between two arrays of hashes [N, bytes]."""
    return np.bitwise_count(hashes ^ other_hashes).sum(axis=1)


def find_similar_pairs(identities: np.ndarray, max_distance: int) -> np.ndarray:
    """Return index pairs [2, P], the lower index first, of images with similar hashes.

    For O(N log N) time, the hashes are sorted once from each byte offset, and only neighbors in
    those orders are compared. In a large cluster, the pairs connect it but are not exhaustive.
    """
    readable = np.flatnonzero(identities["digest"] != UNREADABLE)
    hashes, count = identities["hash"][readable], len(identities)
    pair_codes = np.empty(0, np.int64)
    for offset in range(HASH_BYTES):
        keys = hashes.take(range(offset, offset + 8), axis=1, mode="wrap").view(">u8").ravel()
        order = keys.argsort(stable=True)
        indices, words = readable[order], hashes[order].view(np.uint64)
        for step in range(1, SEARCH_WINDOW + 1):
            matches = np.flatnonzero(compute_distances(words[step:], words[:-step]) <= max_distance)
            first, second = np.sort([indices[matches], indices[matches + step]], axis=0)
            pair_codes = np.r_[pair_codes, first * count + second]
        pair_codes = np.unique(pair_codes)
    return np.stack(np.divmod(pair_codes, max(count, 1)))


def find_copies(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return a mask [Q] of the `queries` that are one of `references`, even if re-encoded.

    `references` must be distinct files. Images from a fixed camera can all have the same hash, so
    a query that resembles many references is a copy only if its digest matches.
    """
    identities = np.concatenate([references, queries])
    first, second = find_similar_pairs(identities, COPY_DISTANCE)
    moments = identities["moments"].astype(int)
    is_match = np.abs(moments[first] - moments[second]).max(axis=1) <= COPY_MOMENT_DIFFERENCE
    is_match &= first < len(references)
    first, second = first[is_match], second[is_match]
    # Counts the similar references of each reference and query.
    counts = np.bincount(np.r_[second, first[second < len(references)]], minlength=len(identities))
    is_distinctive = (counts[first] < MAX_COPY_COUNT) & (counts[second] <= MAX_COPY_COUNT)
    is_similar = np.isin(np.arange(len(references), len(identities)), second[is_distinctive])
    is_same_file = np.isin(queries["digest"], references["digest"])
    return is_similar | (is_same_file & (queries["digest"] != UNREADABLE))
