"""Avoid deadlocks in a forked process, which inherits its parent's locks and thread pools but not their threads."""

import os
import sys
from contextlib import suppress
from functools import cache
lazy import io
lazy import multiprocessing
lazy import threading
lazy from concurrent.futures import Future

lazy import polars as pl

lazy from steelyard.errors import InputError
lazy from steelyard.i18n import _

_PROBE_TIMEOUT_SECONDS = 3
_has_inherited_polars = False


def hold_during_fork(lock: threading.Lock | threading.RLock) -> None:
    """Make every fork wait for `lock`, so that the child inherits it unlocked and the state it guards consistent."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def check_polars_threads() -> None:
    """Raise InputError if this process was forked after Polars started its thread pools, on which it would deadlock.

    Polars does not expose that state, so a forked process runs a trivial query. Only the first call waits for it.
    """
    if _has_inherited_polars and not _probe_polars(os.getpid()).done():
        raise InputError(
            _(
                "This process was forked after Polars started its threads, so this operation would deadlock. Start "
                'processes with the spawn method, as in multiprocessing.get_context("spawn").'
            )
        )


@cache
def _probe_polars(process_id: int) -> Future[None]:
    future: Future[None] = Future()

    def run_query() -> None:
        try:
            pl.concat([pl.read_csv(b"x\n1\n")] * 2).sort("x").write_csv(io.BytesIO())
        finally:
            future.set_result(None)

    threading.Thread(target=run_query, daemon=True).start()
    with suppress(TimeoutError):
        future.result(_PROBE_TIMEOUT_SECONDS)
    return future


def _record_fork() -> None:
    global _has_inherited_polars
    _has_inherited_polars = "polars" in sys.modules


def watch_forks() -> None:
    """Record later forks, and an earlier one by `multiprocessing` if the package is first imported in its worker."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_record_fork)
    is_worker = "multiprocessing" in sys.modules and multiprocessing.parent_process() is not None
    if is_worker and multiprocessing.get_start_method(allow_none=True) != "spawn":
        _record_fork()
