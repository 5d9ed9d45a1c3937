"""Watches one awake instance's files, and appends their changes to its log in the store."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TypeVar

from carlos.base import file_events as events
from carlos.base.disk import require_room
from carlos.base.file_events import FileEvents
from carlos.base.process.pausing import paused
from carlos.base.tasks import in_thread
from carlos.model.errors import CarlosError, Damaged
from carlos.model.instance.messages import Append, Appended
from carlos.model.snapshots import Snapshot
from carlos.storage.log import entries
from carlos.storage.log.changes import Changes, Table, table_of
from carlos.storage.services import Data
from carlos.storage.snapshots.manifest import Manifest
from carlos.storage.snapshots.tree import CACHE, COMPANIONS, LOGS, survey
from carlos.storage.store import is_elsewhere

T = TypeVar("T")

_SCANNED_EVERY = 10  # for writes through mmap, of which the kernel tells nobody
_MOST_READS = 50
_MOST_READ_IN_A_PAUSE = 2 * 2**30  # bytes, or about half a second
_READS_FOR_A_TORN_DATABASE = 20  # an app may hold its lock for ever
_SMALL_ENTRY = 2**20
_LONG_CHAIN = 2000  # entries; a restore fetches them all
_LONG_CHAIN_BYTES = 64 * 2**20

# Threads of their own, so that a store which hangs holds up no work on the disk.
_STORE_THREADS = ThreadPoolExecutor(16, "log")


class WriteLog:
    def __init__(
        self,
        data: Data,
        file_events: FileEvents,
        writers: Callable[[], list[int]],
        on_write: Callable[[], None],
    ) -> None:
        """`on_write` is called for the first change after an append begins, or reads the files."""
        self._root = data.paths.data
        self._events = file_events
        self._writers = writers
        self._on_write = on_write
        self._watches: set[int] = set()
        self._changed: set[str] = set()
        self._must_walk = True
        self._has_reported = True
        self._is_appending = False
        self._chain: entries.Chain | None = None
        self._base: Snapshot | None = None
        self._table: Table = {}
        self._about: dict[str, str] = {}
        self._entries = self._bytes = 0
        self._scanning: asyncio.Task[None] | None = None  # from the first append on

    def scan(self) -> None:
        self._scanning = self._scanning or asyncio.create_task(self._keep_scanning())

    def stop_scanning(self) -> None:
        if self._scanning:
            self._scanning.cancel()
        self._scanning = None

    def stop(self) -> None:
        self.stop_scanning()
        for watch in self._watches:
            self._events.unwatch(watch)

    async def append(self, data: Data, work: Append, version: str | None) -> Appended:
        """Put in the store all that has changed, as one moment."""
        self.scan()
        self._events.read()
        # A snapshot that begins from now on counts as later, but may lack what this entry gets.
        self._is_appending, self._has_reported = True, False
        try:
            may_move_on = work.base != self._base and (self._is_long or not self._entries)
            is_forced = work.is_forced
            if self._chain is None or work.begins_chain or may_move_on:
                is_forced |= bool(self._entries)  # the files may be back to what the base has
                await self._begin_chain(data, work)
            listed, pieces = (changes := await self._read()).listed()
            if has_entry := bool(listed or is_forced):
                about = self._about | {"host": data.record.host}
                about |= {"version": version} if version else {}
                base = self._base.name if self._base else None
                head = entries.Head(format=entries.FORMAT, base=base, about=about, changes=listed)
                assert self._chain is not None
                key = entries.Key(self._chain, self._entries + 1, work.moment, size=0)
                size = sum(map(len, pieces))
                if size > _SMALL_ENTRY and not is_elsewhere(data.series.store, self._root):
                    require_room(self._root, size)
                self._bytes += await _in_store_thread(
                    partial(entries.put, data.series, key, head, pieces)
                )
                self._entries += 1
            changes.apply_to_table()
            return Appended(has_entry, bool(self._table), self._is_long and work.base == self._base)
        except BaseException:
            self._chain = None  # the entry may have arrived all the same
            raise
        finally:
            self._is_appending = False

    @property
    def _is_long(self) -> bool:
        most_bytes = max(_LONG_CHAIN_BYTES, self._base.size if self._base else 0)
        return self._entries >= _LONG_CHAIN or self._bytes >= most_bytes

    async def _begin_chain(self, data: Data, work: Append) -> None:
        self._base, self._table, self._about = work.base, {}, (await data.label()).about
        if base := work.base:
            try:
                manifest = await in_thread(Manifest.at, data.paths.basis, base)
                manifest = manifest or await _in_store_thread(partial(data.series.manifest, base))
                self._table = await in_thread(table_of, manifest)
            except Damaged:
                self._base = None
        number = self._base.number if self._base else 0
        self._chain = entries.Chain(data.status.epoch, work.moment, number, work.follows)
        self._entries, self._bytes, self._must_walk = 0, 0, True

    async def _read(self) -> Changes:
        """Read the changed files. If any changes meanwhile, pause the app and read that again."""
        changes, writers = Changes(self._root, self._table), list[int]()
        self._events.read()
        for reads in count(1):
            with paused(writers, self._writers):
                for _ in range(3 if writers else 1):  # a pause takes a moment to reach a process
                    await self._read_changed(changes)
                    if not self._has_news:
                        break
            is_torn = changes.torn and reads < _READS_FOR_A_TORN_DATABASE
            if not (self._has_news or is_torn):
                break
            if reads == _MOST_READS:
                raise CarlosError("its files kept changing while its processes were paused")
            known = filter(None, map(self._table.get, self._changed))
            if sum(file.size for file in known) > _MOST_READ_IN_A_PAUSE:
                raise CarlosError("the files that it keeps changing are too large to be paused for")
            writers = self._writers()
            if is_torn:
                await asyncio.sleep(0.001)
                self._events.read()
        return changes

    async def _read_changed(self, changes: Changes) -> None:
        paths, self._changed = self._changed | changes.torn, set()
        must_walk, self._must_walk = self._must_walk, False
        self._has_reported = False
        if must_walk:
            await in_thread(changes.read_all, paths, self._watch)
        elif paths:
            await in_thread(changes.read, paths, self._watch)
        self._events.read()

    @property
    def _has_news(self) -> bool:
        return bool(self._changed) or self._must_walk

    def _watch(self, directory: int, prefix: str) -> None:
        self._watches.add(self._events.watch(directory, partial(self._hear, prefix)))

    def _hear(self, prefix: str, name: str, flags: int) -> None:
        path = prefix + name
        if path == CACHE or self._is_a_readers(path, flags):
            return
        if flags & (events.IS_DIRECTORY | events.OVERFLOWED):
            self._must_walk = True
        else:
            self._changed.add(path)
        if not self._has_reported:
            self._has_reported = True
            self._on_write()

    def _is_a_readers(self, path: str, flags: int) -> bool:
        """A reader of a WAL database makes and removes -shm and an empty -wal. That is no write."""
        if not path.endswith(COMPANIONS) or flags & events.IS_DIRECTORY:
            return False
        if not path.endswith(LOGS):
            return path.removesuffix("-shm") in self._table
        is_unknown = not (path in self._table or self._is_appending)
        return bool(flags & (events.CREATED | events.ATTRIBUTES | events.DELETED * is_unknown))

    async def _keep_scanning(self) -> None:
        fingerprint = None
        while True:
            await asyncio.sleep(_SCANNED_EVERY)
            with suppress(OSError):  # the next append says what is wrong
                before = fingerprint
                fingerprint = (await asyncio.to_thread(survey, self._root)).fingerprint
                if fingerprint != before:
                    self._hear("", "", events.OVERFLOWED)


async def _in_store_thread(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_STORE_THREADS, work)
