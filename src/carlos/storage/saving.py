"""Taking an instance's snapshots into its outbox, and from there into the store."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from carlos.base.jobs import Priority
from carlos.base.tasks import in_thread, uninterrupted
from carlos.model.errors import Damaged
from carlos.model.instance.messages import Capture, Captured, Found
from carlos.model.records import DataStatus
from carlos.model.snapshots import Snapshot
from carlos.storage.local import Label
from carlos.storage.log.history import is_log_ahead, newest_entry
from carlos.storage.log.thinning import thin_log
from carlos.storage.services import Data
from carlos.storage.snapshots.capture import Order, capture
from carlos.storage.snapshots.replicas import erase_replicas, newest_replica
from carlos.storage.snapshots.restore import verify
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.transfer import thin, upload
from carlos.storage.snapshots.tree import survey


async def take_snapshot(
    data: Data, work: Capture, version: str | None, writers: Collection[int], *, may_pack: bool
) -> Captured | None:
    """Capture the local copy into the outbox. Returns None if there has never been any data.

    `version` is that of the release which last served from the data.
    """
    status, paths, label = data.status, data.paths, await data.label()
    if not (status.holds_data or status.stored or await in_thread(_has_anything, data)):
        return None
    if work.is_afresh:
        paths.basis.unlink(missing_ok=True)
    if version:
        label = label.but(about=label.about | {"version": version})
    order = Order(
        root=paths.data,
        snapshot=Snapshot(label.epoch, work.number, work.moment // 1000, work.occasion),
        series=data.series,
        stored=data.stored,
        basis=None if work.is_afresh else paths.basis,
        known=label.contents,
        about=label.about | {"host": data.record.host},
        at_rest=work.at_rest,
        size=work.size,
        accepts_damage=True,
        is_afresh=work.is_afresh,
        is_forced=work.is_forced,
        may_pack=may_pack,
        moment=work.moment,
        writers=writers,
    )
    priority = Priority.URGENT if work.is_urgent else Priority.BACKGROUND
    with data.services.workspace() as directory:
        captured = await data.services.jobs.run(priority, capture, order, out := directory / "out")
        await uninterrupted(in_thread(_publish, data, captured, out, label, work.at_rest))
    return captured


def _has_anything(data: Data) -> bool:
    return survey(data.paths.data).has_files or bool(data.series.waiting())


def _publish(data: Data, captured: Captured, out: Path, label: Label, at_rest: str | None) -> None:
    if captured.is_new:
        data.local.enqueue(out, captured.snapshot)
    label = label.but(contents=captured.contents, fingerprint=at_rest, rot=None)
    if at_rest:
        data.local.mark_parked(label.but(snapshot=captured.snapshot.name))
    else:
        data.local.write_label(label.but(snapshot=None))


async def send(data: Data, snapshot: Snapshot, priority: Priority) -> None:
    """Upload a snapshot from the outbox. One that raises Damaged has been removed from there."""
    source = data.paths.outbox / snapshot.name
    try:
        await data.services.jobs.run(priority, upload, data.series, snapshot, source)
    except Damaged:
        await dequeue(data, snapshot.number)
        raise
    await uninterrupted(in_thread(data.local.note_stored, snapshot))


async def dequeue(data: Data, up_to: int) -> None:
    with data.services.workspace() as trash:
        await in_thread(data.local.dequeue, up_to, trash)


async def read_back(data: Data, snapshot: Snapshot) -> None:
    """Verify a snapshot as the store has it. Raises Damaged."""
    in_store = replace(data.series, outbox=None)
    await data.services.jobs.run(Priority.TRANSFER, verify, in_store, snapshot)


def thin_store(series: Series, status: DataStatus, now: float) -> None:
    thin(series, status.epoch, also_keep=thin_log(series, status.epoch, now))
    in_use = [status.replica.name] if status.replica else []
    erase_replicas(series, status.epoch, [*in_use, *status.spared])


def search_store(series: Series, status: DataStatus) -> Found:
    """Find what a lost box put in the store that the catalog does not name."""
    found, entry = _unrecorded(series, status), newest_entry(series)
    has_log = is_log_ahead(series, entry, found.snapshot or Snapshot.named(status.stored))
    return replace(found, has_log=has_log, last_entry=entry.moment if entry else 0)


def _unrecorded(series: Series, status: DataStatus) -> Found:
    """Find a snapshot or a replica that a lost box stored and the catalog does not name.

    A box that is cut off from etcd goes on saving to the store, but cannot record that.
    """
    assert status.unsearched is not None
    epoch, lost_at = status.unsearched
    replica, known = newest_replica(series), status.replica
    is_newer = replica and replica.name > (known.name if known else "")
    if replica and is_newer and replica.epoch == epoch and replica.after >= status.number:
        return Found(None, replica)
    if known and known.epoch == epoch:
        return Found(None, None)
    for snapshot in series.listed():
        is_unrecorded = snapshot.epoch == epoch and snapshot.number > status.number
        if is_unrecorded and snapshot.taken_at <= lost_at:
            return Found(snapshot, None)
    return Found(None, None)
