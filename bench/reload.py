"""What visitors notice of reloads: failed requests, and the longest wait."""

import http.client
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from threading import local

from bench.support import BROWSER, BenchError
from tests.support.box import Box
from tests.support.reloading import open_websocket

RELOADS, RATE, LONGEST_WAIT = 20, 200, 5


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        box = Box(Path(directory)).start()
        try:
            box.deploy()
            box.deploy("chat")
            spans, visits = measure(box)
        finally:
            box.stop()
    failures = [failure for _, _, failure in visits if failure]
    longest = [max(wait for at, wait, _ in visits if a <= at <= b) for a, b in spans]
    print(f"\n{RELOADS} reloads at {RATE} requests a second, each with a WebSocket open")
    print(f"  {len(visits):,} requests, of which {len(failures)} failed {failures[:3] or ''}")
    print(f"  the longest wait in a reload: median {median(longest):.2f} s, {max(longest):.2f} s")
    if failures or max(longest) > LONGEST_WAIT:
        raise BenchError(f"a request failed, or waited over {LONGEST_WAIT} s")


def measure(box: Box) -> tuple[list[tuple[float, float]], list[tuple[float, float, str]]]:
    """Requests are sent on schedule, whether or not earlier ones have been answered."""
    spans, kept, visits = [], local(), []

    def reload_often() -> None:
        for _ in range(RELOADS):
            with open_websocket(box, "chat.localhost"):
                began = time.monotonic()
                box.cli("reload")
                box.get()
                spans.append((began, time.monotonic()))

    def visit(number: int, due: float) -> tuple[float, float, str]:
        connection = kept.__dict__.setdefault("connection", box.connect())
        try:
            connection.request("POST", "/", "a=1", BROWSER | {"Host": "app.localhost"})
            (response := connection.getresponse()).read()
            failure = "" if response.status == 200 else str(response.status)
        except (OSError, http.client.HTTPException) as error:
            failure = repr(error)
        if failure or number % 2:
            connection.close()
        return due, time.monotonic() - due, failure

    with ThreadPoolExecutor(RATE * LONGEST_WAIT) as pool:
        reloading, began = pool.submit(reload_often), time.monotonic()
        while not reloading.done():
            due = began + len(visits) / RATE
            time.sleep(max(0, due - time.monotonic()))
            visits.append(pool.submit(visit, len(visits), due))
        reloading.result()
    return spans, [visit.result() for visit in visits]
