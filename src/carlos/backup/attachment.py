"""Which store a box uses."""

import logging
import os

from carlos.blobs import DirectoryStore, Store, StoreDown, StoreRefused, parse_store
from carlos.catalog import ABSENT, Catalog, commit_all, keys, load, load_all
from carlos.core.errors import BadInput
from carlos.core.records import DataStatus, Identity
from carlos.snapshots import marker
from carlos.system import files
from carlos.system.helpers import Helpers, Lane
from carlos.system.layout import Layout

log = logging.getLogger(__name__)


def chosen_store(layout: Layout, given: str | None) -> Store:
    """The last choice holds, so that a forgotten option does not send snapshots elsewhere."""
    address = _remembered(layout) if given is None else given
    if address is None:
        return DirectoryStore(layout.default_store)
    store = parse_store(address, os.environ)
    if isinstance(store, DirectoryStore) and (
        layout.root.is_relative_to(store.root)
        or any(map(store.root.is_relative_to, (layout.box, layout.apps)))
    ):
        raise BadInput(f"the store {store} overlaps the box's own files", "choose another --store")
    return store


def refuse_anothers_store(layout: Layout, store: Store) -> None:
    """Before a new box has made a catalog, which would stand in the way of --recover."""
    if not layout.catalog.exists() and (
        not isinstance(store, DirectoryStore) or store.root.exists()
    ):
        marker.is_unclaimed(store, None)


async def attach(layout: Layout, store: Store, catalog: Catalog, helpers: Helpers) -> Identity:
    """A store that has served before may be down. Any other fault stops the start."""
    await catalog.commit(
        conditions={keys.BOX: ABSENT}, puts={keys.BOX: Identity(id=files.new_id())}
    )
    stored = await load(catalog, keys.BOX, Identity)
    assert stored is not None
    identity, is_default = stored.record, store == DirectoryStore(layout.default_store)
    familiar = _remembered(layout) == str(store)
    try:
        if isinstance(store, DirectoryStore) and not familiar:
            files.make_directory(store.root)
        unclaimed = await helpers.run(Lane.URGENT, marker.is_unclaimed, store, identity.id)
    except StoreDown as error:
        if isinstance(error, StoreRefused) or not familiar:
            raise
        log.warning("%s; starting without it", error)
        return identity
    if unclaimed:
        await _forget_what_was_stored(catalog)
        await helpers.run(Lane.URGENT, marker.claim, store, identity.id)
    if is_default:
        layout.attachment.unlink(missing_ok=True)  # the data directory may move, and it with it
    elif not familiar:
        files.write(layout.attachment, os.fsencode(str(store)))
    return identity


def _remembered(layout: Layout) -> str | None:
    return os.fsdecode(layout.attachment.read_bytes()) if layout.attachment.exists() else None


async def _forget_what_was_stored(catalog: Catalog) -> None:
    """Every local copy is then saved anew."""
    statuses = await load_all(catalog, keys.data(), DataStatus)
    await commit_all(catalog, {status.key: status.record.but(stored=None) for status in statuses})
