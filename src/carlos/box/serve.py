"""One box, from taking its directory to its last stopped instance."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import uvloop

from carlos.api import create_api
from carlos.backup import chosen_store, recover, refuse_anothers_store
from carlos.box.engine import Engine, EngineSettings
from carlos.box.listening import bound_address, listen, serving_api
from carlos.console import WithConsole
from carlos.core.addresses import Address, Network
from carlos.core.durations import format_duration
from carlos.core.prices import Rates
from carlos.core.site import Site
from carlos.edge import Edge, keep_buffers_on_the_heap
from carlos.journal import Logbook
from carlos.process import Launcher, make_children_heed_modes
from carlos.releases import Builder
from carlos.runtime import Environments, LocalRuntime
from carlos.system import files, home
from carlos.system.helpers import ForkedHelpers
from carlos.system.layout import Layout
from carlos.system.vault import Vault
from carlos.timers import ControlSockets, Timers

log = logging.getLogger(__name__)

_HELPERS_MODULES = ["carlos.snapshots", "carlos.journal", "carlos.core.forecast", "carlos.meter"]


@dataclass(frozen=True)
class Options:
    layout: Layout
    listen: Address
    console_listen: Address
    window: float
    domain: str
    region: str
    trusted_proxies: Sequence[Network]
    store: str | None
    disk_budget: int | None
    recover: bool
    key: Path | None
    rates: Rates
    webhook_networks: Sequence[Network]


def serve(options: Options) -> None:
    layout = options.layout
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    keep_buffers_on_the_heap()
    store = chosen_store(layout, options.store)
    # Before the ports, which a second box on this directory would most likely find taken too.
    home.refuse_if_occupied(layout)
    with ExitStack() as stack:
        edge = stack.enter_context(listen(options.listen, "--listen"))
        console = stack.enter_context(listen(options.console_listen, "--console-listen"))
        stack.enter_context(home.occupy(layout))
        sockets = stack.enter_context(home.socket_directory(layout))
        if options.recover:
            asyncio.run(recover(layout, store, options.key, time.time()))
        else:
            refuse_anothers_store(layout, store)
        cores = len(os.sched_getaffinity(0))
        helpers = stack.enter_context(closing(ForkedHelpers(cores, *_HELPERS_MODULES)))
        site = Site(bound_address(edge).port, options.domain, options.region)
        settings = EngineSettings(
            layout,
            site,
            options.window,
            cores,
            store,
            helpers,
            options.disk_budget,
            options.rates,
            options.webhook_networks,
        )
        uvloop.run(_run(options, settings, edge, console, sockets))


async def _run(
    options: Options,
    settings: EngineSettings,
    edge_socket: socket.socket,
    console_socket: socket.socket,
    sockets: Path,
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, stop.set)

    layout, site, address = options.layout, settings.site, bound_address(edge_socket)
    launcher = Launcher(layout.running, settings.timeouts.stop)
    await launcher.stop_leftovers()

    make_children_heed_modes()

    def make_runtime(vault: Vault, timers: Timers, logbook: Logbook) -> LocalRuntime:
        environments = Environments(layout, site, vault)
        environments.install_library()
        builder = Builder(layout, launcher, settings.helpers, settings.timeouts.build)
        control = ControlSockets(timers, settings.clock)
        return LocalRuntime(
            layout, sockets, site, environments, launcher, builder, control, logbook
        )

    engine = Engine(settings, make_runtime)
    edge = Edge(engine.context.activator, trusted_proxies=options.trusted_proxies)
    api = create_api(engine.context, home.operator_token(layout))
    api.add_middleware(WithConsole, box=engine.context)
    console_url = f"http://{bound_address(console_socket).from_this_machine()}"
    async with engine.running():
        gc.freeze()  # what exists by now lives for ever, and need not be scanned again
        gc.set_threshold(10_000)  # above what a busy edge holds between two turns of the loop
        await edge.start(edge_socket)
        files.write(layout.address, console_url.encode())
        async with serving_api(api, console_socket):
            log.info(
                "serving apps on %s and the API on %s, with a %s window and data in %s",
                *(address, console_url, format_duration(options.window), layout.root),
            )
            await stop.wait()
            log.info("shutting down")
            edge.stop_accepting()
    await edge.close()
    log.info("stopped")
