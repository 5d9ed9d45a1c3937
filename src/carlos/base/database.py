"""One SQLite file, used from one thread so that the loop never waits on it."""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from carlos.base.files import require_known_format
from carlos.base.tasks import shielded
from carlos.model.errors import CarlosError

T = TypeVar("T")


class Database:
    def __init__(self, path: Path, migrations: Sequence[str], *, durable: bool = False) -> None:
        """Open and migrate a database.

        `durable` commits survive a power cut, and the others only a crash of the box.
        """
        self._path = path
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=path.stem)
        try:
            self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._connection.execute("PRAGMA cache_size = -256")  # KiB; the kernel caches the rest
            self._migrate(migrations)
        except sqlite3.Error as error:
            raise CarlosError(f"cannot open {path}: {error}") from error

    async def transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` as one transaction. Calls run in order, even if their caller is cancelled."""
        loop = asyncio.get_running_loop()
        return await shielded(loop.run_in_executor(self._thread, self._transact, work))

    async def rows(self, sql: str, *parameters: object) -> list[Any]:
        return await self.transact(lambda db: db.execute(sql, parameters).fetchall())

    @property
    def changes(self) -> int:
        """How many rows have been written since it was opened."""
        return self._connection.total_changes

    def close(self) -> None:
        self._thread.shutdown()
        self._connection.close()

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            with self._connection:
                self._connection.execute("BEGIN")
                return work(self._connection)
        except sqlite3.OperationalError as error:
            raise CarlosError(f"cannot use {self._path}: {error}") from error

    def _migrate(self, migrations: Sequence[str]) -> None:
        (found,) = self._connection.execute("PRAGMA user_version").fetchone()
        require_known_format(self._path, found, len(migrations))
        for version, script in enumerate(migrations[found:], found + 1):
            self._connection.executescript(
                f"BEGIN; {script}; PRAGMA user_version = {version}; COMMIT"
            )
