"""One box with 1,000 sleepers and one with 10,000, each with a daily schedule."""

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median

from bench.support import BenchError, poll
from bench.support.tiny import build_tiny, cpu_seconds, first_byte, megabytes
from carlos.base.files import new_id
from carlos.base.layout import Layout
from carlos.db.catalog import keys
from carlos.db.catalog.interface import commit_all, load, load_all
from carlos.db.catalog.sqlite import SqliteCatalog
from carlos.model.records import DataStatus, InstanceRecord, LastGood, Name, Record
from carlos.storage.local import LocalCopy
from carlos.storage.snapshots.tree import survey
from tests.support.box import CARLOS, Box

SIZES = (1_000, 10_000)
STARTS = 3
WAKES = 60
REQUESTS = 2000
IDLE_SECONDS = 65  # longer than any of the box's own periods but the hourly ones


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        tiny = build_tiny(Path(root))
        boxes = [populate(Path(root, str(size)), tiny, size) for size in SIZES]
        try:
            figures = measure(boxes)
        finally:
            for box in boxes:
                box.stop()

    print(f"\nScale{'':37}" + "".join(f"{size:>9,}" for size in SIZES) + f"{'ratio':>9}")
    for name, (small, large) in figures.items():
        print(f"  {name:40}{small:9.2f}{large:9.2f}{large / small if small else 0:8.2f}x")
    most = {"serving after, s": 5, "memory with its helpers, MB": 200, "idle, % of a core": 1}
    growth = dict.fromkeys(("request, ms", "wake, ms"), 1.1)
    growth |= dict.fromkeys(("serving after, s", "memory with its helpers, MB"), 10)
    misses = [f"{name} is over {limit}" for name, limit in most.items() if figures[name][1] > limit]
    misses += [
        f"{n} grew over {x}x" for n, x in growth.items() if figures[n][1] > x * figures[n][0]
    ]
    if misses:
        raise BenchError("; ".join(misses))


def measure(
    boxes: list[Box], meanwhile: Callable[[], None] = lambda: None
) -> dict[str, list[float]]:
    """`meanwhile` runs while the boxes are left idle, and must not use them."""
    starts = [[restart(box) for box in boxes] for _ in range(STARTS)]
    serving, settled = zip(
        *(map(median, zip(*one, strict=True)) for one in zip(*starts, strict=True)), strict=True
    )
    before = [cpu_seconds(box.process.pid) for box in boxes]
    began = time.monotonic()
    meanwhile()
    time.sleep(max(0, began + IDLE_SECONDS - time.monotonic()))
    idle = time.monotonic() - began
    used = [cpu_seconds(box.process.pid) - then for box, then in zip(boxes, before, strict=True)]
    descriptors = [len(os.listdir(f"/proc/{box.process.pid}/fd")) for box in boxes]  # noqa: PTH208

    def in_turns(hosts: list[str], pause: float) -> list[float]:
        def one(box: Box, host: str) -> float:
            time.sleep(pause)
            return first_byte(box.port, host)

        rounds = [[one(box, host) for box in boxes] for host in hosts]
        return [median(column) for column in zip(*rounds, strict=True)]

    return {
        "serving after, s": list(serving),
        "all caught up after, s": list(settled),
        "idle, % of a core": [100 * seconds / idle for seconds in used],
        "descriptors": descriptors,
        "wake, ms": in_turns([f"{number}.localhost" for number in range(WAKES)], 0.05),
        "request, ms": in_turns(["0.localhost"] * REQUESTS, 0),
        "memory with its helpers, MB": [megabytes(box.process.pid) for box in boxes],
    }


def restart(box: Box) -> tuple[float, float]:
    """The seconds until a sleeper has answered, and until the box has nothing left to do."""
    box.stop()
    began = time.monotonic()
    first_byte(box.start().port, "app.localhost")
    serving = time.monotonic() - began
    until_quiet(box)
    return serving, time.monotonic() - began - 1


def until_quiet(box: Box) -> None:
    def is_quiet() -> bool:
        before = cpu_seconds(box.process.pid)
        time.sleep(1)
        return cpu_seconds(box.process.pid) - before < 0.05

    poll(is_quiet, "catching up")


def populate(
    directory: Path,
    tiny: Path,
    size: int,
    command: list[str] = CARLOS,
    fill: Sequence[str] = ("sh", "-c", "echo some data > file"),
) -> Box:
    """One instance is made through the API and given data. The rest are copies of it."""
    directory.mkdir()
    box = Box(directory, "15m", command=command).start()
    box.cli("deploy", tiny, "--app", "app")
    box.schedule(cron=f"0 {(datetime.now(UTC) + timedelta(hours=12)).hour} * * *")
    box.cli("run", "--", *fill)
    box.stop()
    asyncio.run(copy_instance(Layout(box.data), size - 1))
    until_quiet(box.start())
    return box


async def copy_instance(layout: Layout, count: int) -> None:
    with closing(SqliteCatalog(layout.catalog)) as catalog:
        (first,) = (each.record for each in await load_all(catalog, keys.INSTANCES, InstanceRecord))
        last_good = await load(catalog, keys.last_good(first.id), LastGood)
        status = await load(catalog, keys.data(first.id), DataStatus)
        original = LocalCopy(layout.instance(first.app_id, first.id))
        writes: dict[str, Record] = {}
        for number in range(count):
            record = first.but(id=new_id(), host=f"{number}.localhost")
            key = keys.instance(record.app_id, record.id)
            writes |= {key: record, keys.host_name(record.host): Name(key=key)}
            writes |= {
                keys.last_good(record.id): last_good.record,
                keys.data(record.id): status.record,
            }
            paths = layout.instance(record.app_id, record.id)
            shutil.copytree(original.paths.root, paths.root)
            label = original.label().but(fingerprint=survey(paths.data).fingerprint)
            paths.label.write_text(label.model_dump_json())
        await commit_all(catalog, writes)
