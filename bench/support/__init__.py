"""What benchmarks share: finding tools, and running servers for as long as they are needed."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".tools"
BROWSER = {
    "User-Agent": "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0",
    "Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    "Accept-Language": "en-US,en;q=0.5",
    "Accept-Encoding": "gzip, deflate, br, zstd",
    "Referer": "http://app.localhost/notes",
    "Cookie": f"session={'0123456789abcdef' * 4}; theme=dark",
    "Upgrade-Insecure-Requests": "1",
    "Sec-Fetch-Dest": "document",
    "Sec-Fetch-Mode": "navigate",
    "Sec-Fetch-Site": "same-origin",
    "Sec-Fetch-User": "?1",
    "Connection": "keep-alive",
    "Priority": "u=0, i",
}


class BenchError(Exception):
    """The benchmark could not run, cannot be trusted, or missed its target."""


def find_tools(*names: str) -> dict[str, str]:
    path = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"  # Debian keeps nginx out of users' PATH
    found = {name: tool for name in names if (tool := shutil.which(name, path=path))}
    if missing := [name for name in names if name not in found]:
        raise BenchError(f"not installed: {', '.join(missing)}; your distribution packages them")
    return found


def offline() -> dict[str, str]:
    """The environment of a box that builds from what `make tools` has fetched."""
    if not (TOOLS / "projects").is_dir():
        raise BenchError("it needs the wheels and projects from `make tools`")
    env = {"UV_OFFLINE": "1", "UV_FIND_LINKS": str(TOOLS / "wheels")}
    return env | {"PATH": f"{os.environ['PATH']}:{TOOLS}/python/bin"}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


@contextmanager
def serving(command: list[str], port: int, log: Path, env: Mapping[str, str]) -> Iterator[None]:
    """Run a server, from when it accepts connections on a loopback port."""
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env={**os.environ, **env})
    try:
        deadline = time.monotonic() + 30
        while not _accepts(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchError(f"{log.stem} did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def poll(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            raise BenchError(f"{what} took over five minutes")
        time.sleep(0.003)


def _accepts(port: int) -> bool:
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0
