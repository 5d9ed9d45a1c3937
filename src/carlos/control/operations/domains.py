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
from carlos.db.catalog import keys
from carlos.db.catalog.interface import ABSENT, Stored, load
from carlos.model import names
from carlos.model.errors import BadInput, Conflict, NotFound
from carlos.model.records import App, DataStatus, InstanceRecord, Name

MAX_DOMAINS = 20


class DomainRow(BaseModel):
    domain: str
    host: str
    app: str
    url: str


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
        _, stored = await find_instance(box, caller, host)
        record = stored.record
        if domain == record.host:
            raise BadInput(f"{domain} is the instance's own host", "see `carlos instances delete`")
        if domain not in record.domains:
            raise NotFound(
                f"{domain} is not attached to {record.host}", "see `carlos domains list`"
            )
        changed = _with_domains(stored, [name for name in record.domains if name != domain])
        if await box.catalog.commit(
            conditions=stored.unchanged,
            puts={stored.key: changed},
            deletes=[keys.host_name(domain)],
        ):
            return await until_observed(box, stored.key, changed)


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
    return await box.catalog.commit(
        conditions={keys.host_name(host): ABSENT, **zone_conditions, **conditions},
        puts={key: instance, **leading_there, **statuses},
        deletes=deletes,
    )


async def require_right_to(
    box: Context, caller: Caller, host: str
) -> tuple[dict[str, int], list[str]]:
    """Raise Conflict unless the caller's account may take this host name.

    Every name below the box's domain leads to the box, so an account that has LABEL.DOMAIN has all
    names below it. Returns the commit condition on which the right holds, and the key to write if
    that zone was free.
    """
    site, is_member = box.site, caller.account.name != names.OPERATOR
    zone = site.zone_of(host)
    if is_member and (host == site.domain or zone == site.console_host):
        raise Conflict(f"{host!r} is kept for the box itself", "choose another name")
    if host == site.console_host and site.scheme == "https":
        raise Conflict(f"{host!r} is the console's address", "choose another name")
    if zone is None:
        return {}, []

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
    return {key: mark.revision if mark else ABSENT}, [] if is_held else [key]


def taken(host: str) -> Conflict:
    return Conflict(f"host {host!r} belongs to another app", "choose another name")


def _with_domains(stored: Stored[InstanceRecord], domains: list[str]) -> InstanceRecord:
    if stored.record.deletion:
        raise Conflict(f"{stored.record.host} is being deleted")
    return stored.record.but(domains=domains, generation=stored.record.generation + 1)


def _row(box: Context, app: str, record: InstanceRecord, domain: str) -> DomainRow:
    return DomainRow(domain=domain, host=record.host, app=app, url=box.site.url(domain))
