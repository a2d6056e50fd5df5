"""Iterators that run ahead in worker threads, with bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import repeat
from threading import Condition, Event


def map_in_background[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], lookahead: int, worker_count: int = 1
) -> Generator[Result]:
    """Run `map` in worker threads, up to `lookahead` items ahead. Results keep their order."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(worker_count) as executor:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > lookahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def iterate_in_background[Item](items: Iterable[Item], lookahead: int) -> Generator[Item]:
    """Advance `items` in a worker thread, up to `lookahead` items ahead. No item may be None."""
    results = map_in_background(lambda source: next(source, None), repeat(iter(items)), lookahead)
    with closing(results):
        while (item := next(results)) is not None:
            yield item


def iterate_latest[Item](items: Generator[Item]) -> Generator[Item]:
    """Consume `items` in a worker thread as they arrive, and yield the newest on each request."""
    latest: deque[Item] = deque(maxlen=1)
    condition, should_stop = Condition(), Event()

    def notify(_: object = None) -> None:
        with condition:
            condition.notify()

    def consume_items() -> None:
        with closing(items):
            for item in items:
                latest.append(item)
                notify()
                if should_stop.is_set():
                    return

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(consume_items)
        future.add_done_callback(notify)
        try:
            while True:
                with condition:
                    condition.wait_for(lambda: latest or future.done())
                if not latest:
                    return future.result()
                yield latest.pop()
        finally:
            should_stop.set()
