"""A query over 1,000 sleepers beside a bare loop, and the listings at 1,000 and at 10,000."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from bench.scale import populate
from bench.support import BenchError
from bench.support.neighbour import timed
from bench.support.tiny import build_tiny, first_byte
from tests.support.box import Box

SIZES = (1_000, 10_000)
ROUNDS = 3
LISTINGS = ("instances list", "schedule ls", "usage", "instances list --json")
SQL = "SELECT count(*) AS orders, sum(cents) AS cents FROM orders"
FILL = """
import os, sqlite3
with sqlite3.connect(os.environ["CARLOS_DB"]) as db:
    db.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, customer TEXT, cents INTEGER)")
    db.executemany("INSERT INTO orders VALUES (?, ?, ?)", ((n, f"c{n}", n) for n in range(1000)))
"""
BARE_LOOP = """
import glob, json, sqlite3, sys, time
began, rows = time.perf_counter(), []
for path in glob.glob(sys.argv[1]):
    db = sqlite3.connect(f"file:{path}?mode=ro", uri=True)
    rows += db.execute(sys.argv[2]).fetchall()
    db.close()
print(json.dumps([(time.perf_counter() - began) * 1000, rows]))
"""


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="bench-") as root, ExitStack() as stack:
        tiny, fill, boxes = build_tiny(Path(root)), [sys.executable, "-Sc", FILL], []
        for size in SIZES:
            boxes.append(populate(Path(root, str(size)), tiny, size, fill=fill))
            stack.callback(boxes[-1].stop)
        misses = listings(boxes) + query(boxes[0], tiny)
    if misses:
        raise BenchError("; ".join(misses))


def listings(boxes: list[Box]) -> list[str]:
    def run(box: Box, size: int, command: str) -> None:
        if box.cli(*command.split()).count(".localhost") < size:
            raise BenchError(f"{command} left some instances out")

    print(f"\nListings, ms{'':18}" + "".join(f"{size:>9,}" for size in SIZES) + f"{'ratio':>9}")
    misses = []
    for command in LISTINGS:
        runs = [partial(run, box, size, command) for box, size in zip(boxes, SIZES, strict=True)]
        rounds = [list(map(timed, runs)) for _ in range(ROUNDS)]
        small, large = map(median, zip(*rounds, strict=True))
        print(f"  {command:28}{small:9.0f}{large:9.0f}{large / small:8.2f}x")
        misses += [f"{command} grew over 5x"] * (large > 5 * small)
    return misses


def query(box: Box, tiny: Path) -> list[str]:
    files, wanted = f"{box.data}/apps/*/instances/*/data/app.db", [[1000, 499_500]] * SIZES[0]
    loop_times = []

    def check(rows: list[list[int]]) -> None:
        if rows != wanted:
            raise BenchError("the rows are wrong")

    def bare_loop() -> None:
        took, rows = json.loads(
            subprocess.check_output([sys.executable, "-c", BARE_LOOP, files, SQL])
        )
        loop_times.append(took)
        check(rows)

    def by_api() -> None:
        lines = box.api.post("/apps/app/query", json={"sql": SQL}).text.splitlines()
        check([row for line in lines for row in json.loads(line).get("rows", ())])

    def by_command() -> None:
        rows = box.json("db", "query", "--app", "app", "--all", SQL)
        check([[row["orders"], row["cents"]] for row in rows])

    rounds = [list(map(timed, (bare_loop, by_api, by_command))) for _ in range(3 * ROUNDS)]
    script, api, command = map(median, zip(*rounds, strict=True))
    loop = median(loop_times)
    if any(row["state"] != "asleep" for row in box.json("instances", "list")):
        raise BenchError("a query woke an instance")

    box.cli("deploy", tiny, "--app", "neighbour")
    usual = slowest_visit(box, lambda: time.sleep(2))
    during = slowest_visit(box, lambda: [by_command() for _ in range(ROUNDS)])
    print(f"\nA query of {SIZES[0]:,} sleepers, ms{'':3}   carlos     bare    ratio")
    print(f"  {'API, beside the loop':28}{api:9.0f}{loop:9.0f}{api / loop:8.2f}x")
    print(f"  {'command, beside a script':28}{command:9.0f}{script:9.0f}{command / script:8.2f}x")
    print(f"  the slowest visit: {during:.1f} during queries, and {usual:.1f} without")
    limits = {
        "the API took over 3x the loop": api > 3 * loop,
        "the command took over 3x the script": command > 3 * script,
        "a visitor waited over 50 ms": during > 50,
    }
    return [words for words, is_missed in limits.items() if is_missed]


def slowest_visit(box: Box, action: Callable[[], object]) -> float:
    with ThreadPoolExecutor(1) as pool:
        acting, slowest = pool.submit(action), 0.0
        while not acting.done():
            slowest = max(slowest, first_byte(box.port, "neighbour.localhost"))
            time.sleep(0.002)
    acting.result()
    return slowest
