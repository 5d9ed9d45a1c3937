"""Packs the marks of instances' histories for the meter's database, and reads them back."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from carlos.model.history import PACKED, WORK, Mark
from carlos.model.times import DAY

_JOIN_WITHIN = 1.0  # no window is shorter, so joining changes no replay


def packed(marks: Iterable[tuple[str, Mark]]) -> dict[tuple[str, int], bytes]:
    """Pack marks into one blob for each instance and day."""
    days: dict[tuple[str, int], list[Mark]] = defaultdict(list)
    for instance_id, (at, seconds, kind) in marks:
        day = days[instance_id, int(at // DAY)]
        if day and day[-1][2] == kind and kind in WORK:
            began, length, _ = day[-1]
            if began <= at <= began + length + _JOIN_WITHIN:
                day[-1] = began, max(length, at + seconds - began), kind
                continue
        day.append((at, seconds, kind))
    return {key: b"".join(PACKED.pack(*mark) for mark in day) for key, day in days.items()}


def read_histories(path: Path, instance_ids: Iterable[str]) -> Iterator[list[Mark]]:
    """Yield each instance's marks in order of time. This blocks, so run it in a job."""
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
        for instance_id in instance_ids:
            days = db.execute("SELECT marks FROM history WHERE instance_id = ?", (instance_id,))
            yield sorted(PACKED.iter_unpack(b"".join(marks for (marks,) in days)))
