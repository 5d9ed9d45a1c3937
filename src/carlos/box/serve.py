"""One box, from taking its directory to its last stopped instance."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import uvloop

from carlos.activator import Admission
from carlos.backup import chosen_store, recover, recover_fleet, refuse_anothers_store
from carlos.blobs import DirectoryStore, Store
from carlos.box.caddy import find_caddy
from carlos.box.engine import Engine, EngineSettings
from carlos.box.fleet import check_standing
from carlos.box.front import Front
from carlos.box.listening import bound_address, listen, tell_systemd_ready
from carlos.box.options import Options
from carlos.catalog.gateway import until_etcd_answers
from carlos.core.durations import format_duration
from carlos.core.errors import CarlosError, Unavailable
from carlos.core.site import Site
from carlos.edge import keep_buffers_on_the_heap, return_free_memory
from carlos.fleet import Fleet, Joining, joined
from carlos.journal import Logbook
from carlos.operations.context import Context
from carlos.process import Cgroups, Confinement, Isolation, Launcher, Ledger
from carlos.releases import Builder, Shelf
from carlos.runtime import Environments, Launches, LocalRuntime, Templates
from carlos.snapshots import Litestream
from carlos.storage import Shipping
from carlos.system import files, home
from carlos.system.helpers import ForkedHelpers
from carlos.system.machine import has_spare_descriptor, memory_is_below
from carlos.system.tasks import Tasks, first_of
from carlos.system.vault import Vault
from carlos.timers import ControlSockets, Timers

log = logging.getLogger(__name__)

_HELPERS_MODULES = ["carlos.storage", "carlos.core.forecast"]


class _Sockets(NamedTuple):
    edge: socket.socket
    console: socket.socket
    link: socket.socket | None


def serve(options: Options) -> None:
    layout = options.layout
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    keep_buffers_on_the_heap()
    store = chosen_store(layout, options.store)
    check_standing(options, store)
    if options.tls:
        find_caddy()
    # Before the ports, which a second box on this directory would most likely find taken too.
    home.refuse_if_occupied(layout)
    with ExitStack() as stack:
        sockets = _listen(options, stack)
        options = replace(
            options,
            listen=bound_address(sockets.edge),
            console_listen=bound_address(sockets.console),
        )
        stack.enter_context(home.occupy(layout))
        directory = stack.enter_context(home.socket_directory(layout))
        confinement = _confinement(options, store, directory)
        if options.recover and not options.fleet:
            asyncio.run(recover(layout, store, options.key, time.time()))
        elif not options.fleet:
            refuse_anothers_store(layout, store)
        if memory_is_below(options.min_free_memory):
            log.warning("less than --min-free-memory is available, so instances will sleep early")
        cores = len(os.sched_getaffinity(0))
        settings = EngineSettings(
            layout,
            _site(options),
            options.window,
            Admission(cores, options.max_awake, partial(memory_is_below, options.min_free_memory)),
            store,
            stack.enter_context(closing(ForkedHelpers(cores, *_HELPERS_MODULES))),
            options.disk_budget,
            options.rates,
            options.webhook_networks,
        )
        ledger = Ledger(layout.running, settings.timeouts.stop)
        launcher = stack.enter_context(closing(Launcher(ledger, confinement)))
        if litestream := Litestream.for_store(store):
            settings = replace(settings, shipping=Shipping(litestream, launcher, directory))
        uvloop.run(_Box(options, settings, launcher, directory).live(sockets))
    log.info("stopped")


def _listen(options: Options, stack: ExitStack) -> _Sockets:
    return _Sockets(
        stack.enter_context(listen(options.listen, "--listen")),
        stack.enter_context(listen(options.console_listen, "--console-listen")),
        stack.enter_context(listen(options.fleet.listen, "--advertise")) if options.fleet else None,
    )


def _confinement(options: Options, store: Store, sockets: Path) -> Confinement:
    cgroups, isolation = Cgroups.claim(), None
    if options.isolation:
        etcd_key = options.fleet.etcd.certificate if options.fleet else None
        private = [options.layout.root, *filter(None, [options.key, etcd_key])]
        private += [store.root] if isinstance(store, DirectoryStore) else []
        isolation = Isolation.on_this_machine(private, sockets, options.readable, options.writable)
    confinement = Confinement(isolation, cgroups, options.limits)
    if gaps := confinement.gaps():
        log.warning("not enforced on apps here: %s; see `carlos doctor`", ", ".join(gaps))
    return confinement


def _site(options: Options) -> Site:
    if options.tls or options.behind_https:
        port = options.tls.https.port if options.tls else 443
        return Site(port, options.domain, options.region, "https")
    return Site(options.listen.port, options.domain, options.region)


@dataclass
class _Box:
    options: Options
    settings: EngineSettings
    launcher: Launcher
    directory: Path
    stop: asyncio.Event = field(default_factory=asyncio.Event)

    async def live(self, sockets: _Sockets) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self.stop.set)
        await self.launcher.ledger.stop_leftovers()
        if (joining := self.options.fleet) is None:
            await self._serve(sockets, None)
            return
        await self._serve_in_fleet(joining, sockets)
        while not self.stop.is_set():
            gc.unfreeze()
            await first_of(until_etcd_answers(joining.etcd), self.stop.wait())
            if not self.stop.is_set():
                await self._rejoin(joining)

    async def _rejoin(self, joining: Joining) -> None:
        """As after a crash: it keeps nothing in memory that another box may have overtaken."""
        try:
            with ExitStack() as stack:
                await self._serve_in_fleet(joining, _listen(self.options, stack))
        except Unavailable as error:
            log.warning("cannot rejoin the fleet yet: %s", error)
            await asyncio.sleep(1)

    async def _serve_in_fleet(self, joining: Joining, sockets: _Sockets) -> None:
        settings, recovery = self.settings, None
        if self.options.recover:
            recovery = partial(recover_fleet, settings.store, time.time())
            self.options = replace(self.options, recover=False)
        async with joined(
            joining, settings.layout, settings.store, settings.window, recovery
        ) as fleet:
            log.info("joined the fleet as %s, at %s", joining.name, joining.address)
            box = await self._serve(sockets, fleet)
            await fleet.note_stop(unsaved := box.storage.unsaved())
            if unsaved and not fleet.lost.is_set():
                raise CarlosError(
                    f"the data of {len(unsaved)} instances is not in the store",
                    "they wait for this box, so start it again",
                )

    async def _serve(self, sockets: _Sockets, fleet: Fleet | None) -> Context:
        """Until it is stopped, or has lost its lease."""
        options, layout = self.options, self.settings.layout
        gc.disable()  # it would scan the instances over and over as they are loaded
        engine = Engine(replace(self.settings, fleet=fleet), self._make_runtime)
        box, front = engine.context, Front(engine.context, options, self.directory)
        async with front.prepared(*sockets, self.launcher), engine.running():
            gc.enable()
            gc.freeze()  # what exists by now lives for ever, and need not be scanned again
            gc.set_threshold(10_000)  # above what a busy edge holds between two turns of the loop
            files.write(layout.address, front.console_url.encode())
            async with front.open():
                log.info(
                    "serving apps on %s and the API on %s, with a %s window and data in %s",
                    *(
                        options.listen,
                        front.console_url,
                        format_duration(options.window),
                        layout.root,
                    ),
                )
                tell_systemd_ready()
                upkeep = Tasks()
                upkeep.spawn(_watch_descriptors(), "watching descriptors")
                upkeep.spawn(_slim_down(engine), "returning memory")
                await first_of(self.stop.wait(), *([fleet.lost.wait()] if fleet else []))
                await upkeep.cancel()
                if self.stop.is_set():
                    log.info("shutting down")
                else:
                    log.error("this box has lost its lease; it stops every app, and then rejoins")
        return box

    def _make_runtime(
        self, vault: Vault, timers: Timers, logbook: Logbook, shelf: Shelf
    ) -> LocalRuntime:
        settings, launcher, layout = self.settings, self.launcher, self.settings.layout
        environments = Environments(layout, settings.site, vault)
        environments.install_library()
        builder = Builder(layout, launcher, settings.helpers, settings.timeouts.build)
        control = ControlSockets(timers, settings.clock)
        launches = Launches(layout, self.directory, environments, logbook)
        templates = Templates(layout, launcher, settings.clock, self.options.max_templates)
        return LocalRuntime(settings.site, launches, launcher, templates, shelf, builder, control)


async def _slim_down(engine: Engine) -> None:
    await engine.converger.caught_up.wait()
    while True:
        return_free_memory()
        await asyncio.sleep(30)


async def _watch_descriptors() -> None:
    """Without one to spare, the loop turns connections away and says nothing."""
    had_spare = True
    while True:
        if (has_spare := has_spare_descriptor()) != had_spare:
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            ran_out = f"all {limit:,} descriptors are in use, so connections and wakes fail"
            log.warning(
                "descriptors are free again" if has_spare else f"{ran_out}; raise the limit"
            )
        had_spare = has_spare
        await asyncio.sleep(1)
