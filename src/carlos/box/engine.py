"""The box without its sockets: all that decides, on whatever clock and runtime it is given."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from functools import partial

from carlos.activator import Activator, Admission, Crew, Lifecycle, Standings, Sweeper
from carlos.backup import BoxCopy, Budget, Drills, attach
from carlos.blobs import Store
from carlos.catalog import SqliteCatalog, keys, load_all
from carlos.converge import Converger, Remover
from carlos.core.addresses import Network
from carlos.core.names import OPERATOR
from carlos.core.prices import DEFAULT_RATES, Rates
from carlos.core.records import InstanceRecord
from carlos.core.site import Site
from carlos.core.timeouts import Timeouts
from carlos.journal import Audit, Journal, Logbook
from carlos.meter import Meter
from carlos.operations.accounts import add_account
from carlos.operations.console import LINK_LASTS
from carlos.operations.context import Context
from carlos.operations.keyring import Keyring
from carlos.registry import Registry
from carlos.releases import Shelf
from carlos.reports.chronicle import chronicle
from carlos.reports.gauge import Gauge
from carlos.reports.metrics import Metrics
from carlos.reports.webhooks import Webhooks
from carlos.runtime import Runtime
from carlos.storage import Services, Storage
from carlos.system.clock import Clock
from carlos.system.helpers import Helpers
from carlos.system.home import operator_token
from carlos.system.layout import Layout
from carlos.system.passes import Passes
from carlos.system.tasks import Tasks
from carlos.system.vault import Vault
from carlos.ticks import Runner
from carlos.timers import Timers


@dataclass(frozen=True)
class EngineSettings:
    layout: Layout
    site: Site
    window: float
    admission: Admission
    store: Store
    helpers: Helpers
    disk_budget: int | None = None
    rates: Rates = field(default_factory=lambda: DEFAULT_RATES)
    webhook_networks: Sequence[Network] = ()
    timeouts: Timeouts = field(default_factory=Timeouts)
    clock: Clock = field(default_factory=Clock)


class Engine:
    def __init__(
        self, settings: EngineSettings, make_runtime: Callable[[Vault, Timers, Logbook], Runtime]
    ) -> None:
        layout, clock, timeouts = settings.layout, settings.clock, settings.timeouts
        vault = Vault.open(layout.secret_key, create=not layout.catalog.exists())
        logbook = Logbook(layout, clock)
        with ExitStack() as databases:
            catalog = databases.enter_context(closing(SqliteCatalog(layout.catalog)))
            registry = databases.enter_context(closing(Registry(layout.registry)))
            journal = databases.enter_context(closing(Journal(layout.journal, logbook, clock)))
            meter = databases.enter_context(closing(Meter(layout.meter, clock)))
            audit = databases.enter_context(closing(Audit(layout.audit)))
            self._databases = databases.pop_all()

        shelf = Shelf(layout)
        timers = Timers(registry, catalog, clock, settings.window)
        runtime = make_runtime(vault, timers, logbook)
        storage = Storage(
            Services(layout, settings.store, catalog, journal, meter, settings.helpers, clock)
        )
        self._settings = settings
        crew = Crew(runtime, storage, Standings(catalog), journal, clock, timeouts)
        self.lifecycle = lifecycle = Lifecycle(crew, registry, meter, settings.admission)
        activator = Activator(lifecycle, journal, clock, timeouts)
        sweeper = Sweeper(activator, lifecycle, registry, journal, clock, timeouts, settings.window)
        self.runner = Runner(timers, activator, journal, clock, timeouts)
        self._remover = Remover(catalog, activator, timers, storage, shelf, layout)
        self.converger = Converger(catalog, activator, timers, self._remover)
        timers.listeners += [self.runner.bell.ring, lifecycle.sweep_bell.ring]
        self._gauge = Gauge(meter, runtime, clock)
        metrics = Metrics(activator, meter, storage)
        webhooks = Webhooks(activator, journal, vault, settings.helpers, settings.webhook_networks)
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
            rates=settings.rates,
            metrics=metrics,
            webhooks=webhooks,
            clock=clock,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Visitors can be served inside the block. Leaving it stops and saves every instance."""
        with self._databases:
            await self.lifecycle.crew.standings.load()
            living = await self.converger.load_routes()
            async with self._journalling(living), self._keeping_data(living), self._serving():
                yield

    @asynccontextmanager
    async def _journalling(self, living: list[InstanceRecord]) -> AsyncIterator[None]:
        journal, meter, scribe = self.context.journal, self.context.meter, Tasks()
        await journal.close_lost_periods()
        kept = await load_all(self.context.catalog, keys.kept(), InstanceRecord)
        await meter.resume([record.id for record in (*living, *(each.record for each in kept))])
        scribe.spawn(journal.run(), "the journal")
        scribe.spawn(meter.run(), "the meter")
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
    async def _keeping_data(self, living: list[InstanceRecord]) -> AsyncIterator[None]:
        box, settings, loops = self.context, self._settings, Tasks()
        identity = await attach(box.storage.services)
        box_copy = BoxCopy(box.storage, identity)
        async with box.storage.running(living, settings.timeouts.save):
            loops.spawn(box_copy.run(), "the box's copy")
            loops.spawn(box.drills.run(), "the drills")
            if settings.disk_budget is not None:
                loops.spawn(Budget(box.storage, settings.disk_budget).run(), "the disk budget")
            try:
                yield
            finally:
                await loops.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(box_copy.try_to_save(), settings.timeouts.save)
        await box.storage.services.tasks.join()

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        box, loops = self.context, Tasks()
        await add_account(box, OPERATOR)
        loops.spawn(self.converger.run(), "the converger")
        loops.spawn(box.sweeper.run(), "the sweeper")
        loops.spawn(self._run_ticks(), "the tick runner")
        try:
            yield
        finally:
            await asyncio.gather(loops.cancel(), box.activator.shut_down())
            await self.runner.deliveries.join()
            await self._remover.tasks.join()

    async def _run_ticks(self) -> None:
        # Or a schedule that was removed just before a crash could fire once more.
        await self.converger.caught_up.wait()
        await self.runner.run()
