"""Stores the tallies, rolls old ones up, and adds them together for any period."""

import sqlite3
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from carlos.core.durations import DAY, HOUR
from carlos.core.errors import CarlosError
from carlos.core.records import InstanceRecord
from carlos.meter.tally import COUNT, EGRESS, REQUESTS, WAKES, Tally
from carlos.system.clock import Clock
from carlos.system.database import Database
from carlos.system.tasks import Bell, repeat

MIGRATIONS = [
    """
    CREATE TABLE usage (
        app_id TEXT NOT NULL, instance_id TEXT NOT NULL, host TEXT NOT NULL, measure TEXT NOT NULL,
        began REAL NOT NULL, ended REAL NOT NULL, amount REAL NOT NULL, grain INTEGER NOT NULL
    );
    CREATE INDEX usage_by_app ON usage (app_id, ended);
    CREATE INDEX usage_by_grain ON usage (grain, began)
    """
]
WRITTEN_EVERY = 30  # the most that a crash of the box can lose, in seconds
# Rows of one grain that are older than an age become rows of the next.
_ROLL_UPS = ((0, 2 * HOUR, HOUR), (HOUR, 62 * DAY, DAY))
_MAX_UNWRITTEN = 200_000  # bounds memory while the disk is full

_Row = tuple[str, str, str, str, float, float, float]


@dataclass
class Usage:
    host: str
    by_cause: dict[str, float] = field(default_factory=dict)
    wakes: int = 0
    requests: int = 0
    egress_bytes: int = 0


class Meter:
    def __init__(self, path: Path, clock: Clock) -> None:
        self._database = Database(path, MIGRATIONS)
        self._clock = clock
        self._open: set[Tally] = set()
        self._unwritten: list[_Row] = []
        self._bell = Bell()

    def begin(self, record: InstanceRecord, cause: str) -> Tally:
        if not self._open:
            self._bell.ring()
        self._open.add(tally := Tally(record, cause, self._clock.monotonic()))
        return tally

    def end(self, tally: Tally) -> None:
        self._open.discard(tally)
        self._drain(tally)

    async def run(self) -> NoReturn:
        rolled_up = -HOUR + self._clock.monotonic()

        async def step() -> float | None:
            nonlocal rolled_up
            await self.flush()
            if self._clock.monotonic() - rolled_up >= HOUR:
                rolled_up, now = self._clock.monotonic(), self._clock.utc()
                await self._database.transact(lambda db: _roll_up(db, now))
            return WRITTEN_EVERY if self._open or self._unwritten else None

        await repeat(step, self._bell, "the meter")

    async def flush(self) -> None:
        for tally in self._open:
            self._drain(tally)
        rows, self._unwritten = self._unwritten, []
        try:
            await self._database.transact(
                lambda db: db.executemany("INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, 0)", rows)
            )
        except Exception:
            self._unwritten = (rows + self._unwritten)[-_MAX_UNWRITTEN:]
            raise

    async def usage(self, app_id: str, since: float, until: float) -> dict[str, Usage]:
        """By instance id, deleted ones too. A row that straddles an end counts in proportion."""
        with suppress(CarlosError):  # what is already written can be read on a full disk too
            await self.flush()
        rows = await self._database.rows(
            """SELECT instance_id, host, measure, sum(amount * CASE WHEN ended > began
                THEN (min(ended, ?3) - max(began, ?2)) / (ended - began) ELSE 1 END)
            FROM usage WHERE app_id = ?1 AND ended >= ?2 AND began < ?3 GROUP BY 1, 2, 3""",
            app_id,
            since,
            until,
        )
        found: dict[str, Usage] = {}
        counts = {WAKES: "wakes", REQUESTS: "requests", EGRESS: "egress_bytes"}
        for instance_id, host, measure, amount in rows:
            usage = found.setdefault(instance_id, Usage(host))
            if measure in counts:
                setattr(usage, counts[measure], round(amount))
            elif not measure.startswith(COUNT) and round(amount, 3):
                usage.by_cause[measure] = round(amount, 3)
        return found

    def close(self) -> None:
        self._database.close()

    def _drain(self, tally: Tally) -> None:
        now, record = self._clock.monotonic(), tally.record
        shift, who = self._clock.utc() - now, (record.app_id, record.id, record.host)
        for measure, span in tally.drain(now):
            self._unwritten.append(
                (*who, measure, span.began + shift, span.ended + shift, span.amount)
            )


def _roll_up(db: sqlite3.Connection, now: float) -> None:
    for grain, age, coarser in _ROLL_UPS:
        old = {"grain": grain, "coarser": coarser, "before": (now - age) // coarser * coarser}
        db.execute(
            """INSERT INTO usage
            SELECT app_id, instance_id, host, measure, min(began), max(ended), sum(amount), :coarser
            FROM usage WHERE grain = :grain AND began < :before
            GROUP BY instance_id, measure, CAST(began / :coarser AS INTEGER)""",
            old,
        )
        db.execute("DELETE FROM usage WHERE grain = :grain AND began < :before", old)
