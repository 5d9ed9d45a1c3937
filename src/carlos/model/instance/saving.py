"""Takes snapshots, and gets them into the store."""

from dataclasses import replace

from carlos.model.errors import CarlosError, Conflict, Damaged, StoreDown
from carlos.model.instance import local_copy, starting, writes
from carlos.model.instance import messages as m
from carlos.model.instance.state import Copy
from carlos.model.instance.step import Step
from carlos.model.lifecycle import State
from carlos.model.records import Notice
from carlos.model.snapshots import ROUTINE, THIN_EVERY, Occasion, Snapshot
from carlos.model.times import DAY, MINUTE

_UNSAVED_AT_MOST = 5 * MINUTE
_LONGEST_UPLOAD_PAUSE = 15
_MISSED_IF_SUPERSEDED = (Occasion.BACKUP, Occasion.BEFORE_RELEASE, Occasion.BEFORE_MIGRATION)


def note_positions(step: Step) -> None:
    """Move `stored` up to what the store has, and set when unsaved data is next captured."""
    s = step.state
    if s.stored != s.captured and not s.unsent:
        s.stored = s.captured
    if s.unreadable and s.stored >= s.unreadable.position and s.status is s.recorded_status:
        writes.count_as_logged(step, s.unreadable)
    if s.written_at and s.stored >= s.written:
        s.written_at = None
    if s.captured != s.local:
        if s.save_at is None and not s.awaits_survey:
            s.save_at = step.now + _UNSAVED_AT_MOST
    elif s.save_at is not None:
        s.save_at = None


def take_snapshot(step: Step) -> None:
    """Begin a capture if a start or a request waits for one, or a routine one is due."""
    s = step.state
    if s.capture or s.job or s.is_staged or s.is_migrating or not s.is_responsible:
        return
    if isinstance(s.launch, m.Suspend):
        return
    if s.copy is Copy.IN_USE:
        at_rest = None
    elif s.copy is Copy.SOUND and s.sealed and s.is_searched:
        at_rest = s.sealed
    else:
        return
    for_start = s.occasion_for_start
    served = [] if for_start else _requests_for_capture(step, is_at_rest=bool(at_rest))
    occasion = for_start or next((m.occasion_of(one) for one in served), None)
    if occasion is None and not _is_routine_save_due(step, bool(at_rest)):
        return
    if not (for_start or _may_capture(step)):
        return
    if s.append:  # an entry with an earlier moment must not confirm what the snapshot lacks
        step.cancel(s.append if step.is_due(s.append.began + writes.LONGEST_HOLD) else None)
        return
    if occasion is None or occasion in ROUTINE:
        occasion = s.next_occasion or (Occasion.PARK if at_rest else Occasion.ONLINE)
    is_deliberate = occasion not in (*ROUTINE, Occasion.REPAIR)
    capture = m.Capture(
        occasion,
        s.next_number,
        s.local,
        at_rest,
        is_afresh=bool(s.repair_from or s.status.replica),
        is_urgent=bool(for_start or (served and is_deliberate)),
        tickets=frozenset(
            one.ticket for one in served if m.occasion_of(one) in (*ROUTINE, occasion)
        ),
        for_start=s.start.spec if s.start and for_start else None,
        is_forced=s.log_tail is not None,
        moment=writes.next_moment(step),
        size=s.size if at_rest else None,
    )
    s.capture, s.needs_entry = step.begin(capture), not at_rest
    if not (at_rest or s.process is State.SUSPENDED):
        s.local += 1  # the app goes on writing
        s.save_at = step.now + _UNSAVED_AT_MOST


def use_store(step: Step) -> None:
    """Upload the outbox, then verify what was asked for, and then thin old snapshots."""
    s = step.state
    if s.transfer or not s.is_responsible or not (s.outbox or s.requests or s.thin_is_due):
        return
    if s.outbox and step.may_retry(s.transfer_retry):
        if s.unsent:
            is_awaited = any(isinstance(one, m.Save | m.Replace) for one in s.requests)
            s.transfer = step.begin(m.Upload(s.outbox, is_awaited))
        elif s.recorded_status.stored == s.outbox.name:
            s.transfer = step.begin(m.Dequeue(s.outbox))
    if s.transfer or s.unsent or s.status is not s.recorded_status:
        return
    for save in s.asked(m.Save):
        if save.reads_back and save.is_captured and save.snapshot and s.copy is not Copy.ABSENT:
            s.transfer = step.begin(m.Verify(save))
            return
    is_read = s.asked(m.Read) or isinstance(s.job, m.Fetch) or s.append
    if s.thin_is_due and not (is_read or s.status.unsearched or s.closed_by):
        s.transfer, s.thin_is_due = step.begin(m.Thin()), False


def continue_save(step: Step, save: m.Save) -> None:
    s = step.state
    if save.is_captured:
        is_read_back = save.reads_back and save.snapshot and s.copy is not Copy.ABSENT
        if s.is_in_store(save.snapshot) and not is_read_back:
            step.reply(save, save.snapshot)
    elif not (s.knows_outbox and s.is_searched):
        pass
    elif save.occasion is None:
        step.update(save, is_captured=True, snapshot=s.outbox or s.stored_snapshot)
    elif s.is_migrating:
        step.refuse(save, Conflict("a migration is under way", "try again when it has ended"))
    elif not s.is_copy_known or local_copy.wants_fetch(step):
        pass
    elif s.fault and s.copy is Copy.DAMAGED:
        step.refuse(save, Damaged(s.fault))
    elif s.copy is Copy.ABSENT or (save.occasion in ROUTINE and s.captured == s.local):
        step.update(save, is_captured=True, snapshot=s.outbox or s.stored_snapshot)


def record_capture(step: Step, work: m.Capture, captured: m.Captured | None) -> None:
    s = step.state
    s.captured, s.job_retry, s.next_occasion = work.position, None, None
    if s.log_tail and s.log_tail < work.moment:
        s.log_tail = None
    snapshot = captured.snapshot if captured else None
    _note_captured(step, work, snapshot)
    if captured is None or snapshot is None:
        return
    step.amend_contents(captured.contents)
    if captured.damage and not s.damage and captured.is_new:
        step.notify(Notice(at=step.utc, text=_how_to_restore(step, captured.damage)))
    s.damage = captured.damage and f"{captured.damage}; it is saved as it is"
    if snapshot != s.outbox and snapshot.number > s.status.number:
        is_uploading = isinstance(s.transfer, m.Upload) and s.transfer.snapshot == s.outbox
        superseded, s.outbox = s.unsent, snapshot
        if superseded and not is_uploading:
            _note_superseded(step, superseded)
        s.unsent_since = s.unsent_since or snapshot.taken_at
        if s.transfer_retry and (work.at_rest or work.tickets):
            s.transfer_retry = replace(s.transfer_retry, at=step.now)


def record_failed_capture(step: Step, work: m.Capture, error: CarlosError) -> None:
    s = step.state
    s.last_number = work.number  # it may have reached the outbox
    s.sealed = None if isinstance(error, Damaged) else s.sealed
    step.doubt_copy()
    step.note_retry("job_retry", error, local_copy.LONGEST_JOB_PAUSE)
    _refuse_for_lack_of_a_snapshot(step, error)
    if s.start and s.start.spec is work.for_start:
        if s.start.is_alone and s.migrations_for(s.start.spec):
            starting.fail_start(step, s.start, error)
        else:
            step.advance(s.start.stage, has_saved=True)


def _refuse_for_lack_of_a_snapshot(step: Step, error: CarlosError) -> None:
    """A save that only waits for the catalog to name its snapshot is not at stake."""
    for save in step.state.asked(m.Save):
        is_uploaded = save.snapshot and save.snapshot.number <= step.state.status.number
        if save.reads_back or not (save.is_captured and is_uploaded):
            step.refuse(save, error)
    step.refuse_all((m.Replace, m.Leave), error)


def record_upload(step: Step, snapshot: Snapshot) -> None:
    s, status = step.state, step.state.status
    s.thin_is_due |= snapshot.number // THIN_EVERY > status.number // THIN_EVERY
    if status.replica and snapshot.number > status.replica.after:
        step.amend(replica=None)
        s.thin_is_due = True
    step.amend(
        stored=snapshot.name,
        number=max(snapshot.number, status.number),
        drill_due=status.drill_due or step.utc + DAY,
    )
    if s.repair_from and snapshot.number >= s.repair_from:
        s.repair_from = None
    s.transfer_retry = None
    s.unsent_since = s.unsent.taken_at if s.unsent else None
    step.emit(m.Saved(snapshot))
    if s.append_retry:  # a change that was too large for the log is now in its base
        s.append_retry = replace(s.append_retry, at=step.now)


def record_failed_upload(step: Step, work: m.Upload | m.Dequeue, error: CarlosError) -> None:
    s = step.state
    if isinstance(work, m.Upload) and work.snapshot != s.outbox:
        _note_superseded(step, work.snapshot)
    if isinstance(error, Damaged):  # it has left the outbox, and is taken again
        is_first = s.repair_from is None
        s.last_number = max(s.last_number, work.snapshot.number)
        s.outbox = None if s.outbox == work.snapshot else s.outbox
        distrust_store(step)
        if is_first:
            for request in _savers(step):
                step.update(request, is_captured=False)
            return
    step.note_retry("transfer_retry", error, _LONGEST_UPLOAD_PAUSE)
    step.refuse_all(m.Leave, error)
    for request in _savers(step):
        if not request.is_captured or s.is_in_store(request.snapshot):
            continue
        assert request.snapshot is not None
        if m.occasion_of(request) is Occasion.BACKUP and isinstance(error, StoreDown):
            waits = f"snapshot {request.snapshot.number} waits on the box for the store"
            step.refuse(request, StoreDown(error.message, f"{waits}, or for a newer one"))
        else:
            step.refuse(request, error)


def record_failed_read_back(step: Step, request: m.Save, error: CarlosError) -> None:
    if not isinstance(error, Damaged) or request.occasion is Occasion.REPAIR:
        for asked in step.state.asked(m.Save):
            if asked.ticket == request.ticket:
                step.refuse(asked, error)
        return
    step.emit(m.Trouble(f"{error}, so its local copy is being saved afresh"))
    distrust_store(step)
    step.state.next_occasion = Occasion.REPAIR
    step.update(request, occasion=Occasion.REPAIR, is_captured=False)


def distrust_store(step: Step) -> None:
    """The store has lost or damaged something that the next snapshot would build on."""
    s = step.state
    s.local += 1
    s.repair_from, s.acknowledged = s.next_number, s.local
    s.save_at = step.now
    if s.is_logged:
        s.written, s.needs_chain, s.needs_entry = s.local, True, True
    if s.sealed is None or s.copy is not Copy.SOUND:
        step.doubt_copy()


def _requests_for_capture(step: Step, *, is_at_rest: bool) -> list[m.Save | m.Replace]:
    """Those that wait for a snapshot to be taken, with the deliberate ones first."""
    s = step.state
    if not s.requests:
        return []
    if is_at_rest and s.is_copy_awaited:
        replacement = s.replacement
        return [replacement] if replacement and not replacement.is_captured else []
    saves = [save for save in s.asked(m.Save) if save.occasion and not save.is_captured]
    if s.captured == s.local:
        saves = [save for save in saves if save.occasion not in ROUTINE]
    return [*sorted(saves, key=lambda save: save.occasion in ROUTINE)]


def _is_routine_save_due(step: Step, is_at_rest: bool) -> bool:
    s = step.state
    if is_at_rest:
        return s.captured < s.local and not (s.is_copy_awaited or s.is_about_to_open)
    if s.unreadable and s.captured < s.unreadable.position:
        return True
    if s.process is State.SUSPENDED:
        return s.captured < s.local and not s.passes  # the end of that counts as a write
    return bool(s.serving and s.save_at is not None and (s.next_occasion or step.is_due(s.save_at)))


def _may_capture(step: Step) -> bool:
    """A deliberate snapshot gets its chance to be uploaded before another supersedes it."""
    s = step.state
    is_in_the_way = s.unsent and s.unsent.occasion not in ROUTINE and not s.transfer_retry
    return not is_in_the_way and step.may_retry(s.job_retry)


def _note_captured(step: Step, work: m.Capture, snapshot: Snapshot | None) -> None:
    s = step.state
    for request in s.requests:
        if request.ticket in work.tickets:
            step.update(request, is_captured=True, snapshot=snapshot)
    if s.start and s.start.spec is work.for_start:
        step.advance(s.start.stage, has_saved=True)


def _note_superseded(step: Step, snapshot: Snapshot) -> None:
    """The outbox keeps only its newest snapshot, so this one will never reach the store."""
    if snapshot.occasion in _MISSED_IF_SUPERSEDED:
        text = f"{snapshot} ({snapshot.occasion}) gave way to a newer one"
        step.notify(Notice(at=step.utc, text=f"{text} before the store could take it"))
    for request in _savers(step):
        if request.snapshot == snapshot:
            if m.occasion_of(request) in (None, *ROUTINE):
                step.update(request, snapshot=step.state.outbox)
            else:
                step.update(request, is_captured=False, snapshot=None)


def _how_to_restore(step: Step, damage: str) -> str:
    s = step.state
    text = f"{damage}; the app left it so, and it is saved as it is"
    newest = s.outbox or s.stored_snapshot
    if s.replicates:
        text += "; `carlos db restore --at TIME` gives any moment before the damage"
    command = f"carlos db restore --host {s.record.host} --snapshot"
    if newest is None or newest.is_damaged:
        return f"{text}; to go back, choose from `carlos db snapshots` and run `{command} N`"
    return f"{text}; to go back, run `{command} {newest.number}`"


def _savers(step: Step) -> list[m.Save | m.Replace]:
    """The requests that need a snapshot in the store."""
    return [*step.state.asked(m.Save), *step.state.asked(m.Replace)]
