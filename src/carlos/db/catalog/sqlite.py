"""The catalog of a single box, in SQLite."""

import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path

from carlos.base.database import Database
from carlos.base.tasks import shielded
from carlos.db.catalog.history import History
from carlos.db.catalog.interface import ABSENT, Change, Entry, Page, writes_of
from carlos.model.records import Record

MIGRATIONS = [
    """
    CREATE TABLE entries (key TEXT PRIMARY KEY, value TEXT NOT NULL, revision INTEGER NOT NULL)
        WITHOUT ROWID;
    CREATE TABLE head (revision INTEGER NOT NULL);
    INSERT INTO head VALUES (0)
    """
]
_AFTER_EVERY_KEY = "\U0010ffff"


class SqliteCatalog:
    def __init__(self, path: Path, *, history: int = 4096) -> None:
        self._database = Database(path, MIGRATIONS, durable=True)
        self._history = History(history)

    async def get(self, key: str) -> Entry | None:
        rows = await self._database.rows("SELECT * FROM entries WHERE key = ?", key)
        return Entry(*rows[0]) if rows else None

    async def page(self, prefix: str, *, after: str = "", limit: int = 1000) -> Page:
        def read(db: sqlite3.Connection) -> Page:
            rows = db.execute(
                "SELECT * FROM entries WHERE key >= ? AND key < ? ORDER BY key LIMIT ?",
                (max(prefix, f"{after}\0"), prefix + _AFTER_EVERY_KEY, limit + 1),
            ).fetchall()
            (revision,) = db.execute("SELECT revision FROM head").fetchone()
            return Page([Entry(*row) for row in rows[:limit]], len(rows) > limit, revision)

        return await self._database.transact(read)

    async def commit(
        self,
        *,
        conditions: Mapping[str, int] = {},
        puts: Mapping[str, Record] = {},
        deletes: Sequence[str] = (),
    ) -> bool:
        values = writes_of(conditions, puts, deletes)
        # Watchers must hear of a commit even if its caller is cancelled meanwhile.
        return await shielded(self._commit(conditions, values))

    async def watch(self, prefix: str, after: int) -> list[Change]:
        return await self._history.watch(prefix, after)

    def close(self) -> None:
        self._database.close()

    async def _commit(self, conditions: Mapping[str, int], values: dict[str, str | None]) -> bool:
        changes = await self._database.transact(lambda db: _apply(db, conditions, values))
        if changes:
            self._history.remember(changes)
        return changes is not None


def _apply(
    db: sqlite3.Connection, conditions: Mapping[str, int], values: dict[str, str | None]
) -> list[Change] | None:
    for key, expected in conditions.items():
        row = db.execute("SELECT revision FROM entries WHERE key = ?", (key,)).fetchone()
        if (row[0] if row else ABSENT) != expected:
            return None
    if not values:
        return []
    db.execute("UPDATE head SET revision = revision + 1")
    (revision,) = db.execute("SELECT revision FROM head").fetchone()
    for key, value in values.items():
        if value is None:
            db.execute("DELETE FROM entries WHERE key = ?", (key,))
        else:
            db.execute("REPLACE INTO entries VALUES (?, ?, ?)", (key, value, revision))
    return [Change(key, value, revision) for key, value in values.items()]
