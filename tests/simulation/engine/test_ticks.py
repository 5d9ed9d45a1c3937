import asyncio
from itertools import count, pairwise

import pytest

from carlos.base.http.messages import Reply
from carlos.control.operations.schedules import remove_schedule
from carlos.model.errors import CarlosError, Conflict, TooMany
from carlos.model.times import DAY, HOUR
from tests.support.fake_runtime import answering
from tests.support.world import MIDNIGHT


def instants(world):
    return [tick.at - MIDNIGHT for tick in world.runtime.ticks]


def test_a_box_past_its_lease_wakes_nothing_for_a_tick(world, instance):
    world.schedule(cron="1 * * * *")
    world.engine.runner._holds_lease = lambda: False
    world.advance_to(65)
    assert (world.runtime.ticks, world.runtime.servers) == ([], [])


def test_a_tick_is_not_sent_if_the_lease_ends_during_its_wake(world, instance):
    world.schedule(cron="1 * * * *")
    world.engine.runner._holds_lease = lambda: not world.runtime.servers
    world.advance_to(65)
    assert (world.runtime.ticks, len(world.runtime.servers)) == ([], 1)


def test_failures_are_retried_after_1_2_4_and_8_minutes_and_then_given_up(world, instance):
    world.runtime.handler = answering(503)
    world.schedule(cron="1 * * * *")
    world.advance_to(900)
    assert world.timers()["job"].last_status == "retrying"
    assert world.timers()["job"].next_at == "2030-01-07T00:16:00Z"
    world.advance_to(HOUR)
    assert world.tick_times == [60, 120, 240, 480, 960]
    assert instants(world) == [60] * 5
    assert world.timers()["job"].last_status == "failed"
    assert world.timers()["job"].next_at == "2030-01-07T01:01:00Z"


def test_a_refusal_is_not_retried_and_shows_where_it_redirects(world, instance):
    world.runtime.handler = answering(302, headers={"location": "/login"})
    world.schedule(cron="1 * * * *")
    world.advance_to(HOUR)
    row = world.timers()["job"]
    assert world.tick_times == [60]
    assert (row.last_status, row.last_detail) == ("app refused", "302 to /login")


def test_a_failed_wake_a_broken_connection_and_silence_are_each_retried(world, instance):
    world.runtime.broken.add("v1")
    world.runtime.handler = answering(200, after=DAY)
    world.schedule(cron="1 0 * * *")
    world.advance_to(61)
    assert world.timers()["job"].last_detail.startswith("the wake failed")
    world.runtime.broken.clear()
    world.advance_to(130)
    world.runtime.servers[-1].crash()
    world.advance(1)
    assert world.timers()["job"].last_detail.startswith("the connection broke")
    world.advance_to(250 + 1800 + 1)
    assert world.timers()["job"].last_detail == "no answer in 30m"
    assert world.timers()["job"].last_status == "retrying"


def test_after_downtime_only_the_latest_occurrence_fires(world, instance):
    world.schedule(cron="*/5 * * * *")
    world.advance_to(120)
    world.stop()
    world.advance_to(10 * HOUR + 120)
    world.start()
    world.advance(1)
    assert instants(world) == [10 * HOUR]
    row = world.timers()["job"]
    assert (row.skipped, row.next_at) == (119, "2030-01-07T10:05:00Z")


def test_a_timer_never_overlaps_itself_and_manual_runs_merge_behind_it(world, instance):
    world.runtime.handler = answering(200, after=100)
    world.schedule(cron="1 0 * * *")
    world.advance_to(70)
    for _ in range(3):
        world.run_now()
    world.advance_to(HOUR)
    assert world.tick_times == instants(world) == [60, 160]
    assert world.timers()["job"].next_at == "2030-01-08T00:01:00Z"


def test_a_manual_run_lets_a_waiting_retry_go_first(world, instance):
    world.runtime.handler = answering(500)
    world.schedule(cron="1 0 * * *")
    world.advance_to(70)
    world.runtime.handler = answering(200)
    world.run_now()
    world.advance_to(HOUR)
    assert (world.tick_times, instants(world)) == ([60, 70, 71], [60, 60, 71])


def test_a_timer_fires_at_most_once_a_second_and_its_instants_rise(world, instance):
    world.schedule(every="2s")
    for _ in range(100):
        world.run_now()
        world.advance(0.1)
    ticks = world.runtime.ticks
    assert len(ticks) >= 10
    assert all(b.time - a.time > 0.999 and b.at > a.at for a, b in pairwise(ticks))


def test_a_one_second_schedule_stays_on_its_grid(world, instance):
    world.runtime.handler = answering(200, after=0.01)
    world.schedule(every="1s")
    world.advance_to(300.5)
    assert instants(world) == list(range(1, 301))
    assert max(tick.time - tick.at for tick in world.runtime.ticks) < 0.01


def test_a_timer_in_delivery_does_not_make_the_runner_spin(world, instance):
    world.runtime.handler = answering(200, after=600)
    world.schedule(every="1s")
    world.advance_to(10)
    before = world.loop.stops
    world.advance_to(600)
    # The runner, the sweeper and the journal each look in now and then, and nothing else.
    assert world.loop.stops - before < 200
    world.runtime.handler = answering(200)
    world.advance_to(601.5)
    assert (instants(world), world.timers()["job"].skipped) == ([1, 601], 599)


def test_a_slow_handler_delays_no_other_timer(world, instance):
    async def handler(tick):
        await asyncio.sleep(1000 if tick.path == "/slow" else 0)
        return Reply(200)

    world.runtime.handler = handler
    world.schedule("slow", "/slow", cron="1 0 * * *")
    world.schedule("quick", "/quick", cron="1-3 0 * * *")
    world.advance_to(1100)
    assert world.tick_times == [60, 60, 120, 180]


def test_a_step_of_the_wall_clock_is_noticed_within_15s_and_repeats_nothing(world, instance):
    world.schedule(cron="0 5 * * *")
    world.advance(1)
    world.wall_offset += 5 * HOUR
    world.advance(15)
    assert instants(world) == [5 * HOUR]
    world.wall_offset -= HOUR
    world.advance(2 * HOUR)
    world.run_now()
    world.advance(1)
    assert instants(world) == [5 * HOUR, 6 * HOUR + 16]


def test_one_instances_schedules_share_a_wake_and_instances_spread_out(make_world):
    world = make_world("10s")
    hosts = [world.add(f"{number}.localhost").record.host for number in range(6)]
    world.schedule("hourly", every="1h")
    world.schedule("often", every="20m")
    world.advance_to(HOUR + 0.5)
    assert len(world.runtime.ticks) == 4 * len(hosts)
    assert len({start for start, _ in world.lifetimes}) == len(world.lifetimes) == 3 * len(hosts)


def test_holds_awake_follows_a_changed_window(world, instance):
    assert world.schedule(every="5m").timers[0].holds_awake
    world.stop()
    world.start("90s")
    assert not world.timers()["job"].holds_awake


def test_a_schedule_removed_during_its_tick_stays_removed(world, instance):
    world.runtime.handler = answering(500, after=10)
    world.schedule(cron="1 * * * *")
    world.advance_to(65)
    world.do(remove_schedule, "app", "job")
    world.advance_to(2 * HOUR)
    assert (world.tick_times, world.timers()) == ([60], {})
    assert world.runtime.ticks[0].finished


def test_a_shutdown_waits_30s_for_a_tick_and_the_next_box_delivers_it_again(world, instance):
    world.runtime.handler = answering(200, after=100)
    world.schedule(cron="1 0 * * *")
    world.advance_to(70)
    world.stop()
    assert world.runtime.violations.pop() == "app.localhost: stopped with work in flight"
    world.start()
    world.advance_to(300)
    assert (world.tick_times, instants(world)) == ([60, 100], [60, 60])


def test_a_one_shot_fires_once_and_is_gone_for_good(world, instance):
    world.set_once(instance, "remind", 5000)
    world.set_once(instance, "remind", 2000)
    assert world.timers()["remind"].holds_awake is False
    world.advance_to(3000)
    world.stop()
    world.start()
    world.advance_to(DAY)
    assert (instants(world), world.timers()) == ([2000], {})
    assert world.runtime.ticks[0].headers["X-Carlos-Schedule-Kind"] == "once"


@pytest.mark.parametrize(("commits", "listed"), [(0, True), (1, False)])
def test_a_delivered_one_shot_comes_again_only_if_it_was_still_listed(
    world, instance, commits, listed
):
    world.set_once(instance, "remind", 100)
    commit, made = world.box.catalog.commit, count()

    async def commit_until_the_box_dies(**operations):
        if "remind" in str(operations) and next(made) == commits:
            raise asyncio.CancelledError
        return await commit(**operations)

    world.box.catalog.commit = commit_until_the_box_dies
    world.advance_to(100.9)  # the same box would try again after a second
    assert (len(instants(world)), "remind" in world.timers()) == (1, listed)
    world.stop()
    world.start()
    world.advance_to(HOUR)
    assert (instants(world), world.timers()) == ([100] * (1 + listed), {})


def test_a_catalog_that_fails_does_not_make_a_one_shot_repeat(world, instance):
    world.set_once(instance, "remind", 100)
    commit = world.box.catalog.commit

    async def refuse_the_timer(**operations):
        if "remind" in str(operations):
            raise CarlosError("the disk is full")
        return await commit(**operations)

    world.box.catalog.commit = refuse_the_timer
    world.advance_to(HOUR)
    assert (instants(world), world.timers()) == ([100], {})
    assert "the timer remind may fire again" in world.take_errors()[0]


@pytest.mark.parametrize("cancel_first", [False, True])
def test_a_one_shot_set_again_during_its_own_delivery_survives(world, instance, cancel_first):
    world.runtime.handler = answering(200, after=10)
    world.set_once(instance, "remind", 100)
    world.advance_to(105)
    if cancel_first:
        world.run(world.box.timers.cancel_once(instance.record, "remind"))
    world.set_once(instance, "remind", 2000)
    world.advance_to(500)
    world.stop()
    world.start()
    world.advance_to(DAY)
    assert world.tick_times == [100, 2000]


def test_timers_come_back_from_the_catalog_when_the_registry_is_lost(world, instance):
    world.runtime.handler = answering(500)
    world.schedule(cron="1 0 * * *")
    world.set_once(instance, "remind", 100)
    world.advance_to(70)
    world.stop()
    world.layout.registry.unlink()
    world.runtime.handler = answering(200)
    world.start()
    world.advance_to(HOUR)
    assert (world.tick_times, instants(world)) == ([60, 100, 120], [60, 100, 60])


def test_the_limits_on_timers(world, instance):
    for number in range(20):
        world.schedule(f"job-{number}", every="30d")
    world.schedule("job-0", every="29d")
    with pytest.raises(Conflict, match="20 schedules"):
        world.schedule("one-more", every="30d")
    for number in range(1000):
        world.set_once(instance, f"once-{number}", DAY)
    world.set_once(instance, "once-0", 2 * DAY)
    with pytest.raises(TooMany):
        world.set_once(instance, "one-more", DAY)


def test_a_corrected_clock_does_not_silence_a_schedule(world, instance):
    world.schedule(cron="* * * * *")
    world.wall_offset += 365 * DAY
    world.advance(20)
    world.wall_offset -= 365 * DAY
    world.advance_to(200)
    assert world.tick_times[1:] == [60, 120, 180]
    assert all(earlier < later for earlier, later in pairwise(instants(world)))


def test_the_second_between_ticks_counts_from_after_a_slow_wake(world, instance):
    world.runtime.start_takes = 2
    world.schedule(every="1s")
    world.advance_to(10)
    assert min(b.time - a.time for a, b in pairwise(world.runtime.ticks)) > 0.89


def test_manual_runs_use_up_no_retry(world, instance):
    world.runtime.handler = answering(500)
    world.schedule(cron="1 0 * * *")
    world.advance_to(61)
    for _ in range(6):
        world.run_now()
        world.advance(2)
    assert (instants(world), world.timers()["job"].last_status) == ([60] * 7, "retrying")


def test_replacing_a_one_shot_drops_the_retry_that_it_awaits(world, instance):
    world.runtime.handler = answering(500)
    world.set_once(instance, "remind", 10)
    world.advance_to(20)
    world.runtime.handler = answering(200)
    world.set_once(instance, "remind", 500)
    world.advance_to(HOUR)
    assert world.tick_times == [10, 500]


def test_a_one_shot_can_be_cancelled_after_a_schedule_took_its_name(world, instance):
    world.set_once(instance, "job", 100)
    world.schedule(cron="5 0 * * *")
    world.run(world.box.timers.cancel_once(instance.record, "job"))
    world.advance_to(HOUR)
    assert world.tick_times == [300]
