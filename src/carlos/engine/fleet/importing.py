"""`fleet import`: copies a stopped box's accounts, apps and data into the fleet.

Every name is checked before anything is written. An instance is declared last, once its data is
in the store, and a repeat skips the instances that an earlier import declared.
"""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TypeVar

from pydantic import BaseModel

from carlos.base import files, home, progress
from carlos.base.jobs import Priority
from carlos.base.layout import Layout
from carlos.base.vault import Vault
from carlos.db.catalog import keys
from carlos.db.catalog.declarations import has_members
from carlos.db.catalog.interface import ABSENT, Stored, commit_all, load, load_all
from carlos.db.catalog.sqlite import SqliteCatalog
from carlos.db.journal.app_log import AppLog
from carlos.db.journal.journal import Journal
from carlos.db.meter.meter import Meter
from carlos.db.timers.registry import Registry
from carlos.engine.fleet.meters import Meters
from carlos.model.errors import BadInput, CarlosError, Conflict
from carlos.model.instance.messages import Finding
from carlos.model.names import OPERATOR
from carlos.model.price_history import ImportedPrices, PriceHistory
from carlos.model.records import (
    Account,
    App,
    Configurable,
    DataStatus,
    Declaration,
    HeldName,
    Identity,
    InstanceRecord,
    LastGood,
    Name,
    NextDue,
    OneShot,
    Record,
    Release,
    Tenure,
    Token,
)
from carlos.model.snapshots import Occasion, Snapshot
from carlos.storage import checking, installing
from carlos.storage.attachment import chosen_store
from carlos.storage.releases import send_release
from carlos.storage.services import Data, Services
from carlos.storage.snapshots.capture import Order
from carlos.storage.snapshots.series import Series
from carlos.storage.snapshots.transfer import mirror

C = TypeVar("C", bound=Configurable)


class Imported(BaseModel):
    apps: list[str]
    hosts: list[str]
    left_behind: list[str]  # the hosts of deleted instances whose data was kept


async def import_box(
    source: Layout,
    fleet: Services,
    vault: Vault,
    meters: Meters,
    before_members: Callable[[], Awaitable[None]],
) -> Imported:
    """`before_members` is awaited, and may refuse, if the box has members."""
    if not source.catalog.exists():
        raise BadInput(f"{source.root} holds no single box", "expected its --data, on this machine")
    if home.running_console(source):
        raise Conflict(f"the box in {source.root} is running", "stop it first")
    with ExitStack() as stack:
        stack.enter_context(home.occupy(source))
        store, clock = chosen_store(source, None), fleet.clock
        old = replace(
            fleet,
            layout=source,
            store=store,
            catalog=stack.enter_context(closing(SqliteCatalog(source.catalog))),
            journal=stack.enter_context(
                closing(Journal(source.journal, AppLog(source, clock), clock))
            ),
            meter=stack.enter_context(closing(Meter(source.meter, clock))),
        )
        if await has_members(old.catalog):
            await before_members()
        registry = stack.enter_context(closing(Registry(source.registry)))
        keys_of_both = Vault.open(source.secret_key, create=False), vault
        imported = await _Import(old, registry, fleet, *keys_of_both).run()
        if identity := await load(old.catalog, keys.BOX, Identity):
            await meters.save_as(identity.record.id, source)
        return imported


@dataclass
class _Import:
    old: Services
    old_registry: Registry
    new: Services
    old_vault: Vault
    new_vault: Vault

    async def run(self) -> Imported:
        accounts = await self._accounts()
        stored_apps = await load_all(self.old.catalog, keys.APPS, App)
        apps = [self._app(one.record, accounts) for one in stored_apps if await self._lives(one)]
        instances = {app.id: await self._instances(app) for app in apps}
        for app in apps:
            await self._require_free(keys.app_name(app.account_id, app.name), keys.app(app.id))
            for record in instances[app.id]:
                for host in record.hosts:
                    await self._require_free(keys.host_name(host), keys.instance(app.id, record.id))

        files.write(self.old.layout.imported, b"")
        await self._copy_accounts(accounts)
        for app in apps:
            await self._copy_app(app)
            for record in instances[app.id]:
                await self._copy_instance(record)
        kept = await load_all(self.old.catalog, keys.kept(), InstanceRecord)
        return Imported(
            apps=[app.name for app in apps],
            hosts=[record.host for records in instances.values() for record in records],
            left_behind=[one.record.host for one in kept],
        )

    async def _accounts(self) -> dict[str, Account]:
        """The accounts to import, by old id. Only the operator's merges with an existing one."""
        ours = {
            a.record.name: a.record
            for a in await load_all(self.new.catalog, keys.account(), Account)
        }
        accounts = {}
        for stored in await load_all(self.old.catalog, keys.account(), Account):
            if (account := stored.record).name == OPERATOR:
                began = min(account.created_at, ours[OPERATOR].created_at)  # for its bills
                account = ours[OPERATOR].but(created_at=began)
            await self._require_free(keys.account_name(account.name), keys.account(account.id))
            accounts[stored.record.id] = account
        return accounts

    def _app(self, app: App, accounts: dict[str, Account]) -> App:
        webhook = app.sealed_webhook and self._resealed(app.sealed_webhook)
        return self._secrets(app).but(
            account_id=accounts[app.account_id].id, sealed_webhook=webhook
        )

    async def _instances(self, app: App) -> list[InstanceRecord]:
        stored = await load_all(self.old.catalog, keys.instance(app.id), InstanceRecord)
        return [
            self._secrets(record).but(
                sealed_admin_token=self._resealed(record.sealed_admin_token, record.key_lost),
                sealed_instance_key=self._resealed(record.sealed_instance_key, record.key_lost),
                key_lost=False,
            )
            for record in [one.record for one in stored if await self._lives(one)]
        ]

    async def _lives(self, declared: Stored[App] | Stored[InstanceRecord]) -> bool:
        """Whether a declaration is still wanted.

        It is not if it was deleted on the old box, or in the fleet after an earlier import.
        """
        get, record = self.new.catalog.get, declared.record
        is_gone = await get(keys.imported(record.id)) and not await get(declared.key)
        return not (record.deletion or is_gone)

    def _secrets(self, scope: C) -> C:
        return scope.but(secrets={name: self._resealed(one) for name, one in scope.secrets.items()})

    def _resealed(self, sealed: str, or_stand_in: bool = False) -> str:
        return self.new_vault.seal(self.old_vault.unseal(sealed, or_stand_in=or_stand_in))

    async def _require_free(self, name_key: str, key: str) -> None:
        if (name := await load(self.new.catalog, name_key, Name)) and name.record.key != key:
            _, kind, *_, taken = name_key.split("/")
            raise Conflict(
                f"the fleet already has {taken!r} among its {kind}",
                "nothing was imported; delete one of the two",
            )

    async def _copy_accounts(self, accounts: dict[str, Account]) -> None:
        writes: dict[str, Record] = {}
        prices = await load(self.old.catalog, keys.PRICES, PriceHistory)
        for old_id, account in accounts.items():
            # Not for the operator's account, which the fleet has too, nor again at a repeat.
            if prices and not await self.new.catalog.get(keys.account(account.id)):
                writes[keys.imported_prices(account.id)] = ImportedPrices(
                    history=prices.record, until=self.new.clock.utc()
                )
            writes[keys.account(account.id)] = account
            writes[keys.account_name(account.name)] = Name(key=keys.account(account.id))
            for tenure in await load_all(self.old.catalog, keys.tenure(old_id), Tenure):
                writes[keys.tenure(account.id, tenure.record.id)] = tenure.record
        for held in await load_all(self.old.catalog, keys.held_name(), HeldName):
            writes[held.key] = held.record.but(account_id=accounts[held.record.account_id].id)
        await commit_all(self.new.catalog, writes)
        # They leave the old box, so that a repeat cannot bring back one that has been revoked.
        for token in await load_all(self.old.catalog, keys.token(), Token):
            moved = token.record.but(account_id=accounts[token.record.account_id].id)
            await self.new.catalog.commit(puts={token.key: moved})
            await self.old.catalog.commit(deletes=[token.key])

    async def _copy_app(self, app: App) -> None:
        if await self.new.catalog.get(key := keys.app(app.id)):
            return
        progress.tell({"step": f"importing {app.name}"})
        releases = await load_all(self.old.catalog, keys.release(app.id), Release)
        for stored in sorted(releases, key=lambda one: one.revision):
            ids = (app.id, stored.record.id)
            version = keys.version_name(app.id, stored.record.version)
            root = self.old.layout.release(*ids)
            if root.exists():
                await self.new.jobs.run(
                    Priority.URGENT, send_release, self.new.layout, root, self.new.store, *ids
                )
                await self.new.catalog.commit(
                    puts={stored.key: stored.record, version: Name(key=stored.key)}
                )
        await self._declare(key, app, [keys.app_name(app.account_id, app.name)])

    async def _copy_instance(self, record: InstanceRecord) -> None:
        if await self.new.catalog.get(key := keys.instance(record.app_id, record.id)):
            return
        progress.tell({"step": f"importing {record.host}"})
        try:
            writes: dict[str, Record] = {keys.data(record.id): await self._copy_data(record)}
        except CarlosError as error:
            error.message = f"{record.host}: {error.message}"
            raise
        if last_good := await load(self.old.catalog, keys.last_good(record.id), LastGood):
            writes[last_good.key] = last_good.record
        for once in await load_all(self.old.catalog, keys.one_shot(record.id), OneShot):
            writes[once.key] = once.record
        for timer in await self.old_registry.timers_of(record.id):
            writes[keys.timer_status(timer.key)] = timer
        if due := await self.old_registry.open_next_due(record.id):
            writes[keys.next_due(record.id)] = NextDue(at=due)
        await commit_all(self.new.catalog, writes)
        await self._declare(key, record, list(map(keys.host_name, record.hosts)))

    async def _copy_data(self, record: InstanceRecord) -> DataStatus:
        known = await load(self.old.catalog, keys.data(record.id), DataStatus)
        data = Data(self.old, record, known.record if known else DataStatus())
        while not isinstance(finding := await checking.check(data, None, Priority.URGENT), Finding):
            data = replace(data, status=data.status.but(epoch=finding.epoch, dropped=False))
            await installing.unstage(data)
        if not (finding.has_files or finding.fault or finding.is_absent):
            return DataStatus()
        series, now = Series.of_instance(self.new.store, record.id), self.new.clock.utc()
        notices = []
        if finding.fault or finding.is_absent:
            installed = await installing.fetch(data, finding)
            notices += [installed.notice] if installed.notice else []
            await installing.unstage(data)
        label = await data.label()
        order = Order(
            data.paths.data,
            Snapshot(1, 0, int(now), Occasion.IMPORTED),
            series,
            known=label.contents,
            about=label.about,
            accepts_damage=True,
        )
        with self.new.workspace() as work:
            await self.new.jobs.run(Priority.URGENT, mirror, order, work)
        stored, *_ = await self.new.jobs.run(Priority.URGENT, series.stored)
        return DataStatus(
            holds_data=True,
            dropped=True,
            stored=stored.name,
            number=stored.number,
            drill_due=now,
            notices=notices,
        )

    async def _declare(self, key: str, record: Declaration, name_keys: list[str]) -> None:
        puts: dict[str, Record] = {key: record, keys.imported(record.id): Record()}
        puts |= dict.fromkeys(name_keys, Name(key=key))
        free = dict.fromkeys(name_keys, ABSENT)
        if not await self.new.catalog.commit(conditions=free, puts=puts):
            raise Conflict(f"{name_keys[0].rpartition('/')[2]!r} was taken during the import")
