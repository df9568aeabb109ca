# SPDX-License-Identifier: GPL-2.0
"""Turns signals into an exception, at moments that leave nothing half done."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(BaseException):
    """Raised once, so that a second Ctrl-C does not cut the clean-up short."""


class Signals:
    holds = 0
    caught = False
    raised = False


def deliver() -> None:
    if Signals.caught and not Signals.holds and not Signals.raised:
        Signals.raised = True
        raise Interrupted


def catch_signals() -> None:
    def note(*_: object) -> None:
        Signals.caught = True
        deliver()

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGQUIT:
        signal.signal(number, note)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, note)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)


@contextmanager
def uninterrupted() -> Iterator[None]:
    Signals.holds += 1
    try:
        yield
    finally:
        Signals.holds -= 1
    deliver()
