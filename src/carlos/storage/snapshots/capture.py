"""Turning a directory into a manifest and the chunks that the store does not have yet."""

import base64
import hashlib
import os
import stat
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from carlos.base import files
from carlos.base.disk import require_room
from carlos.base.layout import DATABASE_NAME
from carlos.base.progress import Stage
from carlos.model.errors import CarlosError, Damaged
from carlos.model.instance.messages import Captured
from carlos.model.snapshots import DAMAGED, ROUTINE, Contents, Snapshot
from carlos.storage.snapshots import chunks, databases
from carlos.storage.snapshots.examine import is_vital, lost
from carlos.storage.snapshots.manifest import MANIFEST, Entry, Manifest
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.tree import COMPANIONS, Found, find, survey, walk

# A write this soon after the last might not change a file's stamp.
_STAMPS_SETTLE_AFTER = 2.0
_SMALLEST_PAGE = 512
_PACKED_FROM = 32  # so many new small files share a chunk; fewer get one each
_FLUSHED_ONE_BY_ONE = 200  # for more files, one flush of the whole file system is quicker


@dataclass(frozen=True)
class Order:
    root: Path
    snapshot: Snapshot  # still without its size and checksum
    series: Series
    stored: Snapshot | None = None  # the newest in the store,
    basis: Path | None = None  # and a local copy of its manifest
    known: Contents = field(default_factory=Contents)
    about: dict[str, str] = field(default_factory=dict)
    at_rest: str | None = None  # the directory's fingerprint, if no process is using it
    size: int | None = None  # if that is known, for the progress bar
    only: Collection[str] | None = None
    accepts_damage: bool = False  # save a database that fails its check as it is, and mark that
    is_afresh: bool = False  # build on nothing, and make a snapshot even if nothing has changed
    is_forced: bool = False  # make a snapshot even if nothing has changed
    may_pack: bool = False  # small files may share chunks, which needs format 2
    moment: int = 0
    writers: Collection[int] = ()  # the process groups that can change the directory


def capture(order: Order, out: Path) -> Captured:
    """Write a snapshot's manifest and new chunks to `out`. Raises Damaged.

    It can be abandoned at any moment, because it publishes nothing.
    """
    out.mkdir()
    basis = _basis(order)
    manifest = (reader := _Reader(order, out, basis)).read()
    damage, contents = " and ".join(reader.faults.values()) or None, manifest.contents
    if not order.at_rest:  # one that a running app has lost is still expected, in case it crashes
        gone = tuple(name for name in manifest.damaged if name not in contents.damaged)
        contents = replace(contents, databases=contents.databases + gone)
    if order.at_rest and survey(order.root).fingerprint != order.at_rest:
        raise CarlosError("the files changed while they were being saved")

    if order.snapshot.occasion in ROUTINE and not (order.is_afresh or order.is_forced):
        latest, previous = order.stored, basis
        for latest in order.series.waiting()[:1]:
            assert order.series.outbox is not None
            previous = Manifest.at(order.series.outbox / latest.name / MANIFEST, latest)
        if latest and latest.epoch == order.snapshot.epoch and _adds_nothing(manifest, previous):
            return Captured(latest, False, contents, damage)
    occasion = order.snapshot.occasion + DAMAGED * bool(damage)
    snapshot, encoded = manifest.encode(replace(order.snapshot, occasion=occasion))
    files.write(out / MANIFEST, encoded)
    return Captured(snapshot, True, contents, damage)


def holds_the_same(order: Order, work: Path) -> bool:
    """Whether the directory has the same files and contents as `order.snapshot`."""

    def contents(manifest: Manifest) -> list[object]:
        entries = (entry for entry in manifest.files if entry.kind != "directory")
        return [(e.path, e.target, e.pieces if has_pieces else e.chunks) for e in entries]

    try:
        saved = order.series.manifest(order.snapshot)
        has_pieces = all(entry.pieces for entry in saved.files if entry.size)
        return contents(saved) == contents(_Reader(order, work, saved).read())
    except Damaged:
        return False


def _basis(order: Order) -> Manifest | None:
    if order.basis and order.stored and order.stored.epoch == order.snapshot.epoch:
        return Manifest.at(order.basis, order.stored)
    return None


def _adds_nothing(manifest: Manifest, previous: Manifest | None) -> bool:
    """Whether a new manifest says no more than the previous one.

    A file's first stamp counts as more, because the drill compares only files that have one.
    """
    return (
        previous is not None
        and manifest == previous
        and all(old.stamp or not new.stamp for new, old in zip(manifest.files, previous.files))  # noqa: B905
    )


class _Reader:
    def __init__(self, order: Order, out: Path, basis: Manifest | None) -> None:
        self._order = order
        self._out = out
        self._basis = basis or Manifest([], [], {})
        self._before = {entry.path: entry for entry in self._basis.files}
        self._have = self._basis.chunks
        self._filled: list[str] = []
        self._small: list[tuple[Entry, bytes]] = []  # new small files that have no chunk yet
        self._small_bytes = self._written = 0
        self._unflushed: list[str] = []
        self.faults: dict[str, str] = {}  # what is wrong, by path
        is_sized = order.size or order.only is not None
        self._stage = Stage("saving", order.size if is_sized else survey(order.root).size)

    def read(self) -> Manifest:
        order, entries = self._order, list[Entry]()
        if not order.root.is_dir():
            raise Damaged("the data directory is missing")
        companions: set[str] = set()
        for found in walk(order.root):
            if found.path in companions or (order.only and found.path not in order.only):
                continue
            try:
                entries.append(entry := self._entry(found))
            except FileNotFoundError:
                if (order.root / found.path).exists():
                    raise
                continue  # a running app has removed it
            if entry.kind == "database":
                companions.update(found.path + suffix for suffix in COMPANIONS)
            elif entry.path in self.faults:
                companions.add(f"{found.path}-shm")
        self._store_small_files()
        if order.at_rest:
            self._flush()
        self.faults |= lost(order.known, [*self._filled, *self.faults], app_ran=True)
        if self.faults and not order.accepts_damage:
            raise Damaged(" and ".join(self.faults.values()))
        return Manifest(entries, self._filled, order.about, list(self.faults), order.moment)

    def _flush(self) -> None:
        """Flush the files that were read, as a parked copy is trusted after a power cut too."""
        if len(self._unflushed) > _FLUSHED_ONE_BY_ONE:
            files.sync_all(self._order.root)
            return
        for path in self._unflushed:
            with find(self._order.root, path) as found:
                if found:
                    with found.open() as file:
                        os.fsync(file.fileno())

    def _entry(self, found: Found) -> Entry:
        if found.is_link:
            return Entry(found.path, "link", target=found.target())
        mode = stat.S_IMODE(found.stat.st_mode)
        if found.is_directory:
            return Entry(found.path, "directory", mode)

        before = None if found.path in self._basis.damaged else self._before.get(found.path)
        is_as_before = before and before.stamp == found.stamp and (before.pieces or not before.size)
        if (
            before
            and is_as_before
            and not (before.on_disk or (before.kind == "database" and found.log_size()))
        ):
            self._stage.advance(before.size)
            if found.path in self._basis.databases:
                self._filled.append(found.path)
            return before

        entry = Entry(found.path, "file", mode, modified=found.stat.st_mtime)
        matters = is_vital(found, self._order.known)
        # The app may put any kind of file where a database other than its main one has been.
        may_be_database = matters or found.stat.st_size % _SMALLEST_PAGE == 0
        if (may_be_database and found.is_database()) or (matters and found.path == DATABASE_NAME):
            try:
                return self._database(found, entry)
            except Damaged as error:
                if matters:
                    self.faults[found.path] = error.message
        return self._verbatim(found, entry)

    def _database(self, found: Found, entry: Entry) -> Entry:
        path, entry = self._order.root / found.path, replace(entry, kind="database")
        if self._order.at_rest and not found.log_size():
            filled = databases.check(path, found.path)
            entry = self._verbatim(found, entry)
        else:
            duplicate = self._out / "duplicate"
            require_room(self._out, found.stat.st_size + found.log_size())
            try:
                databases.copy(path, found.path, duplicate, self._order.writers)
                filled = databases.check(duplicate, found.path)
                with duplicate.open("rb") as file:
                    entry = self._chunked(file, entry)
            finally:
                duplicate.unlink(missing_ok=True)
            if self._order.at_rest:
                with found.open() as file:
                    on_disk = [name for name, _ in chunks.split(file)]
                entry = replace(entry, on_disk=on_disk, stamp=found.stamp)
        if filled:
            self._filled.append(found.path)
        return entry

    def _verbatim(self, found: Found, entry: Entry) -> Entry:
        settled = time.time() - found.stat.st_ctime > _STAMPS_SETTLE_AFTER
        is_small = entry.kind == "file" and 0 < found.stat.st_size <= chunks.PIECE
        content = found.read(chunks.PIECE + 1) if is_small else b""
        if 0 < len(content) <= chunks.PIECE:
            self._add_small_file(content, entry)
        else:
            with found.open() as file:
                entry = self._chunked(file, entry)
        self._unflushed.append(found.path)
        entry.stamp = found.stamp if self._order.at_rest or settled else ""
        return entry

    def _add_small_file(self, content: bytes, entry: Entry) -> None:
        entry.size, entry.pieces = len(content), _in_base64(chunks.piece_hashes(content))
        self._stage.advance(len(content))
        if (before := self._before.get(entry.path)) and before.pieces == entry.pieces:
            entry.chunks, entry.offset = before.chunks, before.offset
        else:
            if self._small_bytes + len(content) > chunks.SIZE:
                self._store_small_files()
            self._small.append((entry, content))
            self._small_bytes += len(content)

    def _store_small_files(self) -> None:
        small, self._small, self._small_bytes = self._small, [], 0
        if not (self._order.may_pack and len(small) >= _PACKED_FROM):
            for entry, content in small:
                entry.chunks = [self._store(content)]
            return
        name, offset = self._store(b"".join(content for _, content in small)), 0
        for entry, content in small:
            entry.chunks, entry.offset = [name], offset
            offset += len(content)

    def _chunked(self, file: BinaryIO, entry: Entry) -> Entry:
        names, pieces, size = [], [], 0
        while content := file.read(chunks.SIZE):
            names.append(self._store(content))
            pieces.append(chunks.piece_hashes(content))
            size += len(content)
            self._stage.advance(len(content))
        return replace(entry, size=size, chunks=names, pieces=_in_base64(b"".join(pieces)))

    def _store(self, content: bytes) -> str:
        name = hashlib.sha256(content).hexdigest()
        if name not in self._have:
            require_room(self._out, len(encoded := chunks.encode(content)), self._written)
            with (self._out / name).open("wb") as chunk:
                self._written += chunk.write(encoded)
                chunk.flush()
                os.fsync(chunk.fileno())
            self._have.add(name)
        return name


def _in_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
