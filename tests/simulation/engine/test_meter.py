"""Each awake second has one cause."""

import sqlite3
from contextlib import closing

import pytest

from carlos.control.operations import deleting
from carlos.control.operations.usage import list_usage
from carlos.model.times import DAY, HOUR, format_time
from tests.support.fake_runtime import answering, due_at
from tests.support.world import MIDNIGHT


def usage(world, since=None, until=None):
    times = (None if at is None else format_time(MIDNIGHT + at) for at in (since, until))
    (row,) = world.do(list_usage, "app", *times).items
    return row


def causes(world, *period):
    rounded = {cause: round(seconds) for cause, seconds in usage(world, *period).by_cause.items()}
    return {cause: seconds for cause, seconds in rounded.items() if seconds}


def test_a_visit_a_tick_and_the_guard(world, instance):
    world.runtime.start_takes, world.runtime.handler = 2, answering(200, after=30)
    world.schedule(cron="5,20 0 * * *")
    stay = world.enter()
    world.advance_to(10)
    stay.leave()
    world.advance_to(HOUR)
    expected = {"visitor": 10, "window after a visit": 870, "tick": 60, "guard for job": 290}
    assert causes(world) == expected
    assert (usage(world).awake_seconds, usage(world).wakes) == (pytest.approx(1230, abs=1), 1)
    assert causes(world, 0, 300) == {"visitor": 10, "window after a visit": 290}


def test_a_visitor_comes_before_a_tick_that_is_open_too(world, instance):
    world.runtime.handler = answering(200, after=100)
    world.schedule(cron="1 0 * * *")
    world.advance_to(100)
    stay = world.enter()
    world.advance_to(120)
    stay.leave()
    world.advance_to(HOUR)
    assert causes(world) == {"tick": 80, "visitor": 20, "window after a visit": 860}


def test_the_other_ways_to_wake(world, instance):
    world.runtime.next_due = due_at(MIDNIGHT + HOUR)
    world.deploy("v2")
    world.advance_to(2 * HOUR)
    world.add(hibernate=False)
    world.advance_to(3 * HOUR)
    assert causes(world) == {"deploy or command": 900, "next-due wake": 900, "always on": HOUR}


def test_a_day_of_hourly_ticks_is_rolled_up_and_outlives_the_box_and_the_instance(world, instance):
    world.schedule(cron="0 * * * *")
    world.advance_to(DAY + HOUR / 2)
    world.do(deleting.delete_instance, "app", instance.record.host, purge=True)
    world.stop()
    world.advance(70 * DAY)
    world.start()
    world.advance(1)
    row = usage(world, 0)
    assert (row.wakes, row.usd) == (24, pytest.approx(0.06, abs=0.0001))
    assert causes(world, 0) == {"window after a tick's wake": pytest.approx(24 * 900, abs=10)}
    assert usage_rows(world) == 6  # the cause, wakes and memory on each of two days


def usage_rows(world):
    with closing(sqlite3.connect(world.layout.meter)) as db:
        return db.execute("SELECT count(*) FROM usage WHERE amount > 0.01").fetchone()[0]


def test_what_is_on_disk_is_never_more_than_half_a_minute_behind(world):
    world.add(hibernate=False)
    for _ in range(20):
        world.advance(17)
        with closing(sqlite3.connect(world.layout.meter)) as db:
            ((seconds,),) = db.execute(
                "SELECT total(amount) FROM usage WHERE measure = 'always on'"
            )
        assert 0 <= world.now - seconds <= 31
