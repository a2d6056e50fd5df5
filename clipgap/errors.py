"""User-facing errors."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

EXIT_STATUS = 2


class UserError(Exception):
    """An error that the user can fix. The message names the file or key, and the fix."""


@contextmanager
def exit_on_user_error(delay: float = 0, prefix: str = "") -> Iterator[None]:
    """On `UserError`, wait `delay` seconds, print the message without a traceback, and exit."""
    try:
        yield
    except UserError as error:
        time.sleep(delay)
        print(f"error: {prefix}{error}", file=sys.stderr)
        sys.exit(EXIT_STATUS)


def format_names(names: list[str], max_count: int = 5) -> str:
    """Join the first `max_count` names for a message, and append the count of the rest."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
