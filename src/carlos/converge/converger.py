"""Watches the declarations, acts on what changed, and reports the generation it has seen."""

import asyncio
import logging
from contextlib import suppress
from typing import NoReturn

from carlos.activator import Activator
from carlos.catalog import Catalog, ListAgain, commit_all, keys, list_all
from carlos.converge.mirror import Mirror
from carlos.converge.removal import Remover
from carlos.core.blueprint import Blueprint
from carlos.core.records import Declaration, Observed
from carlos.timers import Timers

log = logging.getLogger(__name__)

_RETRY_AFTER = 15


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
        self._observed: dict[str, Observed] = {}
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
                await self._await_changes()
            except ListAgain:
                stale = True
            except Exception:
                log.exception("converging failed and will start over")
                stale = True
                await asyncio.sleep(1)

    async def _await_changes(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_RETRY_AFTER if self._mirror.changed_instances else None):
                for change in await self._catalog.watch(keys.DECLARED, self._revision):
                    self._mirror.apply(change.key, change.value)
                    self._revision = change.revision

    async def _list(self) -> None:
        page = await list_all(self._catalog, keys.DECLARED)
        self._mirror, self._revision = Mirror(), page.revision
        for entry in page.entries:
            self._mirror.apply(entry.key, entry.value)

    async def _converge(self) -> None:
        apps, blueprints = self._mirror.take_changes()
        living = [blueprint for blueprint in blueprints if self._route(blueprint)]
        errors: dict[str, str] = {}
        for blueprint in living:
            app, instance = blueprint.app, blueprint.instance
            try:
                await self._converge_timers(blueprint)
            except Exception as error:
                log.exception("%s: cannot set its timers", instance.host)
                errors[app.id] = errors[instance.id] = f"{instance.host}: {error}"
                self._mirror.changed_instances.add((app.id, instance.id))
        for app in apps:
            if app.deletion:
                self._remover.remove_app(app)
        await self._report([*apps, *(blueprint.instance for blueprint in living)], errors)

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

    async def _report(self, declarations: list[Declaration], errors: dict[str, str]) -> None:
        seen = {
            declared.id: Observed(generation=declared.generation, error=errors.get(declared.id))
            for declared in declarations
            if not declared.deletion
        }
        news = {id: status for id, status in seen.items() if self._observed.get(id) != status}
        await commit_all(self._catalog, {keys.observed(id): status for id, status in news.items()})
        self._observed |= news
