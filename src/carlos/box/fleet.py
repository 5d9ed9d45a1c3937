"""What a box needs before it may join a fleet, and the parts that it then has besides."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from carlos.activator import Standings
from carlos.backup import Stock
from carlos.blobs import S3Store, Store, StoreDown
from carlos.box.options import Options
from carlos.converge import Claims, Handovers, Mover
from carlos.core.errors import BadInput, CarlosError, Conflict
from carlos.fleet import Fleet
from carlos.operations import fleet as fleet_operations
from carlos.operations.context import Context
from carlos.snapshots import Litestream
from carlos.system.tasks import Bell, Tasks, repeat

log = logging.getLogger(__name__)

_INSTALL = "install Litestream 0.5.10 or newer on the box's PATH"


def check_standing(options: Options, store: Store) -> None:
    """That the directory, the store and the options are all for one box or all for a fleet."""
    layout, has_litestream = options.layout, Litestream.for_store(store) is not None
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
        if isinstance(store, S3Store) and not has_litestream:
            log.warning("awake databases are saved only every 5 minutes; %s", _INSTALL)
    elif layout.catalog.exists():
        raise Conflict(
            f"{layout.root} holds a single box",
            "pass an empty --data, and see `carlos fleet import`",
        )
    elif not isinstance(store, S3Store):
        raise BadInput(
            f"the store {store} is a local directory", "a fleet needs --store s3://BUCKET"
        )
    elif not has_litestream:
        raise CarlosError("a fleet needs Litestream, which is missing", _INSTALL)


@asynccontextmanager
async def taking_part(box: Context, fleet: Fleet, standings: Standings) -> AsyncIterator[None]:
    converger, loops = box.converger, Tasks()
    claims = Claims(fleet, converger, standings, box.timers, box.storage, box.clock)
    handovers = Handovers(fleet, converger, box.activator, standings, box.timers, box.storage)
    mover = Mover(fleet, box.declared, claims, handovers, box.clock)
    stock = Stock(box.declared, box.catalog, box.shelf, box.runtime, box.layout)
    fleet.roster.listeners.append(mover.bell.ring)
    converger.listeners += [fleet.roster.changed.send, mover.bell.ring, stock.bell.ring]
    box.more_checks.append(partial(fleet_operations.check, box))
    box.more_checks.append(partial(fleet_operations.check_etcd, box))

    def stop_uploading() -> None:
        box.storage.uploader.barred = StoreDown("this box has lost its lease")

    fleet.on_lost.append(stop_uploading)
    await fleet.note_store(box.storage.services.store)
    loops.spawn(mover.run(), "the mover")
    loops.spawn(stock.run(), "the stock of releases")
    loops.spawn(box.keyring.heed_other_boxes(), "watching tokens")
    loops.spawn(repeat(box.timers.publish_late, Bell(), "timers' status"), "timers' status")
    try:
        yield
    finally:
        await loops.cancel()
