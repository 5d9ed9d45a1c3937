"""A copy begins with its source's data, and by default does nothing by itself."""

import pytest

from carlos.control.operations import instances, schedules
from carlos.model.errors import BadInput, Conflict, Damaged, NotFound
from carlos.model.times import DAY, HOUR
from tests.support import data
from tests.support.fake_runtime import due_at
from tests.support.keeping import Kept
from tests.support.world import HOST

COPY = "copy.localhost"


def copy_of(world, source=HOST, host=COPY, **settings):
    world.add(host, **{"from": source}, **settings)
    return Kept(world, host)


@pytest.mark.parametrize("restarts", [False, True])
def test_the_first_wake_has_the_data_and_the_two_then_go_their_own_ways(kept, restarts):
    kept.write("a")
    copy = copy_of(world := kept.world)
    if restarts:
        world.stop()
        world.start("60s")
    copy.park("b")
    kept.park("c")
    assert (copy.read(), kept.read(), copy.notices) == (["a", "b"], ["a", "c"], [])
    assert (copy.occasions, copy.verify().ok) == (["copied", "park"], True)
    assert (copy.row.copy_of.host, kept.row.copy_of) == (HOST, None)


def test_a_source_without_data_gives_an_empty_copy(kept):
    (copy := copy_of(kept.world)).park("b")
    assert (copy.read(), copy.notices) == (["b"], [])


@pytest.mark.parametrize("with_schedules", [False, True])
def test_ticks_and_next_due_wakes_are_asked_for(kept, with_schedules):
    (world := kept.world).schedule(every="1h")
    copy = copy_of(world, with_schedules=with_schedules)
    world.runtime.next_due = due_at(world.clock.utc() + 600)
    copy.park("a")
    world.advance(2 * HOUR)
    causes = {event.data["cause"] for event in world.events(copy, "woke")}
    assert causes - {"visitor"} == ({"tick", "next-due"} if with_schedules else set())
    assert world.do(schedules.request_run, "app", "job", None).items.count(COPY) == with_schedules


def test_a_copy_of_old_data_runs_the_migrations_that_its_source_slept_through(kept):
    kept.park("a")
    world = kept.world
    for version in ("v2", "v3"):
        world.runtime.procfiles[version] = {"web": "serve", "release": f"migrate {version}"}
        world.release(version)
        world.advance(DAY)
    ran = []
    world.runtime.migrate = lambda spec: ran.append((spec.instance.host, spec.version)) or 0
    copy_of(world).read()
    copy_of(world, COPY, "second.localhost").read()
    assert ran == [(COPY, "v2"), (COPY, "v3")]


def test_a_failed_copy_leaves_no_instance_and_nothing_in_the_store(kept):
    kept.park("a")
    world = kept.world
    with pytest.raises(BadInput, match="the history begins"):
        copy_of(world, at="1d")
    with pytest.raises(BadInput, match="need --from"):
        world.add(COPY, with_secrets=True)

    world.jobs.takes["store_first_snapshot"] = 10
    settings = instances.InstanceSettings(**{"from": HOST})
    slow = world.spawn(instances.create_instance(world.box, world.caller, "app", COPY, settings))
    world.advance(5)
    with pytest.raises(NotFound):
        world.visit(COPY)
    world.add(COPY)  # takes the host meanwhile
    with pytest.raises(Conflict, match="not such a copy"):
        world.run(slow)
    world.advance(5)
    assert {path.parents[1] for path in kept.in_store.parent.glob("*/*/*.json")} == {kept.in_store}

    for chunk in kept.chunks:
        data.flip_bit(chunk, 20)
    with pytest.raises(Damaged):
        copy_of(world, host="other.localhost")
    assert set(world.box.declared.hosts) == {HOST, COPY}


def test_only_the_same_request_can_be_repeated(kept):
    kept.park("a")
    copy = copy_of(kept.world)
    copy.write("b")
    assert copy_of(kept.world).read() == ["a", "b"]
    with pytest.raises(Conflict, match="not such a copy"):
        copy_of(kept.world, with_secrets=True)
