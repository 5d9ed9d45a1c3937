"""Ten minutes of ticks and visits on 300 instances, about a quarter of them awake."""

import os
import random
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median, quantiles

from bench.support import BenchError
from bench.support.tiny import build_tiny, first_byte, megabytes
from carlos.model.times import parse_time
from tests.support.box import Box

INSTANCES = 300
WINDOW, EVERY = 10, 60
VISITS_A_SECOND = 3
SECONDS = int(os.environ.get("CROWD_SECONDS", 600))
PUNCTUAL = "punctual.localhost"


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        box = Box(Path(root), f"{WINDOW}s").start()
        try:
            set_up(box, build_tiny(Path(root)))
            began = time.time()
            visits, failed, samples = run(box)
            missed, ticks = missed_ticks(box, began)
            late = [
                1000 * (e["time"] - int(e["headers"]["x-carlos-schedule-at"]))
                for e in box.events("tick")
            ]
        finally:
            box.stop()

    awake, memory, descriptors = zip(*samples, strict=True)
    part = len(samples) // 5
    early, last = slice(part, 2 * part), slice(-part, None)
    # Each awake instance holds a few, and their number varies.
    spare = [held - 4 * count for held, count in zip(descriptors, awake, strict=True)]
    p99 = quantiles(late[1:], n=100)[-1]
    print(f"\nCrowd: {INSTANCES} instances for {SECONDS} s, {fmean(awake):.0f} awake on average")
    print(f"  {visits:,} requests, {failed} failed; {ticks:,} ticks, {missed} missed")
    print("  the median of the second fifth, then of the last:")
    for name, series in (("memory, MB", memory), ("descriptors", descriptors), ("awake", awake)):
        print(f"    {name:14}{median(series[early]):8.1f}{median(series[last]):8.1f}")
    print(f"  {len(late)} ticks on an awake instance: {median(late):.1f} ms late, p99 {p99:.1f}")
    grew = (
        median(memory[last]) > 1.03 * median(memory[early])
        or median(spare[last]) > median(spare[early]) + 10
    )
    if failed or missed or grew or p99 > 50:
        raise BenchError("a request failed, a tick was missed or late, or the box grew")


def set_up(box: Box, tiny: Path) -> None:
    box.cli("deploy", tiny, "--app", "app", "--no-instance")
    for number in range(INSTANCES):
        box.call("PUT", f"/apps/app/instances/{number}.localhost")
    box.schedule(every=f"{EVERY}s")
    box.deploy("punctual")
    box.schedule(app="punctual", every="1s")


def run(box: Box) -> tuple[int, int, list[tuple[int, float, int]]]:
    chance, samples, visits, pid = random.Random(1), [], [], box.process.pid
    with ThreadPoolExecutor(16) as visitors:
        began = time.monotonic()
        for second in range(SECONDS):
            for at in sorted(chance.random() for _ in range(VISITS_A_SECOND)):
                time.sleep(max(0, began + second + at - time.monotonic()))
                host = f"{chance.randrange(INSTANCES)}.localhost"
                visits.append(visitors.submit(first_byte, box.port, host))
            if second % 5 == 0:
                (operator,) = box.call("GET", f"{box.console}/v1/accounts")["items"]
                held = len(list(Path(f"/proc/{pid}/fd").iterdir()))
                samples.append((operator["awake"], megabytes(pid), held))
    return len(visits), sum(visit.exception() is not None for visit in visits), samples


def missed_ticks(box: Box, began: float) -> tuple[int, int]:
    """An instance's good ticks must be an interval apart, from the start to the end."""
    rows = box.call("GET", "/apps/app/ticks", params={"limit": 10_000})["items"]
    times = defaultdict(list)
    for row in rows:
        if row["status"] == "ok":
            times[row["host"]].append(parse_time(row["occurrence"]))
    hosts = (f"{number}.localhost" for number in range(INSTANCES))
    series = ([began, *times[host], began + SECONDS - 2] for host in hosts)
    return sum(b - a > EVERY for each in series for a, b in pairwise(each)), len(rows)
