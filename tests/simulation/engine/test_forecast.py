"""The forecast, against the table and against the real activator, sweeper and runner."""

import asyncio
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carlos.base.http.messages import Reply
from carlos.control.operations.forecasts import forecast_app
from carlos.control.operations.usage import list_usage
from carlos.model.awake_time import Delays, Job, awake_periods
from carlos.model.forecast import outlook
from carlos.model.records import Schedule
from carlos.model.schedules import Cron, Every
from carlos.model.times import DAY, HOUR, parse_duration
from tests.simulation.engine.test_expected_values import ROWS
from tests.support.fake_runtime import answering
from tests.support.world import HOST, MIDNIGHT, World, directory_in_memory


@pytest.mark.parametrize(("window", "schedules", "share", "wakes", "_"), ROWS, ids=str)
@pytest.mark.parametrize("now", [MIDNIGHT, MIDNIGHT + 10 * HOUR + 0.25])
def test_every_expected_value(window, schedules, share, wakes, _, now):
    jobs = [
        Job("job", Cron(when["cron"]) if "cron" in when else Every(parse_duration(when["every"])))
        for when in schedules
    ]
    result = outlook([jobs], parse_duration(window), now)
    assert (result.awake_share, result.wakes_per_day) == (round(share, 4), wakes)
    assert result.usd_per_month == pytest.approx(7.30 * share, abs=0.0051)


def let_ticks_end(world):
    world.runtime.handler = answering(200)
    world.advance(HOUR / 2)


every = st.builds(lambda minutes: {"every": minutes * 60}, st.integers(3, 70))
cron = st.builds(
    lambda minutes, hours: {"cron": f"{','.join(map(str, minutes))} {hours} * * *"},
    st.sets(st.integers(0, 59), min_size=1, max_size=4),
    st.sampled_from(["*", "1-2", "*/2"]),
)


@settings(max_examples=30)
@given(
    # The seconds are chosen so that no handler ends just as a window or a guard does.
    st.lists(
        st.tuples(every | cron, st.sampled_from([0, 7.3, 200.7, 1000.3])), min_size=1, max_size=3
    ),
    st.sampled_from([90, 300, 900]),
)
def test_the_simulation_agrees_with_the_box(schedules, window):
    jobs = [
        Job(f"job-{number}", Schedule(path="/", **when).rhythm(HOST), takes)
        for number, (when, takes) in enumerate(schedules)
    ]

    async def handler(tick):
        await asyncio.sleep(jobs[int(tick.headers["X-Carlos-Schedule"][-1])].takes)
        return Reply(200)

    end = 4 * HOUR + 0.5
    with directory_in_memory() as directory:
        world = World(Path(directory), f"{window}s")
        try:
            world.copy_the_box_hourly()
            world.release()
            world.add()
            world.runtime.handler = handler
            for job, (when, _) in zip(jobs, schedules, strict=True):
                world.schedule(
                    job.name, **({"every": f"{when['every']}s"} if "every" in when else when)
                )
            world.advance_to(end)
            real = [moment for s in world.runtime.servers for moment in (s.started, s.ended or end)]
            let_ticks_end(world)
        finally:
            world.close()
    simulated = awake_periods(jobs, window, MIDNIGHT, MIDNIGHT + end)
    assert [at - MIDNIGHT for period in simulated for at in period] == pytest.approx(real, abs=1)


def forecast_of(world):
    return world.do(forecast_app, "app", None)


def test_a_tight_schedule_is_priced_for_all_instances_with_a_looser_one_beside_it(world, instance):
    world.add("two.localhost")
    world.add("on.localhost", hibernate=False)
    world.schedule(every="5m")
    result = forecast_of(world)
    assert (result.instances, result.usd_per_month) == (3, 21.90)
    assert result.advice == [
        "with --every 1h for job, it would be awake 50% of the time, $10.95 a month"
    ]
    world.schedule(every="1h")
    assert (forecast_of(world).awake_share, forecast_of(world).advice) == (0.5, [])


def test_schedules_that_hold_it_only_together_are_named(world, instance):
    world.schedule("a", cron="0,20,40 * * * *")
    world.schedule("b", cron="10,30,50 * * * *")
    together, looser = forecast_of(world).advice
    assert (together[:16], looser[:27]) == ("a and b together", "with --every 1h for a and b")


def test_a_measured_slow_handler_is_named_and_a_slow_start_is_not_put_down_to_it(world, instance):
    world.runtime.start_takes = 20
    world.schedule(every="1h")
    world.advance(2 * HOUR)
    assert forecast_of(world).awake_share == pytest.approx(920 / HOUR, abs=0.0001)
    world.schedule("slow", every="35m")
    world.runtime.handler = answering(200, after=21 * 60)
    world.advance(2 * HOUR)
    assert "the handler of slow takes 21m" in forecast_of(world).advice[0]
    let_ticks_end(world)


@pytest.mark.parametrize(
    ("every", "starts", "handles", "stops"),
    [(60, 0.5, 0, 0.15), (60, 4, 15, 3), (60, 0, 0, 5), (15, 2, 0, 1), (30, 9, 0, 2)],
)
def test_the_forecast_is_within_a_hundredth_of_the_meter(make_world, every, starts, handles, stops):
    world = make_world("10s")
    world.add()
    world.runtime.start_takes = 25  # as a deploy that migrates might
    world.deploy("v2")
    world.advance(60)
    world.runtime.start_takes, world.runtime.stop_takes = starts, stops
    world.runtime.handler = answering(200, after=handles)
    world.schedule(every=f"{every}s")
    world.advance(23 * 60)
    (row,) = world.do(list_usage, None, "20m", None).items
    assert forecast_of(world).awake_share == pytest.approx(row.awake_seconds / 1200, rel=0.01)


def test_a_deploys_start_stands_in_until_there_is_another(make_world):
    world = make_world("10s")
    world.add()
    world.runtime.start_takes, world.runtime.stop_takes = 25, 4
    world.deploy("v2")
    world.advance(60)
    world.schedule(every="46s")
    assert forecast_of(world).awake_share == pytest.approx(39 / 46, abs=0.001)


def test_a_slow_start_that_leaves_no_time_to_sleep_is_named():
    result = outlook([[Job("job", Every(40))]], 10, MIDNIGHT, delays=Delays(19, 10))
    assert "the app takes 29s to start and stop" in result.advice[0]


def test_a_rare_schedule_costs_next_to_nothing():
    assert outlook([[Job("job", Cron("@yearly"))]], 900, MIDNIGHT).usd_per_month == 0


def test_retries_and_one_shots_are_warned_of(world, instance):
    world.schedule(every="2h")
    for number in range(30):
        world.set_once(instance, f"once-{number}", number)
    world.advance(60)
    world.runtime.handler = answering(500)
    world.advance(DAY - HOUR)
    retries, one_shots = forecast_of(world).advice
    assert (" retries in" in retries, "had 30 one-shot ticks" in one_shots) == (True, True)


@pytest.mark.parametrize(("line", "share"), [("*/5 * * 3-10 *", 0.67), ("*/2 * 1-24 * *", 0.79)])
def test_a_dense_seasonal_schedule_is_judged_by_the_whole_year(line, share):
    result = outlook([[Job("job", Cron(line))]], 900, MIDNIGHT)
    assert result.awake_share == pytest.approx(share, abs=0.06)


def test_a_frequent_schedule_does_not_hide_a_slow_ones_handler_time(make_world):
    world = make_world("60s")
    world.add()
    world.schedule("slow", cron="1 0 * * *")
    world.runtime.handler = answering(200, after=864)
    world.advance(1000)
    world.runtime.handler = answering(200)
    world.schedule("quick", every="1s")
    world.advance(300)
    world.schedule("quick", cron="@yearly")
    assert forecast_of(world).awake_share == pytest.approx(0.01, abs=0.0001)
