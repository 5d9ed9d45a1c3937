"""The catalog's latest changes, in memory. Every watch is answered from them."""

from collections import deque
from itertools import takewhile

from carlos.base.tasks import Signal
from carlos.db.catalog.interface import Change, ListAgain


class History:
    def __init__(self, size: int) -> None:
        self._changes: deque[Change] = deque()
        self._size = size
        self._forgotten: int | None = None  # the newest revision that has left the history
        self._changed = Signal()

    def begin_after(self, revision: int) -> None:
        self._changes.clear()
        self._forgotten = revision
        self._changed.send()

    def remember(self, changes: list[Change]) -> None:
        if self._forgotten is None:
            self._forgotten = changes[0].revision - 1
        self._changes.extend(changes)
        while len(self._changes) > self._size:
            self._forgotten = self._changes.popleft().revision
        self._changed.send()

    async def watch(self, prefix: str, after: int) -> list[Change]:
        while True:
            if after < (self._forgotten or 0):
                raise ListAgain
            newer = list(takewhile(lambda c: c.revision > after, reversed(self._changes)))  # noqa: B023
            if changes := [change for change in newer[::-1] if change.key.startswith(prefix)]:
                return changes
            after = newer[0].revision if newer else after
            await self._changed.wait()
