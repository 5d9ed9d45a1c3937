"""What the layers above may ask of a process."""

import asyncio
import signal
from typing import Protocol

from carlos.base.process.listeners import Listener
from carlos.base.tasks import finishing
from carlos.model.errors import CarlosError
from carlos.model.times import format_duration


class StartFailed(CarlosError):
    code = "start_failed"


class Process(Protocol):
    @property
    def exited(self) -> asyncio.Future[int]:
        """The first process's exit status, or minus its signal. Wait on it; never cancel it."""

    def ending(self) -> str:
        """How the process exited, in words."""

    def last_output(self) -> str: ...

    async def listeners(self) -> list[Listener]:
        """Where the process and its descendants are listening."""

    async def page_out(self) -> bool:
        """Move its memory to swap, if that can be done and is worth it. Returns whether it was."""

    async def freeze(self) -> None:
        """Stop it and all that it started from running, until `thaw` or `stop`."""

    def thaw(self) -> bool:
        """Let them run again. Returns whether all of them are still there."""

    async def stop(self) -> None:
        """Return once it and all that it started are gone. Safe to repeat and to cancel."""


def exit_in_words(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


async def run_to_success(process: Process, timeout: float) -> str | None:
    """Wait for a process, and stop all that it leaves. Returns how it failed, if it did."""
    try:
        await asyncio.wait([process.exited], timeout=timeout)
        if not process.exited.done():
            return f"did not finish within {format_duration(timeout)}"
    finally:
        await finishing(process.stop())
    return process.ending() if process.exited.result() else None
