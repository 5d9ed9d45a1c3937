"""What the edge needs from whoever runs the instances."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from carlos.base.http.upstream import Upstream
from carlos.model.records import Release


class OpenRequest(Protocol):
    """One request's time inside one process."""

    on_cut: Callable[[], None] | None
    """Set by the edge. Calling it ends the exchange now, whatever is still unsent."""

    sent: int
    """Set by the edge before it leaves: the bytes of the response."""

    @property
    def mark(self) -> bytes:
        """What the request was to the sleep rule, for the request log."""

    @property
    def upstream(self) -> Upstream: ...

    @property
    def version(self) -> bytes:
        """The release's version. Empty if another box answers, as that adds the header itself."""

    def confirmation(self) -> Awaitable[None] | None:
        """Asked before each piece of the response is passed on. A result is awaited first."""

    def leave(self) -> None:
        """End the request. The edge calls this exactly once, however the exchange ends."""

    async def process_died(self) -> bool:
        """Whether the process has died. If so, the edge retries a harmless request once."""


class Files(Protocol):
    """The static files that a host serves."""

    @property
    def release(self) -> Release: ...

    def blocks(self, target: bytes) -> bool: ...

    async def root(self) -> str:
        """The release's directory, once it is built. Raises Unavailable."""

    def count(self, sent: int) -> None:
        """Note a response of so many bytes."""


class Doors(Protocol):
    """The ways into an instance. They raise NotFound for an unknown host, or else Unavailable."""

    def files(self, host: str) -> Files | None:
        """The host's static files, if this box has any for it. This never raises."""

    def log_request(self, host: str, line: bytes) -> None:
        """Add a line to the host's request log, if this box has its instance."""

    async def visit(
        self, host: str, target: bytes, user_agent: bytes, method: bytes
    ) -> OpenRequest:
        """Open a visitor's request, once the instance is awake.

        This is cancelled if the visitor leaves first, and may raise Answered. It raises NoProcess
        if the host has become a static site.
        """

    def sidecar(self, host: str) -> OpenRequest:
        """Enter without waking the instance or keeping it awake."""
