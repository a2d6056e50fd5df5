"""Control of the cyclic garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_full_collections() -> Iterator[None]:
    """Collect only the young generations while the block builds many long-lived objects.

    A full collection scans every live object, and runs whenever their number has grown by 25%.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 2**31 - 1)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
