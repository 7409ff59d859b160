"""Handle SIGINT, SIGTERM and SIGHUP."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from steelyard.errors import InterruptExit

# Windows has no SIGHUP.
_EXIT_SIGNALS = [member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def _raise_system_exit(signal_number: int) -> None:
    if signal_number == signal.SIGINT:
        raise InterruptExit(128 + signal_number)
    # A closing terminal sends SIGHUP twice, and the second must not interrupt the cleanup.
    signal.signal(signal_number, signal.SIG_IGN)
    sys.exit(128 + signal_number)


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Raise SystemExit on a signal, so that incomplete output files are removed.

    The exit status is 128 plus the signal number, as in the shell, because status 1 means that there is no answer.
    """
    received: list[int] = []

    def handle_signal(signal_number: int, frame: object) -> None:
        received.append(signal_number)
        _raise_system_exit(signal_number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in _EXIT_SIGNALS:
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                    previous_handler = signal.signal(signal_number, handle_signal)
                    stack.callback(signal.signal, signal_number, previous_handler)
        try:
            yield
        except Exception:
            if received:  # A library that is interrupted while it takes a lock can fail during the cleanup.
                _raise_system_exit(received[0])
            raise
