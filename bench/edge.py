"""The edge's throughput beside nginx's and Caddy's, each on one core."""

import http.client
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.support import BROWSER, BenchError, find_tools
from bench.support.proxies import HOST, LARGE_SIZE, SMALL_BODY, UNLOGGED, proxies
from carlos.base.process.tree import all_processes, proportional_size

ROUNDS = 15
SECONDS = 1


@dataclass(frozen=True)
class Load:
    title: str
    path: str
    size: int
    connections: int
    unit: str
    units_per_request: float
    at_least: Mapping[str, float]  # multiples of a peer's rate


LOADS = [
    Load(
        "Pages of 2 kB",
        "/",
        len(SMALL_BODY),
        64,
        "requests/s",
        1,
        {"caddy": 3, "nginx": 0.5, UNLOGGED: 0.9},
    ),
    Load("Large downloads", "/large", LARGE_SIZE, 4, "MiB/s", LARGE_SIZE / 2**20, {"nginx": 0.7}),
]


def main() -> None:
    tools = find_tools("wrk", "nginx", "caddy", "taskset")
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise BenchError("needs two cores: one for the proxy, and one for wrk and the backend")
    wrk = [tools["taskset"], "-c", str(cores[0]), tools["wrk"]]
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as root,
        proxies(
            Path(root), tools, proxy_core=cores[-1], backend_core=cores[-2], with_unlogged=True
        ) as ports,
    ):
        misses = [miss for load in LOADS for miss in report(load, measure(wrk, load, ports))]
        misses += slow_readers(ports["carlos"], Path(root, "data"))
    if misses:
        raise BenchError("; ".join(misses))


def measure(wrk: list[str], load: Load, ports: Mapping[str, int]) -> dict[str, list[float]]:
    """The proxies take turns, so that a noisy spell falls on all of them."""
    for port in ports.values():
        check_answer(load, port)
        run_wrk(wrk, load, port, seconds=1)  # warms up connection pools and the interpreter
    rates: dict[str, list[float]] = {name: [] for name in ports}
    for _ in range(ROUNDS):
        for name, port in ports.items():
            rates[name].append(run_wrk(wrk, load, port, SECONDS) * load.units_per_request)
    return rates


def slow_readers(port: int, data: Path) -> list[str]:
    """The box must not take in what they have yet to read."""
    (box,) = (s.pid for s in all_processes() if s.parent == os.getpid() and serves(s.pid, data))
    before = proportional_size(box)
    with ExitStack() as stack:
        readers = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port), 30)) for _ in range(8)
        ]
        for reader in readers:
            reader.sendall(f"GET /large HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        for _ in range(50):
            time.sleep(0.1)
            if not all(reader.recv(16 * 1024) for reader in readers):
                raise BenchError("a slow reader was cut off")
        grown = (proportional_size(box) - before) / 2**20
    print(f"\nEight slow readers of {LARGE_SIZE >> 20} MiB each: the box grew by {grown:.1f} MiB")
    return ["the box buffered a slow download"] if grown > LARGE_SIZE >> 20 else []


def serves(pid: int, data: Path) -> bool:
    return bytes(data) in Path(f"/proc/{pid}/cmdline").read_bytes()


def check_answer(load: Load, port: int) -> None:
    """wrk would count a redirect or an empty 200 as a success."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", load.path, headers={"Host": HOST})
        response = connection.getresponse()
        size = len(response.read())
    if (response.status, size) != (200, load.size):
        raise BenchError(f"port {port} answered {load.path} with {response.status}, {size} bytes")


def run_wrk(wrk: list[str], load: Load, port: int, seconds: int) -> float:
    options = ["-t1", f"-c{load.connections}", f"-d{seconds}s"]
    options += [f"-H{name}: {value}" for name, value in (BROWSER | {"Host": HOST}).items()]
    return wrk_rate([*wrk, *options, f"http://127.0.0.1:{port}{load.path}"])


def wrk_rate(command: list[str]) -> float:
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    rate = re.search(r"Requests/sec:\s+([\d.]+)", run.stdout)
    if not rate or not float(rate[1]) or "Non-2xx" in run.stdout or "Socket errors" in run.stdout:
        raise BenchError(f"requests failed:\n{run.stdout}{run.stderr}")
    return float(rate[1])


def report(load: Load, rates: Mapping[str, list[float]]) -> list[str]:
    """Print the figures, and return the targets that were missed."""
    print(f"\n{load.title}: {load.unit}, {load.connections} connections, {ROUNDS} x {SECONDS} s")
    print(f"  {'':8}{'median':>9}{'lowest':>9}{'highest':>9}{'carlos is':>11}")
    misses = []
    for name, samples in rates.items():
        # Within a round, as the machine's speed drifts between them.
        ratio = median(ours / its for ours, its in zip(rates["carlos"], samples, strict=True))
        figures = "".join(f"{pick(samples):9,.0f}" for pick in (median, min, max))
        print(f"  {name:8}{figures}" + ("" if name == "carlos" else f"{ratio:10.2f}x"), flush=True)
        if ratio < load.at_least.get(name, 0):
            misses.append(f"{load.title}: {ratio:.2f}x {name}, below {load.at_least[name]}x")
    return misses
