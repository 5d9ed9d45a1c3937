"""Processes that exist only in memory, and that note every rule broken around them."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

from carlos.base.http.messages import Reply, UpstreamError
from carlos.base.process.interface import exit_in_words
from carlos.base.process.server import Place


@dataclass
class Tick:
    host: str
    version: str
    path: str
    headers: dict
    time: float
    finished: bool = False

    @property
    def at(self):
        return int(self.headers["X-Carlos-Schedule-At"])


class FakeProcess:
    def __init__(self, runtime, spec):
        self.runtime = runtime
        self.host = spec.instance.host
        self.version = spec.version
        self.loop = asyncio.get_running_loop()
        self.exited = self.loop.create_future()
        self.started = self.loop.time()
        self.ended = None
        self.stop_began = None
        self.frozen, self.thawed, self.is_whole = [], [], True

    def ending(self):
        return exit_in_words(self.exited.result())

    def last_output(self):
        return "the last line"

    async def listeners(self):
        return []

    def crash(self, status=1):
        if not self.exited.done():
            self.ended = self.loop.time()
            self.exited.set_result(status)

    async def page_out(self):
        return False

    async def freeze(self):
        self.frozen.append(self.loop.time())

    def thaw(self):
        self.thawed.append(self.loop.time())
        return self.is_whole

    async def stop(self):
        if self.stop_began is None:
            self.stop_began = self.loop.time()
            self.loop.call_later(self.runtime.stop_takes, self.crash, -15)
        await asyncio.shield(self.exited)


class FakeServer(FakeProcess):
    def __init__(self, runtime, spec):
        super().__init__(runtime, spec)
        self.process = self.upstream = self
        self.place, self.last_probe = Place(Path(f"{len(runtime.servers)}.sock")), None
        self.spec, self.kind = spec, "plain"
        self.open_work = 0
        self.ready_at = self.started + runtime.start_takes
        if self.version in runtime.broken:
            self.loop.call_later(runtime.start_takes, self.crash, 7)

    async def probe(self, path):
        await asyncio.sleep(self.ready_at - self.loop.time())
        if self.version in self.runtime.broken | self.runtime.hanging or self.exited.done():
            raise UpstreamError("refused")
        self.last_probe = self.runtime.health
        return self.last_probe

    async def call(self, method, path, headers):
        if path == "/api/next-due":
            return await self.runtime.next_due()
        tick = Tick(self.host, self.version, path, headers, self.runtime.clock.utc())
        self.runtime.ticks.append(tick)
        self.accept()
        handling = asyncio.ensure_future(self.runtime.handler(tick))
        try:
            await asyncio.wait([handling, self.exited], return_when="FIRST_COMPLETED")
            if not handling.done():
                raise UpstreamError("reset")
            tick.finished = True
            return handling.result()
        finally:
            self.open_work -= 1
            handling.cancel()

    def accept(self):
        self.open_work += 1
        if self.stop_began is not None:
            self.runtime.violations.append(f"{self.host}: a stopping process took work")
        latest = self.runtime.latest_to_accept.get(self.host, self)
        if self.runtime.servers.index(latest) > self.runtime.servers.index(self):
            self.runtime.violations.append(f"{self.host}: two processes are taking work")
        self.runtime.latest_to_accept[self.host] = self

    async def stop(self):
        if self.open_work and not self.exited.done():
            self.runtime.violations.append(f"{self.host}: stopped with work in flight")
        await super().stop()


class FakeRuntime:
    limits_memory = limits_cpu = True

    def require_isolation(self, because):
        pass

    async def require_room(self, spec):
        pass

    def note_operator(self, account_id):
        pass

    def __init__(self, clock):
        self.clock = clock
        self.start_takes = self.stop_takes = 0
        self.health = 200
        self.broken, self.hanging = set(), set()
        self.handler = answering(200)
        self.next_due = due_at(0)
        self.servers, self.sidecars, self.ticks, self.violations = [], [], [], []
        self.procfiles = {}
        self.migrations = []
        self.holds, self.scheduled, self.stand_ins = {}, [], []
        self.command_takes, self.command_status = 0, 0
        self.migrate = lambda spec: 0  # does its work at once, and returns its exit status
        self.migration_takes = 0
        self.latest_to_accept = {}
        self._open = set()

    def running(self, host="app.localhost"):
        return [s for s in self.servers if s.host == host and not s.exited.done()]

    async def build(self, app, release, earlier):
        return release.but(procfile=self.procfiles[release.version])

    async def provide_folder(self, spec):
        pass

    async def prepare(self, spec):
        pass

    async def supersede(self, spec, previous):
        pass

    async def require_release_untouched(self, spec, *, ready):
        pass

    def start_migration(self, spec):
        if self.running(spec.instance.host):
            self.violations.append(f"{spec.instance.host}: migrated under a running app")
        self.migrations.append(process := FakeProcess(self, spec))
        process.loop.call_later(self.migration_takes, process.crash, self.migrate(spec))
        return process

    async def open(self, spec, holds):
        host = spec.instance.host
        self.holds[host] = holds
        if host in self._open:
            self.violations.append(f"{host}: two wakes at once")
        self._open.add(host)

    async def run(self):
        pass

    def note_ready(self, spec, server, failed):
        pass

    def forget_templates(self, app_id):
        pass

    def start_server(self, spec, *, may_be_warm):
        self.servers.append(FakeServer(self, spec))
        return self.servers[-1]

    def start_stand_in(self, spec):
        self.stand_ins.append(process := FakeProcess(self, spec))
        process.process = process.upstream = process
        return process

    def start_scheduled(self, spec, server, timer, hear):
        self.scheduled.append(process := FakeProcess(self, spec))
        process.occurrence, process.write = timer.pending.at, hear
        process.loop.call_later(self.command_takes, process.crash, self.command_status)
        return process

    def start_sidecar(self, spec, server, name):
        if any(s.host == server.host and not s.exited.done() for s in self.sidecars):
            self.violations.append(f"{server.host}: two sidecars at once")
        self.sidecars.append(FakeProcess(self, spec))
        return self.sidecars[-1]

    def process_groups(self, instance_id):
        return []

    def end_pauses(self, instance_id):
        pass

    async def memory(self, instance_ids):
        return dict.fromkeys(instance_ids, 50 * 2**20)

    async def close(self, instance):
        host = instance.host
        started = self.servers + self.sidecars + self.migrations + self.stand_ins
        if any(p.host == host and not p.exited.done() for p in started):
            self.violations.append(f"{host}: asleep with a process left")
        self._open.discard(host)


def answering(status, after=0, headers=None):
    async def handler(tick):
        await asyncio.sleep(after)
        return Reply(status, headers or {})

    return handler


def due_at(due):
    async def answer():
        return Reply(200, body=json.dumps({"due": due}).encode())

    return answer
