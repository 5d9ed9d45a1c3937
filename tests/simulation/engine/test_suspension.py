"""When a suspended process is resumed or ended, on virtual time."""

import pytest

from carlos.control.operations.capacity import capacity
from carlos.control.operations.usage import list_usage
from carlos.model.times import DAY, HOUR, MINUTE
from tests.support.fake_runtime import due_at
from tests.support.world import MIDNIGHT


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
