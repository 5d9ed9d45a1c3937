"""Builds each app's release on this box ahead of need, so that no takeover waits for a build."""

import logging
from dataclasses import dataclass, field
from typing import NoReturn

from carlos.base.layout import Layout
from carlos.base.tasks import Wakeup, repeat
from carlos.db.catalog import keys
from carlos.db.catalog.declarations import Declarations
from carlos.db.catalog.interface import Catalog, list_all
from carlos.model.errors import CarlosError
from carlos.model.records import App
from carlos.runtime.interface import Runtime
from carlos.runtime.releases.local import LocalReleases

log = logging.getLogger(__name__)


@dataclass
class Prebuilder:
    mirror: Declarations
    catalog: Catalog
    local_releases: LocalReleases
    runtime: Runtime
    layout: Layout
    wakeup: Wakeup = field(default_factory=Wakeup)
    _built: dict[str, str | None] = field(default_factory=dict)  # each app's release

    async def run(self) -> NoReturn:
        self._built = {path.name: "" for path in self.layout.apps.glob("*")}
        await repeat(self._step, self.wakeup, "building releases ahead")

    async def _step(self) -> None:
        for app_id in self._built.keys() - self.mirror.apps.keys():
            await self._prune(app_id)
            del self._built[app_id]
        for app in list(self.mirror.apps.values()):
            if self._built.get(app.id) != app.release_id and not app.deletion:
                self._built[app.id] = app.release_id
                await self._prune(app.id)
                await self._build(app)

    async def _prune(self, app_id: str) -> None:
        async with self.local_releases.lock(app_id):
            declared = (await list_all(self.catalog, prefix := keys.release(app_id))).entries
            await self.local_releases.keep_only(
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
