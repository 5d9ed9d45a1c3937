"""Watches the declarations, acts on what changed, and reports the generation it has seen."""

import asyncio
import logging
from typing import NoReturn

from carlos.activator import Activator
from carlos.catalog import Catalog, ListAgain, commit_all, keys, list_all
from carlos.converge.mirror import Mirror
from carlos.converge.removal import Remover
from carlos.core.blueprint import Blueprint
from carlos.core.records import Declaration, Observed
from carlos.timers import Timers

log = logging.getLogger(__name__)


class Converger:
    def __init__(
        self, catalog: Catalog, activator: Activator, timers: Timers, remover: Remover
    ) -> None:
        self._catalog = catalog
        self._activator = activator
        self._timers = timers
        self._remover = remover
        self._mirror = Mirror()
        self._revision = 0
        self._restored: set[str] = set()
        self._observed: dict[str, int] = {}
        self.caught_up = asyncio.Event()

    async def load_routes(self) -> None:
        """Enough to serve visitors. Timers follow in `run`, which sets `caught_up`."""
        await self._list()
        for app in self._mirror.apps.values():
            for instance in self._mirror.instances[app.id].values():
                self._route(self._mirror.blueprint(app, instance))

    async def run(self) -> NoReturn:
        stale = False
        while True:
            try:
                if stale:
                    await self._list()
                    stale = False
                await self._converge()
                self.caught_up.set()
                for change in await self._catalog.watch(keys.DECLARED, self._revision):
                    self._mirror.apply(change.key, change.value)
                    self._revision = change.revision
            except ListAgain:
                stale = True
            except Exception:
                log.exception("converging failed and will start over")
                stale = True
                await asyncio.sleep(1)

    async def _list(self) -> None:
        page = await list_all(self._catalog, keys.DECLARED)
        self._mirror, self._revision = Mirror(), page.revision
        for entry in page.entries:
            self._mirror.apply(entry.key, entry.value)

    async def _converge(self) -> None:
        apps, blueprints = self._mirror.take_changes()
        living = [blueprint for blueprint in blueprints if self._route(blueprint)]
        for blueprint in living:
            await self._converge_timers(blueprint)
        for app in apps:
            if app.deletion:
                self._remover.remove_app(app)
        await self._report([*apps, *(blueprint.instance for blueprint in living)])

    def _route(self, blueprint: Blueprint) -> bool:
        """Whether the instance lives on."""
        app, instance = blueprint.app, blueprint.instance
        if deletion := instance.deletion or app.deletion:
            self._remover.remove_instance(instance, deletion)
            self._restored.discard(instance.id)
            self._observed.pop(instance.id, None)
            return False
        self._activator.declare(blueprint)
        return True

    async def _converge_timers(self, blueprint: Blueprint) -> None:
        instance = blueprint.instance
        if instance.id not in self._restored:
            await self._timers.restore(instance)
            self._restored.add(instance.id)
        await self._timers.declare(instance, blueprint.app.schedules)

    async def _report(self, declarations: list[Declaration]) -> None:
        news = {
            declared.id: declared.generation
            for declared in declarations
            if not declared.deletion and self._observed.get(declared.id) != declared.generation
        }
        statuses = {keys.observed(id): Observed(generation=seen) for id, seen in news.items()}
        await commit_all(self._catalog, statuses)
        self._observed |= news
