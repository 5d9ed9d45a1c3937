"""`carlos serve`: takes the data directory, and builds what lasts as long as the process."""

import asyncio
import json
import logging
import os
import resource
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from signal import SIGTERM

import uvloop

from carlos.base import home
from carlos.base.file_events import FileEvents
from carlos.base.jobs import ForkedJobs
from carlos.base.machine import keep_buffers_on_the_heap, memory_is_below
from carlos.base.process.launcher import Launcher
from carlos.base.process.tree import LaunchRecords
from carlos.engine.admission import AdmissionLimits
from carlos.model.addresses import Site
from carlos.model.times import format_time
from carlos.server import handover
from carlos.server.caddy import CADDY_SOCKETS, find_caddy
from carlos.server.confinement import confine
from carlos.server.fleet import check_fleet_options
from carlos.server.handover import Handover
from carlos.server.options import Options
from carlos.server.sockets import CONSOLE, EDGE, Sockets, bound_address, open_sockets
from carlos.server.trial import require_known_formats, require_sound_routes, trial_options
from carlos.server.wiring import EngineSettings
from carlos.storage.attachment import chosen_store, refuse_anothers_store
from carlos.storage.recovery import recover
from carlos.storage.store import Store

log = logging.getLogger(__name__)

_JOBS_MODULES = ["carlos.storage.saving", "carlos.storage.checking", "carlos.model.forecast"]


def serve(options: Options) -> None:
    before = handover.received()
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    keep_buffers_on_the_heap()
    store = chosen_store(options.layout, options.store)
    check_fleet_options(options, store)
    if options.tls:
        find_caddy()
    if trial := trial_options(options):
        _occupy_and_run(trial, chosen_store(trial.layout, None), Handover(signals=[SIGTERM]))
        require_sound_routes()
        return require_known_formats(options.layout, trial.layout)
    if before.lock:  # the options that are for a first start have done their work
        fleet = options.fleet and replace(options.fleet, key=None)
        options = replace(options, recover=False, fleet=fleet)
    else:  # before the ports, which a second box on this directory would most likely find taken too
        home.refuse_if_occupied(options.layout)
    _occupy_and_run(options, store, before)
    return log.info("stopped")


def _occupy_and_run(options: Options, store: Store, before: Handover) -> None:
    layout, kept = options.layout, before.sockets.keys() & CADDY_SOCKETS
    with ExitStack() as stack:
        sockets = open_sockets(options, stack, before.sockets)
        options = replace(
            options,
            listen=bound_address(sockets[EDGE]),
            console_listen=bound_address(sockets[CONSOLE]),
        )
        lock = stack.enter_context(home.occupy(layout, before.lock))
        directory = stack.enter_context(home.socket_directory(layout, kept))
        if after := _run(options, store, sockets, directory, before):
            after.lock = lock
            handover.replace_process(after)


def _run(
    options: Options, store: Store, sockets: Sockets, directory: Path, before: Handover
) -> Handover | None:
    """Serve until the box stops. If that is for a reload, returns what the next process gets."""
    layout, confinement = options.layout, confine(options, store, directory)
    if options.recover and not options.fleet:
        asyncio.run(recover(layout, store, options.key, time.time()))
    elif not options.fleet:
        refuse_anothers_store(layout, store)
    if memory_is_below(options.min_free_memory):
        log.warning("less than --min-free-memory is available, so instances will sleep early")
    cores = len(os.sched_getaffinity(0))
    with ExitStack() as stack:
        settings = EngineSettings(
            layout,
            _site(options),
            options.window,
            AdmissionLimits(
                cores, options.max_awake, partial(memory_is_below, options.min_free_memory)
            ),
            store,
            stack.enter_context(closing(ForkedJobs(cores, *_JOBS_MODULES))),
            options.disk_budget,
            options.rates,
            options.webhook_networks,
            file_events=stack.enter_context(closing(FileEvents())),
        )
        launch_records = LaunchRecords(layout.running, settings.timeouts.stop)
        launcher = stack.enter_context(closing(Launcher(launch_records, confinement)))
        # The API's modules load here, while the jobs' parent loads its own on another core.
        from carlos.server.life import Life

        return uvloop.run(Life(options, settings, launcher, directory, before).live(sockets))


def _site(options: Options) -> Site:
    if options.tls or options.behind_https:
        port = options.tls.https.port if options.tls else 443
        return Site(port, options.domain, options.region, "https")
    return Site(options.listen.port, options.domain, options.region)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "at": format_time(record.created, milliseconds=True),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging(*, as_json: bool) -> None:
    text = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    text.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines() if as_json else text)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.getLogger("httpx").setLevel(logging.WARNING)  # it tells of every request
