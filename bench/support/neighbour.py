"""A small always-on app, whose latency shows what other work on the box costs its visitors."""

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import quantiles

from tests.soak import WRITER
from tests.support.box import Box

NEIGHBOUR = "neighbour.localhost"


def deploy_writer(box: Box, app: str = "app") -> None:
    release = f"#!{sys.executable} -S\n{WRITER.read_text()}"
    box.call("POST", f"/apps/{app}/deploy", params={"instance": False}, content=release)


def add_neighbour(box: Box) -> None:
    settings = {"env": {"JOURNAL": "DELETE"}, "hibernate": False, "wait": True}
    box.call("PUT", f"/apps/app/instances/{NEIGHBOUR}", json=settings)


def p99_during(box: Box, action: Callable[[], object]) -> float:
    return quantiles(latencies_during(box, action), n=100)[-1]


def latencies_during(box: Box, action: Callable[[], object]) -> list[float]:
    over, latencies = threading.Event(), []

    def keep_asking() -> None:
        while not over.wait(0.002):
            latencies.append(timed(lambda: box.get(host=NEIGHBOUR).json()))

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            action()
        finally:
            over.set()
    asking.result()
    return latencies


def timed(action: Callable[[], object]) -> float:
    """In milliseconds."""
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000
