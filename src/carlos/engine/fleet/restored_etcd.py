"""Keeps a box from joining an etcd that has gone back to a backup, until the fleet is recovered.

Such a catalog names old snapshots, so instances would silently lose their newer data.
"""

import asyncio
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from carlos.base import files
from carlos.db.catalog import keys
from carlos.db.catalog.etcd import EtcdCatalog
from carlos.db.catalog.interface import load
from carlos.model.errors import Conflict
from carlos.model.fleet import LEASE, FleetSettings
from carlos.model.records import Record


class Position(Record):
    """How far the catalog has advanced."""

    recovered_at: float = 0  # compared first, as a restore sets revisions back
    revision: int = 0

    def is_before(self, other: "Position") -> bool:
        return (self.recovered_at, self.revision) < (other.recovered_at, other.revision)


class Progress:
    """The furthest position of the catalog that this box has seen, kept in a file."""

    def __init__(self, catalog: EtcdCatalog, path: Path) -> None:
        self._catalog = catalog
        self._path = path
        self._recovered_at = 0.0
        self._noted = Position()
        with suppress(FileNotFoundError, ValueError):
            self._noted = Position.model_validate_json(path.read_bytes())

    async def require_not_gone_back(self) -> None:
        fleet_settings = await load(self._catalog, keys.FLEET_SETTINGS, FleetSettings)
        self._recovered_at = fleet_settings.record.recovered_at if fleet_settings else 0
        revision = (await self._catalog.page("", limit=1)).revision
        if Position(recovered_at=self._recovered_at, revision=revision).is_before(self._noted):
            raise Conflict(
                "etcd holds an older catalog than this box has seen",
                "check --etcd; if it was restored from a backup, start one box with --recover",
            )

    async def note_recovery(self) -> None:
        fleet_settings = await load(self._catalog, keys.FLEET_SETTINGS, FleetSettings)
        assert fleet_settings is not None
        self._recovered_at = max(time.time(), self._noted.recovered_at + 1)
        recovered = fleet_settings.record.but(recovered_at=self._recovered_at)
        await self._catalog.commit(puts={keys.FLEET_SETTINGS: recovered})

    async def keep_noting(self) -> NoReturn:
        while True:
            await asyncio.to_thread(self.note)
            await asyncio.sleep(LEASE)

    def note(self) -> None:
        now = Position(recovered_at=self._recovered_at, revision=self._catalog.heard)
        if self._noted.is_before(now):
            with suppress(OSError):  # on a full disk, the earlier note stays true
                files.write(self._path, now.model_dump_json().encode())
                self._noted = now
