"""The process-wide thread pool, with ordered results and cooperative cancellation."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import cached_property, partial
lazy from concurrent.futures import CancelledError, Future, ThreadPoolExecutor


def get_cpu_count() -> int:
    return os.process_cpu_count() or 1


class _ThreadPool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        vars(self).pop("executor", None)
        self.thread_state = threading.local()  # has a `cancelled` event on the pool's own threads only

    @cached_property
    def executor(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(get_cpu_count(), "steelyard")


_pool = _ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)


def map_on_threads[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], max_pending: int = 0
) -> Generator[Output]:
    """Map `function` over `items` on the pool, in order. A nested call runs inline, to avoid deadlock."""
    if hasattr(_pool.thread_state, "cancelled"):
        yield from map(function, items)
        return
    cancelled = threading.Event()

    def run_item(item: Item) -> Output:
        _pool.thread_state.cancelled = cancelled
        return function(item)

    try:
        yield from map_in_order(
            lambda item: _pool.executor.submit(run_item, item), items, max_pending or 4 * get_cpu_count()
        )
    finally:
        cancelled.set()


def map_on_threads_if_many[Item, Output](function: Callable[[Item], Output], items: Sequence[Item]) -> Iterator[Output]:
    """As `map_on_threads`, but the first of one or two items runs on the calling thread, which need not then wake."""
    if len(items) == 2:
        wait_for_second = start_on_thread(partial(function, items[1]))
        return iter([function(items[0]), wait_for_second()])
    return map(function, items) if len(items) < 2 else map_on_threads(function, items)


def start_on_thread[Output](function: Callable[[], Output]) -> Callable[[], Output]:
    """Start `function` on the pool, and return a function that waits for its result. A nested call runs only then."""
    if hasattr(_pool.thread_state, "cancelled"):
        return function

    def run_function() -> Output:
        _pool.thread_state.cancelled = threading.Event()
        return function()

    return _pool.executor.submit(run_function).result


def raise_if_cancelled() -> None:
    """Long tasks call this between steps, so that Ctrl-C or an error in another task does not wait for them."""
    cancelled = getattr(_pool.thread_state, "cancelled", None)
    if cancelled is not None and cancelled.is_set():
        raise CancelledError


def map_in_order[Item, Output](
    submit: Callable[[Item], Future[Output]], items: Iterable[Item], max_pending: int
) -> Generator[Output]:
    """Yield the result for each item, with at most `max_pending` later items submitted. Cancel the rest on exit."""
    pending: deque[Future[Output]] = deque()
    try:
        for item in items:
            pending.append(submit(item))
            if len(pending) > max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def run_interruptibly[Output](function: Callable[[], Output]) -> Output:
    """Run a long native call on a daemon thread, so that the calling thread can handle Ctrl-C."""
    return run_in_background(function).result()


def run_in_background[Output](function: Callable[[], Output]) -> Future[Output]:
    """Start `function` on a daemon thread, which does not delay the exit of the process."""
    future: Future[Output] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future
