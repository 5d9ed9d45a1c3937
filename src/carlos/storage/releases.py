"""Releases in the store, by which they reach the other boxes of a fleet, or a recovered one."""

import time
from pathlib import Path

from carlos.base import files
from carlos.base.layout import Layout
from carlos.model.snapshots import Occasion, Snapshot
from carlos.storage.snapshots.capture import Order
from carlos.storage.snapshots.restore import restore_newest
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.transfer import mirror
from carlos.storage.store import Store

RELEASES = "releases"


def send_release(layout: Layout, root: Path, store: Store, app_id: str, release_id: str) -> None:
    """Upload a release to the store. This blocks."""
    files.make_directory(work := layout.incoming / files.new_id())
    unnamed = Snapshot(1, 0, int(time.time()), Occasion.ONLINE)
    try:
        mirror(Order(root, unnamed, _series(store, app_id, release_id)), work)
    finally:
        files.remove_tree(work)


def fetch_release(layout: Layout, store: Store, app_id: str, release_id: str) -> None:
    """Download a release from the store. This blocks, and raises Damaged."""
    fetched, place = layout.incoming / files.new_id(), layout.release(app_id, release_id)
    try:
        restore_newest(_series(store, app_id, release_id), fetched)
        files.remove_tree(place)
        files.publish(fetched, place)
    finally:
        files.remove_tree(fetched)


def _series(store: Store, app_id: str, release_id: str) -> Series:
    return Series(store, f"{RELEASES}/{app_id}/{release_id}")
