"""What a fleet costs: the forwarded hop, and the time and writes that each failure takes."""

import shutil
import signal
import tempfile
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median

from bench.edge import LOADS, measure
from bench.support import BenchError, find_tools, poll
from bench.support.proxies import deploy_backend
from bench.support.tiny import build_tiny, first_byte
from tests.support.box import Box
from tests.support.fleet import Fleet, Writer

ROUNDS = 3
SLEEPERS = 1000
SMALL, LARGE = LOADS


def main() -> None:
    find_tools("etcd", "minio")
    for part in (hop, failures, crowd):
        with (
            tempfile.TemporaryDirectory(prefix="bench-") as root,
            closing(Fleet(Path(root), members=3)) as fleet,
        ):
            part(fleet)


def hop(fleet: Fleet) -> None:
    tools = find_tools("wrk", "nginx", "taskset")
    (fleet.directory / "single").mkdir()
    single, owner = Box(fleet.directory / "single").start(), fleet.start("a")
    try:
        for box in (single, owner):
            deploy_backend(box.shared, box.data, tools, core=0)
        ports = {"single": single.port, "owner": owner.port, "other": fleet.start("b").port}
        print(f"\n{'The forwarded hop':32}{'one box':>9}{'owner':>9}{'another':>9}{'ratios':>16}")
        for load in (replace(SMALL, connections=1), SMALL, LARGE):
            alone, at_owner, forwarded = map(median, measure([tools["wrk"]], load, ports).values())
            title = f"{load.unit}, {load.connections} at a time"
            figures = f"{alone:9,.0f}{at_owner:9,.0f}{forwarded:9,.0f}"
            print(f"  {title:30}{figures}{at_owner / alone:8.2f}x{forwarded / at_owner:7.2f}x")
    finally:
        single.stop()


def failures(fleet: Fleet) -> None:
    fleet.start_all("abc")[0].deploy()

    def drain(name: str) -> None:
        fleet.any.cli("fleet", "drain", name)

    def kill(name: str) -> None:
        data = fleet.boxes[name].data
        fleet.kill(name)
        shutil.rmtree(data)

    def freeze(name: str) -> None:
        fleet.boxes[name].process.send_signal(signal.SIGSTOP)

    print(f"\nFailures: the worst of {ROUNDS}, under about 35 writes a second")
    print(f"  {'':10}{'pause, s':>10}{'failed':>8}{'lost':>6}{'lost, s':>9}")
    for fault in (drain, fleet.stop, kill, freeze):
        pause, failed, lost, seconds = map(
            max, zip(*(suffer(fleet, fault) for _ in range(ROUNDS)), strict=True)
        )
        print(f"  {fault.__name__:10}{pause:10.2f}{failed:8}{lost:6}{seconds:9.2f}", flush=True)
        if pause > 30 or lost or (fault is drain and failed):
            raise BenchError(f"{fault.__name__} costs more than is promised")


def suffer(fleet: Fleet, fault) -> tuple[float, int, int, float]:
    owner = fleet.owner()
    time.sleep(15)  # a box that has just joined waits so long before it takes over
    with Writer(fleet.others()) as writer:
        writer.until_more(100)
        fault(owner.name)
        poll(lambda: writer.acks[-1].box != owner.name, "another box")
    lost = writer.lost(writer.through[0])
    if owner.name in fleet.boxes:
        owner.process.send_signal(signal.SIGCONT)
        fleet.stop(owner.name)
    fleet.start(owner.name)
    pause = max(b.at - a.at for a, b in pairwise(writer.acks))
    return pause, len(writer.failures), len(lost), lost[-1].at - lost[0].at if lost else 0


def crowd(fleet: Fleet) -> None:
    def stored() -> int:
        everything = {"key": b64encode(b"/").decode(), "range_end": b64encode(b"0").decode()}
        pairs = fleet.etcd.call("kv/range", **everything)["kvs"]
        return sum(len(pair["key"] + pair["value"]) for pair in pairs) * 3 // 4

    def revision() -> int:
        return int(fleet.etcd.call("kv/range", key="AA==")["header"]["revision"])

    a = fleet.start("a", "1s")
    a.deploy("writer")
    a.schedule(app="writer", cron="@daily")
    before = stored()
    a.call("PUT", "/apps/writer/instances/sample.localhost")
    a.sql("CREATE TABLE notes (value)", "sample.localhost")
    a.until_parked("sample.localhost")
    size, before = stored() - before, revision()
    a.sql("INSERT INTO notes VALUES (1)", "sample.localhost")
    a.until_parked("sample.localhost")
    commits = revision() - before

    a.cli("deploy", build_tiny(fleet.directory), "--app", "app", "--no-instance")
    a.schedule(cron="@yearly")
    hosts = [f"{number}.localhost" for number in range(SLEEPERS)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda host: a.call("PUT", f"/apps/app/instances/{host}"), hosts))
    b = fleet.start("b", "1s")
    time.sleep(15)
    fleet.kill("a")
    began = time.monotonic()
    poll(lambda: b.log.count("taken over") >= SLEEPERS + 2, "the takeover")
    first_byte(b.port, hosts[-1])
    taken = time.monotonic() - began
    fleet.start("a", "1s")
    began = time.monotonic()
    b.cli("fleet", "drain", "b")
    drained = time.monotonic() - began
    print(f"\nA box with {SLEEPERS:,} sleepers that have no data")
    print(f"  all served by another {taken:.1f} s after its death; drained in {drained:.1f} s")
    print(f"In etcd: {size:,} bytes for an instance, and {commits} commits for a wake that writes")
