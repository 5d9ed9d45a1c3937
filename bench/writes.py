"""What confirmed writes cost, with MinIO on loopback. Each figure stands beside its peer."""

import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from bench.edge import wrk_rate
from bench.support import BROWSER, BenchError, find_tools, poll
from bench.support.neighbour import add_neighbour, deploy_writer, latencies_during, timed
from carlos.storage.store import Store, parse_store
from tests.support import data
from tests.support.box import Box
from tests.support.minio import Minio
from tests.support.relay import Relay

APP = Path(__file__).with_name("support") / "sqlite_app.py"
# Each app is the same program with these settings.
SETTINGS = {
    "confirmed": {},
    "unconfirmed": {"confirm_writes": False},
    "unreplicated": {"replicate": False},
}
MODES = {"WAL": "WAL", "rollback": "DELETE"}
ALLOWED_MS = {10: 10, 100: 40, 1000: 400}  # beyond one bare PUT, by the database's megabytes
WRITES = 15
ROUNDS = 3
SECONDS = 2  # of each of a neighbour's rounds
RATE_ROUNDS = 31
RATE_SECONDS = 0.3  # short, so that a change in the machine's speed reaches both sides
SMALL_FILES = 20_000
PIECE = 64 * 1024


@dataclass(frozen=True)
class Row:
    title: str
    figure: float
    peer: float
    peer_name: str
    limit: float
    target: str
    is_floor: bool = False

    @classmethod
    def ratio(cls, title: str, figures: list[float], peer_name: str, times: float) -> "Row":
        """A multiple below 1 is a floor for a rate. Any other is a ceiling for a time."""
        figure, peer = figures
        target = f"{'≥' if times < 1 else '≤'} {times}x; is {figure / peer:.2f}x"
        return cls(title, figure, peer, peer_name, times * peer, target, times < 1)

    @property
    def is_met(self) -> bool:
        return self.figure >= self.limit if self.is_floor else self.figure <= self.limit

    def __str__(self) -> str:
        figures = f"{self.figure:9,.1f}{self.peer:9,.1f} {self.peer_name:21}"
        return f"  {self.title:44}{figures}{self.target:22}{'' if self.is_met else 'MISSED'}"


class Subject:
    """An awake instance of one of the apps."""

    def __init__(self, box: Box, app: str, name: str) -> None:
        self.box, self.host = box, f"{name}.{app}.localhost"
        self._route = f"/apps/{app}/instances/{self.host}"
        self.directory = Path(box.call("PUT", self._route, json={})["data_dir"])
        self.ask("HEAD")

    def ask(self, method: str, target: str = "/") -> None:
        response = self.box.request(method, target, headers=BROWSER, host=self.host)
        if response.status != 200:
            raise BenchError(f"{self.host} answered {response.status}:\n{self.box.log}")

    def set_mode(self, mode: str) -> None:
        self.ask("PUT", f"/{mode}")
        self.ask("POST")
        self.until_caught_up()

    def until_caught_up(self) -> None:
        self.box.until_uploaded(self.host)

    def times_behind(self) -> int:
        return len(re.findall(rf"{re.escape(self.host)}.*it is behind", self.box.log))

    def until_parked(self) -> None:
        awake, outbox = map(self.directory.with_name, ("awake", "outbox"))
        poll(lambda: not (awake.exists() or any(outbox.iterdir())), "a park")

    def rate(self, method: str) -> float:
        """Requests a second from 16 clients."""
        (script := self.box.directory / "wrk.lua").write_text(f'wrk.method = "{method}"')
        headers = [f"-H{name}: {value}" for name, value in (BROWSER | {"Host": self.host}).items()]
        options = ["-t1", "-c16", "-d1s", "-s", str(script), *headers]
        # wrk counts whole seconds, but also reports when it is interrupted.
        wrk = ["timeout", "--preserve-status", "-sINT", str(RATE_SECONDS), find_tools("wrk")["wrk"]]
        rate = wrk_rate([*wrk, *options, f"http://127.0.0.1:{self.box.port}/"])
        self.until_caught_up()
        return rate


def main() -> None:
    find_tools("minio", "wrk", "tar", "zstd")
    with tempfile.TemporaryDirectory(prefix="bench-") as root, ExitStack() as running:
        minio = Minio(Path(root, "minio")).start()
        running.callback(minio.stop)
        relay = running.enter_context(closing(Relay(int(minio.address.partition(":")[2]))))
        store = parse_store("s3://bucket/peer", minio.env)

        def start(name: str, idle: str = "15m", **env: str) -> Box:
            Path(root, name).mkdir()
            box = Box(Path(root, name), idle, "--store", f"s3://bucket/{name}", env=minio.env | env)
            running.callback(box.start().kill)  # a stop would spend a minute on snapshots
            release = f"#!{sys.executable} -S\n{APP.read_text()}"
            for app, settings in SETTINGS.items():
                box.call("POST", f"/apps/{app}/deploy", params={"instance": False}, content=release)
                box.call("PATCH", f"/apps/{app}", json=settings)
            return box

        def rows() -> Iterator[Row]:
            idle_row = leave_idle(
                start("idle", AWS_ENDPOINT_URL=f"http://127.0.0.1:{relay.port}"), relay
            )
            yield from small_files(start("files", "1s"), store)
            box = start("writes")
            deploy_writer(box)
            add_neighbour(box)
            yield from rates(box)
            for megabytes in ALLOWED_MS:
                yield from one_row(box, store, megabytes)
            yield idle_row()

        print(f"\n{'Confirmed writes':46}{'carlos':>9}{'peer':>9}{'':22}target")
        misses = []
        for row in rows():
            print(row, flush=True)
            misses += [] if row.is_met else [row.title]
    if misses:
        raise BenchError(f"missed: {'; '.join(misses)}")


def with_database(box: Box, name: str, megabytes: int, *apps: str) -> list[Subject]:
    """An instance of each app, each with the same database, which is in the store if it logs."""
    source = box.directory / f"{name}.db"
    data.fill(source, megabytes)
    subjects = [Subject(box, app, name) for app in apps]
    for subject in subjects:
        Path(shutil.copy(source, box.directory / "copy")).replace(subject.directory / "app.db")
        subject.ask("HEAD")  # an answer makes the box look for writes
        subject.until_caught_up()
    source.unlink()
    os.sync()
    return subjects


def in_turns(rounds: int, *ways: Callable[[], float]) -> list[float]:
    figures = [[way() for way in ways] for _ in range(rounds)]
    return [*map(median, zip(*figures, strict=True))]


def require_confirmed(subject: Subject, times_behind: int) -> None:
    if subject.times_behind() > times_behind:
        raise BenchError(f"{subject.host} fell behind, so its answers did not wait for the store")


def one_row(box: Box, store: Store, megabytes: int) -> Iterator[Row]:
    confirmed, peer = with_database(box, f"mb{megabytes}", megabytes, "confirmed", "unreplicated")
    piece = random.Random(1).randbytes(PIECE // 2)  # about what a changed piece compresses to
    ways = (
        partial(confirmed.ask, "POST"),
        partial(peer.ask, "POST"),
        partial(store.put, "put", piece),
    )
    for name, mode in MODES.items():
        for subject in (confirmed, peer):
            subject.set_mode(mode)
        before, allowed = confirmed.times_behind(), ALLOWED_MS[megabytes]
        held, free, put = in_turns(WRITES, *(partial(timed, way) for way in ways))
        title, target = f"Added to a write, {megabytes:,} MB, {name}, ms", f"≤ peer + {allowed}"
        yield Row(title, held - free, put, "one bare PUT", put + allowed, target)
        if megabytes == max(ALLOWED_MS):
            yield neighbour(confirmed, name)
        require_confirmed(confirmed, before)


def neighbour(subject: Subject, mode_name: str) -> Row:
    def write_steadily() -> None:
        ends = time.monotonic() + SECONDS
        while time.monotonic() < ends:
            subject.ask("POST")

    busy, quiet = list[float](), list[float]()
    for _ in range(ROUNDS):
        busy += latencies_during(subject.box, write_steadily)
        quiet += latencies_during(subject.box, partial(time.sleep, SECONDS))
    p99s = [quantiles(latencies, n=100)[-1] for latencies in (busy, quiet)]
    return Row.ratio(f"A neighbour's p99 meanwhile, {mode_name}, ms", p99s, "when quiet", 3)


def rates(box: Box) -> Iterator[Row]:
    confirmed, unconfirmed, unreplicated = subjects = with_database(box, "rates", 10, *SETTINGS)
    for name, mode in MODES.items():
        for subject in subjects:
            subject.set_mode(mode)
        before = confirmed.times_behind()
        writes = in_turns(
            RATE_ROUNDS, *(partial(one.rate, "POST") for one in (confirmed, unconfirmed))
        )
        require_confirmed(confirmed, before)
        yield Row.ratio(f"Writes/s, 16 clients, 10 MB, {name}", writes, "--no-confirm-writes", 0.5)
        reads = in_turns(
            RATE_ROUNDS, *(partial(one.rate, "GET") for one in (confirmed, unreplicated))
        )
        yield Row.ratio(f"Reads/s, 16 clients, {name}", reads, "--no-replicate", 0.95)


def small_files(box: Box, store: Store) -> Iterator[Row]:
    """Without the log, so that the snapshot which is timed has all of the work to do."""
    source, rng = box.directory / "uploads", random.Random(1)
    for number in range(SMALL_FILES):
        (source / str(number % 100)).mkdir(parents=True, exist_ok=True)
        (source / str(number % 100) / str(number)).write_text(rng.randbytes(500).hex())

    def pack() -> None:
        store.put("files", pipe("tar -c . | zstd -1", source))

    def unpack(target: Path) -> None:
        target.mkdir()
        pipe("zstd -d | tar -x", target, store.get("files"))

    rounds = []
    for number in range(ROUNDS):
        os.sync()
        packing, subject = timed(pack), Subject(box, "unreplicated", f"files{number}")
        source.rename(subject.directory / "uploads")
        poll(lambda host=subject.host: box.instance(host)["state"] == "asleep", "a sleep")
        saving = timed(subject.until_parked)
        subject.directory.rename(kept := box.directory / f"kept{number}")
        source = kept / "uploads"
        fetching = timed(partial(subject.ask, "HEAD"))
        if sum(len(files) for *_, files in os.walk(subject.directory / "uploads")) != SMALL_FILES:
            raise BenchError("the small files did not all come back")
        subject.until_parked()
        os.sync()
        rounds.append([saving, packing, fetching, timed(partial(unpack, kept / "unpacked"))])
    figures = [*map(median, zip(*rounds, strict=True))]
    yield Row.ratio(f"{SMALL_FILES:,} small files, to save, ms", figures[:2], "tar, zstd, a PUT", 5)
    yield Row.ratio(
        f"{SMALL_FILES:,} small files, to fetch, ms", figures[2:], "a GET, zstd, tar", 5
    )


def pipe(commands: str, directory: Path, given: bytes | None = None) -> bytes:
    command = ["bash", "-o", "pipefail", "-c", commands]
    return subprocess.run(
        command, cwd=directory, input=given, capture_output=True, check=True
    ).stdout


def leave_idle(box: Box, relay: Relay) -> Callable[[], Row]:
    """Leave an instance awake after a write. The function counts its requests since then."""

    def requests() -> int:
        return len(re.findall(rb"[A-Z]+ /\S*%s\S* HTTP/1.1" % instance_id, bytes(relay.seen)))

    def count() -> Row:
        if box.instance(subject.host)["state"] != "awake":
            raise BenchError("the idle instance did not stay awake")
        title = f"Store requests, idle for {time.monotonic() - began:.0f} s"
        return Row(title, requests(), for_a_write, "for its first writes", 0, "none")

    subject = Subject(box, "confirmed", "idle")
    instance_id = subject.directory.parent.name.encode()
    subject.set_mode("WAL")
    if not (for_a_write := requests()):
        raise BenchError("the relay does not see the instance's requests to the store")
    relay.seen.clear()
    began = time.monotonic()
    return count
