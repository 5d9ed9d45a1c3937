"""Finding out whether an instance's local copy may be used."""

from dataclasses import replace

from carlos.base.jobs import Priority
from carlos.base.layout import DATABASE_NAME
from carlos.base.tasks import in_thread, uninterrupted
from carlos.model.errors import Damaged, Unreadable
from carlos.model.instance.messages import Finding, Installed, Sealed
from carlos.model.snapshots import Contents, Snapshot
from carlos.storage.installing import finish_installation
from carlos.storage.local import ROTTED, Label, Look
from carlos.storage.services import Data
from carlos.storage.snapshots.examine import compare, examine, settle
from carlos.storage.snapshots.tree import survey

_QUICK_CHECKPOINT = 16 * 2**20  # a longer WAL is left for the app, so that no visitor waits
_DIFFERENCES_SHOWN = 5


async def check(data: Data, sealed: str | None, priority: Priority) -> Finding | Installed:
    """Judge the copy. This reads no data if the copy is as it was when last known to be sound."""
    look, waiting = await in_thread(lambda: (data.local.look(), data.series.waiting()))
    if look.staged:
        return await uninterrupted(finish_installation(data))
    status, state, label = data.status, look.survey, look.label or data.assumed_label
    finding = Finding(state.fingerprint, state.size, state.has_files, next(iter(waiting), None))

    if status.dropped and not state.has_files:
        return replace(finding, is_absent=True)
    if not (state.has_files or status.holds_data):
        if label.epoch < status.epoch or label.contents.has_files or not look.label:
            label = Label(epoch=max(label.epoch, status.epoch), about=label.about)
            await in_thread(data.local.write_label, label)
    elif label.epoch < status.epoch:
        what = "is from before a restore or import" if state.has_files else "is missing"
        return replace(finding, fault=f"the data directory {what}")
    elif look.rot:
        return replace(finding, fault=look.rot)
    elif state.fingerprint not in (label.fingerprint, sealed):
        slept = sealed is not None or bool(label.fingerprint and not look.was_awake)
        # The label knows only of snapshots, and the files may be in the log alone.
        known = replace(label.contents, has_files=label.contents.has_files or status.holds_data)
        run = data.services.jobs.run
        try:
            state = await run(priority, examine, data.paths.data, known, app_ran=not slept)
        except Damaged as error:
            paths = error.paths if isinstance(error, Unreadable) else ()
            return replace(finding, fault=error.message, unreadable=paths)
        look, finding = replace(look, survey=state), replace(finding, was_changed=slept)
    return await uninterrupted(in_thread(_passed, data, look, label, finding))


def _passed(data: Data, look: Look, label: Label, finding: Finding) -> Finding:
    local = data.local
    if local.paths.old_home.exists() and local.move_old_home():
        look = local.look()
    state = look.survey
    # The basis is the local copy of the stored snapshot's manifest. A repair removes it, to show
    # that this snapshot is not to be trusted.
    is_trusted = finding.outbox is not None or local.paths.basis.exists()
    saved_as = label.snapshot if is_trusted and label.fingerprint == state.fingerprint else None
    if look.was_awake and (saved_as or not (state.has_files or data.status.holds_data)):
        local.mark_parked(label)
    return replace(
        finding,
        fingerprint=state.fingerprint,
        size=state.size,
        has_files=state.has_files,
        saved_as=saved_as,
        migrated=label.migrated,
        version=label.about.get("version"),
    )


async def seal(data: Data) -> Sealed | None:
    """Note the files as the app left them, so that a wake can trust them without a check."""
    root = data.paths.data
    state, label = await in_thread(lambda: (survey(root), data.local.label()))
    if not root.is_dir():
        return None
    if state.has_logs:
        state = await data.services.jobs.run(Priority.URGENT, settle, root, _QUICK_CHECKPOINT)
    contents = label.contents if label else Contents()
    is_known = DATABASE_NAME in (*contents.databases, *contents.damaged)
    if label and state.has_database and not is_known:
        databases = (*contents.databases, DATABASE_NAME)
        contents = replace(contents, databases=databases, has_files=True)
        await in_thread(data.local.write_label, label.but(contents=contents))
    return Sealed(state.fingerprint, contents)


async def audit(data: Data, snapshot: Snapshot | None, *, is_restorable: bool) -> list[str]:
    """Hash a sleeper's files against the snapshot that was taken of them, and list the changes.

    A file that has rotted is condemned, so that the next check fails. If no snapshot could
    replace it, this raises Damaged and leaves the copy in use.
    """
    look = await in_thread(data.local.look)
    label, paths = look.label, data.paths
    if not (label and snapshot and label.snapshot == snapshot.name) or look.was_awake:
        return []
    if data.status.dropped and not look.survey.has_files:
        return []
    run = data.services.jobs.run
    differences = await run(Priority.BACKGROUND, compare, paths.data, paths.basis, snapshot)
    is_untouched = label.fingerprint == look.survey.fingerprint
    if rotten := [one.path for one in differences if is_untouched or one.silent]:
        if not is_restorable:
            raise Damaged(f"{rotten[0]} {ROTTED}")
        await in_thread(data.local.condemn, label, rotten[0])
    return [
        f"{one.path} no longer matches {snapshot}, though the app has not run since"
        for one in differences[:_DIFFERENCES_SHOWN]
    ]
