"""A day of varied history on virtual time, for replays and for the console to show."""

import asyncio
import random

from carlos.base.http.messages import Reply
from carlos.model.times import DAY, HOUR

# Each app's schedule, and its hosts with their visits in a day.
APPS = {
    "shop": ({"every": "2h"}, {"shop.example.com": 45}),
    "feeds": ({"every": "5m"}, {"feeds.example.com": 3}),
    "notes": (None, {"acme.notes.example.com": 20, "globex.notes.example.com": 6}),
    "reports": ({"cron": "*/20 6-18 * * *"}, {"reports.example.com": 2}),
    "mailer": ({"every": "3h"}, {"mailer.example.com": 0}),
}


def live_a_day(world):
    runtime, chance = world.runtime, random.Random(5)
    world.copy_the_box_hourly()
    runtime.start_takes, runtime.stop_takes = 0.7, 1.3

    async def handler(tick):
        await asyncio.sleep(200 if tick.host.startswith("shop") else 0.2)
        is_down = tick.host.startswith("shop") and 9 * HOUR < tick.at - world.midnight <= 11 * HOUR
        return Reply(500 if is_down else 202 if tick.host.startswith("mailer") else 200)

    async def next_due():
        is_due = world.now < 3 * HOUR and asyncio.current_task().get_name().count("globex")
        return Reply(200, body=b'{"due": %d}' % (world.midnight + 3 * HOUR if is_due else 0))

    async def visit(host, at, seconds):
        await asyncio.sleep(at)
        stay = await world.box.instances.visit(host, b"/", b"Mozilla/5.0", b"GET")
        await asyncio.sleep(seconds)
        stay.leave()
        line = b"%d %d 200 %b GET / Mozilla/5.0\n"
        times = world.clock.utc() * 1e3, seconds * 1e6
        world.box.instances.log_request(host, line % (*times, stay.mark))

    runtime.handler, runtime.next_due = handler, next_due
    for app, (when, hosts) in APPS.items():
        world.release("v1", app)
        world.release("v2", app)
        for host, visits in hosts.items():
            world.add(host, app, wait=True)
            for _ in range(visits):
                at = chance.triangular(7 * HOUR, 23 * HOUR)
                world.spawn(visit(host, at, chance.choice([0.05, 0.3, 4, 150])))
        if when:
            world.schedule("sync", "/jobs/sync", app, **when)
    world.advance_to(DAY)
