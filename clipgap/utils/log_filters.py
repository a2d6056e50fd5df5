"""Filters that keep warnings from being repeated."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_shown_warnings: ContextVar[set[str] | None] = ContextVar("shown_warnings", default=None)


@contextmanager
def deduplicate_warnings() -> Iterator[None]:
    """Within the block, `filter_repeated_warning` passes each distinct warning once."""
    with _shown_warnings.set(set()):
        yield


def filter_repeated_warning(record: logging.LogRecord) -> bool:
    """Return False for a warning that was already shown. For `logging.Handler.addFilter`."""
    shown, message = _shown_warnings.get(), record.getMessage()
    if shown is None or record.levelno != logging.WARNING:
        return True
    is_new = message not in shown
    shown.add(message)
    return is_new


@contextmanager
def suppress_logs(level: int = logging.WARNING) -> Iterator[None]:
    """Within the block, log only above `level`. For a read of data that is later read in full."""
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, level))
    try:
        yield
    finally:
        logging.disable(previous_level)
