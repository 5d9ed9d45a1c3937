"""Bounds how many instances start at once, with visitors' wakes ahead of the rest."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager


class StartSlots:
    def __init__(self, count: int, lease: float) -> None:
        self._count = count
        self._lease = lease
        self._holders: set[asyncio.Event] = set()
        self._urgent: dict[Hashable, asyncio.Event] = {}
        self._patient: dict[Hashable, asyncio.Event] = {}

    @asynccontextmanager
    async def hold(self, key: Hashable, *, urgent: bool) -> AsyncIterator[None]:
        """A start that outlasts the lease carries on, but no longer keeps others waiting."""
        turn = asyncio.Event()
        (self._urgent if urgent else self._patient)[key] = turn
        self._admit()
        expiry = None
        try:
            await turn.wait()
            expiry = asyncio.get_running_loop().call_later(self._lease, self._release, turn)
            yield
        finally:
            if expiry:
                expiry.cancel()
            self._urgent.pop(key, None)
            self._patient.pop(key, None)
            self._release(turn)

    def hurry(self, key: Hashable) -> None:
        if turn := self._patient.pop(key, None):
            self._urgent[key] = turn

    def _release(self, turn: asyncio.Event) -> None:
        self._holders.discard(turn)
        self._admit()

    def _admit(self) -> None:
        while len(self._holders) < self._count and (queue := self._urgent or self._patient):
            turn = queue.pop(next(iter(queue)))
            self._holders.add(turn)
            turn.set()
