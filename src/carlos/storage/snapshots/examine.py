"""Judging a local copy: is it sound, is anything lost, and is it still what was saved?"""

import base64
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from carlos.base.layout import DATABASE_NAME
from carlos.base.progress import Stage
from carlos.model.errors import Damaged, Unreadable
from carlos.model.snapshots import Contents, Snapshot
from carlos.storage.snapshots import chunks, databases
from carlos.storage.snapshots.manifest import Manifest
from carlos.storage.snapshots.tree import Found, Survey, survey, walk


def settle(root: Path, largest_wal: float = float("inf")) -> Survey:
    """Checkpoint every database of a directory that no process is using."""
    for found in walk(root):
        has_log = found.is_file and (found.log_size() or (root / f"{found.path}-wal").exists())
        if has_log and found.log_size(("-wal",)) <= largest_wal:
            databases.checkpoint(root / found.path)
    return survey(root)


def is_vital(found: Found, known: Contents) -> bool:
    """Whether damage to this file counts. A broken database that a visitor uploaded does not."""
    is_known = found.path in known.databases or found.path in known.damaged
    return found.is_file and (is_known or (found.path == DATABASE_NAME and found.is_database()))


def lost(known: Contents, present: Collection[str], *, app_ran: bool) -> dict[str, str]:
    """The databases that have gone, each with that in words. An app may remove all but app.db."""
    return {
        name: f"{name} is missing, emptied or no longer a plain file"
        for name in known.databases
        if name not in present and (name == DATABASE_NAME or not app_ran)
    }


def examine(root: Path, known: Contents, *, app_ran: bool) -> Survey:
    """Check a copy that was not left by a clean stop. Raises Damaged.

    If the app ran last, only a database that cannot be read counts, and the error lists those.
    """
    Stage("checking")
    state = settle(root)
    if known.has_files and not state.has_files:
        raise Damaged("the data directory is missing or has been emptied")
    faults, present = {}, []
    for found in walk(root):
        if is_vital(found, known) and found.path not in known.damaged:
            try:
                present += [found.path] * databases.check(root / found.path, found.path)
            except Damaged as error:
                present.append(found.path)
                if isinstance(error, Unreadable) or not app_ran:
                    faults[found.path] = error.message
    if faults := faults | lost(known, present, app_ran=app_ran):
        failure = Unreadable(" and ".join(faults.values()))
        failure.paths = tuple(faults) if app_ran else ()
        raise failure
    return state


@dataclass(frozen=True)
class Difference:
    path: str
    silent: bool  # its time shows no write, so this is rot


def compare(root: Path, manifest_path: Path, snapshot: Snapshot) -> list[Difference]:
    """Hash a sleeper's files against the snapshot that was taken of them."""
    manifest = Manifest.at(manifest_path, snapshot) or Manifest([], [], {})
    stage = Stage("hashing the local copy", manifest.size)
    unseen = {entry.path: entry for entry in manifest.files if entry.stamp}
    differences = []
    for found in walk(root):
        if found.is_file and (entry := unseen.pop(found.path, None)):
            names, pieces = [], b""
            with found.open() as file:
                for name, content in chunks.split(file):
                    names.append(name)
                    pieces += chunks.piece_hashes(content) if entry.offset is not None else b""
                    stage.advance(len(content))
            if entry.offset is None:
                is_same = names == (entry.on_disk or entry.chunks)
            else:
                is_same = pieces == base64.b64decode(entry.pieces)
            if not is_same:
                differences.append(Difference(found.path, found.stat.st_mtime == entry.modified))
    return differences + [Difference(path, silent=False) for path in unseen]
