"""Runs a box from its first request to its stop.

In a fleet, the box starts again after each lost lease.
"""

import asyncio
import gc
import logging
import os
import re
import resource
import signal
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from carlos.base import files
from carlos.base.machine import has_spare_descriptor, return_free_memory
from carlos.base.process.launcher import Launcher
from carlos.base.tasks import Tasks, first_of
from carlos.base.vault import Vault
from carlos.db.catalog.declarations import has_members
from carlos.db.catalog.gateway import until_etcd_answers
from carlos.db.journal.app_log import AppLog
from carlos.db.timers.timers import Timers
from carlos.engine.fleet.membership import Fleet, Joining, joined
from carlos.model.errors import Unavailable
from carlos.model.times import format_duration
from carlos.runtime.control_socket import ControlSockets
from carlos.runtime.environment import Environments
from carlos.runtime.folders import Folders
from carlos.runtime.launches import Launches
from carlos.runtime.local import LocalRuntime
from carlos.runtime.ports import Ports
from carlos.runtime.releases.build import BuildTools
from carlos.runtime.releases.builder import Builder
from carlos.runtime.releases.local import LocalReleases
from carlos.runtime.releases.virtualenvs import Virtualenvs
from carlos.runtime.templates import Templates
from carlos.server.front import Front
from carlos.server.handover import SIGNALS, Handover
from carlos.server.options import Options
from carlos.server.reload import Reloads
from carlos.server.sockets import Sockets, open_sockets
from carlos.server.wiring import Engine, EngineSettings
from carlos.storage.recovery import recover_fleet

log = logging.getLogger(__name__)

_STOPPED_WITHIN = 2  # in a reload, for which every visitor waits


@dataclass
class Life:
    options: Options
    settings: EngineSettings
    launcher: Launcher
    directory: Path
    before: Handover
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    after: Handover | None = None
    is_serving: asyncio.Event = field(default_factory=asyncio.Event)
    had_terminal: bool = field(default_factory=partial(os.isatty, 2))

    async def live(self, sockets: Sockets) -> Handover | None:
        """Serve until the box stops. For a reload, returns what the next process gets."""
        self._reloads = Reloads(self.settings.layout.incoming, self._has_members)
        loop = asyncio.get_running_loop()
        for number in SIGNALS:
            loop.add_signal_handler(number, self._hear, number)
        for early in self.before.signals:
            self._hear(early)
        await self.launcher.launch_records.stop_leftovers()
        if joining := self.options.fleet:
            await self._stay_in_fleet(joining, sockets)
        else:
            await self._serve(sockets, None)
        if self.after:
            for number in SIGNALS:
                loop.remove_signal_handler(number)
            self.after.collect_signals()
        return self.after

    def _hear(self, number: int) -> None:
        if self.after:
            self.after.signals.append(number)
        # SIGHUP also comes when a terminal closes, and then the box should end with it.
        elif number == signal.SIGHUP and (os.isatty(2) or not self.had_terminal):
            self._reloads.begin()
        else:
            self.stop.set()

    async def _has_members(self) -> bool:
        await self.is_serving.wait()
        return await has_members(self._catalog)

    async def _stay_in_fleet(self, joining: Joining, sockets: Sockets) -> None:
        await self._serve_in_fleet(joining, sockets)
        joining = replace(joining, key=None)  # it has been copied, and may be gone by now
        while not (self.stop.is_set() or self.after):
            gc.unfreeze()
            await first_of(until_etcd_answers(joining.etcd), self.stop.wait())
            if not self.stop.is_set():
                await self._rejoin(joining)

    async def _rejoin(self, joining: Joining) -> None:
        """Join the fleet again, as after a crash.

        Nothing is kept in memory, because other boxes may have changed it.
        """
        try:
            with ExitStack() as stack:
                await self._serve_in_fleet(joining, open_sockets(self.options, stack, {}))
        except Unavailable as error:
            log.warning("cannot rejoin the fleet yet: %s", error)
            await asyncio.sleep(1)

    async def _serve_in_fleet(self, joining: Joining, sockets: Sockets) -> None:
        settings, recovery = self.settings, None
        if self.options.recover:
            recovery = partial(recover_fleet, settings.store, time.time())
            self.options = replace(self.options, recover=False)
        async with joined(
            joining, settings.layout, settings.store, settings.window, recovery, self.before.lease
        ) as fleet:
            log.info("joined the fleet as %s, at %s", joining.name, joining.address)
            await self._serve(sockets, fleet)

    async def _serve(self, sockets: Sockets, fleet: Fleet | None) -> None:
        """Serve until the box is told to stop or to reload, or loses its lease."""
        options, layout = self.options, self.settings.layout
        before, self.before = self.before, Handover()
        gc.disable()  # it would scan the instances over and over as they are loaded
        engine = Engine(replace(self.settings, fleet=fleet), self._make_runtime)
        front = Front(engine.context, options, self.directory, sockets, self._reloads)
        async with front.prepared(before), engine.running():
            gc.enable()
            gc.freeze()  # what exists by now lives for ever, and need not be scanned again
            files.write(layout.address, front.console_url.encode())
            async with front.open(before):
                log.info(
                    "serving apps on %s and the API on %s, with a %s window and data in %s",
                    options.listen,
                    front.console_url,
                    format_duration(options.window),
                    layout.root,
                )
                _tell_systemd_ready()
                upkeep = Tasks()
                upkeep.spawn(_watch_descriptors(), "watching descriptors")
                upkeep.spawn(_keep_returning_memory(engine), "returning memory")
                endings = [self.stop.wait(), *([fleet.lost.wait()] if fleet else [])]
                self._catalog = engine.context.catalog
                self.is_serving.set()
                await first_of(*endings, self._reloads.until_paused(front))
                self.is_serving.clear()
                await upkeep.cancel()
                if self.stop.is_set():
                    log.info("shutting down")
                elif fleet and fleet.lost.is_set():
                    log.error("this box has lost its lease; it stops every app, and then rejoins")
                else:
                    log.info("reloading")
                    self.after = await front.hand_over()
                    self.after.lease = fleet.lease.id if fleet else None
                    self.after.signals += [signal.SIGTERM] if self.stop.is_set() else []
                    upkeep.spawn(self._stop_apps(engine), "stopping the apps")
            await upkeep.join()
        if not self.after:
            engine.require_all_saved()

    async def _stop_apps(self, engine: Engine) -> None:
        async def kill_the_slow() -> None:
            await asyncio.sleep(_STOPPED_WITHIN)
            while True:
                await self.launcher.kill_all()
                await asyncio.sleep(0.1)

        await first_of(engine.stop_for_reload(), kill_the_slow())

    def _make_runtime(
        self, vault: Vault, timers: Timers, app_log: AppLog, local_releases: LocalReleases
    ) -> LocalRuntime:
        settings, launcher, layout = self.settings, self.launcher, self.settings.layout
        environments = Environments(layout, settings.site, vault, self.options.shares_credentials)
        environments.install_library()
        ports, jobs, timeouts = Ports(), settings.jobs, settings.timeouts
        virtualenvs = Virtualenvs(layout)
        builder = Builder(
            BuildTools(
                layout, self.directory, launcher, jobs, environments, virtualenvs, ports, timeouts
            )
        )
        control = ControlSockets(timers, settings.clock)
        launches = Launches(layout, self.directory, environments, app_log)
        templates = Templates(layout, launcher, settings.clock, self.options.max_templates)
        folders = Folders(launches, launcher, timeouts.migrate)
        return LocalRuntime(
            settings.site,
            launches,
            launcher,
            templates,
            local_releases,
            builder,
            control,
            folders,
            ports,
        )


async def _keep_returning_memory(engine: Engine) -> None:
    await engine.reconciler.caught_up.wait()
    while True:
        return_free_memory()
        await asyncio.sleep(30)


async def _watch_descriptors() -> None:
    """Log when descriptors run out, because the loop then refuses connections silently."""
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


def _tell_systemd_ready() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(b"READY=1", re.sub("^@", "\0", address))
