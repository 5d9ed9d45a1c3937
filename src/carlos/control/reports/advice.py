"""Finds what has cost an instance the most awake time, by replaying its day without each suspect.

This runs in a job.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import escape
from itertools import combinations, pairwise, takewhile
from pathlib import Path
from statistics import fmean, median_low
from typing import Literal
from urllib.parse import unquote

from carlos.db.journal.request_log import LoggedRequest, has_rotated, newest_first
from carlos.db.meter.tables import read_histories
from carlos.model.awake_time import play
from carlos.model.history import Kind, Mark
from carlos.model.screen import screen_for

_NOT_A_PERSON = re.compile(r"(?i)^(?!mozilla/)|bot|compatible;")
_A_MONITOR = re.compile(r"(?i)monitor|uptime|pingdom|statuscake")
_FEWEST_POLLS = 5
_ONE_POLL_LASTS = 5  # seconds; a monitor may ask from several places at once
_STEADY_SHARE = 0.7  # of the gaps between polls, which lie
_STEADY_WITHIN = 0.2  # this close to the usual gap
_MOST_GLOBS = 8
_MOST_SUSPECTS = 6
_WORTH_SAYING = 0.05  # of the awake time

Cause = Literal["monitor", "scanner", "schedule"]


@dataclass(frozen=True)
class Day:
    """What a replay needs to know of an instance."""

    id: str
    meter: Path
    requests: Path
    ticks: dict[str, list[Mark]]  # of its present schedules by name, and of one-shots under ""
    block: list[str]
    passive: list[str]
    window: float
    start: float
    end: float
    next_tick: dict[str, float]


@dataclass(frozen=True)
class Suspect:
    cause: Cause
    names: list[str]  # a monitor's path, a scanner's patterns, or a schedule's name
    client: str  # the commonest user agent
    marks: frozenset[Mark]
    is_path_shared: bool = False  # people ask for the monitor's path too


@dataclass(frozen=True)
class Finding:
    suspects: list[Suspect]  # to be stopped together
    seconds: float  # that were replayed
    awake: float
    saved: float


def find_costliest(day: Day) -> Finding | None:
    logged = list(takewhile(lambda one: one.ended > day.start, newest_first(day.requests)))
    visits = _still_counted(logged, day)
    (history,) = read_histories(day.meter, [day.id])
    own = [m for m in history if m[2] in (Kind.HOLD, Kind.WOKE_FOR_NEXT_DUE) and m[0] > day.start]
    ticks = [mark for marks in day.ticks.values() for mark in marks]
    demands = sorted({*map(_mark, visits), *ticks, *own})
    if not demands:
        return None
    is_cut_short = logged and has_rotated(day.requests)  # earlier visits are no longer known
    start = max(demands[0][0], logged[-1].ended) if is_cut_short else demands[0][0]
    delays = [
        fmean([m[1] for m in history if m[2] == kind] or [0]) for kind in (Kind.STARTED, Kind.SLEPT)
    ]

    def awake(without: Sequence[Suspect]) -> float:
        gone = frozenset().union(*(suspect.marks for suspect in without))
        ended = {suspect.names[0] for suspect in without if suspect.cause == "schedule"}
        coming = [
            (max(at, day.end), 0, Kind.TICK)
            for name, at in day.next_tick.items()
            if name not in ended
        ]
        kept = [*(mark for mark in demands if mark not in gone), *sorted(coming)]
        periods = play(kept, day.window, day.end, *delays)
        return sum(max(0, min(ended, day.end) - max(began, start)) for began, ended in periods)

    suspects = [*_monitors(visits), *_scanners(visits, logged), *_schedules(day)]
    suspects = sorted(suspects, key=lambda one: -len(one.marks))[:_MOST_SUSPECTS]
    before = awake([])
    enough = max(_WORTH_SAYING * before, (before - awake(suspects)) / 2)
    # Two that each keep it awake all day save nothing alone.
    for size in range(1, len(suspects) + 1):
        saved = {
            group: before - awake([suspects[at] for at in group])
            for group in combinations(range(len(suspects)), size)
        }
        if saved[best := max(saved, key=saved.__getitem__)] >= enough > 0:
            return Finding([suspects[at] for at in best], day.end - start, before, saved[best])
    return None


def _still_counted(logged: list[LoggedRequest], day: Day) -> list[LoggedRequest]:
    """The visits, without those that the app's settings would keep out today."""
    screen = screen_for(tuple(day.block), tuple(day.passive))
    visits = (one for one in logged if one.is_visit)
    return [
        one
        for one in visits
        if not (screen and screen.judge(one.method.encode(), one.path.encode()))
    ]


def _mark(visit: LoggedRequest) -> Mark:
    return visit.ended - visit.seconds, visit.seconds, Kind.VISITS


def _suspect(
    cause: Cause, names: list[str], visits: list[LoggedRequest], *, is_path_shared: bool = False
) -> Suspect:
    client = Counter(visit.user_agent for visit in visits).most_common(1)[0][0]
    return Suspect(cause, names, client, frozenset(map(_mark, visits)), is_path_shared)


def _monitors(visits: list[LoggedRequest]) -> Iterator[Suspect]:
    by_path = defaultdict(list)
    for visit in visits:
        if visit.method in ("GET", "HEAD") and not (
            visit.status == 404 and _pattern_for(visit.path)
        ):
            by_path[visit.path].append(visit)
    for path, all_visits in by_path.items():
        by_client = defaultdict(list)
        for visit in all_visits:
            by_client[visit.user_agent].append(visit)
        polls = [visit for own in by_client.values() if _are_polls(own) for visit in own]
        if len(polls) >= _FEWEST_POLLS and unquote(path).isprintable():
            is_shared = path == "/" or len(polls) < 0.9 * len(all_visits)
            yield _suspect("monitor", [escape(unquote(path))], polls, is_path_shared=is_shared)


def _are_polls(visits: list[LoggedRequest]) -> bool:
    """Whether one client's requests are a monitor's. A script that comes at odd times is a user."""
    client = visits[0].user_agent
    if _A_MONITOR.search(client):
        return True
    times = sorted(visit.ended - visit.seconds for visit in visits)
    gaps = [b - a for a, b in pairwise(times)]
    gaps = [gap for gap in gaps if gap > _ONE_POLL_LASTS] or gaps
    if len(gaps) + 1 < _FEWEST_POLLS or not _NOT_A_PERSON.search(client):
        return False
    usual = median_low(gaps)
    steady = sum(abs(gap - usual) <= _STEADY_WITHIN * usual for gap in gaps)
    return steady >= _STEADY_SHARE * len(gaps)


def _scanners(visits: list[LoggedRequest], logged: list[LoggedRequest]) -> Iterator[Suspect]:
    """Requests for what the app does not have, under patterns that match nothing that it has."""
    real = {unquote(one.path) for one in logged if one.status != 404}
    missing = defaultdict(list)
    for visit in visits:
        if visit.status == 404:
            missing[_pattern_for(unquote(visit.path))].append(visit)
    commonest = sorted(missing, key=lambda glob: -len(missing[glob]))[: 4 * _MOST_GLOBS]
    safe = [
        glob for glob in commonest if glob and not any(fnmatchcase(path, glob) for path in real)
    ]
    probes = [visit for glob in safe[:_MOST_GLOBS] for visit in missing[glob]]
    if len(probes) >= _FEWEST_POLLS:
        yield _suspect("scanner", safe[:_MOST_GLOBS], probes)


def _pattern_for(path: str) -> str:
    """A pattern for paths like this one. Empty if it could be a page that the app will have."""
    if suffix := re.search(r"\.(php|aspx?|jsp|cgi|bak|sql)$", path):
        return f"*{suffix[0]}"
    if start := re.match(r"/(wp-|\.(?!well-known)\w+|cgi-bin|phpmyadmin|actuator|vendor/)", path):
        return f"{start[0]}*"
    is_a_file_at_the_top = re.fullmatch(r"/[\w.-]{1,100}\.\w+", path, re.ASCII)
    return path if is_a_file_at_the_top else ""


def _schedules(day: Day) -> Iterator[Suspect]:
    for name, marks in day.ticks.items():
        if name:
            yield Suspect("schedule", [name], "", frozenset(marks))
