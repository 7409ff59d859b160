"""Limit BLAS to one thread during a pass.

BLAS threads would compete with the thread pool, and would make the summation order depend on the thread count.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

lazy from threadpoolctl import ThreadpoolController

_MIN_ROWS_FOR_LIMIT = 256  # for fewer rows, setting the limit costs more than the computation
_NO_LIMIT = nullcontext()


@cache
def _get_controller(is_scipy_loaded: bool) -> Any:
    """A controller detects only libraries that are already loaded, and SciPy loads a second BLAS."""
    return ThreadpoolController().select(user_api="blas")


class _SharedThreadLimit:
    """A reference-counted limit. The last pass to finish restores the original thread count."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._limiter: Any = None

    def acquire(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._limiter = _get_controller("scipy.linalg" in sys.modules).limit(limits=1)
            self._reference_count += 1

    def release(self) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._limiter.restore_original_limits()

    def reset_after_fork(self) -> None:
        if self._reference_count:
            self._limiter.restore_original_limits()
        self._lock = threading.Lock()
        self._reference_count = 0


_limit = _SharedThreadLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limit.reset_after_fork)


def single_threaded_blas(row_count: int | None = None) -> AbstractContextManager[None]:
    """Limit BLAS to one thread in the body, unless `row_count` is too small for BLAS to use threads."""
    return _NO_LIMIT if row_count is not None and row_count < _MIN_ROWS_FOR_LIMIT else _hold_limit()


@contextmanager
def _hold_limit() -> Iterator[None]:
    _limit.acquire()
    try:
        yield
    finally:
        _limit.release()
