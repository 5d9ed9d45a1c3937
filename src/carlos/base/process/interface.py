"""What the layers above may ask of a process."""

import asyncio
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from carlos.base.http.messages import Reply
from carlos.base.http.upstream import Upstream
from carlos.base.process.listeners import Listener
from carlos.base.tasks import finishing
from carlos.model.errors import CarlosError
from carlos.model.times import format_duration


class StartFailed(CarlosError):
    code = "start_failed"


@dataclass(frozen=True)
class Place:
    """Where a process is told to listen."""

    socket: Path
    port: int | None = None

    @property
    def variables(self) -> dict[str, str]:
        return {"CARLOS_SOCKET": str(self.socket)} | ({"PORT": str(self.port)} if self.port else {})

    def __str__(self) -> str:
        return f"127.0.0.1:$PORT ({self.port}) or $CARLOS_SOCKET" if self.port else "its socket"


class Process(Protocol):
    @property
    def exited(self) -> asyncio.Future[int]:
        """The first process's exit status, or minus its signal. Wait on it; never cancel it."""

    def ending(self) -> str:
        """How the process exited, in words."""

    def last_output(self) -> str: ...

    async def listeners(self) -> list[Listener]:
        """Where the process and its descendants are listening."""

    async def stop(self) -> None:
        """Return once it and all that it started are gone. Safe to repeat and to cancel."""


class Server(Protocol):
    """A process that answers HTTP."""

    @property
    def process(self) -> Process: ...

    @property
    def place(self) -> Place: ...

    @property
    def kind(self) -> str:
        """How it was started: "plain", "warm", or "watched" for its imports."""

    @property
    def upstream(self) -> Upstream:
        """The address on which the server answers. It is settled once a probe has succeeded."""

    @property
    def last_probe(self) -> int | None:
        """The status with which the server answered its last probe."""

    async def probe(self, path: str) -> int:
        """The status of a GET that carries no token. Raises UpstreamError."""

    async def call(self, method: str, path: str, headers: Mapping[str, str]) -> Reply:
        """A request with the instance's admin token. Raises UpstreamError."""

    async def stop(self) -> None: ...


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
