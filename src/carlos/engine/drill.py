"""The drill: a daily test that an instance's snapshot restores and its local copy is whole."""

import asyncio
import logging
from typing import NoReturn

from carlos.base.jobs import Priority
from carlos.db.journal.journal import EventKind
from carlos.engine.instance import Instance
from carlos.engine.instances import Instances
from carlos.model.errors import CarlosError, Damaged
from carlos.model.instance import messages as m
from carlos.model.instance.state import Copy
from carlos.model.records import Drill
from carlos.model.snapshots import Occasion, Snapshot
from carlos.model.times import DAY, HOUR
from carlos.storage.log.history import rehearse_log
from carlos.storage.snapshots.restore import rehearse
from carlos.storage.snapshots.transfer import mend_manifest

log = logging.getLogger(__name__)


async def drill_daily(instances: Instances) -> NoReturn:
    while True:
        for instance in list(instances.owned.values()):
            due, host = instance.state.status.drill_due, instance.record.host
            if due and due <= instances.services.clock.utc() and instance.state.is_responsible:
                try:
                    await drill(instance, Priority.BACKGROUND)
                    instance.post(m.ThinningDue())
                except (CarlosError, OSError) as error:
                    log.warning("%s: the drill is put off for an hour: %s", host, error)
                except Exception:
                    log.exception("%s: the drill failed", host)
        await asyncio.sleep(HOUR)


async def drill(instance: Instance, priority: Priority, *, everything: bool = False) -> Drill:
    """Run the drill on one instance, and repair what can be repaired.

    Raises StoreDown, which says nothing about the data.
    """
    await instance.ask(m.Save(None))
    newest, fault, older_faults = await _rehearse(instance, priority, everything)
    local = await _check_copy(instance, newest, is_restorable=not fault)
    if fault and not (local or instance.state.status.dropped):
        fault += await _repair(instance)

    now = instance.data.services.clock.utc()
    problems = [*([fault] if fault else []), *older_faults, *(local or [])]
    if newest and newest.is_damaged:
        problems.append(f"{newest} holds a damaged database")
    number = newest.number if newest else None
    report = Drill(at=now, snapshot=number, checked_copy=local is not None, problems=problems)
    await instance.ask(m.Amend({"drill": report, "drill_due": now + DAY}))
    outcome = "; ".join(problems) or (f"{newest} restores" if newest else "no snapshot yet")
    instance.log(EventKind.TROUBLE if problems else EventKind.DATA, message=f"drill: {outcome}")
    return report


async def _rehearse(
    instance: Instance, priority: Priority, everything: bool
) -> tuple[Snapshot | None, str | None, list[str]]:
    async with instance.holding(m.Read()):
        data = instance.data
        run, series, stored = data.services.jobs.run, data.series, data.stored
        with data.services.workspace() as work:
            newest, fault, older = await run(
                priority, rehearse, series, stored, work / "data", everything
            )
            if not fault and instance.state.replicates:
                if of_log := await run(priority, rehearse_log, series, work / "log"):
                    # A running app's chain is begun anew by a repair. An ended one is history.
                    fault, older = (
                        (of_log, older) if instance.write_log else (None, [of_log, *older])
                    )
                return newest, fault, older
        if fault and stored:
            is_mended = await run(priority, mend_manifest, series, stored, data.paths.basis)
            fault += "; its manifest was uploaded again" * is_mended
        return newest, fault, older


async def _check_copy(
    instance: Instance, newest: Snapshot | None, *, is_restorable: bool
) -> list[str] | None:
    """The problems of a sleeper's local copy. None if the instance is awake or has no copy."""
    try:
        changes: list[str] | None = await instance.ask(m.Audit(newest, is_restorable))
    except Damaged as error:
        return [error.message]
    if changes is not None and (fault := await instance.ask(m.Examine())):
        return [f"{fault}; the next wake restores the newest good snapshot"]
    return None if instance.state.copy is Copy.ABSENT else changes


async def _repair(instance: Instance) -> str:
    try:
        snapshot = await instance.ask(m.Save(Occasion.REPAIR))
    except Damaged as error:
        return f", and {error}"
    return f"; the local copy was saved afresh as {snapshot}"
