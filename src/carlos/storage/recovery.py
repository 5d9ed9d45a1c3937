"""`serve --recover`: a whole box, out of its store and onto an empty data directory.

Instances' data is not fetched here. Each is marked as dropped, and its first wake fetches it.
"""

import logging
from contextlib import closing
from pathlib import Path

from carlos.base import files
from carlos.base.layout import Layout
from carlos.base.vault import Vault
from carlos.db.catalog import keys
from carlos.db.catalog.interface import Catalog, commit_all, delete_all, list_all, load, load_all
from carlos.db.catalog.sqlite import SqliteCatalog
from carlos.model.errors import BadInput, CarlosError, Conflict, Damaged
from carlos.model.fleet import LEASE
from carlos.model.records import DataStatus, Identity, InstanceRecord, Notice, Record, Replica
from carlos.model.snapshots import Occasion, Snapshot
from carlos.model.times import format_time
from carlos.storage.box_files import BOX_SERIES, METERS
from carlos.storage.log.history import is_later, is_log_ahead, newest_entry
from carlos.storage.releases import fetch_release
from carlos.storage.snapshots import marker
from carlos.storage.snapshots.replicas import newest_replica
from carlos.storage.snapshots.restore import restore_newest
from carlos.storage.snapshots.series import Series
from carlos.storage.store import Store

log = logging.getLogger(__name__)


async def recover(layout: Layout, store: Store, key: Path | None, now: float) -> None:
    """The catalog is put in place last, so an interrupted recovery can simply be repeated."""
    if layout.catalog.exists():
        raise Conflict(
            f"{layout.root} already holds a box", "drop --recover, or pass an empty --data"
        )
    if str(store) == str(layout.default_store) and not layout.default_store.exists():
        raise BadInput("--recover needs the old box's --store")
    owner = marker.owner_of(store)
    fetched = layout.incoming / "box"
    try:
        restored = restore_newest(Series(store, BOX_SERIES), fetched)
    except Damaged as error:
        raise CarlosError(
            f"cannot recover a box from {store}: {error}", "check --store; a fleet's needs --etcd"
        ) from None

    vault = Vault.open(key or layout.secret_key, create=key is None)
    with closing(SqliteCatalog(fetched / layout.catalog.name)) as catalog:
        identity = await load(catalog, keys.BOX, Identity)
        assert identity is not None
        epoch = max(identity.record.epoch, owner.epoch if owner else 0) + 1
        await catalog.commit(puts={keys.BOX: identity.record.but(epoch=epoch)})
        instances = await _take_over(catalog, store, vault, now, key_given=key is not None)
        for entry in (await list_all(catalog, keys.RELEASES)).entries:
            _fetch_release(layout, store, entry.key.removeprefix(keys.RELEASES))
    if key:
        files.write(layout.secret_key, key.read_bytes())
    _recover_meter_and_audit(layout, store, identity.record)
    _install(fetched, layout.registry, layout.catalog)
    moment = format_time(restored.snapshot.taken_at)
    log.info("recovered the box as of %s from %s, with %d instances", moment, store, instances)


def _recover_meter_and_audit(layout: Layout, store: Store, identity: Identity) -> None:
    """Restore the meter and the audit log if possible. The apps come back without them."""
    fetched = layout.incoming / "meter"
    try:
        restore_newest(Series(store, f"{METERS}/{identity.id}"), fetched)
    except Damaged as error:
        log.error("the meter and the audit log are lost, and start empty: %s", error)
    else:
        _install(fetched, layout.meter, layout.audit)


def _install(fetched: Path, *databases: Path) -> None:
    for path in databases:
        for suffix in ("-wal", "-shm"):
            path.with_name(path.name + suffix).unlink(missing_ok=True)
        files.publish(fetched / path.name, path)


async def recover_fleet(store: Store, now: float, catalog: Catalog) -> None:
    """After etcd has gone back to a backup: the store is newer, and so is trusted over it."""
    if (await catalog.page(keys.presence(), limit=1)).entries:
        raise Conflict(
            "--recover needs every other box to be down", f"stop them, and wait {LEASE}s"
        )
    await delete_all(catalog, keys.owner())
    records = await load_all(catalog, keys.INSTANCES, InstanceRecord)
    for record in (stored.record for stored in records):
        known = await load(catalog, keys.data(record.id), DataStatus)
        status = _recovered(known.record if known else DataStatus(), store, record, now)
        await catalog.commit(puts={keys.data(record.id): status})
    log.info("recovered the data of %d instances from %s", len(records), store)


async def _take_over(
    catalog: Catalog, store: Store, vault: Vault, now: float, *, key_given: bool
) -> int:
    """Raise every epoch, so that nothing which the old box still holds or uploads can win."""
    writes: dict[str, Record] = {}
    living = await load_all(catalog, keys.INSTANCES, InstanceRecord)
    for stored in (*living, *await load_all(catalog, keys.kept(), InstanceRecord)):
        record = stored.record
        known = await load(catalog, keys.data(record.id), DataStatus)
        status = _recovered(known.record if known else DataStatus(), store, record, now)
        if not (record.key_lost or vault.opens(record.sealed_admin_token)):
            if key_given:
                raise BadInput("--key is not this box's key", "expected its box/secret.key")
            writes[stored.key] = record.but(key_lost=True)
            text = "recovered without the box's key, so its token and instance key are new"
            status = status.but(notices=[*status.notices, Notice(at=now, text=text)])
        writes[keys.data(record.id)] = status
    await commit_all(catalog, writes)
    return len(living)


def _recovered(status: DataStatus, store: Store, record: InstanceRecord, now: float) -> DataStatus:
    series = Series.of_instance(store, record.id).with_status(status)
    snapshots = series.stored()
    last, newest = newest_entry(series), next(iter(snapshots), None)
    entry = last if last and (newest is None or is_later(series, last, newest)) else None
    epoch = max(
        [status.epoch, entry.chain.epoch if entry else 0, *(one.epoch for one in snapshots)]
    )
    replica = _replica_to_use(status, snapshots, newest_replica(series), epoch)
    status = status.but(
        epoch=max(epoch, replica.epoch if replica else 0) + 1, replica=None, unsearched=None
    )
    if not (snapshots or replica or entry):
        return status.but(stored=None)
    number = max([status.number, *(snapshot.number for snapshot in snapshots)])
    held = "what Litestream had shipped"
    if entry:
        held = f"that of {format_time(entry.moment / 1000, milliseconds=True)}"
    elif not replica:
        held = f"that of {format_time(snapshots[0].taken_at)} (snapshot {snapshots[0].number})"
    return status.but(
        stored=snapshots[0].name if snapshots else None,
        number=number,
        replica=replica and replica.but(after=number, until=replica.until or now),
        holds_data=True,
        dropped=True,
        log_is_ahead=is_log_ahead(series, entry, newest),
        last_entry=max(status.last_entry, last.moment if last else 0),
        drill_due=status.drill_due or now,
    ).with_notice(Notice(at=now, text=f"the box was recovered, so the data is {held}"))


def _replica_to_use(
    status: DataStatus, snapshots: list[Snapshot], newest: Replica | None, epoch: int
) -> Replica | None:
    """The Litestream replica that is newer than the snapshots, if there is one.

    A replica of an earlier epoch holds data that has been replaced, unless a takeover kept it.
    """
    if newest and newest.epoch >= epoch:
        parks = (
            one for one in snapshots if one.epoch >= newest.epoch and one.occasion == Occasion.PARK
        )
        return None if any(park.number > newest.after for park in parks) else newest
    kept = status.replica
    if kept and kept.epoch < status.epoch and all(one.epoch <= kept.epoch for one in snapshots):
        return kept
    return None


def _fetch_release(layout: Layout, store: Store, release: str) -> None:
    try:
        fetch_release(layout, store, *release.split("/"))
    except Damaged as error:
        log.error("release %s is lost, and must be deployed again: %s", release, error)
