"""The journal of what happened to each instance, and the log's line for each event.

Events are stored in the background, so that recording one never waits.
"""

import json
import logging
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from math import inf
from pathlib import Path
from typing import Any, NoReturn

from carlos.base.clock import Clock
from carlos.base.database import Database
from carlos.base.tasks import Wakeup, repeat
from carlos.db.journal.app_log import AppLog, Entry
from carlos.model.errors import CarlosError
from carlos.model.lifecycle import Ending
from carlos.model.names import printable
from carlos.model.records import InstanceRecord

log = logging.getLogger(__name__)

# As the `news` of an event, this is passed on to its app's webhook.
DATA_RESTORED = "data restored"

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
KEPT = 10_000  # events of each kind, for each instance
_PRUNED_EVERY = 1000
_MOST_SEARCHED = 50_000
_MAX_UNWRITTEN = 100_000  # bounds memory while the disk is full


class EventKind(StrEnum):
    WOKE = "woke"  # an awake period begins
    READY = "ready"
    VISITS = "visits"  # visitors were being served for `seconds` from `at`
    TICK = "tick"  # `at` is when the delivery began
    HELD = "held"  # from `at`, only the guard keeps the instance awake
    SWAPPED = "swapped"
    MIGRATING = "migrating"
    RAN = "ran"  # a one-off command has ended
    HOLD = "hold"  # the app has had a hold for the last `seconds`
    SAVED = "saved"  # a snapshot has reached the store
    DATA = "data"  # anything else that went well with the data
    TROUBLE = "trouble"
    SLEPT = "slept"  # the period ends: no process is left running


_LINES = {
    EventKind.WOKE: "waking ({cause}): {detail}",
    EventKind.READY: "awake on {version} after {seconds:.3f}s",
    EventKind.TICK: "tick {name}: {status} ({detail}) in {seconds:.3f}s",
    EventKind.HELD: "idle, held awake for the tick of {timer}",
    EventKind.SWAPPED: "now on {version}",
    EventKind.MIGRATING: "running the release: line of {version}",
    EventKind.RAN: "run: {program} {ending}",
    EventKind.HOLD: "the hold {name} {ending}",
    EventKind.SAVED: "saved snapshot {number} ({occasion})",
    EventKind.DATA: "{message}",
    EventKind.TROUBLE: "{message}",
    EventKind.SLEPT: "asleep ({ending})",
}
_WORTH_SAYING = ("warm", "resumed", "suspended")


@dataclass(frozen=True, slots=True)
class Event:
    at: float
    instance_id: str
    host: str
    kind: str
    data: dict[str, Any]

    def in_words(self) -> str | None:
        line = _LINES.get(EventKind(self.kind))
        how = "suspended" if self.data.get("suspended") else self.data.get("start")
        return line and line.format_map(self.data) + f", {how}" * (how in _WORTH_SAYING)

    def as_entry(self) -> Entry:
        return Entry(self.at, self.host, "box", self.in_words() or self.kind)


class Journal:
    def __init__(self, path: Path, app_log: AppLog, clock: Clock) -> None:
        self._database = Database(path, MIGRATIONS)
        self._app_log = app_log
        self._clock = clock
        self._since_pruning = 0
        self._grown: set[tuple[str, str]] = set()  # instances and kinds, since then
        self._unwritten: list[Event] = []
        self._wakeup = Wakeup()
        self.listeners: list[Callable[[Event], None]] = []

    def record(
        self, instance: InstanceRecord, kind: EventKind, *, ago: float = 0, **data: Any
    ) -> None:
        event = Event(self._clock.utc() - ago, instance.id, instance.host, kind, data)
        self._unwritten.append(event)
        self._since_pruning += 1
        self._grown.add((instance.id, kind))
        self._wakeup.set_soon()
        self._tell(event)
        if line := event.in_words():
            level = logging.WARNING if kind is EventKind.TROUBLE else logging.INFO
            fields = {"fields": {"host": instance.host, "event": kind}}
            log.log(level, "%s: %s", instance.host, printable(line), extra=fields)
            self._app_log.announce(instance, event.as_entry())

    async def latest(self, instance_id: str, kind: EventKind, limit: int = 1) -> list[Event]:
        return await self.search([instance_id], [kind], limit)

    async def search(
        self,
        instance_ids: Sequence[str],
        kinds: Sequence[EventKind],
        limit: int,
        is_wanted: Callable[[Event], bool] = bool,
        since: float = -inf,
    ) -> list[Event]:
        """The events of these instances and kinds that `is_wanted` accepts, newest first."""

        def read(db: sqlite3.Connection) -> list[Event]:
            rows = db.execute(
                """SELECT at, instance_id, host, kind, data FROM events
                WHERE instance_id IN (SELECT value FROM json_each(?))
                AND kind IN (SELECT value FROM json_each(?)) AND at >= ?
                ORDER BY at DESC, id DESC LIMIT ?""",
                (json.dumps(instance_ids), json.dumps(kinds), since, _MOST_SEARCHED),
            )
            with closing(rows):
                events = (
                    Event(at, id, host, kind, json.loads(data)) for at, id, host, kind, data in rows
                )
                return list(islice(filter(is_wanted, events), limit))

        with suppress(CarlosError):  # what is already written can be read on a full disk too
            await self.flush()
        return await self._database.transact(read)

    async def prune(self) -> None:
        grown, self._grown, self._since_pruning = self._grown, set(), 0

        def delete(db: sqlite3.Connection) -> None:
            db.executemany(
                f"""DELETE FROM events WHERE id IN (SELECT id FROM events
                WHERE instance_id = ? AND kind = ? ORDER BY at DESC LIMIT -1 OFFSET {KEPT})""",
                grown,
            )

        await self._database.transact(delete)

    async def close_lost_periods(self) -> None:
        """End the periods that a crash left open at the last moment the box was seen alive."""

        def close(db: sqlite3.Connection) -> list[Event]:
            rows = db.execute("SELECT at, instance_id, host FROM open_periods, heartbeat")
            ending = {"ending": Ending.BOX_LOST}
            events = [Event(at, id, host, EventKind.SLEPT, ending) for at, id, host in rows]
            for event in events:
                _insert(db, event)
            return events

        for event in await self._database.transact(close):
            self._tell(event)

    async def run(self) -> NoReturn:
        async def step() -> float:
            await self.flush()
            if self._since_pruning >= _PRUNED_EVERY:
                await self.prune()
            return HEARTBEAT

        await repeat(step, self._wakeup, "the journal")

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

    def _tell(self, event: Event) -> None:
        for listener in self.listeners:
            try:
                listener(event)
            except Exception:  # a report must not break what it reports on
                log.exception("cannot report a %s event", event.kind)


def _insert(db: sqlite3.Connection, event: Event) -> None:
    db.execute(
        "INSERT INTO events (at, instance_id, host, kind, data) VALUES (?, ?, ?, ?, ?)",
        (event.at, event.instance_id, event.host, event.kind, json.dumps(event.data)),
    )
    if event.kind == EventKind.WOKE:
        db.execute("REPLACE INTO open_periods VALUES (?, ?)", (event.instance_id, event.host))
    elif event.kind == EventKind.SLEPT:
        db.execute("DELETE FROM open_periods WHERE instance_id = ?", (event.instance_id,))
