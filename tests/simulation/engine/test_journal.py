import asyncio

import pytest

from carlos.base.tasks import cancel
from carlos.control.operations.logs import Selection, follow_logs
from carlos.db.journal.journal import EventKind
from tests.support.fake_runtime import answering
from tests.support.world import MIDNIGHT


def summary(world, instance, kind, *fields):
    return [
        (round(event.at - MIDNIGHT), *(event.data[field] for field in fields))
        for event in world.events(instance, kind)
    ]


def test_periods_are_recorded_with_their_causes_and_ticks(world, instance):
    world.runtime.handler = answering(202, after=4)
    world.schedule(cron="20 0,1 * * *")
    world.visit(target=b"/home?secret=1")
    world.advance_to(2 * 3600)

    assert summary(world, instance, EventKind.WOKE, "cause", "detail") == [
        (0, "visitor", "/home"),
        (4800, "tick", "job"),
    ]
    assert summary(world, instance, EventKind.HELD, "timer") == [(900, "job")]
    assert summary(world, instance, EventKind.SLEPT, "ending") == [(1204, "idle"), (5700, "idle")]
    assert summary(world, instance, EventKind.TICK, "name", "code", "seconds") == [
        (1200, "job", 202, pytest.approx(4)),
        (4800, "job", 202, pytest.approx(4)),
    ]


def test_visits_are_gathered_into_spans_that_add_up(world, instance):
    for _ in range(10):
        stay = world.enter()
        world.advance(0.1)
        stay.leave()
        world.advance(0.2)
    world.advance_to(100)
    first, second = world.enter(), world.enter()
    world.advance_to(150)
    first.leave()
    world.advance_to(200)
    second.leave()
    world.advance_to(2000)

    burst, *long = summary(world, instance, EventKind.VISITS, "seconds", "busy_seconds", "requests")
    assert burst == (0, pytest.approx(2.8), pytest.approx(1), 10)
    assert long[0][0] == 100
    assert max(seconds for _, seconds, _, _ in long) <= 30
    assert sum(busy for _, _, busy, _ in long) == pytest.approx(100)
    assert sum(requests for *_, requests in long) == 2


def test_why_names_the_visit_that_last_counted_also_after_a_restart(world, instance):
    world.schedule(cron="20 * * * *")
    world.visit(target=b"/status?key=1", user_agent=b"UptimeBot/2")
    world.advance_to(100)
    assert world.why().words == (
        "it has been idle for 1m40s of its 15m window; it sleeps in 13m20s at the earliest, "
        "and not before the tick of job, due in 18m20s"
    )
    world.advance_to(1000)
    assert "the tick of job is due in 3m20s, within the 15m window" in world.why().words
    world.advance_to(1300)
    world.stop()
    world.start()
    answer = world.why()
    assert (answer.state, answer.last_wake.cause) == ("asleep", "visitor")
    assert dict(answer.last_visit) == {
        "at": "2030-01-07T00:00:00Z",
        "path": "/status",
        "user_agent": "UptimeBot/2",
    }
    assert len(world.runtime.servers) == 1


def test_a_slow_follower_misses_no_match_unless_it_is_told(world, instance):
    shown = []

    async def show(rows):
        shown.extend(row.text for row in rows)

    def heard_after(lines):
        shown.clear()
        for line in lines:
            world.box.app_log.write(instance.record, "web", line)
        world.advance(10)
        return shown

    selection = Selection("app", None, 0, "needle", 10)
    following = world.spawn(follow_logs(world.box, world.caller, selection, show))
    world.advance(1)
    assert heard_after(["hay"] * 500 + ["needle"]) == ["needle"]
    assert heard_after(["needle"] * 500) == ["needle"] * 100 + ["some lines were skipped"]
    world.run(cancel(following))


def test_a_tick_that_ends_as_a_follower_begins_is_shown_once(world, instance):
    shown, search = [], world.box.journal.search

    async def show(rows):
        shown.extend(row.text for row in rows)

    async def search_slowly(*arguments):
        await asyncio.sleep(10)
        return await search(*arguments)

    world.runtime.handler = answering(200, after=10)
    world.set_once(instance, "long", 0)
    world.advance_to(5)
    world.box.journal.search = search_slowly
    selection = Selection("app", None, 0, "tick long", 10)
    following = world.spawn(follow_logs(world.box, world.caller, selection, show))
    world.advance(60)
    world.run(cancel(following))
    assert len(shown) == 1
