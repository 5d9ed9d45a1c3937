"""Holds some process groups still for a moment, so that their files can be read whole."""

import os
import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def paused(groups: Collection[int]) -> Iterator[None]:
    try:
        _send(signal.SIGSTOP, groups)
        yield
    finally:
        resume(groups)


def resume(groups: Collection[int]) -> None:
    _send(signal.SIGCONT, groups)


def _send(number: int, groups: Collection[int]) -> None:
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
