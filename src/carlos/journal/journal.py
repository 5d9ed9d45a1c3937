"""Stores events behind the caller's back, so that recording one never waits."""

import json
import logging
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from carlos.core.errors import CarlosError
from carlos.core.lifecycle import Ending
from carlos.core.names import printable
from carlos.core.records import InstanceRecord
from carlos.journal.events import Event, EventKind
from carlos.system.clock import Clock
from carlos.system.database import Database
from carlos.system.tasks import Bell, repeat

log = logging.getLogger(__name__)

MIGRATIONS = [
    """
    CREATE TABLE events (
        id INTEGER PRIMARY KEY, at REAL NOT NULL, instance_id TEXT NOT NULL, host TEXT NOT NULL,
        kind TEXT NOT NULL, data TEXT NOT NULL
    );
    CREATE INDEX events_by_instance ON events (instance_id, kind, at);
    CREATE TABLE open_periods (instance_id TEXT PRIMARY KEY, host TEXT NOT NULL);
    CREATE TABLE heartbeat (at REAL NOT NULL);
    INSERT INTO heartbeat VALUES (0)
    """
]
HEARTBEAT = 30  # the most awake time that a crash of the box can lose, in seconds
_MAX_UNWRITTEN = 100_000  # bounds memory while the disk is full


class Journal:
    def __init__(self, path: Path, clock: Clock) -> None:
        self._database = Database(path, MIGRATIONS)
        self._clock = clock
        self._unwritten: list[Event] = []
        self._bell = Bell()

    def record(
        self, instance: InstanceRecord, kind: EventKind, *, ago: float = 0, **data: Any
    ) -> None:
        event = Event(self._clock.utc() - ago, instance.id, instance.host, kind, data)
        self._unwritten.append(event)
        self._bell.ring()
        if line := event.in_words():
            level = logging.WARNING if kind is EventKind.TROUBLE else logging.INFO
            log.log(level, "%s: %s", instance.host, printable(line))

    async def latest(self, instance_id: str, kind: EventKind, limit: int = 1) -> list[Event]:
        """Newest first."""
        with suppress(CarlosError):  # what is already written can be read on a full disk too
            await self.flush()
        rows = await self._database.rows(
            """SELECT at, instance_id, host, kind, data FROM events
            WHERE instance_id = ? AND kind = ? ORDER BY at DESC, id DESC LIMIT ?""",
            instance_id,
            kind,
            limit,
        )
        return [Event(at, id, host, kind, json.loads(data)) for at, id, host, kind, data in rows]

    async def close_lost_periods(self) -> None:
        """End the periods that a crash left open at the last moment the box was seen alive."""

        def close(db: sqlite3.Connection) -> None:
            rows = db.execute("SELECT at, instance_id, host FROM open_periods, heartbeat")
            for at, instance_id, host in rows.fetchall():
                ending = {"ending": Ending.BOX_LOST}
                _insert(db, Event(at, instance_id, host, EventKind.SLEPT, ending))

        await self._database.transact(close)

    async def run(self) -> NoReturn:
        async def step() -> float:
            await self.flush()
            return HEARTBEAT

        await repeat(step, self._bell, "the journal")

    async def flush(self) -> None:
        events, self._unwritten = self._unwritten, []
        now = self._clock.utc()

        def write(db: sqlite3.Connection) -> None:
            for event in events:
                _insert(db, event)
            db.execute(
                "UPDATE heartbeat SET at = ? WHERE EXISTS (SELECT 1 FROM open_periods)", (now,)
            )

        try:
            await self._database.transact(write)
        except Exception:
            self._unwritten = (events + self._unwritten)[-_MAX_UNWRITTEN:]
            raise

    def close(self) -> None:
        self._database.close()


def _insert(db: sqlite3.Connection, event: Event) -> None:
    db.execute(
        "INSERT INTO events (at, instance_id, host, kind, data) VALUES (?, ?, ?, ?, ?)",
        (event.at, event.instance_id, event.host, event.kind, json.dumps(event.data)),
    )
    if event.kind == EventKind.WOKE:
        db.execute("REPLACE INTO open_periods VALUES (?, ?)", (event.instance_id, event.host))
    elif event.kind == EventKind.SLEPT:
        db.execute("DELETE FROM open_periods WHERE instance_id = ?", (event.instance_id,))
