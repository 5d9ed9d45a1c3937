"""The advice of `why`, checked by following it for a second day."""

import shlex
from collections import defaultdict
from itertools import pairwise

import pytest

from carlos.control.operations import advice
from carlos.control.operations.schedules import remove_schedule
from carlos.control.operations.usage import list_usage
from carlos.db.journal.request_log import FILE_BYTES, newest_first
from carlos.model.lifecycle import UNCOUNTED
from carlos.model.screen import Answered
from carlos.model.times import DAY, HOUR, MINUTE
from tests.support.world import HOST

BROWSER = "Mozilla/5.0 (X11; Linux x86_64) Firefox/140.0"
PEOPLE = [(at * HOUR, "/", BROWSER, 200) for at in (9, 9.1, 13, 17)]
MONITOR = [(at, "/health", "UptimeRobot/2.0", 200) for at in range(60, DAY, 10 * MINUTE)]
PROBES = ("/wp-admin/setup", "/x/eval.php", "/.env", "/robots.txt")
SCANNERS = [(at * 2000 + 7, PROBES[at % 4], BROWSER, 404) for at in range(40)]


def live_a_day(world, requests):
    """Returns the hours awake. It logs each request as the edge does."""
    before, midnight = awake_hours(world), world.now // DAY * DAY
    for at, path, agent, status in sorted(requests):
        world.advance_to(midnight + at)

        async def request(path=path, agent=agent, status=status):
            try:
                opened = await world.box.instances.visit(HOST, path.encode(), agent.encode())
                opened.leave()
                mark = opened.mark
            except Answered as answer:
                status, mark = answer.status, UNCOUNTED
            line = f"{world.clock.utc() * 1000:.0f} 0 {status} {mark.decode()} GET {path} {agent}\n"
            world.box.instances.log_request(HOST, line.encode())

        world.run(request())
    world.advance_to(midnight + DAY)
    return awake_hours(world) - before


def awake_hours(world):
    return sum(row.awake_seconds for row in world.do(list_usage, "app", None, None).items) / HOUR


def advised(world):
    return world.do(advice.with_advice, world.why()).advice


def follow(world, commands):
    for words in map(shlex.split, commands):
        given = defaultdict(list)
        for option, value in pairwise(words):
            given[option].append(value)
        if words[1] == "schedule":
            world.do(remove_schedule, "app", *given["--name"])
        else:
            world.configure(passive=given["--passive"], block=given["--block"])


@pytest.mark.parametrize(
    ("requests", "every", "causes"),
    [
        (MONITOR, "12h", {"monitor"}),
        (SCANNERS, "12h", {"scanner"}),
        ([], "30m", {"schedule"}),
        (MONITOR, "10m", {"monitor", "schedule"}),
    ],
)
def test_following_the_advice_saves_what_it_predicts(world, instance, requests, every, causes):
    world.copy_the_box_hourly()
    world.schedule(every=every)
    before = live_a_day(world, PEOPLE + requests)
    given = advised(world)
    assert set(given.causes) == causes
    follow(world, given.commands)
    saved = before - live_a_day(world, PEOPLE + requests)
    assert saved == pytest.approx(given.saved_hours_per_day, rel=0.05)
    assert given.saved_usd_per_month == pytest.approx(saved / 24 * 7.3, rel=0.05)


def test_no_advice_would_keep_out_people(world, instance):
    real = [(at * HOUR, "/index.php", BROWSER, 200) for at in range(1, 23)]
    missing = [(at * HOUR + 1800, "/old.php", BROWSER, 404) for at in range(1, 23)]
    live_a_day(world, real + missing)
    assert advised(world) is None
    live_a_day(world, [(at, "/", agent, status) for at, _, agent, status in MONITOR])
    assert advised(world).commands == ["carlos apps set --app app --passive /healthz"]


def test_the_request_log_is_bounded_and_keeps_the_newest(world, instance):
    async def flood(numbers):
        for number in numbers:
            world.box.instances.log_request(HOST, b"%d 0 200 v GET / %b\n" % (number, b"a" * 200))

    for start in range(0, 60_000, 3000):
        world.run(flood(range(start, start + 3000)))
        world.advance(2)
    path = instance.request_log.path
    assert sum(file.stat().st_size for file in path.parent.glob("requests.log*")) <= 2 * FILE_BYTES
    assert next(newest_first(path)).ended == 59.999


def test_a_script_is_a_monitor_only_if_it_keeps_a_rhythm(world, instance):
    odd = [(at * HOUR, "/orders", "curl/8.5", 200) for at in (1, 1.5, 4, 9, 10, 17, 20.5)]
    live_a_day(world, odd)
    assert advised(world) is None
    steady = [(at * HOUR + late, "/up", "curl/8.5", 200) for at in range(24) for late in (1, 2)]
    live_a_day(world, odd + steady)
    assert advised(world).commands == ["carlos apps set --app app --passive /up"]
