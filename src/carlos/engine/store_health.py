"""Whether the store is answering, as far as this box has seen."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from math import inf

from carlos.base.clock import Clock
from carlos.base.tasks import Signal
from carlos.model.errors import StoreDown
from carlos.model.records import InstanceRecord

log = logging.getLogger(__name__)

_UPLOADS_AT_ONCE = 4
_TRIED_EVERY = 1  # in an outage


class StoreHealth:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._upload_slots = asyncio.Semaphore(_UPLOADS_AT_ONCE)
        self._failure: StoreDown | None = None
        self._failed_at = -inf
        self.barred: StoreDown | None = None  # permanent: another box has claimed the store

    @property
    def outage(self) -> str | None:
        return str(self._failure) if self._failure else None

    def note(self, failure: StoreDown | None) -> None:
        if failure and not self._failure:
            log.warning("%s; apps keep serving, and uploads will be retried", failure)
        elif self._failure and not failure:
            log.info("the store is back")
        self._failure = failure

    def try_again_now(self) -> None:
        self._failed_at = -inf

    @asynccontextmanager
    async def uploading(self, *, is_urgent: bool) -> AsyncIterator[None]:
        """Run an upload inside this block, and note whether the store answered.

        Just after one upload has failed, others fail without trying. So an outage costs the same
        however many instances wait.
        """
        async with nullcontext() if is_urgent else self._upload_slots:
            is_recent = self._clock.monotonic() - self._failed_at < _TRIED_EVERY
            if known := self.barred or (self._failure if is_recent and not is_urgent else None):
                raise StoreDown(known.message, known.hint)
            try:
                yield
            except StoreDown as error:
                self._failed_at = self._clock.monotonic()
                self.note(error)
                raise
            self.note(None)


class RecordsInStore:
    """Which instances' declarations a single box's catalog in the store lacks.

    A recovery finds only the instances that it names, and runs the releases and variables that it
    names. So writes that follow a declaration count only once it is there too.
    """

    def __init__(self) -> None:
        self.missing: set[str] = set()  # their ids
        self._being_saved: set[str] = set()
        self._saved = Signal()
        self.is_awaited = asyncio.Event()

    def begin_save(self) -> None:
        """Note that a save begins. It may lack what is declared from now on."""
        self._being_saved |= self.missing
        self.missing = set()

    def note_saved(self) -> None:
        self._being_saved = set()
        self.is_awaited.clear()
        self._saved.send()

    async def until_included(self, record: InstanceRecord) -> None:
        while record.id in self.missing or record.id in self._being_saved:
            self.is_awaited.set()
            await self._saved.wait()
