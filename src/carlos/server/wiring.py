"""Builds the engine and runs its loops.

It has no sockets, so tests can give it any clock and runtime.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

from carlos.base import progress
from carlos.base.clock import Clock
from carlos.base.file_events import FileEvents
from carlos.base.home import operator_token
from carlos.base.jobs import Jobs
from carlos.base.layout import Layout
from carlos.base.tasks import Tasks, Wakeup, repeat
from carlos.base.vault import Vault
from carlos.control.context import Context
from carlos.control.operations.accounts import add_account
from carlos.control.operations.console import LINK_LASTS
from carlos.control.operations.rollout_stops import Watcher
from carlos.control.operations.usage import price_history, record_prices
from carlos.control.reports.metering import Gauge, record_history
from carlos.control.reports.metrics import Metrics
from carlos.control.reports.webhooks import Webhooks
from carlos.control.sign_in import Keyring, Passes
from carlos.db.catalog import keys
from carlos.db.catalog.interface import Catalog, load_all
from carlos.db.catalog.sqlite import SqliteCatalog
from carlos.db.journal.app_log import AppLog
from carlos.db.journal.audit import Audit
from carlos.db.journal.journal import Journal
from carlos.db.meter.meter import Meter
from carlos.db.timers.registry import Registry
from carlos.db.timers.timers import Timers
from carlos.engine.admission import Admission, AdmissionLimits
from carlos.engine.box_backup import BoxBackup
from carlos.engine.disk_budget import keep_disk_budget
from carlos.engine.drill import drill_daily
from carlos.engine.effects import Effects
from carlos.engine.expiry import expire_copies
from carlos.engine.fleet.backup import FleetBackup
from carlos.engine.fleet.membership import Fleet
from carlos.engine.fleet.meters import Meters
from carlos.engine.fleet.router import Router
from carlos.engine.instances import Instances
from carlos.engine.reconciler import Reconciler
from carlos.engine.removal import Remover
from carlos.engine.store_health import RecordsInStore, StoreHealth
from carlos.engine.sweeper import Sweeper
from carlos.engine.ticks import Runner
from carlos.model.addresses import Network, Site
from carlos.model.errors import CarlosError
from carlos.model.instance.messages import Fenced
from carlos.model.instance.state import Settings
from carlos.model.names import OPERATOR
from carlos.model.prices import Rates
from carlos.model.records import Account, InstanceRecord
from carlos.model.timeouts import Timeouts
from carlos.runtime.interface import Runtime
from carlos.runtime.releases.local import LocalReleases
from carlos.server.fleet import taking_part
from carlos.storage.attachment import attach
from carlos.storage.services import Services
from carlos.storage.store import Store, is_elsewhere

_HOSTS_NAMED = 50
_START_AGAIN = "nothing is lost from this disk; start the box again, and it carries on"


@dataclass(frozen=True)
class EngineSettings:
    layout: Layout
    site: Site
    window: float
    admission: AdmissionLimits
    store: Store
    jobs: Jobs
    disk_budget: int | None = None
    rates: Rates | None = None
    webhook_networks: Sequence[Network] = ()
    timeouts: Timeouts = field(default_factory=Timeouts)
    clock: Clock = field(default_factory=Clock)
    fleet: Fleet | None = None
    file_events: FileEvents | None = None  # without them no log is kept


class Engine:
    def __init__(
        self,
        settings: EngineSettings,
        make_runtime: Callable[[Vault, Timers, AppLog, LocalReleases], Runtime],
    ) -> None:
        layout, clock, timeouts = settings.layout, settings.clock, settings.timeouts
        fleet = settings.fleet
        vault = Vault.open(layout.secret_key, create=not (fleet or layout.catalog.exists()))
        app_log = AppLog(layout, clock)
        with ExitStack() as databases:
            catalog: Catalog = (
                fleet.catalog
                if fleet
                else databases.enter_context(closing(SqliteCatalog(layout.catalog)))
            )
            registry = databases.enter_context(closing(Registry(layout.registry)))
            journal = databases.enter_context(closing(Journal(layout.journal, app_log, clock)))
            meter = databases.enter_context(closing(Meter(layout.meter, clock)))
            audit = databases.enter_context(closing(Audit(layout.audit)))
            self._databases = databases.pop_all()

        local_releases = LocalReleases(layout, settings.jobs, settings.store if fleet else None)
        timers = Timers(registry, catalog, clock, settings.window, in_fleet=bool(fleet))
        runtime = make_runtime(vault, timers, app_log, local_releases)
        services = Services(layout, settings.store, catalog, journal, meter, settings.jobs, clock)
        admission = Admission(settings.admission, clock, timeouts.start_slot)
        effects = Effects(
            services,
            runtime,
            timers,
            admission,
            StoreHealth(clock),
            timeouts,
            fleet,
            settings.file_events,
            RecordsInStore(),
        )
        keeps_log, is_remote = bool(settings.file_events), is_elsewhere(settings.store, layout.root)
        instances = Instances(effects, Settings(timeouts.drain, keeps_log, is_remote, bool(fleet)))
        self._settings = settings
        self._may_survey = asyncio.Event()
        self.unsaved: list[InstanceRecord] = []  # known once it has stopped
        self._is_reloading = False
        self._are_records_saved = False  # whether the stop saved the box's own records
        sweeper = Sweeper(instances, registry, timeouts, settings.window)
        holds_lease = fleet.lease.holds if fleet else lambda: True
        self.runner = Runner(timers, instances, journal, clock, timeouts, holds_lease)
        self._remover = Remover(instances, timers, local_releases, settings.site)
        self.reconciler = Reconciler(catalog, instances, timers, self._remover)
        timers.listeners += [self.runner.wakeup.set, instances.sweep_wakeup.set]
        self._gauge = Gauge(meter, runtime, clock)
        metrics = Metrics(instances)
        webhooks = Webhooks(instances, vault, settings.webhook_networks)
        meter.listeners.append(metrics.count)
        journal.listeners += [
            partial(record_history, meter),
            self._gauge.hear,
            metrics.hear,
            webhooks.hear,
        ]
        self.context = Context(
            catalog=catalog,
            registry=registry,
            journal=journal,
            app_log=app_log,
            audit=audit,
            keyring=Keyring(catalog, operator_token(layout), clock),
            meter=meter,
            runtime=runtime,
            instances=instances,
            sweeper=sweeper,
            timers=timers,
            local_releases=local_releases,
            services=services,
            console_links=Passes(clock, LINK_LASTS),
            vault=vault,
            layout=layout,
            site=settings.site,
            metrics=metrics,
            webhooks=webhooks,
            clock=clock,
            reconciler=self.reconciler,
            fleet=fleet,
            router=Router(fleet, instances, self.reconciler.mirror) if fleet else None,
            meters=Meters(services, fleet) if fleet else None,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Visitors can be served inside the block. Leaving it stops and saves every instance."""
        box = self.context
        with self._databases:
            await self.reconciler.load()
            kept = await load_all(box.catalog, keys.kept(), InstanceRecord)
            own, own_kept = (
                [record for record in records if not box.fleet or box.fleet.owns(record.id)]
                for records in (box.declared.instances.values(), (one.record for one in kept))
            )
            if box.fleet:
                await box.registry.keep_only([record.id for record in own])
            journalling = self._journalling([*own, *own_kept])
            async with journalling, self._keeping_data(own, own_kept), self._serving():
                yield

    async def stop_for_reload(self) -> None:
        """Stop every instance without waiting for open work. The next process saves their data."""
        self._is_reloading = True
        if fleet := self.context.fleet:
            fleet.is_reloading = True
        self.context.instances.cut_all()
        await self.context.instances.shut_down()

    def require_all_saved(self) -> None:
        """Raise CarlosError, naming whatever the store lacks. Call this after a stop."""
        box = self.context
        if box.fleet and box.fleet.lost.is_set():
            return
        if hosts := sorted(record.host for record in self.unsaved):
            more = f" and {len(hosts) - _HOSTS_NAMED} more" if len(hosts) > _HOSTS_NAMED else ""
            raise CarlosError(
                f"instances whose data is not in the store: {len(hosts)} "
                f"({', '.join(hosts[:_HOSTS_NAMED])}{more})",
                "they wait for this box, so start it again" if box.fleet else _START_AGAIN,
            )
        if not (self._are_records_saved or box.fleet):
            raise CarlosError("the box's own records could not be saved to the store", _START_AGAIN)

    async def _price_changes(self) -> list[float]:
        return (await price_history(self.context)).changes

    @asynccontextmanager
    async def _journalling(self, own: list[InstanceRecord]) -> AsyncIterator[None]:
        journal, meter, loops = self.context.journal, self.context.meter, Tasks()
        await journal.close_lost_periods()
        await meter.resume([record.id for record in own])
        await self.context.webhooks.resume()
        loops.spawn(journal.run(), "the journal")
        loops.spawn(meter.run(self._price_changes), "the meter")
        loops.spawn(self.context.runtime.run(), "the runtime")
        loops.spawn(self._gauge.run(), "the memory gauge")
        if file_events := self._settings.file_events:
            loops.spawn(file_events.run(), "the file events")
        try:
            yield
        finally:
            await self.context.webhooks.deliveries.cancel()
            await loops.cancel()
            await meter.flush()
            await journal.flush()

    @asynccontextmanager
    async def _keeping_data(
        self, own: list[InstanceRecord], kept: list[InstanceRecord]
    ) -> AsyncIterator[None]:
        box, settings = self.context, self._settings
        identity = await attach(box.services)
        box_backup = (
            FleetBackup(box.instances, identity, box.meters)
            if box.meters
            else BoxBackup(box.instances, identity, box.audit)
        )
        loops = Tasks()
        async with self._owning(own, kept):
            loops.spawn(box_backup.run(), "the box's copy")
            loops.spawn(drill_daily(box.instances), "the drills")
            if settings.disk_budget is not None:
                loops.spawn(
                    keep_disk_budget(box.instances, settings.disk_budget), "the disk budget"
                )
            try:
                yield
            finally:
                await loops.cancel()
        if not (self._is_reloading or (box.fleet and box.fleet.lost.is_set())):
            with suppress(TimeoutError):
                self._are_records_saved = await progress.unless_stalled(
                    box_backup.try_to_save(), settings.timeouts.save
                )
        await box.services.tidying.join()

    @asynccontextmanager
    async def _owning(
        self, own: list[InstanceRecord], kept: list[InstanceRecord]
    ) -> AsyncIterator[None]:
        """Load this box's instances, and on leaving save all their data, unless that stalls.

        The fleet is told which were not saved.
        """
        instances, fleet, surveying = self.context.instances, self.context.fleet, Tasks()
        await instances.load(own, kept)
        surveying.spawn(self._survey(), "the survey")
        try:
            if fleet:
                fleet.on_lost.append(partial(instances.tell_all, Fenced()))
                await fleet.note_start()
            yield
        finally:
            self._may_survey.set()
            await instances.shut_down()
            if not self._is_reloading:
                with suppress(TimeoutError):
                    saving = instances.until_each(lambda state: state.has_finished)
                    await progress.unless_stalled(saving, self._settings.timeouts.save)
            self.unsaved = instances.unsaved()
            await surveying.cancel()
            for instance in list(instances.owned.values()):
                if not instance.state.is_idle:
                    instance.post(Fenced())  # which cancels its work
            await instances.until_each(lambda state: state.is_idle)
            if fleet:
                await fleet.note_stop([record.id for record in self.unsaved])

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        box, loops = self.context, Tasks()
        await add_account(box, OPERATOR)
        await self._check_accounts()
        await record_prices(box, self._settings.rates)
        self.reconciler.route_all()
        self._may_survey.set()
        loops.spawn(self.reconciler.run(), "the reconciler")
        loops.spawn(box.sweeper.run(), "the sweeper")
        loops.spawn(self._run_ticks(), "the tick runner")
        loops.spawn(expire_copies(box.instances, self.reconciler), "expiring copies")
        box.journal.listeners.append((rollouts := Watcher(box)).hear)
        loops.spawn(rollouts.run(), "watching rollouts")
        try:
            async with taking_part(box, box.fleet) if box.fleet else nullcontext():
                yield
        finally:
            await asyncio.gather(loops.cancel(), box.instances.shut_down())
            await self.runner.deliveries.join()
            with suppress(CarlosError):
                await box.timers.publish_late(everything=True)
            await self._remover.tasks.join()

    async def _check_accounts(self) -> None:
        box = self.context
        for stored in await load_all(box.catalog, keys.account(), Account):
            if stored.record.name == OPERATOR:
                box.runtime.note_operator(stored.record.id)
            else:
                box.runtime.require_isolation("this box has members")

    async def _survey(self) -> None:
        # Otherwise its results would pile up during the start, ahead of the first visitors.
        await self._may_survey.wait()
        await repeat(self.context.instances.survey, Wakeup(), "the survey")

    async def _run_ticks(self) -> None:
        # Otherwise a schedule that was removed just before a crash could fire once more.
        await self.reconciler.caught_up.wait()
        await self.runner.run()
