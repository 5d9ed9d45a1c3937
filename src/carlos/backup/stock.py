"""Has each app's release built on this box ahead of need, so that no takeover waits for that."""

import logging
from dataclasses import dataclass, field
from typing import NoReturn

from carlos.catalog import Catalog, Mirror, keys, list_all
from carlos.core.errors import CarlosError
from carlos.core.records import App
from carlos.releases import Shelf
from carlos.runtime import Runtime
from carlos.system.layout import Layout
from carlos.system.tasks import Bell, repeat

log = logging.getLogger(__name__)


@dataclass
class Stock:
    mirror: Mirror
    catalog: Catalog
    shelf: Shelf
    runtime: Runtime
    layout: Layout
    bell: Bell = field(default_factory=Bell)
    _stocked: dict[str, str | None] = field(default_factory=dict)  # each app's release

    async def run(self) -> NoReturn:
        self._stocked = {path.name: "" for path in self.layout.apps.glob("*")}
        await repeat(self._step, self.bell, "building releases ahead")

    async def _step(self) -> None:
        for app_id in self._stocked.keys() - self.mirror.apps.keys():
            await self._prune(app_id)
            del self._stocked[app_id]
        for app in list(self.mirror.apps.values()):
            if self._stocked.get(app.id) != app.release_id and not app.deletion:
                self._stocked[app.id] = app.release_id
                await self._prune(app.id)
                await self._build(app)

    async def _prune(self, app_id: str) -> None:
        async with self.shelf.turn(app_id):
            declared = (await list_all(self.catalog, prefix := keys.release(app_id))).entries
            await self.shelf.keep_only(
                app_id, {entry.key.removeprefix(prefix) for entry in declared}
            )

    async def _build(self, app: App) -> None:
        if release := self.mirror.releases.get(app.release_id or ""):
            try:
                await self.runtime.provide(app, release)
            except (CarlosError, OSError) as error:
                log.warning(
                    "%s of %s is left for its first wake: %s", release.version, app.name, error
                )
