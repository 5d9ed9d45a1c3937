import asyncio

import pytest

from carlos.control.operations.deleting import delete_instance
from carlos.model.errors import Closed, NotFound, Unavailable, WakeFailed
from tests.support.fake_runtime import answering
from tests.support.world import HOST, MIDNIGHT


def test_a_tick_leaves_last_active_alone_and_a_visit_moves_it(world, instance):
    world.schedule(cron="1 * * * *")
    world.advance_to(10)
    world.visit()
    assert instance.activity.last_active == 10
    world.advance_to(90)
    assert world.tick_times == [60]
    assert instance.activity.last_active == 10
    world.visit()
    assert instance.activity.last_active == 90


def test_a_ticks_wake_gets_one_window_from_when_it_is_ready(world, instance):
    world.runtime.start_takes = 5
    world.runtime.handler = answering(200, after=100)
    world.schedule(cron="1 0 * * *")
    world.advance_to(3000)
    assert world.lifetimes == [(60, 65 + 900)]


def test_a_visit_is_stamped_when_it_ends(world, instance):
    stay = world.enter()
    world.advance_to(2000)
    stay.leave()
    world.advance_to(5000)
    assert world.lifetimes == [(0, 2900)]


def test_a_tick_to_a_sleeper_returns_the_handlers_status_and_keeps_its_instant(world, instance):
    world.runtime.start_takes = 20
    world.runtime.handler = answering(418)
    world.schedule(cron="1 * * * *")
    world.advance_to(100)
    [tick] = world.runtime.ticks
    assert (tick.at - MIDNIGHT, round(tick.time - MIDNIGHT)) == (60, 80)
    assert world.timers()["job"].last_code == 418


def test_a_sidecars_request_neither_wakes_nor_counts_nor_stamps(world, instance):
    with pytest.raises(Unavailable):
        world.box.instances.sidecar(HOST)
    assert world.runtime.servers == []

    world.visit()
    world.advance_to(100)
    world.box.instances.sidecar(HOST).leave()
    stream, cuts = world.box.instances.sidecar(HOST), []
    stream.on_cut = lambda: cuts.append(round(world.now))
    world.advance_to(2000)
    assert world.lifetimes == [(0, 900)]
    assert cuts == [900]


def test_an_unknown_host_is_not_found(world, instance):
    with pytest.raises(NotFound):
        world.visit("other.localhost")


def test_the_request_after_a_thousand_held_is_refused(world, instance):
    world.runtime.start_takes = 5
    held = [world.spawn(world.box.instances.visit(HOST, b"/", b"")) for _ in range(1000)]
    world.advance(1)
    with pytest.raises(Unavailable, match="1000"):
        world.visit()
    for stay in world.run(asyncio.gather(*held)):
        stay.leave()
    assert (len(world.runtime.servers), instance.activity.in_flight) == (1, 0)


def test_failed_starts_back_off_until_a_new_release(world, instance):
    world.runtime.broken.add("v1")
    for _ in range(400):
        with pytest.raises(WakeFailed, match="exited with status 7"):
            world.visit()
        world.advance(0.5)
    assert [start for start, _ in world.lifetimes] == [0, 1, 3, 7, 15, 31, 63, 123, 183]
    assert instance.state.process == "failed"

    world.release("v2")
    assert instance.state.process == "asleep"
    assert world.visit() == "v2"


def test_an_app_that_answers_500_is_given_up_after_30s(world, instance):
    world.runtime.health = 500
    with pytest.raises(WakeFailed, match="not ready within 30s: it answered GET / with 500"):
        world.visit()
    world.advance(0.1)
    assert world.lifetimes == [(0, 30)]


def test_a_hung_start_does_not_block_other_instances(make_world):
    world = make_world(concurrent_starts=1)
    world.add()
    world.add("other.localhost")
    world.runtime.start_takes = 25
    hung = world.spawn(world.box.instances.visit(HOST, b"/", b""))
    world.advance(0.1)
    world.runtime.start_takes = 0
    world.visit("other.localhost")
    assert round(world.now) == 3
    world.run(hung).leave()


def test_a_visitor_moves_a_queued_ticks_wake_to_the_front(make_world):
    world = make_world(concurrent_starts=1)
    hosts = {world.add(f"{number}.localhost").record.host for number in range(10)}
    world.runtime.start_takes = 1
    world.schedule(cron="1 * * * *")
    world.advance_to(60.5)
    for host in sorted(hosts - {world.runtime.servers[0].host})[:3]:
        asked = world.now
        world.visit(host)
        assert world.now - asked <= 2.01


def test_an_always_on_instance_starts_by_itself_and_again_after_a_crash(world):
    world.add(hibernate=False)
    world.advance_to(5000)
    world.runtime.servers[0].crash()
    world.advance_to(6000)
    assert world.lifetimes == [(0, 5000), (5001, None)]


def test_deleting_an_instance_releases_those_held_for_it(world, instance):
    world.visit()
    world.runtime.stop_takes = 10
    world.advance_to(901)
    held = world.spawn(world.box.instances.visit(HOST, b"/", b""))
    world.do(delete_instance, "app", HOST, purge=False)
    assert isinstance(held.exception(), Closed)
    assert world.lifetimes == [(0, 910)]


def test_a_crashing_sidecar_is_restarted_with_back_off(world, instance):
    world.configure(sidecar=True)
    world.visit()
    for _ in range(4):
        world.advance(0.001)
        running = len(world.runtime.sidecars)
        world.runtime.sidecars[-1].crash()
        while len(world.runtime.sidecars) == running:
            world.advance(0.01)
    assert [round(sidecar.started) for sidecar in world.runtime.sidecars] == [0, 1, 3, 7, 15]
