"""A request's way to another box. To the edge it is a stay like any other."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from carlos.fleet.calls import DEATH_SHOWS_WITHIN
from carlos.wire import Upstream


class Way:
    """To one box, until `closed`."""

    def __init__(self, upstream: Upstream, closed: asyncio.Event) -> None:
        self.upstream = upstream
        self.closed = closed
        self.hops: set[Hop] = set()

    def cut(self) -> None:
        self.upstream.close()
        for hop in list(self.hops):
            if hop.on_cut:
                hop.on_cut()


class Hop:
    __slots__ = ("_way", "on_cut", "sent", "upstream")
    version = b""  # the owner has added its own

    def __init__(self, way: Way) -> None:
        self._way = way
        self.upstream = way.upstream
        self.on_cut: Callable[[], None] | None = None
        self.sent = 0
        way.hops.add(self)

    def leave(self) -> None:
        self._way.hops.discard(self)

    async def process_died(self) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._way.closed.wait(), DEATH_SHOWS_WITHIN)
        return self._way.closed.is_set()
