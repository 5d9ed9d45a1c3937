"""The registry: this box's database of timers and next-due times."""

import json
import logging
import sqlite3
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from carlos.base.database import Database
from carlos.model.timers import Timer, TimerKey

log = logging.getLogger(__name__)

MIGRATIONS = [
    """
    CREATE TABLE timers (
        instance_id TEXT, kind TEXT, name TEXT, due_at REAL NOT NULL, timer TEXT NOT NULL,
        PRIMARY KEY (instance_id, kind, name)
    );
    CREATE INDEX timers_by_due ON timers (due_at);
    CREATE TABLE next_due (
        instance_id TEXT PRIMARY KEY, due_at REAL NOT NULL, honoured REAL NOT NULL DEFAULT 0
    );
    CREATE INDEX next_due_open ON next_due (due_at) WHERE due_at > honoured
    """
]
_BY_KEY = "instance_id = ? AND kind = ? AND name = ?"
_CLAIM_BATCH = 256

TimerChange = Callable[[Timer | None], Timer | None]


class Outlook(NamedTuple):
    """All that one sweep needs, by instance id."""

    earliest_timers: dict[str, tuple[str, float]]  # name and due time, for the awake
    due_sleepers: dict[str, float]


class Registry:
    def __init__(self, path: Path) -> None:
        self._database = Database(path, MIGRATIONS)

    async def outlook(self, awake: Collection[str], until: float) -> Outlook:
        ids = json.dumps(list(awake))

        def read(db: sqlite3.Connection) -> Outlook:
            timers = db.execute(
                """SELECT instance_id, name, min(due_at) FROM timers
                WHERE instance_id IN (SELECT value FROM json_each(?)) GROUP BY instance_id""",
                (ids,),
            )
            sleepers = db.execute(
                """SELECT instance_id, due_at FROM next_due WHERE due_at > honoured AND due_at <= ?
                AND instance_id NOT IN (SELECT value FROM json_each(?))""",
                (until, ids),
            )
            return Outlook({id: (name, due_at) for id, name, due_at in timers}, dict(sleepers))

        return await self._database.transact(read)

    async def record_next_due(self, instance_id: str, due_at: float) -> None:
        await self._database.rows(
            """INSERT INTO next_due (instance_id, due_at) VALUES (?, ?)
            ON CONFLICT (instance_id) DO UPDATE SET due_at = excluded.due_at""",
            instance_id,
            due_at,
        )

    async def open_next_due(self, instance_id: str) -> float | None:
        rows = await self._database.rows(
            "SELECT due_at FROM next_due WHERE instance_id = ? AND due_at > honoured", instance_id
        )
        return rows[0][0] if rows else None

    async def users_of_next_due(self) -> set[str]:
        rows = await self._database.rows("SELECT instance_id FROM next_due WHERE due_at > 0")
        return {instance_id for (instance_id,) in rows}

    async def honour_next_due(self, honoured: dict[str, float]) -> None:
        await self._database.transact(
            lambda db: db.executemany(
                "UPDATE next_due SET honoured = ? WHERE instance_id = ?",
                [(due_at, instance_id) for instance_id, due_at in honoured.items()],
            )
        )

    async def timers_of(self, *instance_ids: str) -> list[Timer]:
        rows = await self._database.rows(
            """SELECT timer FROM timers WHERE instance_id IN (SELECT value FROM json_each(?))
            ORDER BY instance_id, kind, name""",
            json.dumps(instance_ids),
        )
        return [Timer.model_validate_json(document) for (document,) in rows]

    async def failing(self, instance_ids: Collection[str]) -> list[Timer]:
        """These instances' timers whose last tick was refused or has failed."""
        rows = await self._database.rows(
            """SELECT timer FROM timers WHERE instance_id IN (SELECT value FROM json_each(?))
            AND json_extract(timer, '$.last_status') != 'ok'""",
            json.dumps(list(instance_ids)),
        )
        return [Timer.model_validate_json(document) for (document,) in rows]

    async def documents(self) -> list[tuple[TimerKey, str]]:
        rows = await self._database.rows("SELECT instance_id, kind, name, timer FROM timers")
        return [(TimerKey(*key), document) for *key, document in rows]

    async def schedule_keys(self, instance_ids: Collection[str]) -> set[TimerKey]:
        rows = await self._database.rows(
            """SELECT instance_id, kind, name FROM timers
            WHERE instance_id IN (SELECT value FROM json_each(?)) AND kind = 'schedule'""",
            json.dumps(list(instance_ids)),
        )
        return {TimerKey(*row) for row in rows}

    async def keys_due_after(self, instant: float) -> list[TimerKey]:
        rows = await self._database.rows(
            "SELECT instance_id, kind, name FROM timers WHERE due_at > ?", instant
        )
        return [TimerKey(*row) for row in rows]

    async def timer(self, key: TimerKey) -> Timer | None:
        return await self._database.transact(lambda db: _read(db, key))

    async def count_one_shots(self, instance_id: str) -> int:
        rows = await self._database.rows(
            "SELECT count(*) FROM timers WHERE instance_id = ? AND kind = 'once'", instance_id
        )
        return int(rows[0][0])

    async def change(
        self, changes: Mapping[TimerKey, TimerChange]
    ) -> dict[TimerKey, tuple[Timer | None, Timer | None]]:
        """Apply changes, and return each row before and after.

        A change that gives None, or a timer that will not fire again, removes the row.
        """

        def apply(db: sqlite3.Connection, key: TimerKey) -> tuple[Timer | None, Timer | None]:
            before = _read(db, key)
            after = changes[key](before)
            return before, after if after == before else _write(db, key, after)

        return await self._database.transact(lambda db: {key: apply(db, key) for key in changes})

    async def claim_due(
        self, now: float, busy: Collection[TimerKey]
    ) -> tuple[list[Timer], float | None]:
        """Begin the deliveries that are due, and give the earliest time among the rest."""

        def claim(db: sqlite3.Connection) -> tuple[list[Timer], float | None]:
            rows = db.execute(
                "SELECT instance_id, kind, name, due_at, timer FROM timers ORDER BY due_at LIMIT ?",
                (len(busy) + _CLAIM_BATCH + 1,),
            )
            claimed: list[Timer] = []
            next_due_at = None
            for instance_id, kind, name, due_at, document in rows:
                if (instance_id, kind, name) in busy:
                    continue
                if due_at > now or len(claimed) == _CLAIM_BATCH:
                    next_due_at = due_at
                    break
                try:
                    claimed.append(Timer.model_validate_json(document).claimed(now))
                except Exception:  # such as a time zone that the machine has lost
                    log.exception("cannot deliver the timer %s of instance %s", name, instance_id)
            rows.close()
            for timer in claimed:
                _write(db, timer.key, timer)
            return claimed, next_due_at

        return await self._database.transact(claim)

    async def forget(self, instance_id: str) -> None:
        def delete(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM timers WHERE instance_id = ?", (instance_id,))
            db.execute("DELETE FROM next_due WHERE instance_id = ?", (instance_id,))

        await self._database.transact(delete)

    async def keep_only(self, instance_ids: Collection[str]) -> None:
        def delete(db: sqlite3.Connection) -> None:
            others = "instance_id NOT IN (SELECT value FROM json_each(?))"
            for table in ("timers", "next_due"):
                db.execute(f"DELETE FROM {table} WHERE {others}", (json.dumps([*instance_ids]),))

        await self._database.transact(delete)

    def close(self) -> None:
        self._database.close()


def _read(db: sqlite3.Connection, key: TimerKey) -> Timer | None:
    row = db.execute(f"SELECT timer FROM timers WHERE {_BY_KEY}", key).fetchone()
    return Timer.model_validate_json(row[0]) if row else None


def _write(db: sqlite3.Connection, key: TimerKey, timer: Timer | None) -> Timer | None:
    if timer is None or timer.due_at is None:
        db.execute(f"DELETE FROM timers WHERE {_BY_KEY}", key)
        return None
    db.execute(
        "REPLACE INTO timers VALUES (?, ?, ?, ?, ?)", (*key, timer.due_at, timer.model_dump_json())
    )
    return timer
