"""What a bad request to the API costs the box's visitors, beside a good one of the same size."""

import json
import re
import tempfile
import time
from functools import partial
from pathlib import Path

from bench.support import BenchError
from bench.support.neighbour import add_neighbour, deploy_writer, latencies_during
from tests.support.box import Box

ROUNDS = 20
LONGEST_DELAY = 100  # ms
MOST_GROWTH = 50  # MB
BODIES = {  # each with the status that it must get
    "good, padded with spaces": (200, '{"sidecar": false}'.ljust(10**6)),
    "200,000 wrong items": (413, json.dumps({"passive": [1.5] * 200_000})),
    "70,000 unknown names": (413, json.dumps({f"k{n}": 1 for n in range(70_000)})),
    "1,995 long unknown names": (
        400,
        json.dumps({f"{n:0240}": 1 for n in range(1995)}, indent=250),
    ),
    "nested 1,000,000 deep": (413, "[" * 10**6),
}


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        box = Box(Path(root)).start()
        try:
            deploy_writer(box)
            add_neighbour(box)
            quiet = max(latencies_during(box, partial(time.sleep, 1)))
            rows = {name: measure(box, *case) for name, case in BODIES.items()}
        finally:
            box.stop()
    good, _ = next(iter(rows.values()))
    print(f"\nA 1 MB body, sent {ROUNDS} times: a visitor's longest wait, and the box's growth")
    for name, (delay, growth) in rows.items():
        print(f"  {name:28}{delay:8.1f} ms{delay / good:8.2f}x{growth:8.1f} MB")
    print(f"  {'a quiet second':28}{quiet:8.1f} ms")
    for name, (delay, growth) in rows.items():
        if delay >= LONGEST_DELAY or growth >= MOST_GROWTH:
            raise BenchError(f"{name} is over {LONGEST_DELAY} ms or {MOST_GROWTH} MB")


def measure(box: Box, status: int, body: str) -> tuple[float, float]:
    # This resets the peak, which would otherwise be that of an earlier body.
    Path(f"/proc/{box.process.pid}/clear_refs").write_text("5")
    before = memory(box, "VmRSS")
    delay = max(latencies_during(box, partial(send, box, status, body)))
    return delay, memory(box, "VmHWM") - before


def send(box: Box, expected: int, body: str) -> None:
    for _ in range(ROUNDS):
        if (status := box.api.patch("/apps/app", content=body).status_code) != expected:
            raise BenchError(f"the box answered {status} in place of {expected}")
        time.sleep(0.02)


def memory(box: Box, field: str) -> float:
    status = Path(f"/proc/{box.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 10**6
