"""The box without its sockets: all that decides, on whatever clock and runtime it is given."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

from carlos.activator import Activator, Admission, Crew, Lifecycle, Standings, Sweeper
from carlos.backup import BoxCopy, Budget, Drills, FleetCopy, Meters, attach
from carlos.blobs import Store
from carlos.box.fleet import taking_part
from carlos.catalog import Catalog, SqliteCatalog, keys, load_all
from carlos.converge import Converger, Remover
from carlos.core.addresses import Network
from carlos.core.errors import CarlosError
from carlos.core.names import OPERATOR
from carlos.core.prices import Rates
from carlos.core.records import InstanceRecord
from carlos.core.site import Site
from carlos.core.timeouts import Timeouts
from carlos.fleet import Fleet, Router
from carlos.journal import Audit, Journal, Logbook
from carlos.meter import Meter
from carlos.operations.accounts import add_account
from carlos.operations.console import LINK_LASTS
from carlos.operations.context import Context
from carlos.operations.keyring import Keyring
from carlos.operations.prices import price_history, record_prices
from carlos.registry import Registry
from carlos.releases import Shelf
from carlos.reports.chronicle import chronicle
from carlos.reports.gauge import Gauge
from carlos.reports.metrics import Metrics
from carlos.reports.webhooks import Webhooks
from carlos.runtime import Runtime
from carlos.storage import Services, Shipping, Storage
from carlos.system import progress
from carlos.system.clock import Clock
from carlos.system.helpers import Helpers
from carlos.system.home import operator_token
from carlos.system.layout import Layout
from carlos.system.passes import Passes
from carlos.system.tasks import Tasks
from carlos.system.vault import Vault
from carlos.ticks import Runner
from carlos.timers import Timers

_HOSTS_NAMED = 50
_START_AGAIN = "nothing is lost from this disk; start the box again, and it carries on"


@dataclass(frozen=True)
class EngineSettings:
    layout: Layout
    site: Site
    window: float
    admission: Admission
    store: Store
    helpers: Helpers
    disk_budget: int | None = None
    rates: Rates | None = None
    webhook_networks: Sequence[Network] = ()
    timeouts: Timeouts = field(default_factory=Timeouts)
    clock: Clock = field(default_factory=Clock)
    shipping: Shipping | None = None
    fleet: Fleet | None = None


class Engine:
    def __init__(
        self,
        settings: EngineSettings,
        make_runtime: Callable[[Vault, Timers, Logbook, Shelf], Runtime],
    ) -> None:
        layout, clock, timeouts = settings.layout, settings.clock, settings.timeouts
        fleet = settings.fleet
        held = fleet.held if fleet else None
        vault = Vault.open(layout.secret_key, create=not (fleet or layout.catalog.exists()))
        logbook = Logbook(layout, clock)
        with ExitStack() as databases:
            catalog: Catalog = (
                fleet.catalog
                if fleet
                else databases.enter_context(closing(SqliteCatalog(layout.catalog)))
            )
            registry = databases.enter_context(closing(Registry(layout.registry)))
            journal = databases.enter_context(closing(Journal(layout.journal, logbook, clock)))
            meter = databases.enter_context(closing(Meter(layout.meter, clock)))
            audit = databases.enter_context(closing(Audit(layout.audit)))
            self._databases = databases.pop_all()

        shelf = Shelf(layout, settings.helpers, settings.store if fleet else None)
        timers = Timers(registry, catalog, clock, settings.window, in_fleet=bool(fleet))
        runtime = make_runtime(vault, timers, logbook, shelf)
        storage = Storage(
            Services(
                layout,
                settings.store,
                catalog,
                journal,
                meter,
                settings.helpers,
                clock,
                settings.shipping,
            )
        )
        self._settings = settings
        self.are_records_saved = False  # the box's own, by its stop
        crew = Crew(runtime, storage, Standings(catalog), journal, clock, timeouts)
        self.lifecycle = lifecycle = Lifecycle(crew, timers, meter, settings.admission)
        activator = Activator(lifecycle, journal, clock, timeouts)
        sweeper = Sweeper(activator, lifecycle, registry, journal, clock, timeouts, settings.window)
        holds_lease = fleet.lease.holds if fleet else lambda: True
        self.runner = Runner(timers, activator, journal, clock, timeouts, holds_lease)
        self._remover = Remover(catalog, activator, timers, storage, shelf, layout, held)
        self.converger = Converger(catalog, activator, timers, self._remover, held)
        timers.listeners += [self.runner.bell.ring, lifecycle.sweep_bell.ring]
        self._gauge = Gauge(meter, runtime, clock)
        metrics = Metrics(activator, meter, storage)
        webhooks = Webhooks(
            activator, journal, vault, settings.helpers, settings.webhook_networks, layout.webhooks
        )
        meter.listeners.append(metrics.count)
        journal.listeners += [
            partial(chronicle, meter),
            self._gauge.hear,
            metrics.hear,
            webhooks.hear,
        ]
        self.context = Context(
            catalog=catalog,
            registry=registry,
            journal=journal,
            logbook=logbook,
            audit=audit,
            keyring=Keyring(catalog, operator_token(layout)),
            meter=meter,
            runtime=runtime,
            activator=activator,
            sweeper=sweeper,
            timers=timers,
            shelf=shelf,
            storage=storage,
            drills=Drills(storage),
            console_links=Passes(clock, LINK_LASTS),
            vault=vault,
            layout=layout,
            site=settings.site,
            metrics=metrics,
            webhooks=webhooks,
            clock=clock,
            converger=self.converger,
            fleet=fleet,
            router=Router(fleet, activator, self.converger.mirror) if fleet else None,
            meters=Meters(storage.services, fleet) if fleet else None,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Visitors can be served inside the block. Leaving it stops and saves every instance."""
        with self._databases:
            await self.lifecycle.crew.standings.load()
            own = [*await self.converger.load_routes(), *await self._own_kept()]
            if self.context.fleet:
                await self.context.registry.keep_only(self.context.fleet.held)
            async with self._journalling(own), self._keeping_data(own), self._serving():
                yield

    def require_all_saved(self) -> None:
        """After a stop: raise CarlosError, naming whatever the store lacks."""
        box = self.context
        if box.fleet and box.fleet.lost.is_set():
            return
        holdings = [
            one
            for one in box.storage.holdings.values()
            if one.may_be_unsaved() or (one.problem and one.size)
        ]
        if hosts := sorted(one.record.host for one in holdings):
            more = f" and {len(hosts) - _HOSTS_NAMED} more" if len(hosts) > _HOSTS_NAMED else ""
            raise CarlosError(
                f"instances whose data is not in the store: {len(hosts)} "
                f"({', '.join(hosts[:_HOSTS_NAMED])}{more})",
                "they wait for this box, so start it again" if box.fleet else _START_AGAIN,
            )
        if not (self.are_records_saved or box.fleet):
            raise CarlosError("the box's own records could not be saved to the store", _START_AGAIN)

    async def _price_changes(self) -> list[float]:
        return (await price_history(self.context)).changes

    async def _own_kept(self) -> list[InstanceRecord]:
        fleet, kept = (
            self.context.fleet,
            await load_all(self.context.catalog, keys.kept(), InstanceRecord),
        )
        return [each.record for each in kept if not fleet or each.record.id in fleet.held]

    @asynccontextmanager
    async def _journalling(self, own: list[InstanceRecord]) -> AsyncIterator[None]:
        journal, meter, scribe = self.context.journal, self.context.meter, Tasks()
        await journal.close_lost_periods()
        await meter.resume([record.id for record in own])
        await self.context.webhooks.resume()
        scribe.spawn(journal.run(), "the journal")
        scribe.spawn(meter.run(self._price_changes), "the meter")
        scribe.spawn(self.context.runtime.run(), "the runtime")
        scribe.spawn(self._gauge.run(), "the memory gauge")
        try:
            yield
        finally:
            await self.context.webhooks.deliveries.cancel()
            await scribe.cancel()
            await meter.flush()
            await journal.flush()

    @asynccontextmanager
    async def _keeping_data(self, own: list[InstanceRecord]) -> AsyncIterator[None]:
        box, settings, loops = self.context, self._settings, Tasks()
        identity = await attach(box.storage.services)
        box_copy = (
            FleetCopy(box.storage, identity, box.meters)
            if box.meters
            else BoxCopy(box.storage, identity, box.audit)
        )
        async with self._storing(own):
            loops.spawn(box_copy.run(), "the box's copy")
            loops.spawn(box.drills.run(), "the drills")
            if settings.disk_budget is not None:
                loops.spawn(Budget(box.storage, settings.disk_budget).run(), "the disk budget")
            try:
                yield
            finally:
                await loops.cancel()
        if not (box.fleet and box.fleet.lost.is_set()):
            with suppress(TimeoutError):
                self.are_records_saved = await progress.unless_stalled(
                    box_copy.try_to_save(), settings.timeouts.save
                )
        await box.storage.services.tasks.join()

    @asynccontextmanager
    async def _storing(self, own: list[InstanceRecord]) -> AsyncIterator[None]:
        """However it ends, the fleet is told whose data is on this disk alone."""
        storage, fleet = self.context.storage, self.context.fleet
        try:
            async with storage.running(own, self._settings.timeouts.save):
                if fleet:
                    await fleet.note_start()
                yield
        finally:
            if fleet:
                await fleet.note_stop(storage.unsaved())

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        box, loops = self.context, Tasks()
        await add_account(box, OPERATOR)
        await record_prices(box, self._settings.rates)
        loops.spawn(self.converger.run(), "the converger")
        loops.spawn(box.sweeper.run(), "the sweeper")
        loops.spawn(self._run_ticks(), "the tick runner")
        standings = self.lifecycle.crew.standings
        try:
            async with taking_part(box, box.fleet, standings) if box.fleet else nullcontext():
                yield
        finally:
            await asyncio.gather(loops.cancel(), box.activator.shut_down())
            await self.runner.deliveries.join()
            with suppress(CarlosError):
                await box.timers.publish_late(everything=True)
            await self._remover.tasks.join()

    async def _run_ticks(self) -> None:
        # Or a schedule that was removed just before a crash could fire once more.
        await self.converger.caught_up.wait()
        await self.runner.run()
