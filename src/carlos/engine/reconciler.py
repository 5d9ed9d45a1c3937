"""Makes the box match the declarations, and reports each generation that it has acted on."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from typing import NoReturn

from carlos.base.tasks import Signal, Wakeup, first_of
from carlos.db.catalog import keys
from carlos.db.catalog.declarations import Declarations
from carlos.db.catalog.interface import Catalog, ListAgain, commit_all, entries_below, list_all
from carlos.db.timers.timers import Timers
from carlos.engine.instances import Instances
from carlos.engine.removal import Remover
from carlos.model.errors import CarlosError
from carlos.model.records import Declaration, Observed, Schedule
from carlos.model.run_spec import RunSpec

log = logging.getLogger(__name__)

_RETRY_AFTER = 15
_BATCH = 100


class Reconciler:
    def __init__(
        self,
        catalog: Catalog,
        instances: Instances,
        timers: Timers,
        remover: Remover,
    ) -> None:
        self._catalog = catalog
        self._instances = instances
        self._timers = timers
        self._remover = remover
        self.mirror = Declarations()
        self._revision = self._reconciled = 0
        self._in_doubt: set[str] | None = None  # whose timers a crash may have left half changed
        self._schedules: dict[str, Mapping[str, Schedule]] = {}  # as last set on each instance
        self._observed: dict[str, Observed] = {}
        self._acting = asyncio.Lock()
        self._wakeup = Wakeup()
        self.caught_up = asyncio.Event()
        self.acted = Signal()
        self.listeners: list[Callable[[], None]] = []  # told when the routes may have changed

    async def load(self) -> None:
        """Read the declarations. Nothing is acted on before `route_all`."""
        await self._list()

    def route_all(self) -> None:
        """Declare this box's instances, so that visitors are served before `run` catches up."""
        for record in self.mirror.instances.values():
            if self._instances.is_own(record.id) and self.mirror.is_living(record.id):
                self._instances.declare(self.mirror.spec(record))

    async def run(self) -> NoReturn:
        stale = False
        while True:
            try:
                if stale:
                    await self._list()
                    stale = False
                async with self._acting:
                    await self._reconcile()
                self.caught_up.set()
                self.acted.send()
                pause = _RETRY_AFTER if self.mirror.changed_instances else None
                await first_of(self._hear_changes(), self._wakeup.wait(pause))
            except ListAgain:
                stale = True
            except Exception as error:
                is_bug = not isinstance(error, CarlosError)
                log.error("reconciling failed and will start over: %s", error, exc_info=is_bug)
                stale = True
                await asyncio.sleep(1)

    async def reach(self, revision: int) -> None:
        """Wait until the reconciler has acted on what was committed at this revision."""
        while self._reconciled < revision:
            await self.acted.wait()

    async def take_up(self, instance_ids: Iterable[str]) -> None:
        """Act on instances that this box has just claimed, or failed to give away."""
        await self.caught_up.wait()
        assert self._in_doubt is not None
        for instance_id in instance_ids:
            self._in_doubt.add(instance_id)
            self.mirror.changed_instances.add(instance_id)
            self._forget(instance_id)
        self._wakeup.set()

    async def let_go(self, instance_id: str) -> None:
        """Forget an instance that has moved, once any pass that began before the move has ended."""
        async with self._acting:
            self._forget(instance_id)

    def _forget(self, instance_id: str) -> None:
        self._schedules.pop(instance_id, None)
        self._observed.pop(instance_id, None)

    async def _hear_changes(self) -> None:
        for change in await self._catalog.watch(keys.DECLARED, self._revision):
            self.mirror.apply(change.key, change.value)
            self._revision = change.revision

    async def _list(self) -> None:
        page = await list_all(self._catalog, keys.DECLARED)
        self.mirror.refill(page.entries)
        self._revision = page.revision

    async def _reconcile(self) -> None:
        if self._in_doubt is None:
            await self._recall_reports()
            self._in_doubt = await self._timers.in_doubt()
        revision, (apps, specs) = self._revision, self.mirror.take_changes()
        own = (spec for spec in specs if self._instances.is_own(spec.instance.id))
        living = list(filter(None, map(self._route, own)))
        for listener in self.listeners:
            listener()
        errors = await self._reconcile_timers(living, self._in_doubt)
        for app in apps:
            if app.deletion:
                self._remover.remove_app(app)
        await self._report([*apps, *(spec.instance for spec in living)], errors)
        self._reconciled = revision

    async def _recall_reports(self) -> None:
        prefix, parse = keys.observed(), cache(Observed.model_validate_json)
        async for entry in entries_below(self._catalog, prefix):
            seen, declaration_id = parse(entry.value), entry.key.removeprefix(prefix)
            self._observed[declaration_id] = _observed(seen.generation, seen.error)

    def _route(self, spec: RunSpec) -> RunSpec | None:
        """Declare an instance and return what it is to run, or else begin its deletion."""
        app, instance = spec.app, spec.instance
        if deletion := instance.deletion or app.deletion:
            self._remover.remove_instance(instance, deletion)
            self._forget(instance.id)
            return None
        return self._instances.declare(spec)

    async def _reconcile_timers(self, specs: list[RunSpec], in_doubt: set[str]) -> dict[str, str]:
        """Set the instances' timers, and return the errors by declaration id.

        A batch that fails is tried again one instance at a time.
        """
        behind = [spec for spec in specs if self._schedules.get(spec.instance.id) != spec.schedules]
        batches = [behind[at : at + _BATCH] for at in range(0, len(behind), _BATCH)]
        errors: dict[str, str] = {}
        for batch in batches:
            try:
                for instance in (spec.instance for spec in batch if spec.instance.id in in_doubt):
                    await self._timers.restore(instance)
                    in_doubt.discard(instance.id)
                for spec in batch:
                    self._schedules.pop(spec.instance.id, None)
                await self._timers.declare(batch)
                self._schedules |= {spec.instance.id: spec.schedules for spec in batch}
            except Exception as error:
                if len(batch) > 1:
                    batches += ([spec] for spec in batch)
                    continue
                app, instance = batch[0].app, batch[0].instance
                is_bug = not isinstance(error, CarlosError)
                log.error("%s: cannot set its timers: %s", instance.host, error, exc_info=is_bug)
                errors[app.id] = errors[instance.id] = f"{instance.host}: {error}"
                self.mirror.changed_instances.add(instance.id)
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
    """A shared record, because thousands of instances are at the same generation."""
    return Observed(generation=generation, error=error)
