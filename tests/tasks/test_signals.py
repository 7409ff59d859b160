"""The exit status after a signal."""

import signal

import pytest

from steelyard.cli.signals import exit_on_signals


def fail_during_cleanup(signal_number):
    with exit_on_signals():
        try:
            if signal_number is not None:
                signal.raise_signal(signal_number)
        finally:
            raise RuntimeError("release unlocked lock")


def test_error_during_cleanup_keeps_the_status_of_the_signal():
    with pytest.raises(SystemExit) as exit_info:
        fail_during_cleanup(signal.SIGTERM)
    assert exit_info.value.code == 128 + signal.SIGTERM


def test_error_without_a_signal_propagates():
    with pytest.raises(RuntimeError):
        fail_during_cleanup(None)
