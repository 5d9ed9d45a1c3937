"""The requests that the edge saw for an instance, in two bounded files.

A line holds the end in milliseconds, the duration in microseconds, the status, a mark, the method,
the path and the user agent. Lines are written a second late, so that a request costs no write.
"""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress
from heapq import nlargest
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from carlos.model.lifecycle import UNCOUNTED

FILE_BYTES = 2 * 1024 * 1024
_WRITTEN_AFTER = 1


class LoggedRequest(NamedTuple):
    ended: float
    seconds: float
    status: int
    mark: str
    method: str
    path: str
    user_agent: str
    host: str = ""

    @property
    def is_visit(self) -> bool:
        return self.mark != UNCOUNTED.decode()


class RequestLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten: list[bytes] = []

    def add(self, line: bytes) -> None:
        if not self._unwritten:
            asyncio.get_running_loop().call_later(_WRITTEN_AFTER, self.flush)
        self._unwritten.append(line)

    def flush(self) -> None:
        lines, self._unwritten = b"".join(self._unwritten), []
        if len(lines) > FILE_BYTES:
            lines = lines[-FILE_BYTES:].partition(b"\n")[2]
        if not lines:
            return
        with suppress(OSError):  # a full disk must not stop the edge
            if self.path.exists() and self.path.stat().st_size + len(lines) > FILE_BYTES:
                self.path.replace(_older(self.path))
            with self.path.open("ab") as file:
                file.write(lines)


def newest_first(path: Path, host: str = "") -> Iterator[LoggedRequest]:
    """This blocks."""
    for file in (path, _older(path)):
        with suppress(FileNotFoundError):
            for line in reversed(file.read_bytes().decode(errors="replace").split("\n")[:-1]):
                with suppress(ValueError):  # a crash may have cut it
                    ended, took, status, mark, method, target, agent = line.split(" ", 6)
                    times = int(ended) / 1e3, int(took) / 1e6
                    yield LoggedRequest(*times, int(status), mark, method, target, agent, host)


def read_requests(
    paths: Mapping[str, Path], after: float, grep: str, limit: int
) -> list[LoggedRequest]:
    """The newest requests of these hosts that ended after a time, newest first. This blocks."""

    def matches(request: LoggedRequest) -> bool:
        text = f"{request.method} {request.path} {request.status} {request.user_agent}"
        return grep.casefold() in text.casefold()

    def of(host: str) -> Iterator[LoggedRequest]:
        recent = takewhile(lambda one: one.ended > after, newest_first(paths[host], host))
        return islice(filter(matches, recent), limit)

    return nlargest(limit, (one for host in paths for one in of(host)), key=lambda one: one.ended)


def has_rotated(path: Path) -> bool:
    return _older(path).exists()


def _older(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")
