"""One box, from taking its directory to its last stopped instance."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import time
from contextlib import AsyncExitStack, ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import uvloop
from fastapi import FastAPI

from carlos.activator import Admission
from carlos.api import NamingClients, create_api
from carlos.backup import chosen_store, recover, refuse_anothers_store
from carlos.blobs import DirectoryStore, Store
from carlos.box.caddy import AnsweringCaddy, Caddy, find_caddy
from carlos.box.engine import Engine, EngineSettings
from carlos.box.listening import bound_address, listen, listen_at, serving_api, tell_systemd_ready
from carlos.box.options import Options
from carlos.console import WithConsole
from carlos.core.durations import format_duration
from carlos.core.site import Site
from carlos.edge import Edge, keep_buffers_on_the_heap, return_free_memory
from carlos.journal import Logbook
from carlos.operations.context import Context
from carlos.process import Cgroups, Confinement, Isolation, Launcher, Ledger
from carlos.releases import Builder
from carlos.runtime import Environments, Launches, LocalRuntime, Templates
from carlos.system import files, home
from carlos.system.helpers import ForkedHelpers
from carlos.system.machine import has_spare_descriptor, memory_is_below
from carlos.system.tasks import Tasks
from carlos.system.vault import Vault
from carlos.timers import ControlSockets, Timers

log = logging.getLogger(__name__)

_HELPERS_MODULES = ["carlos.storage", "carlos.core.forecast"]


class _Sockets(NamedTuple):
    edge: socket.socket
    console: socket.socket
    directory: Path


def serve(options: Options) -> None:
    layout = options.layout
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    keep_buffers_on_the_heap()
    store = chosen_store(layout, options.store)
    if options.tls:
        find_caddy()
    # Before the ports, which a second box on this directory would most likely find taken too.
    home.refuse_if_occupied(layout)
    with ExitStack() as stack:
        edge = stack.enter_context(listen(options.listen, "--listen"))
        console = stack.enter_context(listen(options.console_listen, "--console-listen"))
        stack.enter_context(home.occupy(layout))
        sockets = _Sockets(edge, console, stack.enter_context(home.socket_directory(layout)))
        confinement = _confinement(options, store, sockets.directory)
        if options.recover:
            asyncio.run(recover(layout, store, options.key, time.time()))
        else:
            refuse_anothers_store(layout, store)
        if memory_is_below(options.min_free_memory):
            log.warning("less than --min-free-memory is available, so instances will sleep early")
        cores = len(os.sched_getaffinity(0))
        settings = EngineSettings(
            layout,
            _site(options, edge),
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
        uvloop.run(_run(options, settings, launcher, sockets))


def _confinement(options: Options, store: Store, sockets: Path) -> Confinement:
    cgroups, isolation = Cgroups.claim(), None
    if options.isolation:
        private = [options.layout.root, *filter(None, [options.key])]
        private += [store.root] if isinstance(store, DirectoryStore) else []
        isolation = Isolation.on_this_machine(private, sockets, options.readable, options.writable)
    confinement = Confinement(isolation, cgroups, options.limits)
    if gaps := confinement.gaps():
        log.warning("not enforced on apps here: %s; see `carlos doctor`", ", ".join(gaps))
    return confinement


def _site(options: Options, edge: socket.socket) -> Site:
    if options.tls or options.behind_https:
        port = options.tls.https.port if options.tls else 443
        return Site(port, options.domain, options.region, "https")
    return Site(bound_address(edge).port, options.domain, options.region)


async def _run(
    options: Options, settings: EngineSettings, launcher: Launcher, sockets: _Sockets
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, stop.set)

    layout, site, address = options.layout, settings.site, bound_address(sockets.edge)
    await launcher.ledger.stop_leftovers()
    gc.disable()  # it would scan the instances over and over as they are loaded
    engine = _engine(settings, launcher, sockets.directory, options.max_templates)
    edge = Edge(engine.context.activator, trusted_proxies=options.trusted_proxies)
    api = _api(engine.context, options)
    console_url = f"http://{bound_address(sockets.console).from_this_machine()}"
    of_edge, of_api = [sockets.edge], [sockets.console]
    async with AsyncExitStack() as front:
        if options.tls:
            caddy = Caddy(options.tls, site, layout.caddy, sockets.directory, console_url)
            routes = engine.context.activator.routes
            api.add_middleware(AnsweringCaddy, caddy.question_path, site.console_host, routes)
            engine.context.more_checks.append(caddy.check)
            of_edge.append(listen_at(caddy.edge_socket))
            of_api.append(listen_at(caddy.console_socket))
            await front.enter_async_context(caddy.running(launcher))
            log.info(
                "serving HTTPS on %s, with the console at %s",
                options.tls.https,
                site.url(site.console_host),
            )
        async with engine.running():
            gc.enable()
            gc.freeze()  # what exists by now lives for ever, and need not be scanned again
            gc.set_threshold(10_000)  # above what a busy edge holds between two turns of the loop
            for listener in of_edge:
                await edge.start(listener)
            files.write(layout.address, console_url.encode())
            async with serving_api(api, of_api):
                log.info(
                    "serving apps on %s and the API on %s, with a %s window and data in %s",
                    *(address, console_url, format_duration(options.window), layout.root),
                )
                tell_systemd_ready()
                upkeep = Tasks()
                upkeep.spawn(_watch_descriptors(), "watching descriptors")
                upkeep.spawn(_slim_down(engine), "returning memory")
                await stop.wait()
                await upkeep.cancel()
                log.info("shutting down")
                edge.stop_accepting()
        await edge.close()
    log.info("stopped")


async def _slim_down(engine: Engine) -> None:
    await engine.converger.caught_up.wait()
    return_free_memory()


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


def _engine(
    settings: EngineSettings, launcher: Launcher, sockets: Path, max_templates: int
) -> Engine:
    layout, site = settings.layout, settings.site

    def make_runtime(vault: Vault, timers: Timers, logbook: Logbook) -> LocalRuntime:
        environments = Environments(layout, site, vault)
        environments.install_library()
        builder = Builder(layout, launcher, settings.helpers, settings.timeouts.build)
        control = ControlSockets(timers, settings.clock)
        launches = Launches(layout, sockets, environments, logbook)
        templates = Templates(layout, launcher, settings.clock, max_templates)
        return LocalRuntime(site, launches, launcher, templates, builder, control)

    return Engine(settings, make_runtime)


def _api(box: Context, options: Options) -> FastAPI:
    api = create_api(box)
    api.add_middleware(WithConsole, box)
    api.add_middleware(NamingClients, options.trusted_proxies)
    return api
