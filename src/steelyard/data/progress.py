"""A terminal progress bar that appears only when work takes long."""

import sys
import threading
import time
from collections.abc import Generator, Iterable
from contextlib import ExitStack

lazy from rich import progress
lazy from rich.console import Console

from steelyard.i18n import translate

_DISPLAY_DELAY_SECONDS = 0.5  # of continuous activity, before any bar appears
_MIN_TASK_SECONDS = 0.05  # a shorter iteration never gets its own bar
_IDLE_TIMEOUT_SECONDS = 1.0  # a longer pause ends a period of activity


class _ActivityTimer:
    """Measures continuous activity across iterations, such as the many short passes of one fit."""

    def __init__(self) -> None:
        self.start_time = self.last_step_time = float("-inf")

    def restart_if_idle(self) -> None:
        if time.monotonic() - self.last_step_time > _IDLE_TIMEOUT_SECONDS:
            self.start_time = time.monotonic()

    def is_bar_due(self, task_start_time: float) -> bool:
        return (
            self.last_step_time - self.start_time >= _DISPLAY_DELAY_SECONDS
            and self.last_step_time - task_start_time >= _MIN_TASK_SECONDS
        )


_activity = _ActivityTimer()


def track_progress[Item](items: Iterable[Item], total: int | None, description: str) -> Generator[Item]:
    """Yield `items`, showing a transient progress bar on standard error if that is a terminal."""
    if sys.stderr is None or not sys.stderr.isatty() or threading.current_thread() is not threading.main_thread():
        yield from items
        return
    _activity.restart_if_idle()
    start_time = time.monotonic()
    bar = None
    with ExitStack() as stack:
        if isinstance(items, Generator):
            stack.callback(items.close)
        for completed, item in enumerate(items, 1):
            _activity.last_step_time = time.monotonic()
            if bar is None and completed != total and _activity.is_bar_due(start_time):
                bar = _create_bar()
                label = translate(description) if description.isprintable() else ascii(description)
                bar.add_task(label, total=total, completed=completed)
                stack.callback(bar.stop)
                bar.start()
            if bar is not None:
                bar.update(bar.task_ids[0], completed=completed)
            yield item


def _create_bar() -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
