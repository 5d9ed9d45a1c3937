"""An instance's other names, and which names an account may take."""

from collections.abc import Sequence

from pydantic import BaseModel

from carlos.control.context import (
    Caller,
    Context,
    Listing,
    chosen_instances,
    find_instance,
    until_observed,
)
from carlos.control.operations import bounds
from carlos.db.catalog import keys
from carlos.db.catalog.interface import ABSENT, Stored, load, load_all
from carlos.model import names
from carlos.model.errors import BadInput, Conflict, NotFound
from carlos.model.records import Account, App, DataStatus, HeldName, InstanceRecord, Name, Record
from carlos.model.times import format_time

MAX_DOMAINS = 20


class DomainRow(BaseModel):
    domain: str
    host: str
    app: str
    url: str


class HeldRow(BaseModel):
    domain: str
    account: str
    since: str


async def list_domains(box: Context, caller: Caller, app_name: str) -> Listing[DomainRow]:
    app, records = await chosen_instances(box, caller, app_name, None)
    rows = (_row(box, app.name, record, name) for record in records for name in record.domains)
    return Listing(items=sorted(rows, key=lambda row: row.domain))


async def attach(box: Context, caller: Caller, host: str, domain: str) -> DomainRow:
    """Give an instance another name. This is safe to repeat."""
    domain = names.host_name(domain)
    key = keys.host_name(domain)
    while True:
        app, stored = await find_instance(box, caller, host)
        record = stored.record
        if domain in record.domains:
            return _row(box, app.name, record, domain)
        if await box.catalog.get(key):
            raise taken(domain)
        if len(record.domains) >= MAX_DOMAINS:
            raise Conflict(f"{record.host} already has {MAX_DOMAINS} domains", "detach one first")
        changed = _with_domains(stored, [*record.domains, domain])
        if await take_name(box, caller, domain, changed, stored.unchanged):
            await until_observed(box, stored.key, changed)


async def detach(box: Context, caller: Caller, host: str, domain: str) -> None:
    domain = names.host_name(domain)
    while True:
        app, stored = await find_instance(box, caller, host)
        record = stored.record
        if domain == record.host:
            raise BadInput(f"{domain} is the instance's own host", "see `carlos instances delete`")
        if domain not in record.domains:
            raise NotFound(
                f"{domain} is not attached to {record.host}", "see `carlos domains list`"
            )
        changed = _with_domains(stored, [name for name in record.domains if name != domain])
        held = HeldName(account_id=app.account_id, since=box.clock.utc())
        if await box.catalog.commit(
            conditions=stored.unchanged,
            puts={stored.key: changed, keys.held_name(domain): held},
            deletes=[keys.host_name(domain)],
        ):
            return await until_observed(box, stored.key, changed)


async def list_held(box: Context, caller: Caller) -> Listing[HeldRow]:
    caller.require_operator()
    accounts = await load_all(box.catalog, keys.account(), Account)
    name_of = {one.record.id: one.record.name for one in accounts}
    rows = [
        HeldRow(
            domain=one.key.removeprefix(keys.held_name()),
            account=name_of[one.record.account_id],
            since=format_time(one.record.since),
        )
        for one in await load_all(box.catalog, keys.held_name(), HeldName)
    ]
    return Listing(items=rows)


async def free(box: Context, caller: Caller, domain: str) -> None:
    caller.require_operator()
    if not await box.catalog.get(key := keys.held_name(domain := names.host_name(domain))):
        raise NotFound(f"{domain} is not held for any account", "see `carlos domains held`")
    await box.catalog.commit(deletes=[key])


async def take_name(
    box: Context,
    caller: Caller,
    host: str,
    instance: InstanceRecord,
    conditions: dict[str, int],
    deletes: Sequence[str] = (),
    status: DataStatus | None = None,
) -> bool:
    """Store an instance, and reserve this host name for it. `status` is that of a copy's data.

    Returns False if another commit came first.
    """
    key = keys.instance(instance.app_id, instance.id)
    zone_conditions, zone_keys = await require_right_to(box, caller, host)
    leading_there = dict.fromkeys([keys.host_name(host), *zone_keys], Name(key=key))
    statuses = {keys.data(instance.id): status} if status else {}
    bound: dict[str, int] = {}
    counted: dict[str, Record] = {}
    if not await box.catalog.get(key):
        bound, counted = await bounds.room_for(box, caller.account.id, "instances")
    return await box.catalog.commit(
        conditions={keys.host_name(host): ABSENT, **zone_conditions, **bound, **conditions},
        puts={key: instance, **leading_there, **statuses, **counted},
        deletes=[*deletes, keys.held_name(host)],
    )


async def require_right_to(
    box: Context, caller: Caller, host: str
) -> tuple[dict[str, int], list[str]]:
    """Raise Conflict unless the caller's account may take this host name.

    Every name below the box's domain leads to the box, so an account that has LABEL.DOMAIN has all
    names below it. Returns the commit conditions on which the right holds, and the key to write if
    that zone was free.
    """
    site, is_member = box.site, caller.account.name != names.OPERATOR
    zone = site.zone_of(host)
    if is_member and (host == site.domain or zone == site.console_host):
        raise Conflict(f"{host!r} is kept for the box itself", "choose another name")
    if host == site.console_host and site.scheme == "https":
        raise Conflict(f"{host!r} is the console's address", "choose another name")
    held = await load(box.catalog, keys.held_name(host), HeldName)
    if held and held.record.account_id != caller.account.id:
        raise Conflict(
            f"{host!r} is held for the account that had it last",
            f"the operator can free it with `carlos domains free {host}`",
        )
    unheld = {keys.held_name(host): held.revision if held else ABSENT}
    if zone is None:
        return unheld, []

    def lies_in_zone(name: str) -> bool:
        return name == zone or name.endswith(f".{zone}")

    mark = await load(box.catalog, key := keys.zone_name(zone), Name)
    holder = await load(box.catalog, mark.record.key, InstanceRecord) if mark else None
    is_held = holder and any(map(lies_in_zone, holder.record.hosts))
    if holder and is_held:
        app_ids = {holder.record.app_id}
    else:
        app_ids = {one.app_id for name, one in box.declared.hosts.items() if lies_in_zone(name)}
    for app_id in app_ids:
        app = await load(box.catalog, keys.app(app_id), App)
        if app and app.record.account_id != caller.account.id:
            raise Conflict(
                f"{zone} belongs to another account, with all below it", "choose another name"
            )
    return unheld | {key: mark.revision if mark else ABSENT}, [] if is_held else [key]


def taken(host: str) -> Conflict:
    return Conflict(f"host {host!r} belongs to another app", "choose another name")


def _with_domains(stored: Stored[InstanceRecord], domains: list[str]) -> InstanceRecord:
    if stored.record.deletion:
        raise Conflict(f"{stored.record.host} is being deleted")
    return stored.record.but(domains=domains, generation=stored.record.generation + 1)


def _row(box: Context, app: str, record: InstanceRecord, domain: str) -> DomainRow:
    return DomainRow(domain=domain, host=record.host, app=app, url=box.site.url(domain))
