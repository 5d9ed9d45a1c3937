"""Putting snapshots into the store, and taking old ones out."""

import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from carlos.base import files
from carlos.base.progress import Stage
from carlos.model.errors import Damaged
from carlos.model.snapshots import THIN_EVERY, Snapshot, retained
from carlos.storage.snapshots import chunks
from carlos.storage.snapshots.capture import Order, capture
from carlos.storage.snapshots.manifest import MANIFEST, Manifest
from carlos.storage.snapshots.series import Series

_PARALLEL_PUTS = 4


def upload(series: Series, snapshot: Snapshot, source: Path) -> None:
    """Send a snapshot's chunks, and then the manifest that publishes it. A repeat carries on."""
    if (manifest := Manifest.at(source / MANIFEST, snapshot)) is None:
        raise Damaged(f"the manifest of {snapshot} was damaged before its upload")

    def send(path: Path) -> int:
        stored = path.read_bytes()
        if chunks.decode(path.name, stored) is None:
            raise Damaged(f"a chunk of {snapshot} was damaged before its upload")
        series.store.put(series.chunk_key(snapshot.epoch, path.name), stored)
        path.unlink()
        return len(stored)

    names = manifest.chunks
    unsent = [path for path in source.iterdir() if path.name in names]
    stage = Stage("uploading", sum(path.stat().st_size for path in unsent))
    with ThreadPoolExecutor(_PARALLEL_PUTS) as pool:
        for size in pool.map(send, unsent):
            stage.advance(size)
    if {series.chunk_key(snapshot.epoch, name) for name in names} - series.chunk_keys():
        raise Damaged(f"the store has lost chunks that {snapshot} builds on")
    series.store.put(series.manifest_key(snapshot), (source / MANIFEST).read_bytes())


def thin(series: Series, epoch: int = sys.maxsize, also_keep: Collection[int] = ()) -> None:
    """Apply retention up to this epoch, in which no upload to the series may be under way."""
    stored = [snapshot for snapshot in series.listed() if snapshot.epoch <= epoch]
    valid = {*series.stored()}
    # What a lost box uploaded late is not valid. It is never restored, but it is kept.
    kept = retained({*stored} & valid) | {*stored} - valid
    kept |= {snapshot for snapshot in stored if snapshot.number in also_keep}
    needed: set[str] = set()
    unreadable = False
    for snapshot in (*kept, *series.waiting()):
        try:
            names = series.manifest(snapshot).chunks
        except Damaged:
            unreadable = True  # any chunk could belong to it, so none is deleted
        else:
            needed.update(series.chunk_key(snapshot.epoch, name) for name in names)
    series.store.delete([series.manifest_key(old) for old in stored if old not in kept])
    if not unreadable:
        unused = series.chunk_keys() - needed
        series.store.delete([key for key in unused if _epoch_of(key) <= epoch])


def _epoch_of(chunk_key: str) -> int:
    directory = chunk_key.split("/")[-2]
    return int(directory) if directory.isdecimal() else 0


def mend_manifest(series: Series, snapshot: Snapshot, local: Path) -> bool:
    """Put a sound local copy in place of a damaged or missing one. Returns whether it did."""
    if Manifest.at(local, snapshot) is None:
        return False
    key, encoded = series.manifest_key(snapshot), local.read_bytes()
    if mended := series.store.get(key) != encoded:
        series.store.put(key, encoded)
    return mended


def mirror(order: Order, work: Path) -> None:
    """Capture and upload in one go, as the next of its series. For the box's own files."""
    series, basis = order.series, work / "basis"
    newest = next(iter(series.stored()), None)
    if newest:
        basis.write_bytes(series.store.get(series.manifest_key(newest)) or b"")
    unnamed = replace(order.snapshot, number=newest.number + 1 if newest else 1)
    # Every so often nothing is taken on trust, which heals what the store has lost.
    afresh = unnamed.number % THIN_EVERY == 0
    order = replace(order, snapshot=unnamed, stored=newest, basis=None if afresh else basis)
    try:
        _send(order, work / "out")
    except Damaged:
        files.remove_tree(work / "out")
        _send(replace(order, basis=None), work / "out")
    if afresh:
        thin(series)


def _send(order: Order, out: Path) -> None:
    if (taken := capture(order, out)).is_new:
        upload(order.series, taken.snapshot, out)
