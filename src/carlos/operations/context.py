"""Who is asking, what an operation may use, and finding what they named."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from pydantic import BaseModel

from carlos.activator import Activator, Instance, Sweeper
from carlos.backup import Drills
from carlos.catalog import ABSENT, Catalog, Stored, keys, list_all, load, until
from carlos.core import names
from carlos.core.errors import CarlosError, Conflict, NotFound
from carlos.core.prices import Rates
from carlos.core.records import Account, App, Declaration, InstanceRecord, Name, Observed, Record
from carlos.core.site import Site
from carlos.journal import Journal, Logbook
from carlos.meter import Meter
from carlos.registry import Registry
from carlos.releases import Shelf
from carlos.reports.metrics import Metrics
from carlos.reports.webhooks import Webhooks
from carlos.runtime import Runtime
from carlos.storage import Storage
from carlos.system.clock import Clock
from carlos.system.files import new_id
from carlos.system.home import using_reserve
from carlos.system.layout import Layout
from carlos.system.passes import Passes
from carlos.system.vault import Vault
from carlos.timers import Timers

R = TypeVar("R", bound=Record)
D = TypeVar("D", bound=Declaration)
Row = TypeVar("Row")


@dataclass(frozen=True)
class Caller:
    """A request's authority: for now always the operator, acting within one account."""

    account: Account


@dataclass(frozen=True)
class Context:
    catalog: Catalog
    registry: Registry
    journal: Journal
    logbook: Logbook
    meter: Meter
    runtime: Runtime
    activator: Activator
    sweeper: Sweeper
    timers: Timers
    shelf: Shelf
    storage: Storage
    drills: Drills
    vault: Vault
    layout: Layout
    site: Site
    rates: Rates
    metrics: Metrics
    webhooks: Webhooks
    clock: Clock
    console_links: Passes[Caller]
    # An app's deploys take turns.
    deploys: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)


class Listing(BaseModel, Generic[Row]):
    items: list[Row]
    next: str | None = None  # pass as `after` for the following page


async def named(box: Context, name_key: str, shape: type[R]) -> Stored[R] | None:
    name = await load(box.catalog, name_key, Name)
    return await load(box.catalog, name.record.key, shape) if name else None


async def create_named(
    box: Context, name_key: str, key: str, record: Record, conditions: dict[str, int] | None = None
) -> bool:
    return await box.catalog.commit(
        conditions={name_key: ABSENT, **(conditions or {})},
        puts={key: record, name_key: Name(key=key)},
    )


async def ensure_account(box: Context, name: str) -> None:
    account = Account(id=new_id(), created_at=box.clock.utc(), name=name)
    await create_named(box, keys.account_name(name), keys.account(account.id), account)


async def find_account(box: Context, name: str) -> Account:
    if stored := await named(box, keys.account_name(name), Account):
        return stored.record
    raise NotFound(f"no account named {name!r}")


async def find_app(
    box: Context, caller: Caller, name: str, *, doomed_too: bool = False
) -> Stored[App]:
    stored = await named(box, keys.app_name(caller.account.id, names.app_name(name)), App)
    if stored is None:
        raise NotFound(f"no app named {name!r}", "see `carlos apps list`")
    if stored.record.deletion and not doomed_too:
        raise Conflict(f"app {name!r} is being deleted", "try again in a moment")
    return stored


async def find_instance(
    box: Context, caller: Caller, host: str, app_name: str | None = None
) -> tuple[App, Stored[InstanceRecord]]:
    instance = await named(box, keys.host_name(names.host_name(host)), InstanceRecord)
    app = await load(box.catalog, keys.app(instance.record.app_id), App) if instance else None
    ours = app and app.record.account_id == caller.account.id
    if not (instance and app and ours and app_name in (None, app.record.name)):
        whose = f" of app {app_name!r}" if app_name else ""
        raise NotFound(
            f"no instance{whose} at {host!r}", "see `carlos instances list` for the hosts"
        )
    return app.record, instance


async def instances_of(box: Context, app: App) -> list[Instance]:
    prefix = keys.instance(app.id)
    declared = (await list_all(box.catalog, prefix)).entries
    live = (box.activator.instances.get(entry.key.removeprefix(prefix)) for entry in declared)
    return [instance for instance in live if instance and not instance.closed]


async def chosen_instances(
    box: Context, caller: Caller, app_name: str, host: str | None
) -> tuple[App, list[InstanceRecord]]:
    """The one at `host`, or all of the app's."""
    app = (await find_app(box, caller, app_name)).record
    if host is not None:
        return app, [(await find_instance(box, caller, host, app_name))[1].record]
    return app, [instance.record for instance in await instances_of(box, app)]


async def amend(box: Context, stored: Stored[D], change: Callable[[D], D]) -> D:
    """Commit a change to a declaration, over again if another got in first, and see it act."""
    while (changed := change(stored.record)) != stored.record:
        changed = changed.but(generation=changed.generation + 1)
        if await box.catalog.commit(conditions=stored.unchanged, puts={stored.key: changed}):
            break
        again = await load(box.catalog, stored.key, type(changed))
        if again is None or (again.record.deletion and not changed.deletion):
            raise Conflict("it was deleted meanwhile")
        stored = again
    await until_observed(box, stored.key, changed)
    return changed


async def mark_deleted(box: Context, stored: Stored[D], *, purge: bool) -> None:
    """A repeat is a new generation, which has the box try again."""
    deletion = "purge" if purge else "keep"
    with using_reserve(box.layout):
        await amend(box, stored, lambda d: d.but(deletion=deletion, generation=d.generation + 1))


async def until_observed(box: Context, key: str, declared: Declaration) -> None:
    """Wait until the box has acted on this generation or, for a deletion, has finished it."""

    def is_gone(now: Declaration | None) -> bool:
        return now is None or bool(now.deletion and not declared.deletion)

    def is_reported(seen: Observed | None) -> bool:
        return seen is not None and seen.generation >= declared.generation

    gone = asyncio.create_task(until(box.catalog, key, Declaration, is_gone))
    reported = asyncio.create_task(
        until(box.catalog, keys.observed(declared.id), Observed, is_reported)
    )
    try:
        await asyncio.wait([gone, reported], return_when="FIRST_COMPLETED")
        if not reported.done():
            gone.result()
            if not declared.deletion:
                raise Conflict("it was deleted meanwhile")
        elif (seen := reported.result()) and seen.error:
            raise CarlosError(f"recorded, but not carried out: {seen.error}", "see the box's log")
    finally:
        gone.cancel()
        reported.cancel()
