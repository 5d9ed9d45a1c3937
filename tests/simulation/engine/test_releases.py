import pytest

from carlos.control.operations import rollouts
from carlos.model.errors import WakeFailed
from tests.support.fake_runtime import answering


def test_a_guard_held_instance_takes_a_new_release(world, instance):
    world.schedule(cron="*/5 * * * *")
    world.advance_to(2000)
    assert world.why().verdict == "guard"
    world.release("v2")
    world.advance_to(2200)
    assert [tick.version for tick in world.runtime.ticks[-2:]] == ["v1", "v2"]
    assert world.lifetimes == [(300, 2000), (2000, None)]


def test_changing_build_does_not_stamp(world, instance):
    world.visit()
    world.advance_to(500)
    world.release("v2")
    world.advance_to(2000)
    assert world.lifetimes == [(0, 500), (500, 900)]


def test_a_sleeper_is_not_woken_by_a_promotion(world, instance):
    world.release("v2")
    world.advance(100)
    assert world.runtime.servers == []
    assert world.visit() == "v2"


def test_the_old_process_finishes_its_tick_while_the_new_one_serves(world, instance):
    world.runtime.handler = answering(200, after=600)
    world.set_once(instance, "long", 0)
    world.advance_to(10)
    world.release("v2")
    world.advance(1)
    assert world.visit() == "v2"
    world.advance_to(700)
    assert world.runtime.ticks[0].finished
    assert world.lifetimes == [(0, 600), (10, None)]


def test_a_stream_on_the_old_process_gets_30s(world, instance):
    stream = world.enter()
    stream.on_cut = stream.leave
    world.advance_to(10)
    world.release("v2")
    world.advance_to(100)
    assert world.lifetimes == [(0, 40), (10, None)]
    assert instance.activity.in_flight == 0


def test_a_crash_of_the_new_process_does_not_cut_the_old_ones_tick(world, instance):
    world.runtime.handler = answering(200, after=600)
    world.set_once(instance, "long", 0)
    world.advance_to(10)
    world.release("v2")
    world.advance_to(20)
    world.runtime.servers[1].crash()
    world.advance(0)
    assert world.visit() == "v2"
    world.advance_to(700)
    assert world.lifetimes == [(0, 600), (10, 20), (20, None)]


def test_the_old_version_serves_on_when_the_new_one_cannot_start(world, instance):
    world.visit()
    world.runtime.broken.add("v2")
    world.release("v2")
    world.advance_to(100)
    assert world.visit() == "v1"
    assert "version v2 exited with status 7" in world.why().trouble
    assert len(world.runtime.servers) == 8  # backing off: at 0, 1, 3, 7, 15, 31 and 63 s


@pytest.mark.parametrize("awake", [True, False])
def test_a_failed_deploy_leaves_the_app_on_its_previous_version(world, instance, awake):
    if awake:
        world.visit()
    world.runtime.broken.add("v2")
    with pytest.raises(WakeFailed) as failure:
        world.deploy("v2")
    assert failure.value.output == "the last line"
    assert world.visit() == "v1"
    world.advance(2000)
    assert world.visit() == "v1"


def test_a_deploy_waits_for_every_awake_instance_and_wakes_no_sleeper(world):
    instances = [world.add(f"{number}.localhost") for number in range(5)]
    world.runtime.start_takes = 1
    for instance in instances[:3]:
        world.visit(instance.record.host)
    world.deploy("v2")
    versions = [one.serving and one.serving.spec.version for one in instances]
    assert versions == ["v2", "v2", "v2", None, None]


def test_a_changed_variable_restarts_and_a_changed_schedule_does_not(world, instance):
    world.visit()
    world.schedule(every="1d")
    world.advance_to(10)
    world.set_env(COLOUR="red")
    world.advance_to(20)
    world.set_env(COLOUR="red")
    world.advance_to(30)
    assert world.lifetimes == [(0, 10), (10, None)]


def test_no_other_instance_runs_a_release_until_one_has_answered_on_it(world, instance):
    world.add("other.localhost")
    world.runtime.hanging.add("v2")
    options = {"version": "v2", "host": None, "create_instance": True}
    deploying = world.spawn(
        rollouts.deploy(world.box, world.caller, "app", world.upload("v2"), **options)
    )
    world.advance_to(5)
    assert [world.visit(host) for host in ("app.localhost", "other.localhost")] == ["v1", "v1"]
    assert round(world.now) == 5
    world.advance_to(100)
    assert "stays on version v1" in str(deploying.exception())
    assert [server.version for server in world.runtime.servers] == ["v1", "v2", "v1"]
    assert (instance.state.process, world.why().trouble) == ("awake", None)


@pytest.mark.parametrize("awake", [True, False])
def test_a_newer_release_does_not_wait_for_a_hung_start(world, instance, awake):
    if awake:
        world.visit()
    world.runtime.hanging.add("v2")
    world.release("v2")
    visit = world.spawn(world.box.instances.visit("app.localhost", b"/", b""))
    world.advance_to(1)
    world.release("v3")
    world.advance_to(2)
    visit.result().leave()
    assert instance.serving.spec.version == "v3"


def test_a_release_replaced_while_its_failed_start_is_cleared_up_does_not_show_failed(
    world, instance
):
    world.runtime.health, world.runtime.stop_takes = 500, 5
    with pytest.raises(WakeFailed):
        world.visit()
    world.release("v2")
    world.advance(10)
    assert instance.state.process == "asleep"


def test_a_failed_restart_beside_a_long_tick_refuses_visitors_and_takes_a_fix(world, instance):
    world.runtime.handler = answering(200, after=1500)
    world.set_once(instance, "long", 0)
    world.advance_to(1)
    world.release("v2")
    world.advance_to(10)
    world.runtime.broken.add("v2")
    world.runtime.servers[1].crash()
    world.advance_to(20)
    with pytest.raises(WakeFailed):
        world.visit()
    world.deploy("v3")
    assert (world.visit(), round(world.now)) == ("v3", 20)
    world.advance_to(2000)
    assert world.runtime.ticks[0].finished


def test_the_old_sidecar_has_stopped_before_the_new_one_starts(world, instance):
    world.configure(sidecar=True)
    world.runtime.stop_takes = 3
    world.visit()
    world.release("v2")
    world.advance_to(10)
    assert [(s.version, round(s.started)) for s in world.runtime.sidecars] == [("v1", 0), ("v2", 3)]
