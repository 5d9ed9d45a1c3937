"""Saving the box's own files to the store, and erasing what was purged."""

from pathlib import Path

from carlos.base.jobs import Priority
from carlos.base.layout import Layout
from carlos.db.catalog import keys
from carlos.db.catalog.interface import list_all
from carlos.model.snapshots import Contents, Occasion, Snapshot
from carlos.storage.services import Services
from carlos.storage.snapshots.capture import Order
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.transfer import mirror

BOX_SERIES = "box"
METERS = "meters"  # below it, a series of each box's meter and audit log


async def erase_purged(services: Services) -> None:
    for entry in (await list_all(services.catalog, keys.purged())).entries:
        series = Series.of_instance(services.store, entry.key.removeprefix(keys.purged()))
        await services.jobs.run(Priority.TRANSFER, series.erase)
        await services.catalog.commit(deletes=[entry.key])


async def mirror_meter_and_audit(
    services: Services, source: Layout, name: str, epoch: int = 1
) -> None:
    databases = source.meter.name, source.audit.name
    await mirror_to_store(
        services, source.box, f"{METERS}/{name}", epoch, databases, Priority.TRANSFER
    )


async def mirror_to_store(
    services: Services,
    root: Path,
    prefix: str,
    epoch: int = 1,
    only: tuple[str, ...] | None = None,
    priority: Priority = Priority.URGENT,
) -> None:
    """Save `root` to the store as a snapshot, or just the databases that `only` names."""
    order = Order(
        root=root,
        snapshot=Snapshot(epoch, 0, int(services.clock.utc()), Occasion.ONLINE),
        series=Series(services.store, prefix),
        known=Contents(only or ()),
        only=only,
    )
    with services.workspace() as work:
        await services.jobs.run(priority, mirror, order, work)
