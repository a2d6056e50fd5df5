"""Subsampling a sequence."""

from collections.abc import Sequence


def select_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` of `items`, at regular intervals."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
