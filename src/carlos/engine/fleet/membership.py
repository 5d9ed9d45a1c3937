"""Joining the fleet, and leaving it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from carlos import __version__
from carlos.base import files
from carlos.base.layout import Layout
from carlos.base.machine import place_of, total_memory
from carlos.base.process.watchdog import Watchdog
from carlos.base.tasks import Tasks, first_of
from carlos.base.vault import Vault
from carlos.db.catalog import keys
from carlos.db.catalog.etcd import EtcdCatalog, Fenced
from carlos.db.catalog.gateway import Etcd, EtcdDown, EtcdRefused
from carlos.db.catalog.interface import ABSENT, Catalog, load, load_all
from carlos.engine.fleet.calls import Calls
from carlos.engine.fleet.lease import Lease, revoke, until_ended
from carlos.engine.fleet.link import LinkKeys
from carlos.engine.fleet.restored_etcd import Progress
from carlos.engine.fleet.view import FleetView
from carlos.model.addresses import Address
from carlos.model.errors import BadInput, CarlosError, Conflict
from carlos.model.fleet import LEASE, BoxRecord, FleetSettings, Presence
from carlos.model.names import box_name
from carlos.model.records import Record
from carlos.storage.snapshots import manifest
from carlos.storage.store import Store

log = logging.getLogger(__name__)

_MEMORY_OF_AN_INSTANCE = 100 * 10**6
_RETRY_AFTER = 0.5


@dataclass(frozen=True)
class Joining:
    """The options with which a box joins a fleet."""

    etcd: Etcd
    name: str
    address: Address
    listen: Address
    capacity: int
    key: Path | None

    @classmethod
    def of(
        cls,
        etcd: Etcd,
        name: str,
        advertise: str,
        listen: str | None,
        max_awake: int | None,
        key: Path | None,
    ) -> "Joining":
        address = Address.parse(advertise)
        if not address.port or address.from_this_machine() != address:
            raise BadInput(
                f"no other box could reach {address}", "--advertise a real address and port"
            )
        capacity = max_awake or max(1, total_memory() // _MEMORY_OF_AN_INSTANCE)
        return cls(etcd, box_name(name), address, Address.parse(listen or advertise), capacity, key)


@dataclass
class Fleet:
    """This box's place in a fleet, for as long as one lease lasts."""

    me: BoxRecord
    catalog: EtcdCatalog
    view: FleetView
    lease: Lease
    link: LinkKeys
    calls: Calls
    lost: asyncio.Event = field(default_factory=asyncio.Event)  # the lease
    on_lost: list[Callable[[], None]] = field(default_factory=list)
    is_reloading: bool = False  # so the lease is left for the next process
    _has_started: bool = False

    def owns(self, instance_id: str) -> bool:
        """Whether the fleet view shows this box as the instance's owner."""
        peer = self.view.owner_of(instance_id)
        return peer is not None and peer.name == self.me.name

    async def commit_surely(self, conditions: dict[str, int], puts: dict[str, Record]) -> bool:
        """Commit a change of owner, and retry until its outcome is known or the lease is lost.

        Returns False if the commit did not apply, or another box has written over it since.
        """
        is_repeat = False
        while True:
            try:
                if await self.catalog.commit(conditions=conditions, puts=puts):
                    return True
                key, record = next(iter(puts.items()))
                now = await self.catalog.get(key) if is_repeat else None
                return now is not None and now.value == record.model_dump_json()
            except EtcdDown:
                pass
            except EtcdRefused as refusal:
                if not (is_repeat or refusal.is_repeat):
                    raise
                await asyncio.sleep(_RETRY_AFTER)
            is_repeat = True

    async def note_store(self, store: Store) -> None:
        fleet_settings = await load(self.catalog, keys.FLEET_SETTINGS, FleetSettings)
        if fleet_settings and fleet_settings.record.store is None:
            await self.catalog.commit(
                puts={keys.FLEET_SETTINGS: fleet_settings.record.but(store=str(store))}
            )

    async def note_start(self) -> None:
        """Record that this box has started.

        Until then the record of its last stop stands, so a start that fails gives no instance away.
        """
        self._has_started = True
        stored = await load(self.catalog, key := keys.box_record(self.me.name), BoxRecord)
        box = self.me.but(draining=bool(stored and stored.record.draining))
        await self.catalog.commit(puts={key: box})

    async def note_stop(self, unsaved: list[str]) -> None:
        if self._has_started and not self.is_reloading:
            with suppress(CarlosError):
                box = self.me.but(stopped=True, unsaved=frozenset(unsaved))
                await self.catalog.commit(puts={keys.box_record(box.name): box})


@asynccontextmanager
async def joined(
    joining: Joining,
    layout: Layout,
    store: Store,
    window: float,
    recovery: Callable[[Catalog], Awaitable[None]] | None = None,
    earlier_lease: int | None = None,
) -> AsyncIterator[Fleet]:
    """Be part of the fleet inside this block.

    Leave it only once no instance has a process, because other boxes then take over at once.
    """
    async with AsyncExitStack() as stack:
        catalog = await stack.enter_async_context(EtcdCatalog.open(joining.etcd))
        progress = Progress(catalog, layout.progress)
        if not recovery:
            await progress.require_not_gone_back()
        vault = await _agree_with_settings(catalog, layout, store, joining.key)
        if recovery:
            await recovery(catalog)
            await progress.note_recovery()
        if not layout.disk.exists():
            files.write(layout.disk, files.new_id().encode())
        me = BoxRecord(
            name=joining.name,
            disk=layout.disk.read_text(),
            address=str(joining.address),
            window=window,
            capacity=joining.capacity,
            version=__version__,
            snapshot_format=manifest.FORMAT,
        )
        lease = Lease(catalog.gateway, stack.enter_context(closing(Watchdog(layout.running))))
        view, link, tasks = FleetView(catalog, me), LinkKeys(vault, layout.link, me.disk), Tasks()
        fleet = Fleet(me, catalog, view, lease, link, Calls(view, link))
        stack.push_async_callback(_end_lease, fleet)
        if not (earlier_lease and await _carry_on(fleet, earlier_lease)):
            place = place_of(layout.box)
            await _wait_for_old_leases(catalog, me, place)
            await lease.take()
            await _take_name(catalog, me, Presence(disk=me.disk, place=place, lease=lease.id))
        stack.push_async_callback(fleet.calls.close)
        stack.callback(progress.note)
        stack.push_async_callback(tasks.cancel)
        tasks.spawn(progress.keep_noting(), "noting the catalog's revision")
        tasks.spawn(_keep_lease(fleet), "the lease")
        tasks.spawn(view.run(), "the fleet view")
        await first_of(view.loaded.wait(), fleet.lost.wait())
        yield fleet


async def _carry_on(fleet: Fleet, lease_id: int) -> bool:
    """Take up this box's lease and presence after a reload, so that no other box sees it leave."""
    found = await load(fleet.catalog, key := keys.presence(fleet.me.name), Presence)
    if not (found and found.record.lease == lease_id and await fleet.lease.take_over(lease_id)):
        return False
    fleet.catalog.fence = {key: found.revision}
    return True


async def _end_lease(fleet: Fleet) -> None:
    if fleet.lease.id and not fleet.is_reloading:
        await revoke(fleet.catalog.gateway, fleet.lease.id)


async def _keep_lease(fleet: Fleet) -> None:
    await fleet.lease.keep()
    fleet.catalog.gateway.barred = Fenced()
    fleet.lost.set()
    for listener in fleet.on_lost:
        listener()


async def _agree_with_settings(
    catalog: EtcdCatalog, layout: Layout, store: Store, key: Path | None
) -> Vault:
    """Check this box's key and store against the fleet's settings, which the first box writes."""
    path, hint = key or layout.secret_key, "pass --key with a copy of another box's box/secret.key"
    if key and not key.exists():
        raise BadInput(f"{key} does not exist", hint)
    if await catalog.get(keys.FLEET_SETTINGS) is None:
        fleet_settings = FleetSettings(
            sealed_check=Vault.open(path, create=key is None).seal("carlos")
        )
        await catalog.commit(
            conditions={keys.FLEET_SETTINGS: ABSENT}, puts={keys.FLEET_SETTINGS: fleet_settings}
        )
    stored = await load(catalog, keys.FLEET_SETTINGS, FleetSettings)
    assert stored is not None
    if not path.exists():
        raise BadInput("this box lacks the fleet's secrets key", hint)
    if not (vault := Vault.open(path, create=False)).seals_like(stored.record.sealed_check):
        raise BadInput(f"{path} is not the fleet's secrets key", hint)
    if stored.record.store not in (None, str(store)):
        raise BadInput(f"the fleet's store is {stored.record.store}, not {store}", "see --store")
    if key:
        files.write(layout.secret_key, key.read_bytes())
    if stored.record.store:  # so that an emptied store is not mistaken for a new one
        files.write(layout.attachment, stored.record.store.encode())
    return vault


async def _with_last_stop(catalog: EtcdCatalog, me: BoxRecord) -> BoxRecord:
    """This box's record, with the outcome of its last stop carried over."""
    stored = await load(catalog, keys.box_record(me.name), BoxRecord)
    if stored and stored.record.disk == me.disk:
        return me.but(stopped=stored.record.stopped, unsaved=stored.record.unsaved)
    if stored and stored.record.unsaved:
        raise Conflict(
            f"instances wait for the --data with which box {me.name} stopped",
            "pass that, or to give up their latest writes, choose another --box and run "
            f"`carlos fleet remove {me.name} --discard`",
        )
    return me.but(stopped=True)


async def _wait_for_old_leases(catalog: EtcdCatalog, me: BoxRecord, place: str) -> None:
    """Wait for any lease that holds this box's name or address, as one does after a reboot."""
    for stored in await load_all(catalog, keys.box_record(), BoxRecord):
        name = stored.record.name
        if name != me.name and stored.record.address != me.address:
            continue
        found = await load(catalog, keys.presence(name), Presence)
        if found and (name, found.record.place) != (me.name, place):
            log.info("waiting up to %ds for the earlier lease of box %s to end", LEASE, name)
            await until_ended(catalog.gateway, found.record.lease)


async def _take_name(catalog: EtcdCatalog, me: BoxRecord, presence: Presence) -> None:
    """Record this box as present under its name.

    An earlier presence from the same directory is replaced, because the lock on that directory
    proves that its box has died.
    """
    key = keys.presence(me.name)
    for other in await load_all(catalog, keys.box_record(), BoxRecord):
        name = other.record.name
        if (
            name != me.name
            and other.record.address == me.address
            and await catalog.get(keys.presence(name))
        ):
            raise Conflict(f"box {name} already has the address {me.address}", "see --advertise")
    puts: dict[str, Record] = {
        key: presence,
        keys.box_record(me.name): await _with_last_stop(catalog, me),
    }
    while True:
        earlier = await load(catalog, key, Presence)
        if earlier and earlier.record.place != presence.place:
            raise Conflict(
                f"the name {me.name!r} is in use by another box of the fleet",
                "choose another --box",
            )
        unchanged = {key: earlier.revision if earlier else ABSENT}
        if await catalog.commit(conditions=unchanged, puts=puts, leases={key: presence.lease}):
            break
    if earlier and earlier.record.lease != presence.lease:
        await revoke(catalog.gateway, earlier.record.lease)
    if (entry := await catalog.get(key)) is None:
        raise Fenced
    catalog.fence = {key: entry.revision}
