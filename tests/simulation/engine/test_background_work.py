"""Schedules that run a command, and holds, on virtual time."""

import pytest

from carlos.control.operations import capacity, forecasts, logs, schedules
from carlos.control.operations.usage import list_usage
from carlos.engine.holds import MOST_HOLDS
from carlos.engine.scheduled_commands import MOST_OUTPUT
from carlos.model.errors import Conflict, TooMany
from carlos.model.times import DAY, HOUR, MINUTE
from carlos.runtime.control_socket import HoldKey
from tests.support.world import HOST, MIDNIGHT


def causes(world):
    (row,) = world.do(list_usage, "app", None, None).items
    return {cause: round(seconds) for cause, seconds in row.by_cause.items() if round(seconds)}


def runs(world):
    return [(run.started, run.occurrence - MIDNIGHT) for run in world.runtime.scheduled]


def hold(world, seconds, name="export", holder="", socket=""):
    async def take():
        world.runtime.holds[HOST].take(HoldKey(name, holder, socket), seconds)

    world.run(take())


def let_go(world, holder=""):
    async def end():
        world.runtime.holds[HOST].let_go(HoldKey("export", holder, ""))

    world.run(end())


@pytest.mark.parametrize("status", [1, 200, -9])
def test_any_exit_but_0_is_retried_for_the_same_occurrence(world, instance, status):
    world.runtime.command_status = status
    world.schedule(command="x", cron="1 * * * *")
    world.advance_to(HOUR)
    assert runs(world) == [(at, 60) for at in (60, 120, 240, 480, 960)]
    assert world.timers()["job"].last_status == "failed"
    world.runtime.command_status = 0
    world.advance_to(2 * HOUR)
    assert (world.timers()["job"].last_status, world.timers()["job"].last_code) == ("ok", 0)


def test_a_command_is_in_flight_and_starts_no_window(world, instance):
    world.runtime.command_takes = 20 * MINUTE
    world.schedule(command="x", cron="1 0 * * *")
    world.advance_to(HOUR)
    assert (world.lifetimes, causes(world)) == ([(60, 21 * MINUTE)], {"tick": 20 * MINUTE})


def test_a_command_that_hangs_is_stopped_and_delays_no_other_timer(world, instance):
    world.runtime.command_takes = DAY
    world.schedule(command="x", cron="1 0 * * *")
    world.schedule("other", cron="*/10 * * * *")
    world.advance_to(31 * MINUTE + 30)
    assert world.runtime.scheduled[0].ended == 31 * MINUTE
    assert world.tick_times == [600, 1200, 1800]
    (row,) = world.do(logs.tick_history, "app", None, "job", 10).items
    assert (row.status, row.detail) == ("retrying", "stopped, as it did not finish within 30m")
    assert row.output == "the last line"


def test_a_command_that_floods_its_output_is_stopped(world, instance):
    world.runtime.command_takes = DAY
    world.schedule(command="x", cron="1 0 * * *")
    world.advance_to(70)
    world.runtime.scheduled[0].write("x" * MOST_OUTPUT)
    world.advance_to(80)
    world.runtime.scheduled[0].write("x")
    world.advance_to(90)
    assert world.runtime.scheduled[0].ended == 80
    assert "over 10.0 MB of output" in world.timers()["job"].last_detail


def test_a_command_that_a_shutdown_cuts_runs_again(world, instance):
    world.runtime.command_takes = 10 * MINUTE
    world.schedule(command="x", cron="1 0 * * *")
    world.advance_to(70)
    world.stop()
    world.start()
    world.advance_to(HOUR)
    assert [occurrence for _, occurrence in runs(world)] == [60, 60]
    assert [row.status for row in world.do(logs.tick_history, "app", None, "job", 10).items] == [
        "ok"
    ]


def test_a_hold_is_in_flight_until_its_last_holder_lets_go_and_starts_no_window(world, instance):
    world.visit()
    for holder in "ab":
        hold(world, HOUR, holder=holder)
    world.advance_to(20 * MINUTE)
    let_go(world, "a")
    world.advance_to(30 * MINUTE)
    assert (world.why().verdict, "a hold for export" in world.why().words) == ("hold", True)
    let_go(world, "b")
    world.advance_to(2 * HOUR)
    assert world.lifetimes == [(0, pytest.approx(30 * MINUTE, abs=1))]
    assert causes(world) == {"hold": 30 * MINUTE}


def test_a_hold_runs_out_unless_it_is_renewed_and_capacity_replays_it(world, instance):
    world.visit()
    hold(world, HOUR)
    world.advance_to(50 * MINUTE)
    hold(world, 40 * MINUTE)
    world.advance_to(DAY)
    assert world.lifetimes == [(0, pytest.approx(90 * MINUTE, abs=1))]
    (row,) = world.do(capacity.capacity, "1m", None).instances
    assert (row.recorded.hours_per_day, row.proposed.hours_per_day) == (1.5, 1.5)


def test_a_hold_ends_with_its_process(world, instance):
    world.visit()
    hold(world, HOUR)
    world.runtime.running()[0].crash()
    world.advance(1)
    with pytest.raises(Conflict):
        hold(world, HOUR)
    world.visit()
    world.advance_to(2 * HOUR)
    assert world.lifetimes[1] == (1, 1 + 15 * MINUTE)


def test_in_a_deploy_a_hold_has_30_s_and_stays_with_the_old_process(world, instance):
    world.visit()
    hold(world, HOUR, socket="0.sock")
    world.set_env(A="1")
    world.advance(60)
    with pytest.raises(Conflict):
        hold(world, HOUR, socket="0.sock")
    world.advance_to(2 * HOUR)
    assert world.lifetimes == [(0, 30), (0, 15 * MINUTE)]


def test_holds_are_limited(world, instance):
    world.visit()
    for number in range(MOST_HOLDS):
        hold(world, 60, holder=str(number))
    with pytest.raises(TooMany):
        hold(world, 60)


def test_a_changed_command_keeps_its_variables_unless_others_are_given(world, instance):
    world.schedule(command="x", every="1h", env={"MODE": "fast"})
    assert world.schedule(command="y", every="2h").variables == ["MODE"]
    assert instance.declared.schedules["job"].env == {"MODE": "fast"}
    world.schedule(command="y", every="2h", env={})
    assert instance.declared.schedules["job"].env == {}


def test_a_paused_schedule_costs_nothing_until_it_is_resumed(world, instance):
    world.schedule(cron="0 * * * *")
    world.do(schedules.set_paused, "app", "job", paused=True)
    assert world.schedule(cron="*/10 * * * *").paused
    world.release("v2")
    world.crash()
    world.advance_to(3 * HOUR + MINUTE)
    assert (world.lifetimes, world.timers()["job"].paused) == ([], True)
    assert world.do(forecasts.forecast_app, "app", None).awake_share == 0
    with pytest.raises(Conflict, match="paused"):
        world.run_now()
    world.do(schedules.set_paused, "app", "job", paused=False)
    world.advance_to(3 * HOUR + 15 * MINUTE)
    assert world.tick_times == [3 * HOUR + 10 * MINUTE]

    world.do(schedules.set_paused, "app", "job", paused=True)
    world.do(schedules.remove_schedule, "app", "job")
    assert not world.schedule(every="1h").paused
