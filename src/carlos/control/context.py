"""What operations share: the caller, the box's parts, and finding and changing records."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from pydantic import BaseModel

from carlos.base.clock import Clock
from carlos.base.home import using_reserve
from carlos.base.layout import Layout
from carlos.base.process.attached import Attached
from carlos.base.vault import Vault
from carlos.control.remote_calls import on_every_box
from carlos.control.reports.metrics import Metrics
from carlos.control.reports.webhooks import Webhooks
from carlos.control.sign_in import Keyring, Passes
from carlos.db.catalog import keys
from carlos.db.catalog.declarations import Declarations
from carlos.db.catalog.interface import ABSENT, Catalog, Stored, load, until
from carlos.db.journal.app_log import AppLog
from carlos.db.journal.audit import Audit
from carlos.db.journal.journal import Journal
from carlos.db.meter.meter import Meter
from carlos.db.timers.registry import Registry
from carlos.db.timers.timers import Timers
from carlos.engine.fleet.membership import Fleet
from carlos.engine.fleet.meters import Meters
from carlos.engine.fleet.router import Router, Stranded
from carlos.engine.instance import Instance
from carlos.engine.instances import Instances
from carlos.engine.reconciler import Reconciler
from carlos.engine.sweeper import Sweeper
from carlos.model import names
from carlos.model.addresses import Site
from carlos.model.checks import Check
from carlos.model.errors import CarlosError, Conflict, Forbidden, NotFound
from carlos.model.records import (
    Account,
    App,
    Declaration,
    InstanceRecord,
    Name,
    Observed,
    Record,
    Token,
)
from carlos.runtime.interface import Runtime
from carlos.runtime.releases.local import LocalReleases
from carlos.storage.services import Services

R = TypeVar("R", bound=Record)
D = TypeVar("D", bound=Declaration)
Row = TypeVar("Row")


@dataclass(frozen=True)
class Caller:
    """A request's authority: a token, acting within one account."""

    account: Account
    token: Token
    remarks: list[str] = field(default_factory=list)  # for the audit log
    # Other accounts that the operator has acted on. The audit log files the act under the first.
    owners: list[Account] = field(default_factory=list)

    @property
    def is_operator(self) -> bool:
        return self.token.scope == "operator"

    @property
    def oversees_all(self) -> bool:
        return self.is_operator and self.account.name == names.OPERATOR

    def may_see(self, account_id: str, app_id: str) -> bool:
        return account_id == self.account.id and self.token.app_id in (None, app_id)

    def require_operator(self) -> None:
        if not self.is_operator:
            raise Forbidden("only the box's operator can do that")

    def require_whole_account(self) -> None:
        if self.token.app_id:
            raise Forbidden("an app's token cannot do that", "use one for the whole account")


@dataclass(frozen=True)
class Context:
    """The parts of a box that an operation may use. Operations call it `box`."""

    catalog: Catalog
    registry: Registry
    journal: Journal
    app_log: AppLog
    audit: Audit
    keyring: Keyring
    meter: Meter
    runtime: Runtime
    instances: Instances
    sweeper: Sweeper
    timers: Timers
    local_releases: LocalReleases
    services: Services
    vault: Vault
    layout: Layout
    site: Site
    metrics: Metrics
    webhooks: Webhooks
    clock: Clock
    console_links: Passes[Caller]
    reconciler: Reconciler
    # By key and by the id of the token that opened each.
    terminals: dict[tuple[str, str], Attached] = field(default_factory=dict)
    fleet: Fleet | None = None
    router: Router | None = None
    meters: Meters | None = None
    more_checks: list[Callable[[], Awaitable[Check]]] = field(default_factory=list)  # for `doctor`

    @property
    def declared(self) -> Declarations:
        return self.reconciler.mirror


class Listing(BaseModel, Generic[Row]):
    items: list[Row]
    next: str | None = None  # pass as `after` for the following page


async def named(box: Context, name_key: str, shape: type[R]) -> Stored[R] | None:
    """The record that a name's key leads to, if there is one."""
    name = await load(box.catalog, name_key, Name)
    return await load(box.catalog, name.record.key, shape) if name else None


async def create_named(
    box: Context, name_key: str, key: str, record: Record, conditions: dict[str, int] | None = None
) -> bool:
    return await box.catalog.commit(
        conditions={name_key: ABSENT, **(conditions or {})},
        puts={key: record, name_key: Name(key=key)},
    )


async def caller_for(box: Context, token: Token, account_name: str) -> Caller:
    """The caller for a token in an account.

    To all but the operator, another account looks absent.
    """
    if token.scope == "metrics":
        raise Forbidden("this token opens only /metrics")
    if account_name == names.OWN_ACCOUNT and token.account_id:
        stored = await load(box.catalog, keys.account(token.account_id), Account)
    else:
        name = names.OPERATOR if account_name == names.OWN_ACCOUNT else account_name
        stored = await named(box, keys.account_name(name), Account)
    if stored and (token.scope == "operator" or token.account_id == stored.record.id):
        return Caller(stored.record, token)
    raise NotFound(f"no account named {account_name!r}")


async def find_app(
    box: Context, caller: Caller, name: str, *, even_if_deleting: bool = False
) -> Stored[App]:
    stored = await named(box, keys.app_name(caller.account.id, names.app_name(name)), App)
    if stored is None or not caller.may_see(stored.record.account_id, stored.record.id):
        raise NotFound(f"no app named {name!r}", "see `carlos apps list`")
    if stored.record.deletion and not even_if_deleting:
        raise Conflict(f"app {name!r} is being deleted", "try again in a moment")
    return stored


async def find_instance(
    box: Context, caller: Caller, host: str, app_name: str | None = None
) -> tuple[App, Stored[InstanceRecord]]:
    instance = await named(box, keys.host_name(names.host_name(host)), InstanceRecord)
    app = await load(box.catalog, keys.app(instance.record.app_id), App) if instance else None
    ours = app and caller.may_see(app.record.account_id, app.record.id)
    if not (instance and app and ours and app_name in (None, app.record.name)):
        if app and not ours and caller.is_operator:
            owner = await load(box.catalog, keys.account(app.record.account_id), Account)
            name = owner.record.name if owner else "?"
            raise NotFound(f"{host} is in the account {name}", f"use `carlos --account {name} ...`")
        whose = f" of app {app_name!r}" if app_name else ""
        raise NotFound(
            f"no instance{whose} at {host!r}", "see `carlos instances list` for the hosts"
        )
    return app.record, instance


def ids_of(box: Context, app: App) -> list[str]:
    return [record.id for record in box.declared.living(app.id)]


def is_static(box: Context, app: App) -> bool:
    release = box.declared.releases.get(app.release_id or "")
    return release is not None and release.is_static


def here(box: Context, instance_ids: Iterable[str]) -> list[Instance]:
    """Those of these instances that run on this box."""
    found = map(box.instances.living.get, instance_ids)
    return [instance for instance in found if instance and not instance.is_closed]


async def chosen_instances(
    box: Context, caller: Caller, app_name: str, host: str | None
) -> tuple[App, list[InstanceRecord]]:
    """An app and its instance at `host`, or all its instances if no host is given."""
    app = (await find_app(box, caller, app_name)).record
    if host is not None:
        return app, [(await find_instance(box, caller, host, app_name))[1].record]
    return app, box.declared.living(app.id)


async def amend(box: Context, stored: Stored[D], change: Callable[[D], D]) -> D:
    """Commit a change to a declaration, and wait until the box has acted on it.

    If another commit came first, `change` is applied again.
    """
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
    """Mark a declaration for deletion, and wait until it is gone.

    A repeat raises its generation, which makes the box try again.
    """
    deletion = "purge" if purge else "keep"
    with using_reserve(box.layout):
        await amend(box, stored, lambda d: d.but(deletion=deletion, generation=d.generation + 1))


async def until_observed(box: Context, key: str, declared: Declaration) -> None:
    """Wait until the box has acted on this generation or, for a deletion, has finished it."""

    def is_gone(now: Declaration | None) -> bool:
        return now is None or bool(now.deletion and not declared.deletion)

    def is_reported(seen: Observed | None) -> bool:
        return seen is not None and seen.generation >= declared.generation

    deleted_too = box.declared.living(declared.id) if declared.deletion else []
    for each in (declared, *deleted_too):
        if box.fleet and (stopped := box.fleet.view.waits_for(each.id)):
            message = f"recorded, but it waits for box {stopped.name}, which has stopped"
            raise Stranded(message, "see `carlos fleet list`")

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
    if box.fleet and (entry := await box.catalog.get(key)):
        await _reach(box, entry.revision)


@on_every_box
async def _reach(box: Context, revision: int) -> None:
    await box.reconciler.reach(revision)
