"""Judging a local copy: is it sound, is anything lost, and is it still what was saved?"""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from carlos.core.snapshots import Snapshot
from carlos.snapshots import chunks, databases
from carlos.snapshots.databases import Damaged
from carlos.snapshots.manifest import Contents, Manifest
from carlos.snapshots.tree import Found, Survey, survey, walk
from carlos.system.layout import DATABASE_NAME
from carlos.system.progress import Stage


def settle(root: Path, largest_wal: float = float("inf")) -> Survey:
    """Checkpoint every database of a directory that no process is using."""
    for found in walk(root):
        has_log = found.is_file and (found.log_size() or (root / f"{found.path}-wal").exists())
        if has_log and found.log_size(("-wal",)) <= largest_wal:
            databases.checkpoint(root / found.path)
    return survey(root)


def is_vital(found: Found, known: Contents) -> bool:
    """Whether damage to this file counts. A broken database that a visitor uploaded does not."""
    is_main = found.path == DATABASE_NAME
    return found.is_file and (found.path in known.databases or (is_main and found.is_database()))


def require_nothing_lost(known: Contents, filled: Collection[str], *, app_ran: bool) -> None:
    """An app may remove its other databases, but nothing else should."""
    for name in known.databases:
        if name not in filled and (name == DATABASE_NAME or not app_ran):
            raise Damaged(f"{name} is missing, emptied or no longer a plain file")


def examine(root: Path, known: Contents, *, app_ran: bool) -> Survey:
    """Raises Damaged."""
    Stage("checking")
    state = settle(root)
    if known.has_files and not state.has_files:
        raise Damaged("the data directory is missing or has been emptied")
    filled = [
        found.path
        for found in walk(root)
        if is_vital(found, known) and databases.check(root / found.path, found.path)
    ]
    require_nothing_lost(known, filled, app_ran=app_ran)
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
            names = []
            with found.open() as file:
                for name, content in chunks.split(file):
                    names.append(name)
                    stage.advance(len(content))
            if names != (entry.on_disk or entry.chunks):
                differences.append(Difference(found.path, found.stat.st_mtime == entry.modified))
    return differences + [Difference(path, silent=False) for path in unseen]
