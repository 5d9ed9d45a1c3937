"""Who sleeps early, and who waits, when the box is full."""

import pytest

from carlos.control.operations.usage import list_usage
from carlos.model.times import HOUR
from tests.support.fake_runtime import answering, due_at
from tests.support.world import MIDNIGHT


def awake(world):
    return sorted({s.host[0] for s in world.runtime.servers if not s.exited.done()})


def visit_in_turn(world, names, app="app"):
    for name in names:
        world.add(f"{name}.localhost", app)
        world.visit(f"{name}.localhost")
        world.advance(10)


@pytest.fixture
def world(make_world):
    return make_world(max_awake=3)


def test_the_longest_idle_goes_first_and_is_told(world):
    visit_in_turn(world, "abc")
    world.visit("a.localhost")
    began = world.now
    world.add("d.localhost")
    world.visit("d.localhost")
    assert (awake(world), world.now - began) == (["a", "c", "d"], pytest.approx(0, abs=0.01))
    assert "had reached --max-awake" in world.why("b.localhost").words
    assert [row.early_sleeps for row in world.do(list_usage, "app", None, None).items] == [
        0,
        1,
        0,
        0,
    ]


def test_one_that_the_guard_holds_goes_last(world):
    world.release(app="ticking")
    world.schedule(app="ticking", cron="10 0 * * *")
    visit_in_turn(world, "a", "ticking")
    visit_in_turn(world, "bcde")
    assert awake(world) == ["a", "d", "e"]
    stays = [world.enter(f"{name}.localhost") for name in "de"]
    visit_in_turn(world, "f")
    assert awake(world) == ["d", "e", "f"]
    for stay in stays:
        stay.leave()


def test_work_in_flight_and_always_on_never_make_way_and_a_visitor_is_served_all_the_same(world):
    world.add("a.localhost", hibernate=False)
    visit_in_turn(world, "bc")
    stays = [world.enter(f"{name}.localhost") for name in "bc"]
    world.add("d.localhost")
    began = world.now
    stays.append(world.enter("d.localhost"))
    assert (awake(world), round(world.now - began)) == (["a", "b", "c", "d"], 5)
    stays.pop(1).leave()
    world.advance(2)
    assert awake(world) == ["a", "b", "d"]
    for stay in stays:
        stay.leave()


def test_a_crowd_of_ticks_takes_turns_behind_a_visitor(world):
    world.runtime.handler, world.runtime.stop_takes = answering(200, after=2), 0.5
    for number in range(30):
        world.add(f"{number}.localhost")
    world.schedule(cron="1 0 * * *")
    world.release(app="other")
    world.add("visited.localhost", "other")
    world.advance_to(61)
    world.visit("visited.localhost")
    assert world.now < 63
    world.advance_to(HOUR)
    assert [tick.finished for tick in world.runtime.ticks] == [True] * 30
    servers = world.runtime.servers
    assert max(sum(o.started <= s.started < o.ended for o in servers) for s in servers) == 3


def test_short_memory_puts_to_sleep_no_more_than_it_must(make_world):
    world = make_world()
    visit_in_turn(world, "abcd")
    world.memory_is_short = lambda: len(awake(world)) > 2
    world.advance(20)
    assert awake(world) == ["c", "d"]
    assert "short of memory" in world.why("a.localhost").words


def test_a_queue_that_moves_never_goes_beyond_the_limit(world):
    world.runtime.handler = answering(200, after=30)
    for number in range(90):
        world.add(f"{number}.localhost")
    world.schedule(cron="1 0 * * *")
    world.advance_to(65)
    assert any("reached --max-awake" in world.why(f"{n}.localhost").words for n in range(4))
    world.advance_to(HOUR)
    assert [tick.finished for tick in world.runtime.ticks] == [True] * 90
    servers = world.runtime.servers
    assert max(sum(o.started <= s.started < o.ended for o in servers) for s in servers) == 3


def test_a_next_due_wake_has_its_whole_window(make_world):
    world = make_world("1m", max_awake=3)
    world.runtime.next_due = due_at(MIDNIGHT + 1000)
    visit_in_turn(world, "abcdefgh")
    world.advance_to(HOUR)
    assert [round(end - start, -1) for start, end in world.lifetimes if start >= 1000] == [60] * 8
