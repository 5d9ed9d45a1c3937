"""Counts what instances use, writes it twice a minute, and adds it up for any period."""

import json
import sqlite3
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NoReturn

from carlos.base.clock import Clock
from carlos.base.database import Database
from carlos.base.tasks import Wakeup, repeat
from carlos.db.meter import tables
from carlos.db.meter.tables import COUNT, EARLY_SLEEPS, EGRESS, MEMORY, REQUESTS, STORAGE, WAKES
from carlos.model.errors import CarlosError
from carlos.model.history import Kind, Mark
from carlos.model.records import InstanceRecord
from carlos.model.times import HOUR

WRITTEN_EVERY = 30  # the most that a crash of the box can lose, in seconds
_MAX_UNWRITTEN = 200_000  # bounds memory while the disk is full
_COUNTS = {
    WAKES: "wakes",
    EARLY_SLEEPS: "early_sleeps",
    REQUESTS: "requests",
    EGRESS: "egress_bytes",
    STORAGE: "storage_byte_seconds",
    MEMORY: "memory_byte_seconds",
}


@dataclass(slots=True)
class Span:
    began: float
    ended: float
    amount: float


class UsageCounter:
    """Counts what an instance uses in one awake period. Times are on the monotonic clock."""

    __slots__ = ("_cause", "_drained", "_since", "_spans", "egress", "memory", "record", "requests")

    def __init__(self, record: InstanceRecord, cause: str, now: float) -> None:
        self.record = record
        self.requests = self.egress = 0
        self.memory = 0  # in bytes, as last measured
        self._cause = cause
        self._since = self._drained = now
        self._spans = {WAKES: Span(now, now, 1)}

    def switch(self, cause: str, now: float) -> None:
        """Begin a new cause. The time since the last switch counts for the old one."""
        if span := self._spans.get(self._cause):
            span.ended = now
            span.amount += now - self._since
        else:
            self._spans[self._cause] = Span(self._since, now, now - self._since)
        self._cause, self._since = cause, now

    def count(self, measure: str, now: float) -> None:
        self._spans[measure] = Span(now, now, 1)

    def drain(self, now: float) -> Iterator[tuple[str, Span]]:
        """Take out all that has been counted since the last call."""
        self.switch(self._cause, now)
        spans, self._spans = self._spans, {}
        spans[REQUESTS] = Span(self._drained, now, self.requests)
        spans[EGRESS] = Span(self._drained, now, self.egress)
        spans[MEMORY] = Span(self._drained, now, self.memory * (now - self._drained))
        self.requests, self.egress, self._drained = 0, 0, now
        return ((measure, span) for measure, span in spans.items() if span.amount)


@dataclass
class Usage:
    app_id: str
    host: str
    by_cause: dict[str, float] = field(default_factory=dict)
    wakes: int = 0
    early_sleeps: int = 0
    requests: int = 0
    egress_bytes: int = 0
    storage_byte_seconds: int = 0
    memory_byte_seconds: int = 0

    @property
    def awake_seconds(self) -> float:
        return round(sum(self.by_cause.values()), 3)

    def add(self, other: "Usage") -> None:
        """Add what the same instance used on another box."""
        for cause, seconds in other.by_cause.items():
            self.by_cause[cause] = round(self.by_cause.get(cause, 0) + seconds, 3)
        for name in _COUNTS.values():
            setattr(self, name, getattr(self, name) + getattr(other, name))


@dataclass
class _Unwritten:
    rows: list[tables.Row] = field(default_factory=list)
    marks: list[tuple[str, Mark]] = field(default_factory=list)
    sizes: list[tuple[InstanceRecord, int, float]] = field(default_factory=list)
    footprints: list[tuple[str, int]] = field(default_factory=list)

    def write(self, now: float, awake: list[str], db: sqlite3.Connection) -> None:
        db.execute("UPDATE last_written SET at = ?, awake = ?", (now, json.dumps(awake)))
        tables.add_usage(db, self.rows)
        tables.extend_history(db, self.marks)
        db.executemany("REPLACE INTO footprints VALUES (?, ?)", self.footprints)
        for change in self.sizes:
            tables.change_size(db, *change)

    def put_before(self, newer: "_Unwritten") -> None:
        for name, items in vars(self).items():
            setattr(newer, name, (items + getattr(newer, name))[-_MAX_UNWRITTEN:])


class Meter:
    def __init__(self, path: Path, clock: Clock) -> None:
        self.path = path
        self._database = Database(path, tables.MIGRATIONS)
        self._clock = clock
        self._unwritten = _Unwritten()
        self._wakeup = Wakeup()
        self._is_resting = True
        self.open: set[UsageCounter] = set()
        self._responses: dict[str, tuple[InstanceRecord, Span, Span]] = {}
        self.listeners: list[Callable[[str, float], None]] = []  # told each measure and amount

    def begin(self, record: InstanceRecord, cause: str) -> UsageCounter:
        self.open.add(counter := UsageCounter(record, cause, self._clock.monotonic()))
        self._schedule_write()
        return counter

    def end(self, counter: UsageCounter, *, early: bool) -> None:
        if early:
            counter.count(EARLY_SLEEPS, self._clock.monotonic())
        self.open.discard(counter)
        self._drain(counter)

    def note_response(self, record: InstanceRecord, sent: int) -> None:
        """Count a response that the edge gave without a process."""
        now = self._clock.monotonic()
        if record.id not in self._responses:
            self._responses[record.id] = record, Span(now, now, 0), Span(now, now, 0)
            self._schedule_write()
        _, requests, egress = self._responses[record.id]
        requests.amount += 1
        egress.amount += sent
        requests.ended = egress.ended = now

    def note_size(self, record: InstanceRecord, size: int) -> None:
        self._unwritten.sizes.append((record, size, self._clock.utc()))
        self._schedule_write()

    def note(self, instance_id: str, mark: Mark) -> None:
        self._unwritten.marks.append((instance_id, mark))
        self._schedule_write()

    async def resume(self, with_data: Collection[str]) -> None:
        """End what a crash left open, as of the last write. Call this before anything else."""
        ((at, awake),) = await self._database.rows("SELECT at, awake FROM last_written")
        for instance_id in json.loads(awake):
            self.note(instance_id, (at, 0, Kind.CUT))
        with suppress(CarlosError):  # a full disk must not prevent a start
            await self._database.transact(lambda db: tables.keep_only(db, with_data))

    async def run(self, price_changes: Callable[[], Awaitable[list[float]]]) -> NoReturn:
        await self.history_began()
        rolled_up = -HOUR + self._clock.monotonic()

        async def step() -> float | None:
            nonlocal rolled_up
            await self.flush()
            if self._clock.monotonic() - rolled_up >= HOUR:
                rolled_up, now = self._clock.monotonic(), self._clock.utc()
                with suppress(CarlosError):  # the catalog may be away, and this can wait an hour
                    changes = await price_changes()
                    await self._database.transact(lambda db: tables.roll_up(db, now, changes))
            self._is_resting = (
                not (self.open or self._responses) and self._unwritten == _Unwritten()
            )
            return None if self._is_resting else WRITTEN_EVERY

        await repeat(step, self._wakeup, "the meter")

    async def flush(self) -> None:
        for counter in self.open:
            self._drain(counter)
        while self._responses:
            record, requests, egress = self._responses.popitem()[1]
            self._add(record, [(REQUESTS, requests), (EGRESS, egress)])
        taken, self._unwritten = self._unwritten, _Unwritten()
        try:
            awake = [counter.record.id for counter in self.open]
            await self._database.transact(partial(taken.write, self._clock.utc(), awake))
        except Exception:
            taken.put_before(self._unwritten)
            raise

    async def catch_up(self) -> None:
        with suppress(CarlosError):  # what is already written can be read on a full disk too
            await self.flush()

    async def usage(
        self, app_ids: Collection[str], since: float, until: float, only: str | None = None
    ) -> dict[str, Usage]:
        """These apps' usage in a period, by instance id. Deleted instances are included."""
        await self.catch_up()
        until = min(until, self._clock.utc() + 0.001)
        rows = await self._database.transact(
            lambda db: tables.totals(db, app_ids, since, until, only)
        )
        found: dict[str, Usage] = {}
        for app_id, instance_id, host, measure, amount in rows:
            usage = found.setdefault(instance_id, Usage(app_id, host))
            if name := _COUNTS.get(measure):
                setattr(usage, name, getattr(usage, name) + round(amount))
            elif not measure.startswith(COUNT) and round(amount, 3):
                usage.by_cause[measure] = round(amount, 3)
        return found

    async def footprints(self) -> dict[str, int]:
        """The memory that each instance took when it was last measured."""
        return dict(await self._database.rows("SELECT instance_id, bytes FROM footprints"))

    async def history_began(self) -> float:
        now = self._clock.utc()
        with suppress(CarlosError):
            await self._database.rows(
                "INSERT INTO history_began SELECT ? WHERE NOT EXISTS (SELECT 1 FROM history_began)",
                now,
            )
        rows = await self._database.rows("SELECT at FROM history_began")
        return float(rows[0][0]) if rows else now

    @property
    def changes(self) -> int:
        return self._database.changes

    def close(self) -> None:
        self._database.close()

    def _schedule_write(self) -> None:
        if self._is_resting:
            self._is_resting = False
            self._wakeup.set()

    def _drain(self, counter: UsageCounter) -> None:
        if counter.memory:
            self._unwritten.footprints.append((counter.record.id, counter.memory))
        self._add(counter.record, counter.drain(self._clock.monotonic()))

    def _add(self, record: InstanceRecord, spans: Iterable[tuple[str, Span]]) -> None:
        shift = self._clock.utc() - self._clock.monotonic()
        who = record.app_id, record.id, record.host
        for measure, span in spans:
            self._unwritten.rows.append(
                (*who, measure, span.began + shift, span.ended + shift, span.amount)
            )
            for listener in self.listeners:
                listener(measure, span.amount)
