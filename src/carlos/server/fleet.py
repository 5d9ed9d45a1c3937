"""Checks a box's options for a fleet, and runs the loops that only a fleet's boxes have."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from carlos.base.tasks import Tasks, Wakeup, repeat
from carlos.control.context import Context
from carlos.control.operations import fleet as fleet_operations
from carlos.engine.fleet.claims import Claims
from carlos.engine.fleet.membership import Fleet
from carlos.engine.fleet.mover import Mover
from carlos.engine.fleet.prebuild import Prebuilder
from carlos.model.errors import BadInput, Conflict
from carlos.server.options import Options
from carlos.storage.store import S3Store, Store


def check_fleet_options(options: Options, store: Store) -> None:
    """Refuse a directory or a store that does not suit the choice of single box or fleet."""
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
    prebuilder = Prebuilder(box.declared, box.catalog, box.local_releases, box.runtime, box.layout)
    fleet.view.listeners.append(mover.wakeup.set)
    reconciler.listeners += [fleet.view.changed.send, mover.wakeup.set, prebuilder.wakeup.set]
    box.more_checks.append(partial(fleet_operations.check, box))
    box.more_checks.append(partial(fleet_operations.check_etcd, box))
    await fleet.note_store(box.services.store)
    loops.spawn(mover.run(), "the mover")
    loops.spawn(prebuilder.run(), "the prebuilder")
    loops.spawn(box.keyring.heed_other_boxes(), "watching tokens")
    loops.spawn(repeat(box.timers.publish_late, Wakeup(), "timers' status"), "timers' status")
    try:
        yield
    finally:
        await loops.cancel()
