"""Gives a new instance its first snapshot, made of another instance's data."""

from pathlib import Path

from carlos.model.records import DataStatus
from carlos.model.snapshots import Contents, Occasion, Snapshot
from carlos.model.times import DAY
from carlos.storage.snapshots.capture import Order, capture
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.transfer import upload
from carlos.storage.snapshots.tree import survey


def store_first_snapshot(
    root: Path, contents: Contents, about: dict[str, str], series: Series, now: float
) -> DataStatus:
    """Save a directory at rest, and return the status with which a first wake fetches it."""
    order = Order(
        root=root,
        snapshot=Snapshot(1, 1, int(now), Occasion.COPIED),
        series=series,
        known=contents,
        about=about,
        at_rest=survey(root).fingerprint,
        accepts_damage=True,
        may_pack=True,
        moment=int(now * 1000),
    )
    captured = capture(order, out := root.with_name("out"))
    upload(series, captured.snapshot, out)
    return DataStatus(
        holds_data=captured.contents.has_files,
        databases=list(captured.contents.databases),
        dropped=True,
        stored=captured.snapshot.name,
        number=captured.snapshot.number,
        drill_due=now + DAY,
        confirmed_epoch=captured.snapshot.epoch,
    )
