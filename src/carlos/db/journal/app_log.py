"""Apps' output, in two bounded files per instance. A line of a file is one read of a pipe."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from heapq import nlargest
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from carlos.base.clock import Clock
from carlos.base.layout import Layout
from carlos.model.records import InstanceRecord

FILE_BYTES = 1024 * 1024


class Entry(NamedTuple):
    at: float
    host: str
    source: str  # a Procfile's name for the process, or "box"
    text: str


class AppLog:
    def __init__(self, layout: Layout, clock: Clock) -> None:
        self._layout = layout
        self._clock = clock
        self.followers: set[Callable[[InstanceRecord, Entry], None]] = set()

    def path(self, instance: InstanceRecord) -> Path:
        return self._layout.instance(instance.app_id, instance.id).output

    def write(self, instance: InstanceRecord, source: str, lines: str) -> None:
        at, text, path = self._clock.utc(), lines.removesuffix("\n"), self.path(instance)
        with suppress(OSError), path.open("ab") as file:  # a full disk must not stop the app
            file.write(json.dumps([at, source, text], ensure_ascii=False).encode() + b"\n")
            if file.tell() > FILE_BYTES:
                path.replace(_older(path))
        self.announce(instance, Entry(at, instance.host, source, text))

    def announce(self, instance: InstanceRecord, entry: Entry) -> None:
        for follower in self.followers:
            follower(instance, entry)


def mentions(entry: Entry, needle: str) -> bool:
    """Whether an entry contains `needle` as plain text, ignoring case."""
    return needle.casefold() in entry.text.casefold()


def matching_lines(entry: Entry, needle: str) -> list[Entry]:
    if not mentions(entry, needle):
        return []
    needle = needle.casefold()
    lines = entry.text.split("\n")
    return [entry._replace(text=line.rstrip("\r")) for line in lines if needle in line.casefold()]


def read_output(
    paths: Mapping[str, Path], since: float, until: float, needle: str, limit: int
) -> list[Entry]:
    """The newest lines of these hosts' files, newest first. Blocks."""
    each = (
        islice(_newest_first(host, path, since, until, needle), limit)
        for host, path in paths.items()
    )
    return nlargest(limit, (entry for entries in each for entry in entries), key=lambda e: e.at)


def _newest_first(
    host: str, path: Path, since: float, until: float, needle: str
) -> Iterator[Entry]:
    for file in (path, _older(path)):
        with suppress(FileNotFoundError):
            for record in reversed(file.read_bytes().split(b"\n")):
                with suppress(ValueError, TypeError):  # cut short by a crash or a full disk
                    at, source, text = json.loads(record)
                    if since <= at <= until:
                        yield from reversed(matching_lines(Entry(at, host, source, text), needle))


def _older(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")
