"""Random histories. The fake processes themselves report a stop with work in flight, two wakes
at once, and an older process taking work after a newer one."""

import asyncio
from itertools import count
from pathlib import Path

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from carlos.control.operations.usage import list_usage
from carlos.model.errors import Unavailable
from tests.support.fake_runtime import answering
from tests.support.world import World, directory_in_memory

HOSTS = ["a.localhost", "b.localhost"]
hosts = st.sampled_from(HOSTS)
moments = st.sampled_from([0, 0.001, 0.5, 1, 2, 9.9, 10, 11, 45])


class Histories(RuleBasedStateMachine):
    def __init__(self, swap, sidecar):
        super().__init__()
        self.directory = directory_in_memory()
        self.world = World(Path(self.directory.name), "10s", concurrent_starts=1)
        self.world.release("v0")
        self.world.configure(sidecar=sidecar, swap=swap)
        self.instances = [self.world.add(host) for host in HOSTS]
        self.world.schedule(every="25s")
        self.versions = count(1)
        self.visits = []

    @initialize(start=st.sampled_from([0, 1, 4]), stop=st.sampled_from([0, 2]))
    def pace(self, start, stop):
        self.world.runtime.migration_takes = start
        self.world.runtime.start_takes, self.world.runtime.stop_takes = start, stop

    @rule(host=hosts, lasts=moments)
    def visit(self, host, lasts):
        self.visits.append(self.world.spawn(self._visit(host, lasts)))
        self.world.advance(0)

    async def _visit(self, host, lasts):
        try:
            stay = await self.world.box.instances.visit(host, b"/", b"")
        except Unavailable:
            return
        server, task, open_ = stay.upstream, asyncio.current_task(), [True]

        def end():
            server.open_work -= len(open_)
            open_.clear()

        stay.on_cut = lambda: (end(), task.cancel())
        server.accept()
        try:
            await asyncio.sleep(lasts)
        finally:
            end()
            stay.leave()

    @rule()
    def the_latest_visitor_leaves(self):
        if self.visits:
            self.visits[-1].cancel()

    @rule(lasts=moments, status=st.sampled_from([200, 500]))
    def tick(self, lasts, status):
        self.world.runtime.handler = answering(status, after=lasts)
        self.world.run_now()

    @rule(seconds=moments)
    def wait(self, seconds):
        self.world.advance(seconds)

    @rule()
    def sweep(self):
        self.world.run(self.world.box.sweeper.sweep())

    @rule(host=hosts, which=st.sampled_from([0, -1]))
    def crash(self, host, which):
        if running := self.world.runtime.running(host):
            running[which].crash()

    @rule(broken=st.sampled_from([False, False, True]), migrates=st.booleans())
    def release(self, broken, migrates):
        version = f"v{next(self.versions)}"
        if migrates:
            self.world.runtime.procfiles[version] = {"web": "", "release": ""}
        if broken:
            self.world.runtime.broken.add(version)
        self.world.release(version)

    @rule(status=st.sampled_from([0, 1]))
    def migrations_end_with(self, status):
        self.world.runtime.migrate = lambda spec: status

    @invariant()
    def no_rule_is_broken(self):
        assert self.world.runtime.violations == []
        for instance in self.instances:
            running = self.world.runtime.running(instance.record.host)
            assert instance.activity.in_flight >= sum(server.open_work for server in running)
            assert (instance.serving is not None) == (instance.state.process == "awake")
            assert not (instance.state.is_down and running)

    def teardown(self):
        try:
            self._everything_ends_up_asleep()
        finally:
            self.world.close()
            self.directory.cleanup()

    def _everything_ends_up_asleep(self):
        self.world.runtime.handler = answering(200)
        self.world.schedule(cron="@yearly")
        self.world.advance(2000)
        for visit in self.visits:
            assert visit.cancelled() or visit.result() is None
        for instance in self.instances:
            assert (instance.activity.in_flight, instance.state.requests, instance.processes) == (
                0,
                (),
                {},
            )
            assert instance.state.is_down
        for row in self.world.do(list_usage, "app", None, None).items:
            servers = [s for s in self.world.runtime.servers if s.host == row.host]
            longest = max((server.ended - server.started for server in servers), default=0)
            assert longest - 0.01 <= row.awake_seconds <= self.world.now


@pytest.mark.parametrize("sidecar", [False, True])
@pytest.mark.parametrize("swap", ["overlap", "hold"])
def test_no_history_breaks_a_rule(swap, sidecar):
    @seed(f"{swap} {sidecar}")  # or all four would live the same histories
    def histories():
        return Histories(swap, sidecar)

    run_state_machine_as_test(histories, settings=settings(max_examples=40, stateful_step_count=40))
