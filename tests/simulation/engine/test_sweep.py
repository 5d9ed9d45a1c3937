import asyncio

import pytest

from carlos.base.http.messages import Reply
from carlos.db.journal.journal import EventKind
from carlos.model.times import DAY, parse_duration
from tests.support.fake_runtime import answering, due_at
from tests.support.world import MIDNIGHT


@pytest.mark.parametrize("window", ["1s", "2s", "10s", "90s", "15m"])
def test_a_sleep_comes_within_a_second_or_a_tenth_of_the_window(make_world, window):
    world, seconds = make_world(window), parse_duration(window)
    world.add()
    for step in range(12):
        stay = world.enter()
        world.advance(0.37 * step)
        stay.leave()
        eligible = world.loop.time() + seconds
        world.advance(seconds + 1.5)
        assert 0 <= world.runtime.servers[-1].ended - eligible <= min(1, seconds / 10)


@pytest.mark.parametrize(
    ("timer_at", "sleeps_at"),
    [(None, 900), (1000, 1000), (1800, 1800), (1802, 900)],
    ids=["none", "near", "one window away", "far"],
)
def test_the_guard(world, instance, timer_at, sleeps_at):
    if timer_at:
        world.set_once(instance, "soon", timer_at)
    world.visit()
    world.advance_to(2000)
    assert world.lifetimes[0] == (0, sleeps_at)


def test_a_retry_holds_by_its_own_time(make_world):
    world = make_world("90s")
    world.add()
    world.runtime.handler = answering(500)
    world.schedule(cron="1 0 * * *")
    world.advance_to(500)
    assert world.tick_times == [60, 120, 240, 480]
    # At 150 the retry is 90 s away and holds it. At 240 the next is 240 s away and does not.
    assert world.lifetimes == [(60, 240), (480, None)]


def test_cancelling_the_timer_that_held_it_lets_it_sleep_at_once(world, instance):
    world.set_once(instance, "soon", 1500)
    world.visit()
    world.advance_to(1007)
    world.run(world.box.timers.cancel_once(instance.record, "soon"))
    world.advance(1)
    assert world.lifetimes == [(0, 1007)]


def test_a_sweep_that_races_an_open_tick_does_not_stop_it(world, instance):
    entered, finish = asyncio.Event(), asyncio.Event()

    async def handler(tick):
        entered.set()
        await finish.wait()
        return Reply(200)

    world.runtime.handler = handler
    world.set_once(instance, "slow", 0)
    world.run(entered.wait())
    # With the timer gone and the window over, only the open tick is left to hold it.
    world.run(world.box.timers.cancel_once(instance.record, "slow"))
    world.advance_to(1000)
    world.run(world.box.sweeper.sweep())
    assert instance.state.process == "awake"

    finish.set()
    world.advance(1)
    assert world.runtime.ticks[0].finished
    assert world.lifetimes == [(0, 1000)]


class WatchedRegistry:
    """Notes the instances' states when a read ends, and may let something happen during it."""

    def __init__(self, registry, instances, meanwhile=None):
        self._registry, self._instances, self._meanwhile = registry, instances, meanwhile
        self.reads = []

    async def outlook(self, *arguments):
        outlook = await self._registry.outlook(*arguments)
        if self._meanwhile:
            await self._meanwhile()
        self.reads.append({instance.state.process for instance in self._instances})
        return outlook


@pytest.mark.parametrize("hosts", [1, 40])
def test_the_registry_is_read_once_per_sweep_and_before_any_verdict(world, hosts):
    instances = [world.add(f"{number}.localhost") for number in range(hosts)]
    for instance in instances:
        world.visit(instance.record.host)
    registry = WatchedRegistry(world.box.registry, instances)

    async def sweep_and_look():
        await world.second_sweeper(registry, window=0).sweep()
        return {instance.state.process for instance in instances}

    assert world.run(sweep_and_look()) == {"stopping"}
    assert registry.reads == [{"awake"}]


def test_a_visit_that_arrives_during_the_read_is_seen_by_the_verdict(world, instance):
    world.visit()
    stays = []

    async def visit():
        stays.append(await world.box.instances.visit(instance.record.host, b"/", b""))

    registry = WatchedRegistry(world.box.registry, [instance], meanwhile=visit)
    world.run(world.second_sweeper(registry, window=0).sweep())
    assert instance.state.process == "awake"
    stays[0].leave()


def test_a_recorded_next_due_wakes_once_although_the_app_repeats_it(world, instance):
    world.runtime.next_due = due_at(MIDNIGHT + 5000)
    world.visit()
    world.advance_to(1000)
    assert "next-due time in 1h6m" in world.why().words
    world.advance_to(DAY)
    assert world.lifetimes == [(0, 900), (5000, 5900)]
    assert [e.data["cause"] for e in world.events(instance, EventKind.WOKE)][1] == "next-due"


@pytest.mark.parametrize("recorded", [1200, 2000], ids=["passed", "near"])
def test_a_stale_next_due_holds_nothing(world, instance, recorded):
    world.runtime.next_due = due_at(MIDNIGHT + recorded)
    world.visit()
    world.advance_to(1000)
    world.runtime.next_due = due_at(0)
    world.visit()
    world.advance_to(DAY)
    assert world.lifetimes == [(0, 900), (1000, 1900)]


def test_next_due_is_asked_at_shutdown_and_honoured_by_the_next_box(world, instance):
    world.runtime.next_due = due_at(MIDNIGHT + 5000)
    world.visit()
    world.advance_to(10)
    world.stop()
    world.start()
    world.advance_to(DAY)
    assert world.lifetimes == [(0, 10), (5000, 5900)]


@pytest.mark.parametrize(
    ("status", "body", "takes"),
    [
        (404, b'{"due": 1893979400}', 0),
        (200, b'{"due": 1893979400}', 2.5),
        (200, b'{"due": "1893979400"}', 0),
        (200, b'{"due": true}', 0),
        (200, b'{"due": 1e999}', 0),
        (200, b'{"due": -5}', 0),
        (200, b"[" * 5000, 0),
        (200, b"<html>", 0),
    ],
    ids=lambda value: str(value)[:24],
)
def test_any_other_answer_means_no_next_due(world, instance, status, body, takes):
    async def answer():
        await asyncio.sleep(takes)
        return Reply(status, body=body)

    world.runtime.next_due = answer
    world.visit()
    world.advance_to(3 * 3600)
    assert world.lifetimes == [(0, 900 + min(takes, 2))]


def test_a_step_of_the_wall_clock_does_not_move_a_sleep(world, instance):
    world.visit()
    world.advance(100)
    world.wall_offset += DAY
    world.advance(1000)
    assert world.lifetimes == [(0, 900)]


def test_a_crash_during_the_read_gets_no_verdict(world, instance):
    world.visit()

    async def crash():
        world.runtime.servers[0].crash()
        await asyncio.sleep(0.001)

    world.run(world.second_sweeper(WatchedRegistry(world.box.registry, [], crash), 0).sweep())
    assert [event.data["ending"] for event in world.events(instance, EventKind.SLEPT)] == ["crash"]
