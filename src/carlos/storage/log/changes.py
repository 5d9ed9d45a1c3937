"""Finds what has changed in a directory by comparing its files, piece by piece, with a table.

This knows nothing of a file's format, so it is right for every journal mode, for encrypted
databases and for plain files. It only reads, and every call blocks.
"""

import base64
import stat
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from carlos.model.errors import TooLarge
from carlos.model.sizes import format_size
from carlos.storage.log.entries import MOST_CONTENT, Change
from carlos.storage.snapshots.chunks import PIECE, PIECE_HASH, piece_hashes
from carlos.storage.snapshots.manifest import Manifest
from carlos.storage.snapshots.tree import SQLITE_MAGIC, Found, OnDirectory, find, walk

_BLOCK = 4 * PIECE  # it stays in the processor's cache between the read and the hash
_STAMPS_SETTLE_AFTER = 0.05  # a write this soon after the last might not change a file's stamp


class Known(NamedTuple):
    """One path as the store has it."""

    kind: str
    mode: int = 0
    size: int = 0
    target: str = ""
    pieces: bytes = b""  # their hashes
    modified: float = 0
    stamp: str = ""  # while the local file has this, it is the same

    def is_like(self, other: "Known | None") -> bool:
        return other is not None and self[:5] == other[:5]


Table = dict[str, Known]


def table_of(manifest: Manifest) -> Table:
    return {
        entry.path: Known(
            "file" if entry.kind == "database" else entry.kind,
            entry.mode,
            entry.size,
            entry.target,
            base64.b64decode(entry.pieces),
            stamp="" if entry.on_disk else entry.stamp,
        )
        for entry in manifest.files
    }


class Changes:
    """The differences between a directory and a table. Reading a path again replaces its part."""

    def __init__(self, root: Path, table: Table) -> None:
        self._root = root
        self._table = table
        self._found: dict[str, Known | None] = {}
        self._pieces: dict[str, dict[int, bytes]] = {}
        self._bytes = 0
        self._buffer = memoryview(bytearray(_BLOCK))
        self.torn: set[str] = set()  # databases that were read in the middle of a commit

    def read_all(self, changed: Collection[str], on_directory: OnDirectory) -> None:
        """Walk the directory, and read the files that have a new stamp or are in `changed`."""
        unseen = self._table.keys() | self._found.keys()
        for found in walk(self._root, on_directory):
            if found.is_transient:
                continue
            unseen.discard(found.path)
            known = self._found.get(found.path, self._table.get(found.path))
            if not (known and known.stamp == found.stamp) or found.path in changed:
                self._read(found)
        for path in unseen:
            self._note(path, None)

    def read(self, paths: Collection[str], on_directory: OnDirectory) -> None:
        """Read these paths. If one is a hard link, only a walk finds the file's other names."""
        has_other_names = False
        for path in paths:
            with find(self._root, path) as found:
                if found and not found.is_transient:
                    self._read(found)
                    has_other_names |= found.is_file and found.stat.st_nlink > 1
                else:
                    self._note(path, None)
        if has_other_names:
            self.read_all((), on_directory)

    def listed(self) -> tuple[list[Change], list[bytes]]:
        """Parents first, with the pieces in the same order."""
        changes, pieces = list[Change](), list[bytes]()
        for path, now in sorted(self._found.items()):
            if now is None and path in self._table:
                changes.append(Change(path=path, kind="removed"))
            elif now and not now.is_like(self._table.get(path)):
                own = self._pieces.get(path, {})
                pieces += own.values()
                changes.append(
                    Change(
                        path=path,
                        kind=now.kind,
                        mode=now.mode,
                        size=now.size,
                        modified=now.modified,
                        target=now.target,
                        pieces=list(own),
                    )
                )
        return changes, pieces

    def apply_to_table(self) -> None:
        for path, now in self._found.items():
            if now:
                self._table[path] = now
            else:
                self._table.pop(path, None)

    def _note(self, path: str, now: Known | None) -> None:
        self._found[path] = now
        self._bytes -= sum(map(len, self._pieces.pop(path, {}).values()))
        self.torn.discard(path)

    def _read(self, found: Found) -> None:
        self._note(found.path, None)
        try:
            if found.is_file:
                self._found[found.path] = self._read_file(found)
            elif found.is_link:
                self._found[found.path] = Known("link", target=found.target())
            elif found.is_directory:
                self._found[found.path] = Known("directory", stat.S_IMODE(found.stat.st_mode))
        except FileNotFoundError:  # the app has just removed it
            self._note(found.path, None)

    def _read_file(self, found: Found) -> Known:
        before = self._table.get(found.path)
        _require_small(found.stat.st_size - (before.size if before else 0))  # before it is read
        old, hashes, size = before.pieces if before else b"", bytearray(), 0
        pieces = self._pieces[found.path] = {}
        is_settled = time.time() - found.stat.st_ctime > _STAMPS_SETTLE_AFTER
        with found.open() as file:
            while block := self._buffer[: file.readinto(self._buffer)]:
                if not size and block[: len(SQLITE_MAGIC)] == SQLITE_MAGIC and found.is_torn():
                    self.torn.add(found.path)
                at, new = len(hashes), piece_hashes(block)
                if new != old[at : at + len(new)]:
                    self._keep_changed(block, new, old[at : at + len(new)], size // PIECE, pieces)
                hashes += new
                size += len(block)
                if len(block) < _BLOCK:
                    break  # what a growing file gains now would not be in whole pieces
        mode, stamp = stat.S_IMODE(found.stat.st_mode), found.stamp if is_settled else ""
        return Known("file", mode, size, "", bytes(hashes), found.stat.st_mtime, stamp)

    def _keep_changed(
        self, block: memoryview, new: bytes, old: bytes, first: int, pieces: dict[int, bytes]
    ) -> None:
        for index, at in enumerate(range(0, len(new), PIECE_HASH)):
            if new[at : at + PIECE_HASH] != old[at : at + PIECE_HASH]:
                pieces[first + index] = piece = bytes(block[index * PIECE : (index + 1) * PIECE])
                self._bytes += len(piece)
        _require_small(self._bytes)


def _require_small(changed_bytes: int) -> None:
    if changed_bytes > MOST_CONTENT:
        raise TooLarge(f"more than {format_size(MOST_CONTENT)} changed at once")
