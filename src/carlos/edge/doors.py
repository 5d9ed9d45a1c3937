"""What the edge needs from whoever runs the instances."""

from collections.abc import Callable
from typing import Protocol

from carlos.base.http.upstream import Upstream


class OpenRequest(Protocol):
    """One request's time inside one process."""

    on_cut: Callable[[], None] | None
    """Set by the edge. Calling it ends the exchange now, whatever is still unsent."""

    sent: int
    """Set by the edge before it leaves: the bytes of the response."""

    @property
    def upstream(self) -> Upstream: ...

    @property
    def version(self) -> bytes:
        """Empty if the response comes from another box, and has its version already."""

    def leave(self) -> None:
        """Called exactly once, however the exchange ends."""

    async def process_died(self) -> bool:
        """Asked if a request can be sent again. If so, the edge tries the door once more."""


class Doors(Protocol):
    """Both doors raise NotFound for an unknown host, and Unavailable when they cannot open."""

    async def visit(
        self, host: str, target: bytes, user_agent: bytes, method: bytes
    ) -> OpenRequest:
        """Wait until it is awake. Cancelled if the visitor leaves first. May raise Answered."""

    def sidecar(self, host: str) -> OpenRequest:
        """Enter without waking the instance or keeping it awake."""
