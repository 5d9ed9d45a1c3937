"""Which store a box uses, and whether it may."""

import logging
import os
from collections.abc import Awaitable, Callable
from functools import partial

from carlos.base import files
from carlos.base.jobs import Priority
from carlos.base.layout import Layout
from carlos.db.catalog import keys
from carlos.db.catalog.interface import ABSENT, Catalog, commit_all, load, load_all
from carlos.model.errors import BadInput, StoreDown, StoreRefused
from carlos.model.records import DataStatus, Identity
from carlos.storage.services import Services
from carlos.storage.snapshots import marker
from carlos.storage.store import MARKER, DirectoryStore, Store, parse_store

log = logging.getLogger(__name__)


class NotOurs(StoreRefused):
    pass


def chosen_store(layout: Layout, given: str | None) -> Store:
    """The store that was given, or else the last one, so a forgotten --store changes nothing."""
    address = _remembered(layout) if given is None else given
    store = None if address is None else parse_store(address, os.environ)
    if store is None or str(store) == str(layout.default_store):
        return DirectoryStore(layout.default_store)
    if isinstance(store, DirectoryStore) and (
        layout.root.is_relative_to(store.root)
        or any(map(store.root.is_relative_to, (layout.box, layout.apps)))
    ):
        raise BadInput(f"the store {store} overlaps the box's own files", "choose another --store")
    return store


def refuse_anothers_store(layout: Layout, store: Store) -> None:
    """Raise NotOurs if a new box is given a store that belongs to another.

    This runs before the box makes its catalog, because --recover needs an empty directory.
    """
    is_new_directory = isinstance(store, DirectoryStore) and not store.root.exists()
    if not (layout.catalog.exists() or is_new_directory) and marker.owner_of(store):
        raise _anothers(store)


async def attach(services: Services) -> Identity:
    """Claim the store for this box, and remember its address. Returns the box's identity.

    A store that has served before may be down. Any other fault stops the start.
    """
    layout, store, catalog = services.layout, services.store, services.catalog
    await catalog.commit(
        conditions={keys.BOX: ABSENT}, puts={keys.BOX: Identity(id=files.new_id())}
    )
    identity = await load(catalog, keys.BOX, Identity)
    assert identity is not None
    familiar = _remembered(layout) == str(store)
    if isinstance(store, DirectoryStore) and not familiar:
        files.make_directory(store.root)
    try:
        await hold_claim(services, identity.record, partial(_forget_what_was_stored, catalog))
    except StoreDown as error:
        if isinstance(error, StoreRefused) or not familiar:
            raise
        log.warning("%s; starting without it", error)
    if str(store) == str(layout.default_store):
        # The default store's path is not remembered, because it moves with the data directory.
        layout.attachment.unlink(missing_ok=True)
    elif not familiar:
        files.write(layout.attachment, os.fsencode(str(store)))
    return identity.record


async def hold_claim(
    services: Services, identity: Identity, on_empty: Callable[[], Awaitable[None]]
) -> None:
    store, ours = services.store, marker.Owner(identity.id, identity.epoch)
    owner = await services.jobs.run(Priority.URGENT, marker.owner_of, store)
    if owner is None:
        if _remembered(services.layout) == str(store):
            raise StoreDown(
                f"the store {store} has lost its {MARKER}",
                f"mount it or, to fill it anew, delete {services.layout.attachment} "
                "and restart with --store",
            )
        await on_empty()
    elif owner.box != ours.box:
        raise _anothers(store)
    elif owner.epoch > ours.epoch:
        raise NotOurs(
            f"this box has been recovered elsewhere from the store {store}",
            "to run this copy too, give it another --store",
        )
    if owner != ours:
        await services.jobs.run(Priority.URGENT, marker.claim, store, ours)


def _anothers(store: Store) -> NotOurs:
    return NotOurs(
        f"the store {store} belongs to another box",
        "pass --recover with an empty --data to bring that box back, --etcd if it is a fleet's, "
        "or choose another --store",
    )


def _remembered(layout: Layout) -> str | None:
    return os.fsdecode(layout.attachment.read_bytes()) if layout.attachment.exists() else None


async def _forget_what_was_stored(catalog: Catalog) -> None:
    """Clear each instance's stored snapshot in the catalog, so that all are saved anew."""
    statuses = await load_all(catalog, keys.data(), DataStatus)
    await commit_all(
        catalog,
        {
            status.key: status.record.but(stored=None, replica=None, last_entry=0)
            for status in statuses
        },
    )
