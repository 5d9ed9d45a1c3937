"""Today's code beside the released version: the edge, the wakes and 10,000 sleepers."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from bench import edge, scale, wake
from bench.support import BenchError, find_tools
from bench.support.proxies import deploy_backend
from bench.support.tiny import build_tiny
from tests.support.box import CARLOS, Box
from tests.support.released import RELEASED, released_command

SLEEPERS = 10_000
WAKES = 7
NOISE = 0.1  # a smaller difference does not count as worse

Figures = dict[str, list[float]]  # today's figure and the released one, by name


def main() -> None:
    commands = {"today": CARLOS, "released": released_command()}
    rates: Figures = {}
    costs: Figures = {}
    with tempfile.TemporaryDirectory(prefix="bench-") as root, ExitStack() as running:

        def start(purpose: str, idle: str, prefix: list[str]) -> list[Box]:
            boxes = []
            for name, command in commands.items():
                (directory := Path(root, f"{purpose}-{name}")).mkdir()
                boxes.append(Box(directory, idle, command=[*prefix, *command]).start())
                running.callback(boxes[-1].stop)
            return boxes

        def while_the_sleepers_idle() -> None:
            rates.update(edge_rates(start))
            costs.update(python_wakes(start("wake", "1s", [])))

        tiny, crowded = build_tiny(Path(root)), []
        for name, command in commands.items():
            crowded.append(scale.populate(Path(root, name), tiny, SLEEPERS, command))
            running.callback(crowded[-1].kill)
        sleepers = scale.measure(crowded, while_the_sleepers_idle)
        costs |= {f"{SLEEPERS:,} sleepers: {name}": pair for name, pair in sleepers.items()}
        report(rates, costs)  # first, as removing the sleepers can take a minute


def edge_rates(start: Callable[[str, str, list[str]], list[Box]]) -> Figures:
    tools, cores = find_tools("wrk", "nginx", "taskset"), sorted(os.sched_getaffinity(0))
    boxes = start("edge", "15m", [tools["taskset"], "-c", str(cores[-1])])
    for box in boxes:
        deploy_backend(box.shared, box.data, tools, cores[0], box.command)
    wrk = [tools["taskset"], "-c", str(cores[0]), tools["wrk"]]
    ports = {box.directory.name: box.port for box in boxes}
    return {
        f"{load.title}, {load.unit}": [*map(median, edge.measure(wrk, load, ports).values())]
        for load in edge.LOADS
    }


def python_wakes(boxes: list[Box]) -> Figures:
    project, _ = wake.PROJECTS["flask"]
    for box in boxes:
        wake.deploy_both_ways(box, "flask", project)
    figures = {}
    for way, host in {"plain": "flask.localhost", "warm": "warm-flask.localhost"}.items():
        for box in boxes:
            wake.until_at_rest(box, host)
        rounds = [[wake.wake_and_rest(box, host) for box in boxes] for _ in range(WAKES)]
        figures[f"A {way} wake of Flask, ms"] = [*map(median, zip(*rounds, strict=True))]
    return figures


def report(rates: Figures, costs: Figures) -> None:
    print(f"\n{'Beside the released version':50}{'today':>11}{RELEASED[:7]:>11}{'ratio':>8}")
    worse = []
    for name, (today, released) in (rates | costs).items():
        ratio = f"{today / released:7.2f}x" if released else ""
        print(f"  {name:48}{today:11,.2f}{released:11,.2f}{ratio}")
        if today < released * (1 - NOISE) if name in rates else today > released * (1 + NOISE):
            worse.append(name)
    if worse:
        raise BenchError(f"over {NOISE:.0%} worse than the released version: {'; '.join(worse)}")
