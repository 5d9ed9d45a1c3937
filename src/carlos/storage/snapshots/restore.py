"""Turning a snapshot back into a directory, with every byte verified on the way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from carlos.base import files
from carlos.base.progress import Stage
from carlos.base.trees import TreeWriter
from carlos.model.errors import Damaged
from carlos.model.snapshots import Contents, Snapshot
from carlos.storage.snapshots.examine import examine
from carlos.storage.snapshots.manifest import Manifest
from carlos.storage.snapshots.series import Series

_SHARED_CHUNKS_KEPT = 16


@dataclass(frozen=True)
class Restored:
    snapshot: Snapshot
    contents: Contents
    about: dict[str, str]
    manifest: bytes = b""  # as it is stored
    has_replica: bool = False  # its database is a replica's
    passed_over: str | None = None  # why something newer was not used
    moment: float | None = None  # if the log took it on from `snapshot`, up to this time


def restore(series: Series, snapshot: Snapshot, target: Path) -> Restored:
    """Write a snapshot's files to the new directory `target`, which is useless if this raises."""
    manifest = Manifest.decode(snapshot, encoded := series.encoded_manifest(snapshot))
    stage, writer = (
        Stage(f"restoring snapshot {snapshot.number}", manifest.size),
        TreeWriter(target),
    )
    shared_chunk = lru_cache(_SHARED_CHUNKS_KEPT)(partial(series.chunk, snapshot))
    for entry in manifest.files:
        if entry.kind == "directory":
            writer.directory(entry.path, entry.mode)
        elif entry.kind == "link":
            writer.link(entry.path, entry.target)
        else:
            with writer.file(entry.path, entry.mode, entry.modified) as file:
                if (at := entry.offset) is not None:
                    stage.advance(file.write(shared_chunk(entry.chunks[0])[at : at + entry.size]))
                    continue
                for name in entry.chunks:
                    stage.advance(file.write(series.chunk(snapshot, name)))
    writer.finish()
    return Restored(snapshot, manifest.contents, manifest.about, encoded or b"")


def restore_newest(series: Series, target: Path) -> Restored:
    """Restore the newest snapshot that verifies. A store that is down leads to no older one."""
    faults = []
    for snapshot in series.stored():
        try:
            return restore(series, snapshot, target)
        except Damaged as error:
            faults.append(error.message)
            files.remove_tree(target)
    raise Damaged(f"no snapshot verifies ({faults[0]})" if faults else "there is no snapshot")


def verify(series: Series, snapshot: Snapshot) -> None:
    """Read it all and keep nothing. Raises Damaged."""
    names = series.manifest(snapshot).chunks
    stage = Stage(f"verifying snapshot {snapshot.number}", len(names))
    for name in names:
        series.chunk(snapshot, name)
        stage.advance(1)


def rehearse(
    series: Series, expected: Snapshot | None, target: Path, everything: bool
) -> tuple[Snapshot | None, str | None, list[str]]:
    """The newest stored snapshot, what is wrong with it, and what is wrong with older ones."""
    snapshots = sorted({*series.stored(), *([expected] if expected else [])}, reverse=True)
    if not snapshots:
        return None, None, []
    newest, *older = snapshots
    fault = _fault(lambda: examine(target, restore(series, newest, target).contents, app_ran=False))
    older_faults = (_fault(partial(verify, series, one)) for one in older if everything)
    return newest, fault, list(filter(None, older_faults))


def _fault(check: Callable[[], object]) -> str | None:
    try:
        check()
    except Damaged as error:
        return error.message
    return None
