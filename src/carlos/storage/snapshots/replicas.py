"""Reads the Litestream replicas that the previous version left in a store. Nothing writes them.

The box chooses and downloads the files, and Litestream only joins them on the local disk. Its own
download reports a cut connection as a decoding error, and with `-timestamp` it stops at a gap
without a word.
"""

import json
import re
import shutil
import subprocess
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from carlos.base import files
from carlos.base.layout import DATABASE_NAME
from carlos.base.progress import Stage
from carlos.model.errors import Damaged, StoreDown, Unavailable
from carlos.model.records import Replica
from carlos.model.snapshots import Contents, Snapshot
from carlos.storage.snapshots import databases
from carlos.storage.snapshots.restore import Restored, restore_newest
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.tree import COMPANIONS
from carlos.storage.store import S3Store

T = TypeVar("T")

_NOTE = "replica.json"
_FILE_NAME = re.compile(r"[0-9a-f]{4}/([0-9a-f]{16})-([0-9a-f]{16})\.ltx")
_TIMESTAMP = slice(32, 40)  # in an LTX file's header, in milliseconds
_PIECE = 4 * 2**20
_ATTEMPTS = 5
_DAMAGE = re.compile("checksum|invalid ltx|decode|contiguous|magic", re.IGNORECASE)
_LOCAL_FAULT = re.compile("no space|quota|input/output|too many open|too large|cannot allocate")
_WITHOUT_IT = "`carlos db restore` does without it"
_NO_SNAPSHOT = Restored(Snapshot(0, 0, 0, ""), Contents(), {})


@dataclass(frozen=True)
class _File:
    """An LTX file, which holds the pages that a range of transactions changed."""

    key: str
    size: int
    first: int
    last: int


def _prefix_of(series: Series, name: str = "") -> str:
    return f"{series.prefix}/replicas/{name}".removesuffix("/")


def newest_replica(series: Series) -> Replica | None:
    notes = [key for key in series.store.keys(_prefix_of(series)) if key.endswith(_NOTE)]
    content = series.store.get(f"{_prefix_of(series)}/{max(notes)}") if notes else None
    return Replica.model_validate_json(content) if content else None


def erase_replicas(series: Series, epoch: int, keep: Collection[str]) -> None:
    """Erase those up to this epoch. A later one is a later owner's."""
    named = ((key, key.partition("/")[0]) for key in series.store.keys(_prefix_of(series)))
    old = [key for key, name in named if name < f"{epoch + 1:06}" and name not in keep]
    for is_note in (True, False):
        doomed = (key for key in old if key.endswith(_NOTE) == is_note)
        series.store.delete([f"{_prefix_of(series)}/{key}" for key in doomed])


def restore_latest(series: Series, replica: Replica, highest: int, target: Path) -> Restored:
    """The newest snapshot and, unless its number is above `highest`, the replica's database."""
    has_snapshot = bool(series.waiting() or series.stored())
    restored = restore_newest(series, target) if has_snapshot else _NO_SNAPSHOT
    if restored.snapshot.number > highest:
        return restored
    try:
        database = _restore(series, replica, target.parent)
        is_filled = databases.check(database, "the replica")
    except Damaged as error:
        if not has_snapshot:
            raise
        return replace(restored, passed_over=error.message)
    files.make_directory(target)
    for suffix in COMPANIONS:
        (target / f"{DATABASE_NAME}{suffix}").unlink(missing_ok=True)
    files.publish(database, target / DATABASE_NAME)
    filled = {*restored.contents.databases, *[DATABASE_NAME] * is_filled}
    contents = Contents(tuple(sorted(filled)), has_files=True)
    return replace(restored, contents=contents, about=replica.about, has_replica=True)


def _restore(series: Series, replica: Replica, work: Path) -> Path:
    store, program = series.store, shutil.which("litestream")
    if program is None or not isinstance(store, S3Store):
        hint = "that needs litestream on the box's PATH, and an S3 store"
        raise Unavailable("its latest writes are in a Litestream replica", hint)
    chain = _chain(store, _prefix_of(series, replica.name), replica)
    _download(store, chain, work / "replica/ltx/0")
    database = _join(Path(program).absolute(), replica, chain[-1].last, work)
    files.remove_tree(work / "replica")
    return database


def _chain(store: S3Store, prefix: str, replica: Replica) -> list[_File]:
    """The files that hold every transaction up to `replica.until`. Raises Damaged at a gap."""

    def is_in_time(file: _File) -> bool:
        if replica.until is None or file.size < _TIMESTAMP.stop:
            return True
        header = _retried(partial(store.get_range, file.key, 0, _TIMESTAMP.stop))
        return int.from_bytes(header[_TIMESTAMP]) / 1000 <= replica.until

    ahead = [
        _File(f"{prefix}/{key}", size, int(name[1], 16), int(name[2], 16))
        for key, size in _retried(partial(store.sizes, prefix)).items()
        if (name := _FILE_NAME.fullmatch(key))
    ]
    ahead.sort(key=lambda file: (-file.last, file.first))
    chain: list[_File] = []
    wanted = 1
    while ahead or not chain:
        holders = [file for file in ahead if file.first <= wanted]
        if (file := next(filter(is_in_time, holders), None)) is None:
            # Only a transaction's own file proves that it came too late to count.
            if chain and any(late.first == late.last for late in holders):
                break
            raise Damaged(_cannot_restore(replica, f"transaction {wanted} is missing"))
        chain.append(file)
        wanted = file.last + 1
        ahead = [file for file in ahead if file.last >= wanted]
    return chain


def _download(store: S3Store, chain: list[_File], directory: Path) -> None:
    stage = Stage("restoring the replica", sum(file.size for file in chain))
    directory.mkdir(parents=True)
    for file in chain:
        with (directory / Path(file.key).name).open("wb") as copy:
            for start in range(0, file.size, _PIECE):
                end = min(start + _PIECE, file.size)
                stage.advance(copy.write(_retried(partial(store.get_range, file.key, start, end))))


def _join(program: Path, replica: Replica, last: int, work: Path) -> Path:
    """Have Litestream make a database of the downloaded files, whose checksums it verifies."""
    database, config = work / "replica.db", work / "config.yml"
    source = {"path": str(database), "replica": {"type": "file", "path": str(work / "replica")}}
    settings = {"logging": {"level": "error", "stderr": True}, "dbs": [source]}
    config.write_text(json.dumps(settings, ensure_ascii=False))
    options = "-no-expand-env", "-config", str(config), "-txid", f"{last:016x}"
    done = subprocess.run([program, "restore", *options, database], env={}, capture_output=True)
    if done.returncode == 0:
        return database
    reason = done.stderr.decode(errors="replace").strip().rpartition("error=")[2]
    message = _cannot_restore(replica, reason[:300] or "Litestream died")
    if _DAMAGE.search(reason) and not _LOCAL_FAULT.search(reason):
        raise Damaged(message)
    raise Unavailable(message, _WITHOUT_IT)


def _retried(read: Callable[[], T]) -> T:
    for _ in range(_ATTEMPTS - 1):
        with suppress(StoreDown):
            return read()
    return read()


def _cannot_restore(replica: Replica, reason: str) -> str:
    return f"the replica {replica.name} cannot be restored: {reason}"
