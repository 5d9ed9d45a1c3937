"""Park, local wake and wake from the store as a database grows, beside plain `zstd`."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from bench.support import BenchError, find_tools, poll
from bench.support.neighbour import add_neighbour, deploy_writer, p99_during, timed
from tests.support import data
from tests.support.box import Box

MEGABYTES = (1, 100, 1000)
ROUNDS = 3
WAKES = 15


def main() -> None:
    zstd = find_tools("zstd")["zstd"]
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        box = Box(Path(root), "1s").start()
        try:
            deploy_writer(box)
            subjects = [Subject(box, megabytes) for megabytes in MEGABYTES]
            columns = [subject.measure(zstd) for subject in subjects]
            turns = [[subject.local_wake() for subject in subjects] for _ in range(WAKES)]
            for column, wakes in zip(columns, zip(*turns, strict=True), strict=True):
                column["local wake"] = median(wakes)
            quiet, busy = neighbours_latency(box, subjects[-1])
        finally:
            box.stop()

    print(f"\nData: milliseconds, the median of {ROUNDS} ({WAKES} for a local wake)")
    print(f"  {'':36}" + "".join(f"{megabytes:>7,} MB" for megabytes in MEGABYTES))
    for name in columns[0]:
        digits = 2 if " / " in name else 0
        print(f"  {name:36}" + "".join(f"{column[name]:10,.{digits}f}" for column in columns))
    print(f"  a neighbour's p99: {quiet:.2f} quiet, {busy:.2f} during the largest park")
    for name in ("local wake", "the box's peak memory, MB"):
        if (growth := columns[-1][name] / columns[0][name]) > 1.25:
            raise BenchError(f"{name} grew {growth:.2f}x with the database")


class Subject:
    def __init__(self, box: Box, megabytes: int) -> None:
        self.box, self.host = box, f"mb{megabytes}.localhost"
        self.source = box.directory / f"{megabytes}.db"
        data.fill(self.source, megabytes)
        self.writes = 0

    def measure(self, zstd: str) -> dict[str, float]:
        packed, unpacked = self.box.directory / "packed", self.box.directory / "unpacked"
        parks, compressions, fetches, decompressions = [], [], [], []
        for _ in range(ROUNDS):
            self.start_afresh()
            parks.append(timed(self.until_stored))
            compressions.append(timed(partial(run_zstd, zstd, "-1", self.source, packed)))
            shutil.rmtree(self.directory)
            fetches.append(timed(self.wake))
            decompressions.append(timed(partial(run_zstd, zstd, "-d", packed, unpacked)))
            self.until_stored()
        small_parks = [self.after_a_write(self.until_stored) for _ in range(ROUNDS)]
        interruptions = [self.after_a_write(self.wake, delay=0.02) for _ in range(ROUNDS)]
        self.until_stored()
        status = Path(f"/proc/{self.box.process.pid}/status").read_text()
        return {
            "first park": median(parks),
            "first park / zstd -1": median(parks) / median(compressions),
            "park after one write": median(small_parks),
            "wake just after a stop": median(interruptions),
            "wake from the store": median(fetches),
            "wake from the store / zstd -d": median(fetches) / median(decompressions),
            "the box's peak memory, MB": int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1000,
        }

    def local_wake(self) -> float:
        took = timed(self.wake)
        self.until_stored()
        return took

    def start_afresh(self) -> None:
        """A new instance that has just stopped, with the whole database still to save."""
        route = f"/apps/app/instances/{self.host}"
        self.box.api.delete(route, params={"purge": True})
        row = self.box.call("PUT", route, json={"env": {"JOURNAL": "DELETE"}})
        self.directory = Path(row["data_dir"])
        copy = Path(shutil.copy(self.source, self.box.directory / "copy"))
        os.sync()
        self.wake()
        copy.replace(self.directory / "app.db")
        self.until_stopped()

    def after_a_write(self, action: Callable[[], None], delay: float = 0) -> float:
        self.until_stored()
        self.writes += 1
        self.wake("PUT", f"/{self.writes}")
        self.until_stopped()
        time.sleep(delay)
        return timed(action)

    def wake(self, method: str = "GET", target: str = "/") -> None:
        if (status := self.box.request(method, target, host=self.host).status) != 200:
            raise BenchError(f"{self.host} answered {status}:\n{self.box.log}")

    def until_stopped(self) -> None:
        poll(lambda: self.box.instance(self.host)["state"] == "asleep", "a sleep")

    def until_stored(self) -> None:
        outbox = self.directory.with_name("outbox")
        poll(
            lambda: not (self.directory.with_name("awake").exists() or any(outbox.iterdir())),
            "a park",
        )


def neighbours_latency(box: Box, subject: Subject) -> tuple[float, float]:
    """The p99 of one client's requests, quiet and during a first park of the same length."""
    add_neighbour(box)
    subject.start_afresh()
    began = time.monotonic()
    busy = p99_during(box, subject.until_stored)
    return p99_during(box, partial(time.sleep, time.monotonic() - began)), busy


def run_zstd(zstd: str, mode: str, source: Path, target: Path) -> None:
    with target.open("wb") as file:
        subprocess.run([zstd, mode, "--single-thread", "-c", source], stdout=file, check=True)
        os.fsync(file.fileno())
