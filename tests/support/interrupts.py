"""Ctrl-C at a chosen moment."""

import signal

import pytest


def interrupt(seconds, work):
    """Repeat `work` until a `KeyboardInterrupt` ends it."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            # It repeats, because Python drops an interrupt that lands in a finaliser.
            signal.setitimer(signal.ITIMER_REAL, seconds, 2)
            while True:
                work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
