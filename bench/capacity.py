"""How long `capacity` takes over 300 instances and 30 days, and what visitors notice of it."""

import random
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

from bench.support import BenchError
from bench.support.neighbour import add_neighbour, deploy_writer, p99_during, timed
from carlos.db.meter.tables import extend_history
from carlos.model.awake_time import play
from carlos.model.history import Kind, Mark
from carlos.model.times import DAY, HOUR, MINUTE
from tests.support.box import Box
from tests.support.world import World

INSTANCES = 300
INTERVALS = (None, 5 * MINUTE, HOUR)  # a third of the instances have each
VISITS_A_DAY = 100
WINDOW = 15 * MINUTE
ROUNDS = 3
MOST_SECONDS = 10


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        marks = write_a_month(Path(root, "data"))
        box = Box(Path(root), "15m").start()
        try:
            deploy_writer(box)
            add_neighbour(box)
            rounds = [one_round(box) for _ in range(ROUNDS)]
        finally:
            box.stop()
    seconds, busy, quiet = map(median, zip(*rounds, strict=True))
    print(f"\nCapacity: {INSTANCES} instances, 30 days, {marks:,} marks; the median of {ROUNDS}")
    print(f"  carlos capacity --idle 90s: {seconds:.1f} s")
    print(f"  a neighbour's p99: {busy:.2f} ms meanwhile, {quiet:.2f} quiet, {busy / quiet:.2f}x")
    if seconds > MOST_SECONDS:
        raise BenchError(f"it took over {MOST_SECONDS} s")


def one_round(box: Box) -> tuple[float, float, float]:
    def ask() -> None:
        if box.json("capacity", "--idle", "90s")["proposed"]["wakes_per_day"] < INSTANCES * 50:
            raise BenchError("the history was not replayed")

    took: list[float] = []
    busy = p99_during(box, lambda: took.append(timed(ask) / 1000))
    return took[0], busy, p99_during(box, partial(time.sleep, took[0]))


def write_a_month(data: Path) -> int:
    end, chance, count = time.time() - HOUR, random.Random(1), 0
    world = World(data, midnight=end - 30 * DAY)
    world.release(app="old")
    ids = [world.add(f"{number}.localhost", "old").record.id for number in range(INSTANCES)]
    world.close()
    with closing(sqlite3.connect(world.layout.meter)) as db, db:
        for number, instance_id in enumerate(ids):
            marks = sorted(history(INTERVALS[number % 3], end - 30 * DAY, end, chance))
            extend_history(db, ((instance_id, mark) for mark in marks))
            count += len(marks)
    return count


def history(every: int | None, start: float, end: float, chance: random.Random) -> Iterator[Mark]:
    demands: list[Mark] = [
        (chance.uniform(start, end), 0.05, Kind.VISITS) for _ in range(30 * VISITS_A_DAY)
    ]
    if every:
        first = int(start) + chance.randrange(every)
        demands += [(at, 0.01, Kind.TICK) for at in range(first, int(end), every)]
    yield from demands
    for began, ended in play(sorted(demands), WINDOW, end):
        yield from [(began, 0, Kind.WOKE_FOR_VISITOR), (began, 0.3, Kind.STARTED)]
        yield ended, 0.1, Kind.SLEPT
