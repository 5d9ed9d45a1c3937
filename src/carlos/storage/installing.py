"""Putting another directory in the place of an instance's local copy, or taking the copy away.

A `release:` line is made all or nothing in the same way. Before it runs, a copy of the data is
left ready to install, and the next check installs it unless the migration was kept.
"""

from pathlib import Path

from carlos.base import files
from carlos.base.jobs import Priority
from carlos.base.layout import DATABASE_NAME
from carlos.base.tasks import in_thread, uninterrupted
from carlos.db.journal.journal import DATA_RESTORED
from carlos.model.errors import Damaged, NoGoodCopy, Unavailable
from carlos.model.instance.messages import Finding, Installed, Replace
from carlos.model.records import Notice
from carlos.model.run_spec import RunSpec
from carlos.model.snapshots import Contents, Snapshot
from carlos.model.times import format_time
from carlos.storage.local import Label, Plan
from carlos.storage.log.history import newest_entry, restore_moment
from carlos.storage.services import Data
from carlos.storage.snapshots.exchange import copy_tree, copy_with_databases_of
from carlos.storage.snapshots.replicas import restore_latest
from carlos.storage.snapshots.restore import Restored
from carlos.storage.snapshots.tree import survey

_MIGRATIONS_REMEMBERED = 100


async def fetch(data: Data, finding: Finding | None, *, has_log: bool = True) -> Installed:
    """Restore the latest whole moment that the store has. Raises NoGoodCopy or Unavailable."""
    fault, unreadable = (finding.fault, finding.unreadable) if finding else (None, ())
    with data.services.workspace() as built:
        target = built / ("snapshot" if unreadable else "data")
        try:
            restored = await _restore_latest(data, target, unreadable, has_log=has_log)
        except (Damaged, Unavailable) as error:
            message = f"{fault or 'the data is in the store alone'}, and {error.message}"
            if isinstance(error, Damaged):
                hint = "check the box's --store, or see `carlos db import`"
                raise NoGoodCopy(message, hint) from None
            raise Unavailable(message, error.hint) from None
        label = Label(contents=restored.contents, about=restored.about)
        if unreadable:
            label = await _keep_sound_files(data, built, label, unreadable)
        if notice := _notice_of(data, restored, fault, unreadable):
            return await uninterrupted(_install_anew(data, built, label, notice, DATA_RESTORED))
        return await uninterrupted(_install_fetched(data, built, label, restored))


async def _restore_latest(
    data: Data, target: Path, sound_in: tuple[str, ...], *, has_log: bool
) -> Restored:
    run, status, series = data.services.jobs.run, data.status, data.series
    if replica := status.replica:
        entry = await run(Priority.URGENT, newest_entry, series)
        if entry is None or entry.chain.epoch < replica.epoch:
            highest = max(status.number, replica.after)
            return await run(Priority.URGENT, restore_latest, series, replica, highest, target)
    return await run(
        Priority.URGENT,
        restore_moment,
        series,
        target,
        expected=data.stored,
        sound_in=sound_in,
        has_log=has_log,
    )


async def _keep_sound_files(data: Data, built: Path, old: Label, names: tuple[str, ...]) -> Label:
    """Only the databases that a crash left unreadable go back to the snapshot."""
    run, snapshot, label = data.services.jobs.run, built / "snapshot", await data.label()
    await run(
        Priority.URGENT, copy_with_databases_of, snapshot, names, data.paths.data, built / "data"
    )
    await in_thread(files.remove_tree, snapshot)
    kept = [name for name in label.contents.databases if name not in names]
    restored = [name for name in old.contents.databases if name in names]
    contents = Contents((*kept, *restored), True, label.contents.damaged)
    return Label(contents=contents, about=old.about if DATABASE_NAME in names else label.about)


def _notice_of(
    data: Data, restored: Restored, fault: str | None, unreadable: tuple[str, ...]
) -> str | None:
    snapshot, newest = restored.snapshot, data.status.number
    skipped = f"snapshot {newest} is missing from the store or damaged"
    is_older = restored.moment is None and snapshot.number < newest
    faults = [fault, skipped if is_older and not restored.has_replica else restored.passed_over]
    faults += [skipped] if is_older and restored.has_replica else []
    if not any(faults):
        return None
    notice = f"{' and '.join(filter(None, faults))}, so the data went back to"
    if restored.has_replica:
        notice += " what Litestream had shipped, with other files as of"
    notice += f" {format_time(restored.moment or snapshot.taken_at)}"
    notice += "" if restored.moment else f" (snapshot {snapshot.number})"
    return f"{notice} in {' and '.join(unreadable)} alone" if unreadable else notice


async def _install_fetched(data: Data, built: Path, label: Label, restored: Restored) -> Installed:
    plan = Plan(label=label.but(epoch=data.status.epoch), at=data.services.clock.utc())
    await in_thread(data.local.stage, built, plan)
    snapshot = restored.snapshot if restored.snapshot.number else None
    installed = await finish_installation(data, None if restored.moment else snapshot)
    if installed.fetched and installed.fetched == data.stored and not restored.has_replica:
        await in_thread(data.local.note_fetched, plan.label, installed.fetched, restored.manifest)
    log = restored.moment and f"the log up to {format_time(restored.moment)}"
    sources = filter(None, [snapshot, log, "what Litestream had shipped" * restored.has_replica])
    news = DATA_RESTORED if restored.has_replica else None
    data.log(f"fetched {' and '.join(map(str, sources))} from the store", news)
    return installed


async def install(data: Data, request: Replace, fault: str | None) -> Installed:
    """Put restored or imported data in place. `fault` says why no snapshot holds the old data."""
    built = Path(request.built)
    if request.keeps_other_files:
        run = data.services.jobs.run
        await run(Priority.URGENT, copy_tree, data.paths.data, built / "data", [DATABASE_NAME])
    label = Label(contents=request.contents, about=dict(request.about))
    notice = fault and f"the data was replaced after {fault}"
    return await uninterrupted(_install_anew(data, built, label, notice, None))


async def _install_anew(
    data: Data, built: Path, label: Label, notice: str | None, news: str | None
) -> Installed:
    """Begin a new epoch with `built/data`, and set the old files aside."""
    now, old = data.services.clock.utc(), await in_thread(data.local.look)
    epoch = max(data.status.epoch, old.label.epoch if old.label else 0) + 1
    name = _name_to_set_aside(now) if old.survey.has_files else None
    if notice and name:
        notice += f"; the old files are in {data.paths.set_aside / name}"
    plan = Plan(label=label.but(epoch=epoch), set_aside_as=name, notice=notice, news=news, at=now)
    await in_thread(data.local.stage, built, plan)
    return await finish_installation(data)


async def finish_installation(data: Data, fetched: Snapshot | None = None) -> Installed:
    """Install what is staged. This is safe to repeat until `unstage`."""
    with data.services.workspace() as trash:
        plan = await in_thread(data.local.install, trash)
    return Installed(
        plan.label.epoch,
        plan.label.contents,
        Notice(at=plan.at, text=plan.notice) if plan.notice else None,
        plan.news,
        str(data.paths.set_aside / plan.set_aside_as) if plan.set_aside_as else None,
        fetched,
    )


async def unstage(data: Data) -> str:
    await in_thread(data.local.unstage)
    return (await in_thread(survey, data.paths.data)).fingerprint


async def leave_undo(data: Data) -> None:
    label = (await data.label()).but(fingerprint=None, snapshot=None)
    with data.services.workspace() as built:
        await data.services.jobs.run(Priority.URGENT, copy_tree, data.paths.data, built / "data")
        await in_thread(
            data.local.leave_undo, built, Plan(label=label, at=data.services.clock.utc())
        )


async def keep_migration(data: Data, spec: RunSpec) -> tuple[str, ...]:
    """Returns the ids of the releases whose `release:` lines have now run on the data."""
    label = await data.label()
    done = [*label.migrated, *(release.id for release in spec.migrations_after(label.migrated))]
    # A past migration that was forgotten would run again.
    past = (each.release.id for each in spec.app.past_migrations)
    needed = {*done[-_MIGRATIONS_REMEMBERED:], *past}
    about = label.about | {"migrated": " ".join(filter(needed.__contains__, done))}
    label = label.but(about=about, snapshot=None)
    with data.services.workspace() as trash:
        await in_thread(data.local.write_label, label)
        await in_thread(data.local.discard_undo, trash)
    return label.migrated


async def drop(data: Data) -> bool:
    """Remove the copy for the disk budget, unless it has changed since its snapshot."""
    if not (await in_thread(data.local.look)).is_all_in(data.status.stored):
        return False
    with data.services.workspace() as trash:
        await in_thread(data.local.drop, trash)
    data.log(f"dropped the local copy for the disk budget; {data.stored} is verified in the store")
    return True


async def discard(data: Data) -> None:
    """Remove the copy of a released instance, unless it has changed since its snapshot."""
    look = await in_thread(data.local.look)
    if look.is_all_in(data.status.stored) or not look.survey.has_files:
        await in_thread(data.local.disown, None)


async def set_aside(data: Data) -> None:
    """Move away what this box still has of an instance that has been on another."""
    name = _name_to_set_aside(data.services.clock.utc())
    if data.paths.root.exists() and await in_thread(data.local.disown, name):
        data.log(f"this box's old copy is in {data.paths.set_aside / name}")


def _name_to_set_aside(now: float) -> str:
    return f"{format_time(now).replace(':', '')}-{files.new_id()[:4]}"
