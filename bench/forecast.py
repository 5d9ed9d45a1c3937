"""The forecast beside the meter, for an unchanged Django project that clears its sessions."""

import shutil
import tempfile
import time
from pathlib import Path

from bench.support import TOOLS, BenchError, offline
from carlos.model.times import format_time
from tests.support.box import Box

WINDOW, EVERY, RUNS = 4, 12, 15
TOLERANCE = 0.01


def main() -> None:
    env = offline()
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        box = Box(Path(directory), f"{WINDOW}s", env=env).start()
        try:
            box.cli("deploy", shutil.copytree(TOOLS / "projects/mysite", Path(directory, "app")))
            box.until_state("asleep")
            clean = "--command", "python manage.py clearsessions"
            box.cli("schedule", "set", "--name", "clean", "--every", f"{EVERY}s", *clean)
            began = int(time.time()) + 1
            time.sleep(RUNS * EVERY + 2)
            period = format_time(began), format_time(began + RUNS * EVERY)
            forecast = box.call("GET", "/apps/app/forecast")["awake_share"]
            (used,) = box.json("usage", "--since", period[0], "--until", period[1])
            statuses = {run["status"] for run in box.json("schedule", "history")}
        finally:
            box.stop()
    metered = used["awake_seconds"] / (RUNS * EVERY)
    print(f"\nDjango's clearsessions every {EVERY} s with a {WINDOW} s window, {RUNS} times")
    print(f"  forecast {forecast:.2%} awake, metered {metered:.2%}, in {used['wakes']} wakes")
    if statuses != {"ok"} or used["wakes"] < RUNS - 1:
        raise BenchError("it did not run and sleep each time")
    if abs(forecast / metered - 1) > TOLERANCE:
        raise BenchError(f"they differ by over {TOLERANCE:.0%}")
