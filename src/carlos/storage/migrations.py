"""Makes a `release:` line all or nothing.

Before it runs, the data is saved and a copy is left ready to install. Whoever next inspects the
instance installs that copy, unless the migration was kept. So undoing needs no store.
"""

from carlos.core.blueprint import Blueprint
from carlos.core.snapshots import Occasion
from carlos.snapshots import Damaged, copy_tree
from carlos.storage.custody import Custody
from carlos.storage.holding import Holding, Services
from carlos.storage.local import Label, Plan
from carlos.storage.saver import Saver
from carlos.system.helpers import Lane
from carlos.system.tasks import finishing, in_thread

_REMEMBERED = 100


def migrated(label: Label) -> list[str]:
    """The ids of the releases whose line has run on this data."""
    return label.about.get("migrated", "").split()


class Migrations:
    def __init__(self, services: Services, custody: Custody, saver: Saver) -> None:
        self._services = services
        self._custody = custody
        self._saver = saver

    async def prepare(self, holding: Holding, blueprint: Blueprint) -> None:
        """The caller holds the gate."""
        is_repeat = holding.version == blueprint.version
        try:
            await self._saver.park(
                holding, Occasion.PARK if is_repeat else Occasion.BEFORE_MIGRATION
            )
        except Damaged:
            holding.migrated = migrated((await self._custody.sound_copy(holding)).label)
        if not blueprint.migrations_after(holding.migrated):
            return
        local = holding.local
        label = await holding.read_label()
        plan = Plan(label=label.but(fingerprint=None, snapshot=None), at=self._services.clock.utc())
        with self._services.workspace() as built:
            await self._services.helpers.run(
                Lane.URGENT, copy_tree, local.paths.data, built / "data"
            )
            await in_thread(local.leave_undo, built, plan)

    async def keep(self, holding: Holding, blueprint: Blueprint) -> None:
        async with holding.capturing:
            await finishing(self._keep(holding, blueprint))

    async def _keep(self, holding: Holding, blueprint: Blueprint) -> None:
        label = await holding.read_label()
        done = migrated(label)
        done += [release.id for release in blueprint.migrations_after(done)]
        # A past migration that was forgotten would run again.
        needed = {
            *done[-_REMEMBERED:],
            *(past.release.id for past in blueprint.app.past_migrations),
        }
        done = [release_id for release_id in done if release_id in needed]
        label = label.but(about=label.about | {"migrated": " ".join(done)}, snapshot=None)
        with self._services.workspace() as trash:
            await in_thread(holding.local.write_label, label)
            await in_thread(holding.local.discard_undo, trash)
        holding.migrated, holding.migrating = done, False
