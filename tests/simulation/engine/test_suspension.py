"""When a suspended process is resumed or ended, on virtual time."""

import re
from contextlib import closing
from types import SimpleNamespace

import pytest

from carlos.base.file_events import FileEvents
from carlos.cli import costs
from carlos.control.operations.capacity import capacity
from carlos.control.operations.usage import list_usage
from carlos.model.errors import Conflict
from carlos.model.instance.messages import Save
from carlos.model.snapshots import Occasion
from carlos.model.times import DAY, HOUR, MINUTE
from carlos.runtime.control_socket import HoldKey
from tests.support.data import write
from tests.support.fake_runtime import due_at
from tests.support.world import HOST, MIDNIGHT


@pytest.fixture
def process(world, instance):
    world.configure(sleep="suspend")
    world.visit()
    return world.runtime.servers[0]


def test_it_is_metered_as_asleep_and_a_next_due_time_wakes_it(world, process):
    world.runtime.next_due = due_at(MIDNIGHT + 2 * HOUR)
    world.advance_to(3 * HOUR)
    assert (process.frozen, process.thawed) == ([15 * MINUTE, 135 * MINUTE], [2 * HOUR])
    (used,) = world.do(list_usage, "app", None, None).items
    assert (round(used.awake_seconds), used.wakes) == (30 * MINUTE, 2)


def test_a_days_sleep_ends_it(world, process):
    world.copy_the_box_hourly()
    world.advance_to(2 * DAY)
    assert world.lifetimes == [(0, DAY + 15 * MINUTE)]


def test_a_resume_that_fails_falls_back_to_a_start(world, process):
    world.advance_to(HOUR)
    process.is_whole = False
    world.visit()
    assert (world.lifetimes, world.why().trouble) == ([(0, HOUR), (HOUR, None)], None)


def test_a_deploy_ends_every_suspended_process_and_wakes_only_one(world, process):
    for host in ("b.localhost", "c.localhost"):
        world.add(host)
        world.visit(host)
    world.advance_to(HOUR)
    world.deploy("v2")
    world.advance(1)
    assert [server.version for server in world.runtime.servers if server.ended is None] == ["v2"]


def test_low_memory_ends_the_longest_asleep_first_and_before_any_awake(make_world):
    def is_short():
        return (
            world.now > HOUR and sum(server.ended is None for server in world.runtime.servers) > 2
        )

    world = make_world()
    world.memory_is_short = is_short
    world.runtime.stop_takes = 5  # and no more are ended meanwhile
    world.add()
    world.configure(sleep="suspend")
    for at, host in ((0, "old"), (10, "new"), (59, "awake")):
        world.add(f"{host}.localhost")
        world.advance_to(at * MINUTE)
        world.visit(f"{host}.localhost")
    world.advance_to(HOUR + MINUTE)
    assert [server.host for server in world.runtime.servers if server.ended] == ["old.localhost"]


def test_capacity_says_what_suspension_would_save(world, instance):
    world.runtime.start_takes = 10
    for hour in range(24):
        world.advance_to(hour * HOUR)
        world.visit()
    world.advance_to(DAY)
    result = world.do(capacity, "20s", None)
    assert result.proposed.hours_per_day == pytest.approx(24 * 30 / HOUR, rel=0.02)
    assert result.with_suspension.hours_per_day == pytest.approx(24 * 20 / HOUR, rel=0.02)


@pytest.mark.parametrize(("idle", "words"), [("1s", r"saves \$\d"), ("2h", r"costs \$\S+ more")])
def test_capacity_calls_no_higher_cost_a_saving(world, instance, monkeypatch, capsys, idle, words):
    world.visit()
    world.advance(DAY)
    answer = world.do(capacity, idle, None).model_dump(mode="json")
    monkeypatch.setattr(costs, "Client", lambda: SimpleNamespace(send=lambda *_, **__: answer))
    costs.capacity(idle=idle)
    assert re.search(words, capsys.readouterr().out)


def test_a_snapshot_that_could_pause_and_so_thaw_it_waits_for_the_freeze(world, instance):
    world.runtime.procfiles["v2"] = {"web": "x", "sidecar": "y"}
    world.configure(sleep="suspend", sidecar=True)
    world.deploy("v2")
    write(instance.data.paths.data / "app.db", "a")
    world.runtime.stop_takes = 10
    world.advance_to(15 * MINUTE + 5)  # its sidecar is stopping
    world.run(instance.ask(Save(Occasion.BACKUP)))
    assert world.runtime.servers[-1].frozen == [pytest.approx(15 * MINUTE + 10)]


def test_a_routine_snapshot_gives_way_to_the_freeze(world, instance, process):
    write(instance.data.paths.data / "app.db", "a")
    world.jobs.takes["capture"] = 20 * MINUTE
    world.advance_to(HOUR)
    assert (process.frozen, process.ended) == ([15 * MINUTE], None)
    assert instance.state.stored == instance.state.local


def test_a_visitor_does_not_wait_for_a_snapshot_that_holds_up_the_freeze(world, instance, process):
    write(instance.data.paths.data / "app.db", "a")
    world.advance_to(14 * MINUTE)
    world.jobs.takes["capture"] = 10 * MINUTE
    world.spawn(instance.ask(Save(Occasion.BACKUP)))
    world.advance_to(15 * MINUTE + 5)
    world.visit()
    assert world.now < 15 * MINUTE + 7
    world.advance_to(HOUR)


@pytest.fixture
def file_events():
    with closing(FileEvents()) as events:
        yield events


def test_a_suspension_takes_one_snapshot(file_events, make_world):
    world = make_world("1m", file_events=file_events)
    instance = world.add()
    world.configure(sleep="suspend")
    world.visit()
    write(instance.data.paths.data / "app.db", "a")
    world.advance_to(HOUR)
    assert world.jobs.ran.count("capture") == 1


def test_a_frozen_process_gets_no_hold(world, process):
    async def take():
        world.runtime.holds[HOST].take(HoldKey("export", "", ""), HOUR)

    world.advance_to(HOUR)
    with pytest.raises(Conflict):
        world.run(take())
    world.visit()
    world.run(take())
    assert world.why().verdict == "hold"
