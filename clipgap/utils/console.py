"""Logging, progress and tables. Results go to stdout, and everything else to stderr."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Self

from rich import box, progress
from rich.console import Console
from rich.table import Table

from clipgap.errors import UserError
from clipgap.utils.log_filters import filter_repeated_warning
from clipgap.utils.output_directory import check_outputs
from clipgap.utils.rank import is_main_process
from clipgap.utils.signatures import SIGNATURE

logger = logging.getLogger(__name__)
# Markup is disabled because class names and paths can contain brackets.
_stderr = Console(stderr=True, markup=False, emoji=False, highlight=False)
LOG_INTERVAL_SECONDS, ESTIMATE_AFTER_SECONDS = 30, 4


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            _stderr.print(f"warning: {record.getMessage()}", style="yellow", soft_wrap=True)
        else:
            _stderr.print(record.getMessage(), soft_wrap=True)


class _LogFileHandler(logging.FileHandler):
    """Ignore `OSError`, so that a full disk is reported by the failing write of an output file."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def log_to_directory(directory: Path | None) -> Iterator[None]:
    """Log to the console and, if `directory` is given, to its log.txt with detectron2's logs."""
    file_handler: logging.Handler = logging.NullHandler()
    console_handler: logging.Handler = logging.NullHandler()
    if is_main_process() and directory is not None:
        log_path = directory / "log.txt"
        check_outputs([log_path])
        try:
            if not log_path.exists() or (log_path.is_file() and not log_path.stat().st_size):
                directory.mkdir(parents=True, exist_ok=True)
                log_path.write_text(f"# {SIGNATURE}\n")
            file_handler = _LogFileHandler(log_path, "a", "utf-8", errors="backslashreplace")
        except OSError as error:
            raise UserError(f"Cannot write to the output directory {directory}: {error}") from error
        file_handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    # Under torchrun, the process group may not be initialized yet, so check RANK too.
    if is_main_process() and os.environ.get("RANK", "0") == "0":
        console_handler = _ConsoleHandler(logging.INFO)
        console_handler.addFilter(filter_repeated_warning)
    clipgap_logger = logging.getLogger("clipgap")
    detectron2_logger = logging.getLogger("detectron2")
    clipgap_logger.setLevel(logging.DEBUG)
    # Some libraries add a handler to the root logger, which would print every message twice.
    clipgap_logger.propagate = detectron2_logger.propagate = False
    logger_handlers = [
        (clipgap_logger, console_handler),
        (clipgap_logger, file_handler),
        (detectron2_logger, file_handler),
    ]
    for source_logger, handler in logger_handlers:
        source_logger.addHandler(handler)
    try:
        yield
    finally:
        for source_logger, handler in logger_handlers:
            source_logger.removeHandler(handler)
        clipgap_logger.propagate = detectron2_logger.propagate = True
        file_handler.close()


def log_warnings(messages: list[str], max_shown: int = 10) -> None:
    """Log the first `max_shown` messages as warnings, and the rest only to the log file."""
    for index, message in enumerate(messages):
        logger.log(logging.WARNING if index < max_shown else logging.DEBUG, message)
    if len(messages) > max_shown:
        logger.warning(
            f"{len(messages) - max_shown} similar warnings omitted. "
            "See log.txt or the output of check-data."
        )


class Progress:
    """Progress with an ETA: a bar in a terminal, and periodic log lines otherwise."""

    def __init__(
        self, title: str, total: int, done: int = 0, remaining_steps: float | None = None
    ) -> None:
        """If `remaining_steps` is given, log an early estimate of the total duration.

        The estimate includes that many additional steps, for the subsequent stages.
        """
        self._remaining_steps = remaining_steps
        self._first_step_time = 0.0
        self.title, self.total = title, total
        self.completed = self._done_at_start = done
        self.status_text = ""
        self._start_time = self._last_log_time = time.monotonic()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[status]}", markup=False),
            console=_stderr,
            transient=True,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(title, total=total, completed=done, status="")
        self._is_interactive = _stderr.is_terminal and is_main_process()

    def __enter__(self) -> Self:
        if self._is_interactive:
            self._bar.start()
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._is_interactive:
            self._bar.stop()
        if error is None:
            elapsed = _format_duration(time.monotonic() - self._start_time)
            summary = f"{self.completed}/{self.total} in {elapsed}  {self.status_text}"
            logger.info(f"{self.title}: {summary}".rstrip())

    def advance(self, count: int = 1) -> None:
        self.completed += count
        self.total = max(self.total, self.completed)  # A video's frame count is only an estimate.
        now = time.monotonic()
        seconds_per_step = (now - self._start_time) / (self.completed - self._done_at_start)
        if self._remaining_steps is not None:
            self._log_estimate(now, self._remaining_steps)
        eta = _format_duration(seconds_per_step * (self.total - self.completed))
        status = f"{self.completed}/{self.total}, {eta} left  {self.status_text}".rstrip()
        self._bar.update(self._task, completed=self.completed, status=status)
        if now - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            logger.log(
                logging.DEBUG if self._is_interactive else logging.INFO, f"{self.title}: {status}"
            )

    def _log_estimate(self, now: float, remaining_steps: float) -> None:
        # The first step is warmup, so timing starts when it ends.
        self._first_step_time = self._first_step_time or now
        timed_steps, seconds = self.completed - self._done_at_start - 1, now - self._first_step_time
        if timed_steps and (
            seconds > ESTIMATE_AFTER_SECONDS or 10 * timed_steps >= self.total - self._done_at_start
        ):
            remaining_seconds = (
                seconds / timed_steps * (self.total - self.completed + remaining_steps)
            )
            qualifier = ", including subsequent stages," if remaining_steps else ""
            duration = _format_approximate_duration(remaining_seconds)
            logger.info(f"{self.title}{qualifier} is expected to take about {duration}.")
            self._remaining_steps = None


def _format_approximate_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(2, round(seconds))} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def create_table(name_header: str, *value_headers: str) -> Table:
    """Create a table with one name column, followed by right-aligned value columns."""
    table = Table(name_header, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in value_headers:
        table.add_column(header, justify="right")
    return table


def print_table(table: Table, caption: str) -> None:
    # Wider than any table: rich would truncate values to fit a narrow terminal.
    stdout = Console(width=10_000, markup=False, emoji=False, highlight=False)
    stdout.print(table)
    stdout.print(caption, soft_wrap=True)
