"""What work on data may use, and one instance's data as that work sees it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from carlos.base import files
from carlos.base.clock import Clock
from carlos.base.jobs import Jobs
from carlos.base.layout import InstancePaths, Layout
from carlos.base.tasks import Tasks, in_thread
from carlos.db.catalog.interface import Catalog
from carlos.db.journal.journal import EventKind, Journal
from carlos.db.meter.meter import Meter
from carlos.model.records import DataStatus, InstanceRecord
from carlos.model.snapshots import Contents, Snapshot
from carlos.storage.local import Label, LocalCopy
from carlos.storage.snapshots.series import Series
from carlos.storage.store import Store


@dataclass(frozen=True)
class Services:
    layout: Layout
    store: Store
    catalog: Catalog
    journal: Journal
    meter: Meter
    jobs: Jobs
    clock: Clock
    tidying: Tasks = field(default_factory=Tasks)

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """An empty directory. Nobody waits for its removal, and a start clears what is left."""
        path = self.layout.incoming / files.new_id()
        path.mkdir(mode=0o700)
        try:
            yield path
        finally:
            self.tidying.spawn(asyncio.to_thread(files.remove_tree, path), "tidying up")


@dataclass(frozen=True)
class Data:
    """One instance's data, with its status at the moment when some work on it began."""

    services: Services
    record: InstanceRecord
    status: DataStatus

    @cached_property
    def paths(self) -> InstancePaths:
        return self.services.layout.instance(self.record.app_id, self.record.id)

    @property
    def local(self) -> LocalCopy:
        return LocalCopy(self.paths)

    @property
    def series(self) -> Series:
        series = Series.of_instance(self.services.store, self.record.id, self.paths.outbox)
        return series.with_status(self.status)

    @property
    def stored(self) -> Snapshot | None:
        return Snapshot.named(self.status.stored)

    @property
    def assumed_label(self) -> Label:
        """The label for a copy that has lost its own."""
        status = self.status
        contents = Contents(tuple(status.databases), status.holds_data)
        return Label(epoch=0 if status.dropped else status.epoch, contents=contents)

    async def label(self) -> Label:
        return await in_thread(self.local.label) or self.assumed_label

    def log(self, message: str, news: str | None = None) -> None:
        self.services.journal.record(self.record, EventKind.DATA, message=message, news=news)
