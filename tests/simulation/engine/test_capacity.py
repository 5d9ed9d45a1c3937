"""Replaying history, against what the real activator did."""

import pytest

from carlos.control.operations.capacity import capacity, timeline_of
from carlos.control.operations.usage import list_usage
from carlos.model.errors import BadInput
from carlos.model.times import DAY, HOUR
from tests.support.day import live_a_day
from tests.support.fake_runtime import answering
from tests.support.world import HOST


def replay(world, idle=None, since=None):
    return world.do(capacity, idle, since)


def metered(world):
    days = world.now / DAY
    rows = world.do(list_usage, None, "30d", None).items
    return {row.host: (row.awake_seconds / HOUR / days, row.wakes / days) for row in rows}


def assert_agrees(rows, side, expected):
    assert rows
    for row in rows:
        hours, wakes = expected[row.host]
        assert getattr(row, side).hours_per_day == pytest.approx(hours, rel=0.005), row.host
        assert getattr(row, side).wakes_per_day == pytest.approx(wakes, abs=0.1), row.host


def test_a_replay_gives_what_each_window_really_makes_of_the_same_day(make_world):
    worlds = {window: make_world(window) for window in ("15m", "90s")}
    for world in worlds.values():
        live_a_day(world)
    for window, other in (("15m", "90s"), ("90s", "15m")):
        result = replay(worlds[window], other)
        assert_agrees(result.instances, "recorded", metered(worlds[window]))
        assert_agrees(result.instances, "present", metered(worlds[window]))
        really = metered(worlds[other])
        for row in result.instances:
            hours, wakes = really[row.host]
            assert row.proposed.hours_per_day == pytest.approx(hours, rel=0.02), row.host
            assert row.proposed.wakes_per_day == pytest.approx(wakes, abs=1.1), row.host

    rows = {row.host.partition(".")[0]: row for row in replay(worlds["15m"], "90s").instances}
    assert [name for name, row in rows.items() if row.answers_202] == ["mailer"]
    assert [name for name, row in rows.items() if row.uses_next_due] == ["globex"]
    assert rows["acme"].proposed.kind == "no schedule"
    assert rows["feeds"].present.kind == "schedule within the window"
    assert rows["feeds"].proposed.kind == "schedule beyond the window"


@pytest.mark.parametrize("every", ["15m", "20m", "30m"])
def test_the_guard_holds_in_a_replay_as_it_did_at_equality(world, instance, every):
    world.schedule(every=every)
    world.advance_to(DAY + 17)
    assert_agrees(replay(world).instances, "present", metered(world))


def test_crashes_downtime_and_always_on_are_replayed(world, instance):
    world.add("on.localhost", hibernate=False)
    world.visit()
    world.advance(100)
    world.runtime.running()[0].crash()
    world.advance(HOUR)
    world.visit()
    world.advance(200)
    world.stop()
    world.advance(2 * HOUR)
    world.start()
    world.advance_to(DAY)
    result = replay(world, "90s")
    assert_agrees(result.instances, "present", metered(world))
    sleeper, always_on = result.instances
    assert sleeper.proposed.hours_per_day == 0.05
    assert (always_on.always_on, always_on.proposed.hours_per_day) == (True, 22)


def test_the_peak_its_memory_and_the_cost(world):
    for number in range(3):
        world.add(f"{number}.localhost")
    for number in range(3):
        world.advance_to(HOUR + number * 600)
        world.visit(f"{number}.localhost")
    world.advance_to(DAY)
    result = replay(world, "1h")
    assert (result.present.peak_awake, result.present.peak_memory_bytes) == (2, 100 * 2**20)
    assert (result.proposed.peak_awake, result.proposed.peak_memory_bytes) == (3, 150 * 2**20)
    assert (result.present.usd_per_month, result.proposed.usd_per_month) == (0.23, 0.91)
    assert result.proposed.chart[4:13] == [0, 2, 3, 3, 3, 3, 2, 1, 0]


def test_history_is_bounded_and_a_period_older_than_it_still_counts(world):
    world.add(hibernate=False)
    world.advance(60)
    for _ in range(40):  # the wall clock leaps, so that the test need not live through it
        world.wall_offset += DAY
        world.advance(HOUR / 20)
    world.advance(HOUR)
    assert world.run(world.box.meter._database.rows("SELECT * FROM history")) == []
    (row,) = replay(world).instances
    assert (row.recorded.hours_per_day, row.present.hours_per_day) == (24, 24)
    with pytest.raises(BadInput, match="31d"):
        replay(world, since="31d")


def test_the_timeline_has_each_cause_where_it_was(world, instance):
    world.runtime.handler = answering(404, after=36)
    world.schedule(cron="24 0 * * *")
    stay = world.enter()
    world.advance_to(180)
    stay.leave()
    world.advance_to(HOUR)
    picture = world.do(timeline_of, HOST, HOUR)
    seconds = {
        cause: [(round(left * HOUR), round(right * HOUR)) for left, right in spans]
        for cause, spans in picture.awake.items()
    }
    assert seconds == {
        "window after a visit": [(0, 1080)],
        "guard": [(1080, 1476)],
        "tick": [(1440, 1476)],
        "visitor": [(0, 180)],
    }
    assert (picture.ticks, picture.failed_ticks) == ([], [pytest.approx(0.4)])


@pytest.mark.parametrize("crash_after", [5, 500, 905])
def test_a_crash_of_the_box_leaves_no_period_without_its_wake_or_its_end(
    world, instance, crash_after
):
    world.add("on.localhost", hibernate=False)  # so that the meter writes only twice a minute
    world.advance(HOUR + 10)
    world.visit()
    world.advance(crash_after)
    world.crash()
    world.advance_to(DAY)
    row = replay(world).instances[0]
    assert row.recorded.hours_per_day == pytest.approx(metered(world)[HOST][0], abs=0.001)
    assert row.present.hours_per_day == row.recorded.hours_per_day


def test_a_new_instances_first_seconds_do_not_stand_for_its_day(world):
    world.wall_offset += 2 * DAY
    world.add()
    world.visit()
    world.advance(30)
    assert (replay(world).present.wakes_per_day, replay(world).present.usd_per_month) == (1, 0)
