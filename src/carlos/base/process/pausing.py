"""Holds some process groups still for a moment, so that their files can be read whole."""

import os
import signal
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def paused(
    groups: Collection[int], to_resume: Callable[[], Collection[int]] | None = None
) -> Iterator[None]:
    """`to_resume` is asked at the end, so that it can leave out those frozen meanwhile."""
    try:
        pause(groups)
        yield
    finally:
        resume(to_resume() if groups and to_resume else groups)


def pause(groups: Collection[int]) -> None:
    _send(signal.SIGSTOP, groups)


def resume(groups: Collection[int]) -> None:
    _send(signal.SIGCONT, groups)


def _send(number: int, groups: Collection[int]) -> None:
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
