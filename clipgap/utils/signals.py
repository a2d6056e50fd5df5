"""SIGINT and SIGTERM handling that lets a run reach a checkpoint before it exits."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A launcher forwards signals that the process has already received. Ignore such duplicates.
DEBOUNCE_SECONDS = 2


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.exit_status = 128 + signal_number


def raise_interrupt(signal_number: int) -> None:
    raise Interrupted(signal_number)


@contextmanager
def handle_signals(callback: Callable[[int], None]) -> Iterator[None]:
    """Call `callback` with the signal number on SIGINT or SIGTERM. No-op off the main thread."""

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        callback(signal_number)

    signal_numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in signal_numbers
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)


class DeferredSignal:
    """Record the first signal. Another one after DEBOUNCE_SECONDS interrupts immediately."""

    def __init__(self) -> None:
        self.signal_number, self._received_time = 0, 0.0

    def __call__(self, signal_number: int) -> None:
        if not self.signal_number:
            self.signal_number, self._received_time = signal_number, time.monotonic()
        elif time.monotonic() - self._received_time > DEBOUNCE_SECONDS:
            raise_interrupt(signal_number)


@contextmanager
def defer_signals() -> Iterator[DeferredSignal]:
    """Defer signals, and raise `Interrupted` after the block if it left one unhandled."""
    deferred_signal = DeferredSignal()
    with handle_signals(deferred_signal):
        yield deferred_signal
    if deferred_signal.signal_number:
        raise_interrupt(deferred_signal.signal_number)


@contextmanager
def exit_on_interrupt(message: str = "") -> Iterator[None]:
    try:
        with handle_signals(raise_interrupt):
            yield
    except KeyboardInterrupt as interrupt:
        if message:
            print(message, file=sys.stderr)
        sys.exit(getattr(interrupt, "exit_status", 128 + signal.SIGINT))
