"""Memoizing the scans of a dataset for the duration of one operation."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

SCAN_CACHE: ContextVar[dict[Hashable, Any] | None] = ContextVar("scan_cache", default=None)


@contextmanager
def cache_scans() -> Iterator[None]:
    """Within the block, `scan_once` scans each path once, however many splits use it."""
    token = SCAN_CACHE.set({})
    try:
        yield
    finally:
        SCAN_CACHE.reset(token)


def scan_once[Result](scan: Callable[..., Result], *args: Hashable) -> Result:
    """Return `scan(*args)`, memoized inside `cache_scans`."""
    if (cache := SCAN_CACHE.get()) is None:
        return scan(*args)
    if (scan, args) not in cache:
        cache[scan, args] = scan(*args)
    return cache[scan, args]
