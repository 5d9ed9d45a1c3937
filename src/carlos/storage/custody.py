"""Deciding whether the local copy may be used, and replacing it. Callers hold the gate."""

from dataclasses import dataclass, replace
from pathlib import Path

from carlos.core.errors import Unavailable
from carlos.core.times import format_time
from carlos.journal import DATA_RESTORED, EventKind
from carlos.snapshots import (
    Damaged,
    Restored,
    examine,
    newest_replica,
    restore_latest,
    restore_newest,
)
from carlos.storage.holding import Holding, Services
from carlos.storage.local import Label, Look, Plan
from carlos.system import files
from carlos.system.helpers import Lane
from carlos.system.tasks import finishing, in_thread

_SPARED = 3


class NoGoodCopy(Unavailable):
    code = "no_good_copy"


@dataclass(frozen=True)
class Finding:
    look: Look
    label: Label
    fault: str | None = None
    dropped: bool = False  # nothing is wrong, but the data is in the store alone


class Custody:
    def __init__(self, services: Services) -> None:
        self._services = services

    async def sound_copy(self, holding: Holding) -> Finding:
        """The local copy if it will do, or else the newest snapshot that verifies."""
        await self.search_for_replica(holding)
        finding = await self.inspect(holding, Lane.URGENT)
        if finding.fault or finding.dropped:
            await self._bring_back(holding, finding)
            finding = await self.inspect(holding, Lane.URGENT)
        return finding

    async def search_for_replica(self, holding: Holding) -> None:
        """A box that is cut off from etcd goes on shipping, but cannot say where to."""
        if (status := holding.status).unsearched is None:
            return
        epoch, lost_at = status.unsearched
        found = await self._services.helpers.run(Lane.URGENT, newest_replica, holding.series)
        is_newer = found and found.name > (status.replica.name if status.replica else "")
        if found and is_newer and found.epoch == epoch and found.after >= status.number:
            await holding.update(
                replica=found.but(after=status.number, until=lost_at), dropped=True
            )
        await holding.update(unsearched=None)

    async def inspect(self, holding: Holding, lane: Lane) -> Finding:
        """Reads no data unless the copy has changed since it was last known to be sound."""
        if (look := await in_thread(holding.local.look)).staged:
            await finishing(self._install(holding))
            look = await in_thread(holding.local.look)
        status, state = holding.status, look.survey
        label = look.label or holding.assumed_label
        holding.size = state.size

        if not state.has_files and status.dropped:
            return Finding(look, label, dropped=True)
        if not (state.has_files or status.holds_data):
            label = Label(epoch=max(label.epoch, status.epoch), about=label.about)
            if label != look.label:
                await in_thread(holding.local.write_label, label)
        elif label.epoch < status.epoch:
            what = "is from before a restore or import" if state.has_files else "is missing"
            return Finding(look, label, f"the data directory {what}")
        elif look.rot:
            return Finding(look, label, look.rot)
        elif state.fingerprint not in (label.fingerprint, holding.sealed):
            return await self._examine(holding, look, label, lane)
        return await self._passed(holding, look, label)

    async def _passed(self, holding: Holding, look: Look, label: Label) -> Finding:
        if holding.local.paths.old_home.exists() and await in_thread(holding.local.move_old_home):
            look = await in_thread(holding.local.look)
        holding.sealed = look.survey.fingerprint
        await holding.update(dropped=False)  # a crash may have cut a drop short
        return Finding(look, label)

    async def _examine(self, holding: Holding, look: Look, label: Label, lane: Lane) -> Finding:
        slept = holding.sealed is not None or bool(label.fingerprint and not look.was_awake)
        data, helpers = holding.local.paths.data, self._services.helpers
        try:
            state = await helpers.run(lane, examine, data, label.contents, app_ran=not slept)
        except Damaged as error:
            return Finding(look, label, error.message)
        if slept:
            text = "its files were changed while it slept; they passed their check and were kept"
            await holding.notify(text, self._services.clock.utc())
        return await self._passed(holding, replace(look, survey=state), label)

    async def _bring_back(self, holding: Holding, finding: Finding) -> None:
        with self._services.workspace() as built:
            try:
                # No turn is taken at the store: nothing removes the newest snapshot.
                restored = await self._restore(holding, built / "data")
            except (Damaged, Unavailable) as error:
                fault = finding.fault or "the data is in the store alone"
                message = f"{fault}, and {error.message}"
                if isinstance(error, Damaged):
                    raise NoGoodCopy(
                        message, "check the box's --store, or see `carlos db import`"
                    ) from None
                raise Unavailable(message, error.hint) from None
            newest = holding.status.number
            skipped = f"snapshot {newest} is missing from the store or damaged"
            is_older = restored.snapshot.number < newest
            faults = [finding.fault, skipped if is_older else None, restored.passed_over]
            if not any(faults):
                await self._fetched(holding, built, restored)
            else:
                moment = format_time(restored.snapshot.taken_at)
                notice = f"{' and '.join(filter(None, faults))}, so the data went back to"
                if restored.has_replica:
                    notice += " what Litestream had shipped, with other files as of"
                notice += f" {moment} (snapshot {restored.snapshot.number})"
                label = Label(contents=restored.contents, about=restored.about)
                await self.replace(holding, built, label, notice, DATA_RESTORED)

    async def _restore(self, holding: Holding, target: Path) -> Restored:
        run, shipping, status = self._services.helpers.run, self._services.shipping, holding.status
        if (replica := status.replica) is None:
            return await run(Lane.URGENT, restore_newest, holding.series, target)
        litestream = shipping.litestream if shipping else None
        highest = max(status.number, replica.after)
        return await run(
            Lane.URGENT, restore_latest, holding.series, litestream, replica, highest, target
        )

    async def _fetched(self, holding: Holding, built: Path, restored: Restored) -> None:
        label = Label(epoch=holding.status.epoch, contents=restored.contents, about=restored.about)
        await self._commit(holding, built, Plan(label=label, at=self._services.clock.utc()))
        holding.is_shipped = True
        fetched = ["what Litestream had shipped"] if restored.has_replica else []
        if restored.snapshot.number:
            await holding.update(stored=restored.snapshot.name)
            fetched.insert(0, str(restored.snapshot))
        message = f"fetched {' and '.join(fetched)} from the store"
        news = DATA_RESTORED if restored.has_replica else None
        self._services.journal.record(holding.record, EventKind.DATA, message=message, news=news)

    async def replace(
        self,
        holding: Holding,
        built: Path,
        label: Label,
        notice: str | None,
        news: str | None = None,
    ) -> Path | None:
        """Make `built/data` the instance's data, in a new epoch. Returns where the old went."""
        now, old = self._services.clock.utc(), await in_thread(holding.local.look)
        epoch = max(holding.status.epoch, old.label.epoch if old.label else 0) + 1
        name = aside = None
        if old.survey.has_files:
            name = f"{format_time(now).replace(':', '')}-{files.new_id()[:4]}"
            aside = holding.local.paths.set_aside / name
            notice = notice and f"{notice}; the old files are in {aside}"
        plan = Plan(
            label=label.but(epoch=epoch), set_aside_as=name, notice=notice, news=news, at=now
        )
        await self._commit(holding, built, plan)
        return aside

    async def _commit(self, holding: Holding, built: Path, plan: Plan) -> None:
        async def stage_and_install() -> None:
            await in_thread(holding.local.stage, built, plan)
            await self._install(holding)

        async with holding.capturing:
            await finishing(stage_and_install())

    async def _install(self, holding: Holding) -> None:
        with self._services.workspace() as trash:
            plan = await in_thread(holding.local.install, trash)
        epoch, status = plan.label.epoch, holding.status
        drill = status.drill if epoch == status.epoch and status.dropped else None
        replica = status.replica
        if epoch != status.epoch:
            unused = [replica.name] if replica and (status.dropped or plan.notice) else []
            await holding.update(spared=[*status.spared, *unused][-_SPARED:], unsearched=None)
            replica = None
        await holding.note_contents(
            plan.label.contents, epoch=epoch, dropped=False, drill=drill, replica=replica
        )
        if plan.notice:
            await holding.notify(plan.notice, plan.at, plan.news)
        await in_thread(holding.local.unstage)
        holding.sealed = (await in_thread(holding.local.look)).survey.fingerprint
        holding.problem = None
