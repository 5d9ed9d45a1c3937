"""What the layers above may ask of a process."""

import asyncio
import signal
from collections.abc import Mapping
from typing import Protocol

from carlos.core.errors import CarlosError
from carlos.wire import Reply, Upstream


class StartFailed(CarlosError):
    code = "start_failed"


class Process(Protocol):
    @property
    def exited(self) -> asyncio.Future[int]:
        """The first process's exit status, or minus its signal. Wait on it; never cancel it."""

    def last_output(self) -> str: ...

    async def stop(self) -> None:
        """Return once it and all that it started are gone. Safe to repeat and to cancel."""


class Server(Protocol):
    """A process that answers HTTP."""

    @property
    def process(self) -> Process: ...

    @property
    def upstream(self) -> Upstream: ...

    async def probe(self, path: str) -> int:
        """The status of a GET that carries no token. Raises UpstreamError."""

    async def call(self, method: str, path: str, headers: Mapping[str, str]) -> Reply:
        """A request with the instance's admin token. Raises UpstreamError."""

    async def stop(self) -> None: ...


def exit_in_words(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
