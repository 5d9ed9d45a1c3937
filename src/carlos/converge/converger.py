"""Watches the declarations, acts on what changed, and reports the generation it has seen."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NoReturn

from carlos.activator import Activator
from carlos.catalog import Catalog, ListAgain, commit_all, entries_below, keys, list_all
from carlos.converge.mirror import Mirror
from carlos.converge.removal import Remover
from carlos.core.blueprint import Blueprint
from carlos.core.records import Declaration, InstanceRecord, Observed, Schedule
from carlos.timers import Timers

log = logging.getLogger(__name__)

_RETRY_AFTER = 15
_BATCH = 100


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
        self._in_doubt: set[str] | None = None  # whose timers a crash may have left half changed
        self._schedules: dict[str, Mapping[str, Schedule]] = {}  # as last set on each instance
        self._observed: dict[str, Observed] = {}
        self.caught_up = asyncio.Event()

    async def load_routes(self) -> list[InstanceRecord]:
        """Enough to serve visitors. The rest follows in `run`, which sets `caught_up`."""
        await self._list()
        for app in self._mirror.apps.values():
            for instance in self._mirror.instances[app.id].values():
                if not (instance.deletion or app.deletion):
                    self._activator.declare(self._mirror.blueprint(app, instance))
        return [one for of_app in self._mirror.instances.values() for one in of_app.values()]

    async def run(self) -> NoReturn:
        stale = False
        async for entry in entries_below(self._catalog, keys.observed()):
            seen = Observed.model_validate_json(entry.value)
            self._observed[entry.key.removeprefix(keys.observed())] = _observed(
                seen.generation, seen.error
            )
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
        errors = await self._converge_timers(living)
        for app in apps:
            if app.deletion:
                self._remover.remove_app(app)
        await self._report([*apps, *(blueprint.instance for blueprint in living)], errors)

    def _route(self, blueprint: Blueprint) -> bool:
        """Whether the instance lives on."""
        app, instance = blueprint.app, blueprint.instance
        if deletion := instance.deletion or app.deletion:
            self._remover.remove_instance(instance, deletion)
            self._schedules.pop(instance.id, None)
            self._observed.pop(instance.id, None)
            return False
        self._activator.declare(blueprint)
        return True

    async def _converge_timers(self, blueprints: list[Blueprint]) -> dict[str, str]:
        """Returns what went wrong, by declaration. A batch that fails is tried one by one."""
        if self._in_doubt is None:
            self._in_doubt = await self._timers.in_doubt()
        behind = [b for b in blueprints if self._schedules.get(b.instance.id) != b.app.schedules]
        batches = [behind[at : at + _BATCH] for at in range(0, len(behind), _BATCH)]
        errors: dict[str, str] = {}
        for batch in batches:
            try:
                for instance in (b.instance for b in batch if b.instance.id in self._in_doubt):
                    await self._timers.restore(instance)
                    self._in_doubt.discard(instance.id)
                for blueprint in batch:
                    self._schedules.pop(blueprint.instance.id, None)
                await self._timers.declare(batch)
                self._schedules |= {b.instance.id: b.app.schedules for b in batch}
            except Exception as error:
                if len(batch) > 1:
                    batches += ([blueprint] for blueprint in batch)
                    continue
                app, instance = batch[0].app, batch[0].instance
                log.exception("%s: cannot set its timers", instance.host)
                errors[app.id] = errors[instance.id] = f"{instance.host}: {error}"
                self._mirror.changed_instances.add((app.id, instance.id))
        return errors

    async def _report(self, declarations: list[Declaration], errors: dict[str, str]) -> None:
        seen = {
            declared.id: _observed(declared.generation, errors.get(declared.id))
            for declared in declarations
            if not declared.deletion
        }
        news = {id: status for id, status in seen.items() if self._observed.get(id) is not status}
        await commit_all(self._catalog, {keys.observed(id): status for id, status in news.items()})
        self._observed |= news


@lru_cache(maxsize=1024)
def _observed(generation: int, error: str | None) -> Observed:
    """Thousands of instances are at the same generation, and share one record."""
    return Observed(generation=generation, error=error)
