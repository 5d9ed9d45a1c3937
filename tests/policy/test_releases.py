import pytest

from carlos.activator import WakeFailed
from carlos.operations import releases
from tests.support.fake_runtime import answering
from tests.support.world import script


def deploy(world, version):
    options = {"version": version, "host": None, "create_instance": True}
    return world.do(releases.deploy, "app", script(version), **options)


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
    assert instance.in_flight == 0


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
        deploy(world, "v2")
    assert failure.value.output == "the last line"
    assert world.visit() == "v1"
    world.advance(2000)
    assert world.visit() == "v1"


def test_a_deploy_waits_for_every_awake_instance_and_wakes_no_sleeper(world):
    instances = [world.add(f"{number}.localhost") for number in range(5)]
    world.runtime.start_takes = 1
    for instance in instances[:3]:
        world.visit(instance.record.host)
    deploy(world, "v2")
    versions = [one.serving and one.serving.blueprint.version for one in instances]
    assert versions == ["v2", "v2", "v2", None, None]


def test_a_changed_variable_restarts_and_a_changed_schedule_does_not(world, instance):
    world.visit()
    world.schedule(every="1d")
    world.advance_to(10)
    world.add(env={"COLOUR": "red"})
    world.advance_to(20)
    world.add(env={"COLOUR": "red"})
    world.advance_to(30)
    assert world.lifetimes == [(0, 10), (10, None)]
