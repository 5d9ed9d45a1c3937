"""Notes in the state what each event says: news, a request, or the outcome of work."""

from dataclasses import replace
from typing import Any

from carlos.model.errors import CarlosError, Closed
from carlos.model.instance import (
    changes,
    entries,
    local_copy,
    ownership,
    saving,
    starting,
    stopping,
    writes,
)
from carlos.model.instance import messages as m
from carlos.model.instance.state import Copy, Ownership
from carlos.model.instance.step import Step
from carlos.model.lifecycle import Cause, State
from carlos.model.records import Notice
from carlos.model.snapshots import Occasion

_LONGEST_COMMIT_PAUSE = 15


def record(step: Step, event: m.Event) -> None:
    s = step.state
    match event:
        case m.Done(work, result):
            _free_slot(step, work)
            _record_result(step, work, result)
        case m.Failed(work, error):
            _free_slot(step, work)
            _record_failure(step, work, error)
        case m.Cancelled(work):
            _free_slot(step, work)
            if isinstance(work, m.Append):
                writes.record_doubtful_append(step, work)
        case m.Flush():
            s.requests += (replace(event, position=s.written, since=step.now),)
        case m.Request():
            _record_request(step, event)
        case m.Withdrawn(ticket):
            step.withdraw(ticket)
        case m.Alarm():
            s.alarm_at = None
        case m.Wrote() if s.copy is Copy.IN_USE:
            writes.record_write(step)
        case m.Declared(spec):
            if s.ownership is Ownership.KEPT:
                step.ownership_to(Ownership.OWNED)
            s.declared, s.record = spec, spec.instance
            changes.aim(step)
        case m.Wake(detail) if s.may_wake and not (s.closed_by or s.is_static):
            entries.wake(step, Cause.NEXT_DUE, detail)
        case m.Sleep(ending) if s.serving:
            stopping.sleep(step, s.serving, ending)
        case m.Sleep() if s.process is State.SUSPENDED:
            stopping.end_suspension(step)
        case m.Exited() if s.suspended and s.suspended.id == event.process:
            stopping.record_exit_while_suspended(step, event)
        case m.Exited() if s.serving and s.serving.id == event.process:
            stopping.record_crash(step, s.serving, event)
        case m.Surveyed(size) if s.awaits_survey:
            s.awaits_survey = False
            if size is not None:
                step.copy_to(Copy.ABSENT if s.status.dropped else Copy.SOUND)
                s.size, s.captured, s.knows_outbox = size, s.local, True
        case m.StoreEmptied() if s.is_responsible:
            step.amend(stored=None, replica=None, last_entry=0)
            s.last_entry = 0
            saving.distrust_store(step)
            step.doubt_copy()
            s.awaits_survey = False
        case m.ThinningDue():
            s.thin_is_due = True
        case m.ShutDown():
            s.is_shutting_down = True
            s.job_retry = s.transfer_retry = s.commit_retry = None
        case m.Fenced() if s.ownership is not Ownership.GONE:
            step.ownership_to(Ownership.FENCED)


def _record_request(step: Step, request: m.Request) -> None:
    s = step.state
    s.requests += (request,)
    if isinstance(request, m.Delete):
        return ownership.record_deletion(step, request)
    is_kept = s.ownership is Ownership.KEPT and isinstance(request, m.WAITING_ON_DATA)
    if s.is_shutting_down or (s.closed_by and not is_kept):
        return step.refuse(request, Closed())
    if isinstance(request, m.Confirm):
        changes.forgive(step)
    if isinstance(request, m.WAITING_ON_DATA):
        _record_request_for_data(step, request)
    return None


def _record_request_for_data(step: Step, request: m.Request) -> None:
    s = step.state
    step.retry_now()
    match request:
        case m.Amend(fields, notice):
            step.amend(**fields)
            if notice:
                step.notify(Notice(at=step.utc, text=notice))
        case m.Save(occasion=None) | m.Audit() | m.Read() | m.Evict():
            pass  # a check would take a file that has rotted for one that was changed
        case _:
            step.doubt_copy()
    if isinstance(request, m.Save) and request.occasion is Occasion.REPAIR:
        saving.distrust_store(step)
    if not isinstance(request, m.Amend):
        s.awaits_survey = False


def _free_slot(step: Step, work: m.Work) -> None:
    s = step.state
    for slot in ("launch", "job", "capture", "append", "transfer", "commit"):
        if getattr(s, slot) is work:
            setattr(s, slot, None)
    if work in s.cancelled:
        s.cancelled -= {work}


def _record_result(step: Step, work: m.Work, result: Any) -> None:
    s = step.state
    match work:
        case m.Commit() if result:
            s.recorded_status, s.recorded_last_good = work.status, work.last_good
            s.commit_retry = None
        case m.Commit():
            record(step, m.Fenced())
        case m.Check() | m.Fetch() | m.Install() if isinstance(result, m.Installed):
            local_copy.record_installation(step, work, result)
        case m.Check():
            local_copy.record_finding(step, result)
        case m.Capture():
            saving.record_capture(step, work, result)
        case m.Append():
            writes.record_append(step, work, result)
        case m.Upload(snapshot):
            saving.record_upload(step, snapshot)
        case m.Dequeue(snapshot):
            s.outbox = None if s.outbox == snapshot else s.outbox
            s.transfer_retry = None
        case m.Drain(process):
            s.draining -= {process}
            if not s.suspended:
                stopping.terminate(step, process)
        case m.Suspend() if s.suspended:
            s.suspended_at = step.now
            s.local += 1  # so that a snapshot from before the freeze is not the last
            stopping.end_awake_period(step, State.SUSPENDED)
        case m.Resume(process) if s.start and s.suspended:
            s.suspended = s.suspended_at = None
            s.local += 1  # the app may write again
            starting.hand_over(step, replace(s.start, process=process))
        case m.Terminate(process):
            s.ending -= {process}
        case m.Admit() | m.Prepare() | m.Open() | m.Migrate() | m.Launch() if s.start:
            starting.record_progress(step, s.start, work, result)
        case m.KeepMigration():
            s.migrated, s.is_migrating = result, False
        case m.Close():
            local_copy.record_close(step, result)
        case m.Unstage():
            s.is_staged, s.sealed = False, result
        case m.Search():
            local_copy.record_search(step, result)
        case m.Verify(request):
            step.reply_if_asked(request, request.snapshot)
        case m.Compare(request):
            step.reply_if_asked(request, result)
        case m.Drop():
            for eviction in s.asked(m.Evict):
                step.reply(eviction, s.size if result else 0)
            s.size = 0 if result else s.size
            step.doubt_copy()
        case m.Disown() if s.ownership is Ownership.RELEASING:
            step.ownership_to(Ownership.RELEASED)
        case m.Discard() | m.Purge() if s.ownership is not Ownership.FENCED:
            for asked in (*s.asked(m.Leave), *s.asked(m.Delete)):
                step.reply(asked, result=True)
            step.ownership_to(Ownership.GONE)


def _record_failure(step: Step, work: m.Work, error: CarlosError) -> None:
    s = step.state
    match work:
        case m.Drain() | m.Terminate() | m.Close() | m.Discard():
            _record_result(step, work, None)  # what follows must not depend on tidying up
        case m.Admit() | m.Prepare() | m.Migrate() | m.Launch() | m.Open() | m.KeepMigration():
            if s.start:
                starting.fail_start(step, s.start, error)
        case m.Suspend() | m.Resume():
            step.emit(m.Trouble(f"its suspended process is given up: {error}"))
            stopping.end_suspension(step)
        case m.Append():
            writes.record_failed_append(step, work, error)
        case m.Thin():
            step.emit(m.Trouble(f"its old snapshots could not be removed: {error}"))
        case m.Verify(request):
            saving.record_failed_read_back(step, request, error)
        case m.Upload() | m.Dequeue():
            saving.record_failed_upload(step, work, error)
        case m.Disown():
            step.refuse_all(m.Leave, error)
            if s.ownership is Ownership.RELEASING:
                step.ownership_to(Ownership.OWNED)
        case m.Purge():
            step.refuse_all(m.Delete, error)
            step.doubt_copy()
        case m.Commit():
            s.recorded_last_good = None  # it may have applied all the same
            step.note_retry("commit_retry", error, _LONGEST_COMMIT_PAUSE)
            step.refuse_all(m.WAITING_ON_DATA, error)
            if s.is_staged or s.recorded_status.unsearched:
                starting.fail_start_for_data(step, error)
        case m.Capture():
            saving.record_failed_capture(step, work, error)
        case _:
            local_copy.record_failed_job(step, work, error)
