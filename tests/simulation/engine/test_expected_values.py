"""The tables of docs/sleep-rule.md, on the real activator, sweeper and runner."""

import pytest

from carlos.model.times import DAY, HOUR, MINUTE

ROWS = [
    # window, schedules, share awake, wakes a day, holds_awake
    ("15m", [{"every": "5m"}], 1.0, 0, True),
    ("90s", [{"every": "5m"}], 0.3, 288, False),
    ("90s", [{"every": "60s"}], 1.0, 0, True),
    ("15m", [{"every": "1h"}], 0.25, 24, False),
    ("15m", [{"every": "15m"}], 1.0, 0, True),
    ("15m", [{"every": "20m"}], 0.5, 36, False),
    ("15m", [{"cron": "0,20,40 * * * *"}, {"cron": "10,30,50 * * * *"}], 1.0, 0, False),
    ("15m", [{"cron": "*/5 9-16 * * *"}], (7 * HOUR + 55 * MINUTE) / DAY, 1, False),
]


@pytest.fixture(params=[{}, {"command": "true"}], ids=["path", "command"])
def action(request):
    return request.param


@pytest.mark.parametrize(("window", "schedules", "share", "wakes", "holds"), ROWS, ids=str)
def test_a_day_without_visitors(make_world, action, window, schedules, share, wakes, holds):
    world = make_world(window)
    world.copy_the_box_hourly()
    world.add()
    for number, when in enumerate(schedules):
        world.schedule(f"job-{number}", **when, **action)
    start = 2 * HOUR + 0.5  # past the first wake, and off every grid
    end = start + DAY
    world.advance_to(end)

    servers = world.runtime.servers
    awake = sum(max(0, (s.ended or end) - max(s.started, start)) for s in servers)
    assert awake / DAY == pytest.approx(share, abs=0.001)
    assert sum(s.started >= start for s in servers) == wakes
    assert [timer.holds_awake for timer in world.timers().values()] == [holds] * len(schedules)


@pytest.mark.parametrize(("tick_at", "sleeps_at"), [(10, 15), (20, 20)])
def test_one_visit_at_midnight_and_an_hourly_tick(world, instance, action, tick_at, sleeps_at):
    world.schedule(cron=f"{tick_at} * * * *", **action)
    world.visit()
    world.advance_to(HOUR)
    assert world.tick_times + [run.started for run in world.runtime.scheduled] == [tick_at * MINUTE]
    assert world.lifetimes == [(0, sleeps_at * MINUTE)]
