"""Notices that a running app has changed its files, so that they can be saved promptly."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from carlos.storage.services import Data
from carlos.storage.snapshots.tree import survey

_LOOK_EVERY = 0.25
_SHARE_OF_TIME = 0.1  # that looking may take, where an app has very many files


class WriteWatcher:
    def __init__(self, data: Data, fingerprint: str | None, on_write: Callable[[], None]) -> None:
        self._root = data.paths.data
        self._fingerprint = fingerprint
        self._on_write = on_write
        self._task = asyncio.create_task(self._keep_looking())

    async def look(self) -> None:
        with suppress(OSError):  # the next snapshot says what is wrong
            found = (await asyncio.to_thread(survey, self._root)).fingerprint
            if found != self._fingerprint:
                self._fingerprint = found
                self._on_write()

    def stop(self) -> None:
        self._task.cancel()

    async def _keep_looking(self) -> None:
        loop, took = asyncio.get_running_loop(), 0.0
        while True:
            await asyncio.sleep(max(_LOOK_EVERY, took / _SHARE_OF_TIME))
            began = loop.time()
            await self.look()
            took = loop.time() - began
