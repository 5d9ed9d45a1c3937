"""The real engine, on virtual time and with fake processes."""

import asyncio
import logging
import sqlite3
import tempfile
from contextlib import AsyncExitStack, closing

from carlos.base import files
from carlos.base.clock import Clock
from carlos.base.jobs import Priority
from carlos.base.layout import Layout
from carlos.control.context import caller_for
from carlos.control.operations import instances, releases, rollouts, schedules, variables, why
from carlos.control.operations.settings import AppSettings, set_app
from carlos.control.sign_in import BOXS_OWN
from carlos.db.catalog.sqlite import SqliteCatalog
from carlos.engine.admission import AdmissionLimits
from carlos.engine.sweeper import Sweeper
from carlos.model.addresses import Site
from carlos.model.names import OPERATOR
from carlos.model.timeouts import Timeouts
from carlos.model.times import parse_duration, parse_time
from carlos.server.wiring import Engine, EngineSettings
from carlos.storage.store import DirectoryStore
from tests.support.fake_runtime import FakeRuntime
from tests.support.virtual_time import VirtualTimeLoop

MIDNIGHT = parse_time("2030-01-07T00:00:00Z")
HOST = "app.localhost"


def directory_in_memory():
    """A virtual day makes thousands of flushes, and on a disk each waits for other tests' too."""
    return tempfile.TemporaryDirectory(prefix="carlos-test-", dir="/dev/shm")


class _Errors(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.seen = []

    def emit(self, record):
        self.seen.append(self.format(record))


class InlineJobs:
    """Runs each job in this process, after the virtual seconds that `takes` gives for its name."""

    def __init__(self):
        self.takes = {}
        self.ran = []
        self.unimportant_ones_wait = 0  # as on a busy machine

    async def run(self, priority, job, *arguments, **options):
        waits = 0 if priority is Priority.URGENT else self.unimportant_ones_wait
        await asyncio.sleep(self.takes.get(job.__name__, 0) + waits)
        self.ran.append(job.__name__)
        return job(*arguments, **options)


class World:
    def __init__(
        self,
        directory,
        window="15m",
        concurrent_starts=2,
        disk_budget=None,
        max_awake=None,
        midnight=MIDNIGHT,
        **more,
    ):
        self.loop = VirtualTimeLoop()
        self.midnight = self.wall_offset = midnight
        self.clock = Clock(self.loop.time, lambda: self.wall_offset + self.loop.time())
        self.runtime = FakeRuntime(self.clock)
        self.layout = Layout(directory)
        self.store = DirectoryStore(directory / "store")
        self.jobs = InlineJobs()
        self.memory_is_short = lambda: False
        self._admission = AdmissionLimits(
            concurrent_starts, max_awake, lambda: self.memory_is_short()
        )
        self._disk_budget = disk_budget
        self._more = more
        self._errors = _Errors()
        logging.getLogger().addHandler(self._errors)
        files.make_directory(self.layout.incoming)
        self.start(window)

    def start(self, window="15m", **changes):
        self._more |= changes
        settings = EngineSettings(
            self.layout,
            Site(8080),
            parse_duration(window),
            self._admission,
            self.store,
            self.jobs,
            self._disk_budget,
            clock=self.clock,
            **self._more,
        )
        self.engine = Engine(settings, lambda *_: self.runtime)
        self.box = self.engine.context
        self._running = AsyncExitStack()
        self.run(self._running.enter_async_context(self.engine.running()))
        self.run(self.engine.reconciler.caught_up.wait())
        self.caller = self.run(caller_for(self.box, BOXS_OWN, OPERATOR))

    def stop(self):
        self.run(self._running.aclose())

    @property
    def unsaved(self):
        return [record.id for record in self.engine.unsaved]

    def crash(self):
        """Start again on the meter and the journal as they are on disk now."""
        paths = self.layout.meter, self.layout.journal
        saved = [(path, sqlite3.connect(":memory:")) for path in paths]
        for path, copy in saved:
            with closing(sqlite3.connect(path)) as db:
                db.backup(copy)
        self.stop()
        for path, copy in saved:
            with closing(sqlite3.connect(path)) as db, closing(copy):
                copy.backup(db)
        self.start()

    def close(self):
        try:
            self.stop()
        finally:
            logging.getLogger().removeHandler(self._errors)
            self.loop.close()
        assert self.runtime.violations == []
        assert self._errors.seen == []

    def copy_the_box_hourly(self):
        """Each minute, as it does by itself, that would be most of a long test's work."""
        self.jobs.takes["mirror"] = 3600

    def take_errors(self):
        errors, self._errors.seen = self._errors.seen, []
        assert errors
        return errors

    def edit_catalog(self, puts):
        with closing(SqliteCatalog(self.layout.catalog)) as catalog:
            self.run(catalog.commit(puts=puts))

    def run(self, work, within=24 * 3600):
        return self.loop.run_until_complete(asyncio.wait_for(work, within))

    def spawn(self, work):
        return self.loop.create_task(work)

    def advance(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def advance_to(self, seconds_after_midnight):
        assert seconds_after_midnight >= self.now
        self.advance(seconds_after_midnight - self.now)

    @property
    def now(self):
        return self.clock.utc() - self.midnight

    def second_sweeper(self, registry, window):
        return Sweeper(self.box.instances, registry, Timeouts(), window)

    def do(self, operation, *arguments, **options):
        return self.run(operation(self.box, self.caller, *arguments, **options))

    def release(self, version="v1", app="app"):
        """Ship and promote, which wakes nothing."""
        self.do(releases.ship, app, self.upload(version), version)
        self.do(releases.promote, app, version)

    def upload(self, version):
        """An executable, or a directory if the fake runtime has a Procfile for this version."""
        path = self.layout.incoming / files.new_id()
        is_directory = version in self.runtime.procfiles
        path.write_bytes((b"\x1f\x8b" if is_directory else b"#!/bin/sh\n# ") + version.encode())
        return path

    def deploy(self, version):
        options = {"version": version, "host": None, "create_instance": True}
        return self.do(rollouts.deploy, "app", self.upload(version), **options)

    def add(self, host=HOST, app="app", **settings):
        row = self.do(instances.create_instance, app, host, instances.InstanceSettings(**settings))
        return self.box.instances.living[row.id]

    def configure(self, **settings):
        self.do(set_app, "app", AppSettings(**settings))

    def set_env(self, host=None, **values):
        change = variables.VariableChange(set=values)
        return self.do(variables.change_variables, "app", "env", host, change)

    def schedule(self, name="job", path="/tick", app="app", **when):
        settings = schedules.ScheduleSettings(path=None if "command" in when else path, **when)
        return self.do(schedules.set_schedule, app, name, settings)

    def run_now(self, name="job"):
        self.do(schedules.request_run, "app", name, None)

    def set_once(self, instance, name, seconds_after_midnight, path="/once"):
        at = MIDNIGHT + seconds_after_midnight
        self.run(self.box.timers.set_once(instance.record, name, at, path))

    def timers(self):
        return {row.name: row for row in self.do(schedules.list_timers, "app", "", 1000).items}

    def why(self, host=HOST):
        return self.do(why.why, host)

    def enter(self, host=HOST, target=b"/", user_agent=b"tests", method=b"GET"):
        return self.run(self.box.instances.visit(host, target, user_agent, method))

    def visit(self, host=HOST, **request):
        stay = self.enter(host, **request)
        stay.leave()
        return stay.version.decode()

    def events(self, instance, kind):
        return self.run(self.box.journal.latest(instance.record.id, kind, 10_000))[::-1]

    @property
    def tick_times(self):
        return [round(tick.time - MIDNIGHT) for tick in self.runtime.ticks]

    @property
    def lifetimes(self):
        """Each process's start and end, in whole seconds."""
        return [(round(s.started), s.ended and round(s.ended)) for s in self.runtime.servers]
