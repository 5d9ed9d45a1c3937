"""The smallest of apps, and what is measured around it."""

import socket
import subprocess
import time
from pathlib import Path

from bench.support import BenchError, find_tools
from carlos.base.process.tree import all_processes, proportional_size


def build_tiny(directory: Path) -> Path:
    source, program = Path(__file__).with_suffix(".c"), directory / "tiny"
    subprocess.run([find_tools("cc")["cc"], "-O2", "-o", program, source], check=True)
    return program


def first_byte(port: int, host: str) -> float:
    began = time.perf_counter()
    with socket.create_connection(("127.0.0.1", port), 60) as sock:
        sock.sendall(f"GET / HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n".encode())
        answer = sock.recv(65536)
        took = (time.perf_counter() - began) * 1000
        while sock.recv(65536):
            pass
    if not answer.startswith(b"HTTP/1.1 200"):
        raise BenchError(f"{host} answered {answer[:200]!r}")
    return took


def cpu_seconds(pid: int) -> float:
    """From the process's own clock, because /proc counts in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid makes its id


def megabytes(box_pid: int) -> float:
    """The PSS of a box and of its two resident children, the spawner and the helpers' parent."""
    pids = [stat.pid for stat in all_processes() if box_pid in (stat.pid, stat.parent)]
    return sum(map(proportional_size, pids)) / 10**6
