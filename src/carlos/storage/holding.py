"""One instance's data as the box holds it in memory, and what work on it may use."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from carlos.blobs import Store
from carlos.catalog import Catalog, keys
from carlos.core.errors import NotFound
from carlos.core.records import DataStatus, InstanceRecord, Notice
from carlos.core.snapshots import Snapshot
from carlos.journal import EventKind, Journal
from carlos.meter import Meter
from carlos.process import Launcher
from carlos.snapshots import Contents, Litestream, Series, erase_replicas
from carlos.storage.local import Label, LocalCopy
from carlos.system import files
from carlos.system.clock import Clock
from carlos.system.helpers import Helpers, Lane
from carlos.system.layout import Layout
from carlos.system.tasks import Tasks, cancel, in_thread

T = TypeVar("T")


class Shipment(Protocol):
    """The shipping of an awake instance's database."""

    name: str | None
    problem: str | None

    @property
    def behind_since(self) -> float | None: ...

    async def catch_up(self) -> bool: ...

    async def overtake(self, number: int) -> None: ...

    async def stop(self) -> None: ...


@dataclass(frozen=True)
class Shipping:
    litestream: Litestream
    launcher: Launcher
    sockets: Path


@dataclass(frozen=True)
class Services:
    layout: Layout
    store: Store
    catalog: Catalog
    journal: Journal
    meter: Meter
    helpers: Helpers
    clock: Clock
    shipping: Shipping | None = None
    tasks: Tasks = field(default_factory=Tasks)  # parks, and tidying up

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """An empty directory. Nobody waits for its removal, and a start clears what is left."""
        path = self.layout.incoming / files.new_id()
        path.mkdir(mode=0o700)
        try:
            yield path
        finally:
            self.tasks.spawn(asyncio.to_thread(files.remove_tree, path), "tidying up")


class Holding:
    """Take the locks in the order in which they are listed."""

    def __init__(self, services: Services, record: InstanceRecord, status: DataStatus) -> None:
        self._services = services
        self.record = record
        self.status = status

        self.gate = asyncio.Lock()  # while it is held, no process of the app can start
        self.capturing = asyncio.Lock()
        self.transferring = asyncio.Lock()
        self._chores: set[asyncio.Task[Any]] = set()
        self.reminder: asyncio.Task[None] | None = None
        self.changes = 0  # a park settles only those that came before it began

        self.running = False
        self.migrating = False
        self.migrated: list[str] = []  # as of the last wake
        self.purged = False  # or handed to another box
        self.in_doubt = False  # its copy has yet to be compared with what the store has
        self.shipment: Shipment | None = None
        self.is_shipped = False  # a sleeper's database is all in the store, though not parked
        self.left_unshipped: float | None = None  # when it fell behind, until the park
        self.version: str | None = None  # of the release that last had the data
        self.sealed: str | None = None  # the fingerprint after a clean stop or a passed check
        self.size = 0
        self.being_taken = 0  # the number of the snapshot, during a capture
        self.thinned_at = status.number
        self.lagging_since: float | None = None  # the oldest save that has not reached the store
        self.problem: str | None = None  # what keeps the data from being saved

    @property
    def local(self) -> LocalCopy:
        return LocalCopy(self._services.layout.instance(self.record.app_id, self.record.id))

    @property
    def series(self) -> Series:
        series = Series.of_instance(self._services.store, self.record.id, self.local.paths.outbox)
        return replace(series, cutoffs=self.status.cutoffs)

    @property
    def assumed_label(self) -> Label:
        """For a copy that has lost its own."""
        status = self.status
        contents = Contents(tuple(status.databases), status.holds_data)
        return Label(epoch=0 if status.dropped else status.epoch, contents=contents)

    @property
    def stored(self) -> Snapshot | None:
        return Snapshot.named(self.status.stored)

    @property
    def behind_since(self) -> float | None:
        """The oldest snapshot or write that the store is not known to have."""
        unshipped = self.shipment.behind_since if self.shipment else self.left_unshipped
        return min(filter(None, [self.lagging_since, unshipped]), default=None)

    def may_be_unsaved(self) -> bool:
        if self.running or self.reminder or self.in_doubt or self.lagging_since:
            return True
        try:
            return bool(self.series.waiting())
        except OSError:
            return True

    async def last_number(self) -> int:
        # In this order: an upload raises the status's number before it leaves the outbox.
        waiting = await in_thread(self.series.waiting)
        # A replica may count a capture that came to nothing, and the next must be newer than it.
        replica = self.status.replica
        numbers = (snapshot.number for snapshot in waiting)
        return max(self.status.number, replica.after if replica else 0, *numbers)

    def new_replica_name(self) -> str:
        return f"{self.status.epoch:06}_{int(self._services.clock.utc() * 1000):015}"

    async def erase_unused_replicas(self) -> None:
        keep = [each.name for each in (self.status.replica, self.shipment) if each and each.name]
        run, before = self._services.helpers.run, self.new_replica_name()
        await run(Lane.TRANSFER, erase_replicas, self.series, before, keep + self.status.spared)

    async def read_label(self) -> Label:
        return await in_thread(self.local.label) or self.assumed_label

    async def unless_woken(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T | None:
        """A chore on a sleeper's copy. None if the app is running, or a wake cancels it."""

        async def at_the_gate() -> T | None:
            async with self.gate:
                self._refuse_if_purged()
                return None if self.running else await work()

        task = asyncio.create_task(at_the_gate())
        self._chores.add(task)
        try:
            await asyncio.wait([task])
        finally:
            self._chores.discard(task)
            await cancel(task)
        return None if task.cancelled() else task.result()

    def cancel_chores(self) -> None:
        for task in self._chores:
            task.cancel()

    @asynccontextmanager
    async def ahead_of_chores(self) -> AsyncIterator[None]:
        self.cancel_chores()
        async with self.gate:
            self._refuse_if_purged()
            yield

    async def update(self, **changes: Any) -> None:
        before, self.status = self.status, self.status.but(**changes)
        if self.status != before and not self.purged:
            try:
                await self._services.catalog.commit(puts={keys.data(self.record.id): self.status})
            except Exception:
                self.status = self.status.but(**{name: getattr(before, name) for name in changes})
                raise
            if self.status.stored != before.stored:
                self.report_size()

    def report_size(self) -> None:
        if stored := self.stored:
            self._services.meter.note_size(self.record, stored.size)

    async def note_contents(self, contents: Contents, **changes: Any) -> None:
        databases = list(contents.databases)
        await self.update(holds_data=contents.has_files, databases=databases, **changes)

    async def notify(self, text: str, at: float, news: str | None = None) -> None:
        """A line in the log, and a notice that stays until a member dismisses it."""
        if (notice := Notice(at=at, text=text)) not in self.status.notices:
            await self.update(notices=self.status.with_notice(notice).notices)
            self._services.journal.record(self.record, EventKind.TROUBLE, message=text, news=news)

    def complain(self, problem: str) -> None:
        if problem != self.problem:
            self.tell(problem)
        self.problem = problem

    def tell(self, trouble: str) -> None:
        self._services.journal.record(self.record, EventKind.TROUBLE, message=trouble)

    def _refuse_if_purged(self) -> None:
        if self.purged:
            raise NotFound(
                f"{self.record.host} has been deleted with its data, or has left this box"
            )
