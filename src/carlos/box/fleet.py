"""What a box needs before it may join a fleet, and the parts that it then has besides."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from carlos.backup import Stock
from carlos.blobs import S3Store, Store
from carlos.box.options import Options
from carlos.core.errors import BadInput, Conflict
from carlos.engine.claims import Claims
from carlos.engine.mover import Mover
from carlos.fleet import Fleet
from carlos.operations import fleet as fleet_operations
from carlos.operations.context import Context
from carlos.system.tasks import Bell, Tasks, repeat


def check_standing(options: Options, store: Store) -> None:
    """That the directory, the store and the options are all for one box or all for a fleet."""
    layout = options.layout
    if layout.imported.exists():
        raise Conflict(
            f"the box in {layout.root} has been imported into a fleet",
            f"to run this copy too, delete {layout.imported}",
        )
    if options.fleet is None:
        if layout.disk.exists():
            raise Conflict(
                f"{layout.root} belongs to a fleet", "pass its --etcd, --box and --advertise"
            )
    elif layout.catalog.exists():
        raise Conflict(
            f"{layout.root} holds a single box",
            "pass an empty --data, and see `carlos fleet import`",
        )
    elif not isinstance(store, S3Store):
        raise BadInput(
            f"the store {store} is a local directory", "a fleet needs --store s3://BUCKET"
        )


@asynccontextmanager
async def taking_part(box: Context, fleet: Fleet) -> AsyncIterator[None]:
    reconciler, loops = box.reconciler, Tasks()
    claims = Claims(fleet, reconciler, box.timers, box.instances)
    mover = Mover(fleet, box.declared, claims, box.instances)
    stock = Stock(box.declared, box.catalog, box.shelf, box.runtime, box.layout)
    fleet.roster.listeners.append(mover.bell.ring)
    reconciler.listeners += [fleet.roster.changed.send, mover.bell.ring, stock.bell.ring]
    box.more_checks.append(partial(fleet_operations.check, box))
    box.more_checks.append(partial(fleet_operations.check_etcd, box))
    await fleet.note_store(box.services.store)
    loops.spawn(mover.run(), "the mover")
    loops.spawn(stock.run(), "the stock of releases")
    loops.spawn(box.keyring.heed_other_boxes(), "watching tokens")
    loops.spawn(repeat(box.timers.publish_late, Bell(), "timers' status"), "timers' status")
    try:
        yield
    finally:
        await loops.cancel()
