"""Checking, checkpointing and copying an app's SQLite files."""

import os
import re
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Literal

from carlos.base.process.pausing import paused
from carlos.model.errors import CarlosError, Damaged, Unreadable
from carlos.storage.snapshots.tree import COMPANIONS, LOGS, PLAIN_FILE, SQLITE_MAGIC, Found, find

_TIMEOUT = 30.0
_BLOCK = 1024 * 1024
_STAMPS_MOVE_EVERY = 0.012  # at least; a write sooner after the last may leave a file's times alone
_TORN_COPIES_REPEATED = 20  # an app may hold its lock for ever

# Only the app has the functions and collations that such an index was built with.
_HAS_CUSTOM_INDEX = """
    SELECT 1 FROM sqlite_master t, pragma_index_list(t.name) i, pragma_index_xinfo(i.name) c
    WHERE t.type = 'table' AND t.rootpage
    AND (i.partial OR c.cid = -2 OR upper(c.coll) NOT IN ('BINARY', 'NOCASE', 'RTRIM'))
"""

_HAS_VIRTUAL_TABLE = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND NOT ifnull(rootpage, 0)"
_ORDINARY_TABLES = "SELECT quote(name) FROM sqlite_master WHERE type = 'table' AND rootpage"
_OF_STRUCTURE = "***"  # how a finding about pages begins

_MISSING = re.compile(r"(?:no such collation sequence|no such function|unknown function): ([^(]+)")

Access = Literal["mode=rw", "mode=ro", "immutable=1"]


def check(path: Path, name: str) -> bool:
    """Check a database, and return whether it has grown past its first page. Raises Damaged."""
    has_wal = path.with_name(f"{path.name}-wal").exists()
    with _opened(path, name, "mode=ro" if has_wal else "immutable=1") as db:
        try:
            finding = _first_finding(db)
            (pages,) = db.execute("PRAGMA page_count").fetchone()
        except sqlite3.DatabaseError as error:
            if _is_beyond_us(error, path):
                return True
            raise
    if finding:
        kind = Unreadable if finding.startswith(_OF_STRUCTURE) else Damaged
        raise kind(f"{name} is damaged: {finding.splitlines()[-1]}")
    return bool(pages > 1)


def _first_finding(db: sqlite3.Connection) -> str | None:
    """A virtual table is judged only by the ordinary tables that hold its data.

    From 3.44 SQLite's whole check asks each virtual table too. That fails on a sound database if
    the table needs the app's tokenizer, or its index is behind its content.
    """
    db.execute("PRAGMA ignore_check_constraints = ON")
    stand_ins: set[str] = set()
    if not db.execute(_HAS_VIRTUAL_TABLE).fetchone():
        return _finding(db, stand_ins)
    # Only the whole check finds a page that two tables use, so it is still tried first.
    with suppress(sqlite3.DatabaseError):
        if (finding := _finding(db, stand_ins)) is None or finding.startswith(_OF_STRUCTURE):
            return finding
    tables = ["sqlite_master", *(table for (table,) in db.execute(_ORDINARY_TABLES))]
    return next(filter(None, (_finding(db, stand_ins, table) for table in tables)), None)


def _finding(db: sqlite3.Connection, stand_ins: set[str], table: str | None = None) -> str | None:
    """The app's own collations and functions get stand-ins, and then only structure counts."""
    while True:
        try:
            kind = "quick" if db.execute(_HAS_CUSTOM_INDEX).fetchone() else "integrity"
            finding: str = db.execute(f"PRAGMA {kind}_check({table or 1})").fetchone()[0]
        except sqlite3.OperationalError as error:
            if not (missing := _MISSING.match(str(error))) or missing[0] in stand_ins:
                raise
            stand_ins.add(missing[0])
            db.create_collation(missing[1], lambda a, b: 0)
            db.create_function(missing[1], -1, lambda *_: 0, deterministic=True)
        else:
            counts = finding.startswith(_OF_STRUCTURE) or not stand_ins
            return finding if finding != "ok" and counts else None


def checkpoint(path: Path) -> None:
    """Fold in the WAL, or roll back a journal. What prevents that is for `check` to find."""
    with suppress(CarlosError), _opened(path, path.name, "mode=rw", timeout=0) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def copy(path: Path, name: str, target: Path, writers: Collection[int] = ()) -> None:
    """Copy an app's database as a power cut would leave it, and recover the copy.

    The database itself is never connected to or locked. If it changes during the copy, the
    process groups `writers` are paused while the copy is brought up to date.
    """
    root, raw = path.parents[name.count("/")], target.with_name(f"{target.name}.raw")
    deadline, torn_copies = time.monotonic() + _TIMEOUT, count(1)
    groups: Collection[int] = ()
    try:
        while True:
            with paused(groups):
                time.sleep(_STAMPS_MOVE_EVERY if groups else 0)
                is_whole, is_torn = _copy_files(root, name, raw)
            if is_whole and (not is_torn or next(torn_copies) > _TORN_COPIES_REPEATED):
                break
            if time.monotonic() > deadline:
                raise CarlosError(f"{name} kept changing for {_TIMEOUT:g}s")
            groups = writers
            time.sleep(0.002)
        if any(Path(f"{raw}{suffix}").exists() for suffix in LOGS):
            back_up(raw, name, target, "mode=rw")
        else:
            raw.rename(target)
    except OSError as error:
        raise CarlosError(f"cannot read or copy {name}: {error.strerror}") from None
    finally:
        for suffix in ("", *COMPANIONS):
            Path(f"{raw}{suffix}").unlink(missing_ok=True)


def _copy_files(root: Path, name: str, raw: Path) -> tuple[bool, bool]:
    """Returns whether nothing changed meanwhile, and whether it was in the middle of a commit."""

    def stamps() -> list[tuple[str, float] | None]:
        seen = []
        for suffix in ("", *LOGS):
            with find(root, name + suffix) as found:
                is_there = found and found.is_file and not found.is_transient
                seen.append((found.stamp, found.stat.st_mtime) if found and is_there else None)
        return seen

    began, before, is_torn = time.time(), stamps(), False
    if before[0] is None:
        raise Unreadable(f"{name} is missing or no longer a plain file")
    for suffix, stamp in zip(("", *LOGS), before, strict=True):
        with find(root, name + suffix) as found, suppress(FileNotFoundError):
            if found and stamp:
                is_torn |= not suffix and found.is_torn()
                _bring_up_to_date(Path(f"{raw}{suffix}"), found)
            else:
                Path(f"{raw}{suffix}").unlink()
    is_settled = all(
        abs(began - modified) >= _STAMPS_MOVE_EVERY for _, modified in filter(None, before)
    )
    return is_settled and stamps() == before, is_torn


def _bring_up_to_date(duplicate: Path, found: Found) -> None:
    duplicate.touch()
    with found.open() as source, duplicate.open("r+b") as file:
        while content := source.read(_BLOCK):
            at = file.tell()
            if file.read(len(content)) != content:
                file.seek(at)
                file.write(content)
        file.truncate()


def back_up(path: Path, name: str, target: Path, access: Access = "mode=ro") -> None:
    """Copy a database through SQLite, with what is in its WAL. It may be in use."""
    deadline = time.monotonic() + _TIMEOUT

    def give_up_if_locked(status: int, *_: int) -> None:
        if status != sqlite3.SQLITE_DONE and time.monotonic() > deadline:
            raise CarlosError(f"{name} stayed locked for {_TIMEOUT:g}s")

    with _opened(path, name, access) as db, closing(sqlite3.connect(target)) as duplicate:
        duplicate.execute("PRAGMA journal_mode = OFF")
        duplicate.execute("PRAGMA synchronous = OFF")
        # In one step: a backup in several restarts for ever under steady writes.
        db.backup(duplicate, progress=give_up_if_locked, sleep=0.01)


@contextmanager
def _opened(
    path: Path, name: str, access: Access, timeout: float = 5
) -> Iterator[sqlite3.Connection]:
    # SQLite would take an empty file for a new database, and delete the WAL beside it.
    if not _header(path).startswith(SQLITE_MAGIC):
        raise Unreadable(f"{name} is {'not a SQLite database' if _header(path) else 'empty'}")
    try:
        uri = f"{path.absolute().as_uri()}?{access}"
        with closing(sqlite3.connect(uri, uri=True, timeout=timeout)) as db:
            db.text_factory = lambda text: text.decode(errors="replace")
            yield db
    except UnicodeDecodeError:
        raise Unreadable(f"{name} is damaged: its schema is not text") from None
    except sqlite3.Error as error:
        if _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            raise Unreadable(f"{name} is damaged: {error}") from None
        raise CarlosError(f"cannot read or copy {name}: {error}") from None


def _is_beyond_us(error: sqlite3.Error, path: Path) -> bool:
    """A database that needs the app's extensions, or a newer SQLite, is not thereby damaged."""
    if _code(error) == sqlite3.SQLITE_ERROR:
        return str(error).startswith(("no such module", "no query solution"))
    major, minor, patch = sqlite3.sqlite_version_info
    ours, writers = (major * 1000 + minor) * 1000 + patch, int.from_bytes(_header(path)[96:100])
    return ours < writers < 4_000_000 and "syntax error" in str(error)


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF


def _header(path: Path) -> bytes:
    with os.fdopen(os.open(path, PLAIN_FILE), "rb") as file:
        return file.read(100)
