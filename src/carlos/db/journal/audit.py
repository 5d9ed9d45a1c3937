"""The audit log of who changed what.

An act is written before it begins, so that a crash cannot hide it.
"""

import logging
import sqlite3
from pathlib import Path
from typing import NamedTuple

from carlos.base.database import Database
from carlos.model.errors import CarlosError
from carlos.model.names import printable

log = logging.getLogger(__name__)

MIGRATIONS = [
    """
    CREATE TABLE acts (
        id INTEGER PRIMARY KEY, account_id TEXT NOT NULL, at REAL NOT NULL, account TEXT NOT NULL,
        token TEXT NOT NULL, token_name TEXT NOT NULL, client TEXT NOT NULL, action TEXT NOT NULL,
        detail TEXT NOT NULL, outcome TEXT NOT NULL
    );
    CREATE INDEX acts_by_account ON acts (account_id, at)
    """
]
KEPT = 100_000  # for each account
_PRUNED_EVERY = 1000


class Act(NamedTuple):
    at: float
    account: str
    token: str
    token_name: str
    client: str
    action: str
    detail: str
    outcome: str = "unfinished"


class Audit:
    """The audit log's database.

    A failed write is only logged, because a full disk must not prevent the deletion that would free
    it.
    """

    def __init__(self, path: Path) -> None:
        self._database = Database(path, MIGRATIONS)

    async def begin(self, account_id: str, act: Act) -> int | None:
        def insert(db: sqlite3.Connection) -> int | None:
            row = (account_id, *act)
            number = db.execute("INSERT INTO acts VALUES (NULL,?,?,?,?,?,?,?,?,?)", row).lastrowid
            if number and number % _PRUNED_EVERY == 0:
                db.execute(
                    f"""DELETE FROM acts WHERE id IN (SELECT id FROM acts WHERE account_id = ?
                    ORDER BY at DESC LIMIT -1 OFFSET {KEPT})""",
                    (account_id,),
                )
            return number

        try:
            return await self._database.transact(insert)
        except CarlosError as error:
            log.error("cannot write the audit log: %s", error)
            return None

    async def end(self, number: int | None, account_id: str, act: Act) -> None:
        """Record an act's outcome, and its account, which may have become known only meanwhile."""
        who = f"in {act.account}, by token {act.token}, from {act.client}"
        what = f"{act.action} {act.detail}".rstrip()
        log.info("audit: %s", printable(f"{what}: {act.outcome} ({who})"))
        try:
            await self._database.rows(
                "UPDATE acts SET account_id = ?, account = ?, detail = ?, outcome = ? WHERE id = ?",
                account_id,
                act.account,
                act.detail,
                act.outcome,
                number,
            )
        except CarlosError as error:
            log.error("cannot write the audit log: %s", error)

    async def latest(self, account_id: str | None, since: float, limit: int) -> list[Act]:
        """The latest acts of one account, or of all, newest first."""
        rows = await self._database.rows(
            f"""SELECT {", ".join(Act._fields)} FROM acts
            WHERE {"account_id = ?1" if account_id else "?1 IS NULL"} AND at >= ?2
            ORDER BY id DESC LIMIT ?3""",
            account_id,
            since,
            limit,
        )
        return [Act(*row) for row in rows]

    @property
    def changes(self) -> int:
        return self._database.changes

    def close(self) -> None:
        self._database.close()
