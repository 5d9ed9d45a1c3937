"""Removes the apps and instances that are marked for deletion.

The mark is removed last, so a crash only delays the work.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from carlos.base import files
from carlos.base.tasks import Tasks
from carlos.db.catalog import keys
from carlos.db.catalog.interface import Stored, delete_all, load, load_all
from carlos.db.timers.timers import Timers
from carlos.engine.instances import Instances
from carlos.model.addresses import Site
from carlos.model.errors import CarlosError
from carlos.model.records import (
    App,
    Declaration,
    Deletion,
    HeldName,
    InstanceRecord,
    Observed,
    Record,
    Tenure,
)
from carlos.runtime.releases.local import LocalReleases

log = logging.getLogger(__name__)


class Remover:
    def __init__(
        self, instances: Instances, timers: Timers, local_releases: LocalReleases, site: Site
    ) -> None:
        self._site = site
        self._instances = instances
        self._timers = timers
        self._local_releases = local_releases
        self._catalog = instances.services.catalog
        self._layout = instances.services.layout
        self._clock = instances.services.clock
        self._under_way: dict[str, asyncio.Task[None]] = {}
        self.tasks = Tasks()

    def remove_instance(self, instance: InstanceRecord, deletion: Deletion) -> None:
        self._once(instance, partial(self._remove_instance, instance, deletion))

    def remove_app(self, app: App) -> None:
        self._once(app, partial(self._remove_app, app))

    def _once(self, declared: Declaration, work: Callable[[], Awaitable[None]]) -> None:
        """Start a removal, unless it is under way.

        A failure is reported, and another deletion or the box's next start tries again.
        """

        async def run() -> None:
            try:
                await work()
            except (CarlosError, OSError) as error:
                log.error("cannot finish deleting %s: %s", declared.id, error)
                report = Observed(generation=declared.generation, error=str(error))
                await self._catalog.commit(puts={keys.observed(declared.id): report})
            finally:
                del self._under_way[declared.id]

        if declared.id not in self._under_way:
            self._under_way[declared.id] = self.tasks.spawn(run(), f"deleting {declared.id}")

    async def _remove_instance(self, instance: InstanceRecord, deletion: Deletion) -> None:
        key = keys.instance(instance.app_id, instance.id)
        entry = await self._catalog.get(key)
        if entry is None:
            return
        await self._instances.delete(instance, purge=deletion == "purge")
        await self._timers.forget(instance.id)
        statuses = [of(instance.id) for of in (keys.observed, keys.last_good, keys.next_due)]
        kept: dict[str, Record] = {}
        if deletion == "purge":
            statuses.append(keys.owner(instance.id))
        else:
            now = self._clock.utc()
            kept[keys.kept(instance.id)] = instance.but(deleted_at=now)
        if app := await load(self._catalog, keys.app(instance.app_id), App):
            held = HeldName(account_id=app.record.account_id, since=self._clock.utc())
            is_the_boxs = self._site.zone_of(instance.host) is not None
            for name in instance.domains if is_the_boxs else instance.hosts:
                kept[keys.held_name(name)] = held
        await self._catalog.commit(
            puts=kept, deletes=[key, *map(keys.host_name, instance.hosts), *statuses]
        )

    async def _remove_app(self, app: App) -> None:
        assert app.deletion is not None
        if (entry := await self._catalog.get(keys.app(app.id))) is None:
            return
        instances = await self._own_instances(app)
        for stored in instances:
            self.remove_instance(stored.record, stored.record.deletion or app.deletion)
        tried = {stored.record.id for stored in instances}  # more may be taken over meanwhile
        await asyncio.gather(*(self._under_way[instance_id] for instance_id in tried))
        if any(stored.record.id in tried for stored in await self._own_instances(app)):
            raise CarlosError(f"an instance of {app.name} could not be deleted")
        if (await self._catalog.page(keys.instance(app.id), limit=1)).entries:
            return  # whichever box deletes the last of them does the rest
        if app.deletion == "purge":
            for stored in await load_all(self._catalog, keys.kept(), InstanceRecord):
                if stored.record.app_id == app.id:
                    await self._instances.delete(stored.record, purge=True)
        await self._local_releases.keep_only(app.id, ())
        for directory in (self._layout.instances(app.id), self._layout.app(app.id)):
            files.remove_if_empty(directory)  # it stays while it holds data that was kept
        await delete_all(self._catalog, keys.release(app.id))
        await delete_all(self._catalog, keys.version_name(app.id))
        name = keys.app_name(app.account_id, app.name)
        tenure = Tenure.of(app, self._clock.utc())
        await self._catalog.commit(
            conditions={entry.key: entry.revision},  # otherwise the name might be a new app's
            puts={keys.tenure(app.account_id, app.id): tenure},
            deletes=[keys.app(app.id), name, keys.observed(app.id)],
        )

    async def _own_instances(self, app: App) -> list[Stored[InstanceRecord]]:
        instances = await load_all(self._catalog, keys.instance(app.id), InstanceRecord)
        return [one for one in instances if self._instances.is_own(one.record.id)]
