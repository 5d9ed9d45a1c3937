"""One pure function, `step`, decides all that happens to an instance.

A step first records what happened. Then the rules look at the state alone, never at the event,
and start whatever is needed next, until none has more to do. So a save that fails or is cancelled
leaves the data unsaved, a rule starts it again, and nothing has to remember that it is owed.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from carlos.model.errors import (
    CarlosError,
    Closed,
    Conflict,
    Damaged,
    NoGoodCopy,
    NoProcess,
    StoreDown,
    TooLarge,
    Unavailable,
    WakeFailed,
)
from carlos.model.fleet import CUTOFFS_KEPT
from carlos.model.instance import messages as m
from carlos.model.instance.state import (
    COPY_CHANGES,
    OWNERSHIP_CHANGES,
    PROCESS_CHANGES,
    Copy,
    Failure,
    InstanceState,
    Ownership,
    Process,
    Retry,
    Stage,
    Start,
    check,
)
from carlos.model.lifecycle import DEBUG, EARLY, TICK, VISITOR, Cause, Ending, State
from carlos.model.records import FailedChange, FailedStart, LastGood, Notice
from carlos.model.run_spec import RunSpec
from carlos.model.snapshots import ROUTINE, THIN_EVERY, Contents, Occasion, Snapshot
from carlos.model.times import DAY, MINUTE, back_off

W = TypeVar("W", bound=m.Work)

UNSAVED_AT_MOST = 5 * MINUTE
LONGEST_HOLD = 1.8  # seconds that a response waits; a fleet's commit may take it to two
SUSPENDED_AT_MOST = DAY
_FROZEN_WITHIN = 2  # or else it is stopped, because visitors wait meanwhile
BEHIND = "behind"  # as the news for a webhook
_CAUGHT_UP_WITHIN = 1  # after an append this quick, responses wait again
_APPENDS_APART = 1  # while no response waits
_REST_AFTER_APPEND = 4  # times as long as it took, so that large files are not read without end
_LONGEST_REST = 10
_WRITE_ENDS_WITHIN = 0.1  # an append in the middle of a transaction would be wasted
_LONGEST_APPEND_PAUSE = 4
_LAST_ENTRY_RECORDED_AFTER = 10
_LONGEST_UPLOAD_PAUSE = 15
_ATTEMPTS_AT_SHUTDOWN = 3
_STEADY_AFTER = MINUTE  # a crash after so long is not counted as one in a row
_REPLICAS_SPARED = 3
_BAD_REQUEST = 400  # what Django and others answer for a host that they do not allow
_ASKED_WHEN_DUE = (Ending.IDLE, Ending.SHUTDOWN, Ending.COMMAND, Ending.MOVED, *EARLY)
_MISSED_IF_SUPERSEDED = (Occasion.BACKUP, Occasion.BEFORE_RELEASE, Occasion.BEFORE_MIGRATION)
_ENTRIES = (m.Enter, m.Confirm, m.Try)
_WAITING_ON_DATA = (m.Save, m.Replace, m.Examine, m.Audit, m.Read, m.Amend, m.Evict, m.Leave)


def step(state: InstanceState, event: m.Event, now: m.Now) -> tuple[InstanceState, list[m.Effect]]:
    """The state after an event, and the effects to carry out, in order."""
    this = Step(state.clone(), now)
    this.record(event)
    this.plan()
    check(this.s)
    return this.s, this.effects


class Step:
    """One step in the making: a fresh copy of the state, and the effects so far."""

    def __init__(self, state: InstanceState, now: m.Now) -> None:
        self.s = state
        self.now, self.utc = now
        self.effects: list[m.Effect] = []
        self._alarm_at: float | None = None

    # Recording news and requests.

    def record(self, event: m.Event) -> None:
        s = self.s
        match event:
            case m.Done(work, result):
                self._free_slot(work)
                self._record_result(work, result)
            case m.Failed(work, error):
                self._free_slot(work)
                self._record_failure(work, error)
            case m.Cancelled(work):
                self._free_slot(work)
                if isinstance(work, m.Append):
                    self._record_doubtful_append(work)
            case m.Flush():
                s.requests += (replace(event, position=s.written, since=self.now),)
            case m.Request():
                self._record_request(event)
            case m.Withdrawn(ticket):
                s.requests = tuple(one for one in s.requests if one.ticket != ticket)
            case m.Alarm():
                s.alarm_at = None
            case m.Wrote() if s.copy is Copy.IN_USE:
                if s.written <= s.logged:
                    s.append_at = max(s.append_at, self.now + _WRITE_ENDS_WITHIN)
                self._note_write()
                s.written_at = s.written_at or self.utc
            case m.Declared(spec):
                if s.ownership is Ownership.KEPT:
                    self._ownership_to(Ownership.OWNED)
                s.declared, s.record = spec, spec.instance
                self._aim()
            case m.Wake(detail) if s.may_wake and not (s.closed_by or s.is_static):
                self._wake(Cause.NEXT_DUE, detail)
            case m.Sleep(ending) if s.serving:
                self._sleep(s.serving, ending)
            case m.Sleep() if s.process is State.SUSPENDED:
                self._end_suspension()
            case m.Exited() if s.suspended and s.suspended.id == event.process:
                self._end_suspension()
                s.stopped_cleanly = False
            case m.Exited() if s.serving and s.serving.id == event.process:
                self._record_crash(s.serving, event)
            case m.Surveyed(size) if s.awaits_survey:
                s.awaits_survey = False
                if size is not None:
                    self._copy_to(Copy.ABSENT if s.status.dropped else Copy.SOUND)
                    s.size, s.captured, s.knows_outbox = size, s.local, True
            case m.StoreEmptied() if s.is_responsible:
                self._amend(stored=None, replica=None, last_entry=0)
                s.last_entry = 0
                self._distrust_store()
                self._doubt_copy()
                s.awaits_survey = False
            case m.ThinningDue():
                s.thin_is_due = True
            case m.ShutDown():
                s.is_shutting_down = True
                s.job_retry = s.transfer_retry = s.commit_retry = None
            case m.Fenced() if s.ownership is not Ownership.GONE:
                self._ownership_to(Ownership.FENCED)

    def _record_request(self, request: m.Request) -> None:
        s = self.s
        s.requests += (request,)
        if isinstance(request, m.Delete):
            if not (s.is_responsible or s.ownership is Ownership.PURGING):
                return self._refuse(request, Closed())
            if request.purge:
                self._ownership_to(Ownership.PURGING)
            elif s.ownership is not Ownership.KEPT and not isinstance(s.job, m.Purge):
                self._ownership_to(Ownership.DELETING)
            return None
        is_kept = s.ownership is Ownership.KEPT and isinstance(request, _WAITING_ON_DATA)
        if s.is_shutting_down or (s.closed_by and not is_kept):
            return self._refuse(request, Closed())
        if isinstance(request, m.Confirm):
            self._forgive()
        if isinstance(request, _WAITING_ON_DATA):
            self._record_request_for_data(request)
        return None

    def _record_request_for_data(self, request: m.Request) -> None:
        s = self.s
        self._retry_now()
        match request:
            case m.Amend(changes, notice):
                self._amend(**changes)
                if notice:
                    self._notify(Notice(at=self.utc, text=notice))
            case m.Save(occasion=None) | m.Audit() | m.Read() | m.Evict():
                pass  # a check would take a file that has rotted for one that was changed
            case _:
                self._doubt_copy()
        if isinstance(request, m.Save) and request.occasion is Occasion.REPAIR:
            self._distrust_store()
        if not isinstance(request, m.Amend):
            s.awaits_survey = False

    def _record_crash(self, process: Process, exit: m.Exited) -> None:
        s = self.s
        if s.admitted_at is not None and self.now - s.admitted_at >= _STEADY_AFTER:
            s.failures_in_a_row = 0
        reason = f"version {process.spec.version} crashed: it {exit.how}"
        self._note_failure(process.spec, reason, exit.output, crash=True)
        s.serving = None
        self._terminate(process.id)
        if s.draining:  # a stop would hold all visitors until a replaced process has finished
            self._abandon_start()
            self._process_to(State.WAKING)
        else:
            self._stop(Ending.CRASH)

    # Recording the results of work.

    def _free_slot(self, work: m.Work) -> None:
        s = self.s
        for slot in ("launch", "job", "capture", "append", "transfer", "commit"):
            if getattr(s, slot) is work:
                setattr(s, slot, None)
        if work in s.cancelled:
            s.cancelled -= {work}

    def _record_result(self, work: m.Work, result: Any) -> None:
        s = self.s
        match work:
            case m.Commit() if result:
                s.recorded_status, s.recorded_last_good = work.status, work.last_good
                s.commit_retry = None
            case m.Commit():
                self.record(m.Fenced())
            case m.Check() | m.Fetch() | m.Install() if isinstance(result, m.Installed):
                self._record_installation(work, result)
            case m.Check():
                self._record_finding(result)
            case m.Capture():
                self._record_capture(work, result)
            case m.Append():
                self._record_append(work, result)
            case m.Upload(snapshot):
                self._record_upload(snapshot)
            case m.Dequeue(snapshot):
                s.outbox = None if s.outbox == snapshot else s.outbox
                s.transfer_retry = None
            case m.Drain(process):
                s.draining -= {process}
                if not s.suspended:
                    self._terminate(process)
            case m.Suspend() if s.suspended:
                s.suspended_at = self.now
                s.local += 1  # so that a snapshot from before the freeze is not the last
                self._end_awake_period(State.SUSPENDED)
            case m.Resume(process) if s.start and s.suspended:
                s.suspended = s.suspended_at = None
                s.local += 1  # the app may write again
                self._hand_over(replace(s.start, process=process))
            case m.Terminate(process):
                s.ending -= {process}
            case m.Admit() | m.Prepare() | m.Open() | m.Migrate() | m.Launch() if s.start:
                self._record_progress(s.start, work, result)
            case m.KeepMigration():
                s.migrated, s.is_migrating = result, False
            case m.Close():
                self._record_close(result)
            case m.Unstage():
                s.is_staged, s.sealed = False, result
            case m.Search():
                self._record_search(result)
            case m.Verify(request):
                self._reply_if_asked(request, request.snapshot)
            case m.Compare(request):
                self._reply_if_asked(request, result)
            case m.Drop():
                for eviction in s.asked(m.Evict):
                    self._reply(eviction, s.size if result else 0)
                s.size = 0 if result else s.size
                self._doubt_copy()
            case m.Disown() if s.ownership is Ownership.RELEASING:
                self._ownership_to(Ownership.RELEASED)
            case m.Discard() | m.Purge() if s.ownership is not Ownership.FENCED:
                for asked in (*s.asked(m.Leave), *s.asked(m.Delete)):
                    self._reply(asked, result=True)
                self._ownership_to(Ownership.GONE)

    def _record_failure(self, work: m.Work, error: CarlosError) -> None:
        s = self.s
        match work:
            case m.Drain() | m.Terminate() | m.Close() | m.Discard():
                self._record_result(work, None)  # what follows must not depend on tidying up
            case m.Admit() | m.Prepare() | m.Migrate() | m.Launch() | m.Open() | m.KeepMigration():
                if s.start:
                    self._fail_start(s.start, error)
            case m.Suspend() | m.Resume():
                self._emit(m.Trouble(f"its suspended process is given up: {error}"))
                self._end_suspension()
            case m.Append():
                self._record_doubtful_append(work)
                self._note_retry("append_retry", error, _LONGEST_APPEND_PAUSE)
                if isinstance(error, TooLarge) and not (s.capture or s.unsent):
                    s.save_at = self.now
                self._fall_behind(error.message)
            case m.Thin():
                self._emit(m.Trouble(f"its old snapshots could not be removed: {error}"))
            case m.Verify(request):
                self._record_failed_read_back(request, error)
            case m.Upload() | m.Dequeue():
                self._record_failed_upload(work, error)
            case m.Disown():
                self._refuse_all(m.Leave, error)
                if s.ownership is Ownership.RELEASING:
                    self._ownership_to(Ownership.OWNED)
            case m.Purge():
                self._refuse_all(m.Delete, error)
                self._doubt_copy()
            case m.Commit():
                s.recorded_last_good = None  # it may have applied all the same
                self._note_retry("commit_retry", error, _LONGEST_UPLOAD_PAUSE)
                self._refuse_all(_WAITING_ON_DATA, error)
                if s.is_staged or s.recorded_status.unsearched:
                    self._fail_start_for_data(error)
            case m.Capture():
                self._record_failed_capture(work, error)
            case _:
                self._record_failed_job(work, error)

    def _record_progress(self, start: Start, work: m.Work, result: Any) -> None:
        s = self.s
        match work, start.stage:
            case m.Admit(), _:
                self._record_admission(start)
            case m.Prepare(), _ if start.is_alone:
                self._advance(Stage.OPENING)
                self._doubt_copy()
                self._retry_now()
                s.awaits_survey = False
            case m.Open(), Stage.OPENING:
                self._advance(Stage.MIGRATING if s.is_migrating else Stage.LAUNCHING)
            case m.Prepare() | m.Migrate(), _:
                self._advance(Stage.LAUNCHING)
            case m.Launch(), _ if start.is_bare:
                self._advance(Stage.DEBUGGING)
            case m.Launch(), _ if result == _BAD_REQUEST and self._refuses_anew(start.spec):
                spec = start.spec
                error = CarlosError(
                    f"version {spec.version} answered GET {spec.app.health} with 400, "
                    "where it did not before",
                    f"does it allow the host {spec.instance.host}? If 400 is right for that path, "
                    "name another with `carlos apps set --health`",
                )
                self._fail_start(start, error, is_change=True)
            case m.Launch(), _:
                self._advance(Stage.TRYING, probe=result)

    def _record_admission(self, start: Start) -> None:
        s = self.s
        if s.admitted_at is None:
            assert s.woken_by is not None
            s.admitted_at = self.now
            self._emit(m.Woke(*s.woken_by))
        if s.suspended:
            self._advance(Stage.RESUMING)
        elif not (s.serving and s.must_run_alone(start.spec)):
            self._advance(Stage.CLEARING if start.is_alone else Stage.PREPARING)
        elif s.has_open_tick:  # a command came while it was queued
            self._advance(Stage.SAVING)
        else:
            self._process_to(State.WAKING)
            self._withdraw_serving(asks_next_due=False)
            self._advance(Stage.CLEARING, is_alone=True)

    def _record_close(self, sealed: m.Sealed | None) -> None:
        s = self.s
        self._copy_to(Copy.UNCHECKED)
        s.local += 1
        s.is_migrating, s.sealed = False, sealed.fingerprint if sealed else None
        s.is_lagging, s.append_retry, s.unreadable = False, None, None
        if sealed and sealed.contents.has_files:  # so that its loss shows with no snapshot yet
            self._amend_contents(sealed.contents)

    def _record_finding(self, finding: m.Finding) -> None:
        s = self.s
        if not s.knows_outbox:
            s.knows_outbox, s.outbox = True, finding.outbox
            s.unsent_since = s.unsent.taken_at if s.unsent else None
            if s.replicates and finding.has_files and not finding.saved_as:
                s.log_tail = self._next_moment()  # the last box may have logged
        problem, s.size = s.problem, finding.size
        s.finding = finding if finding.fault else None
        if finding.fault:
            self._copy_to(Copy.DAMAGED)
            return self._report_if_new(problem)
        if finding.is_absent:
            self._copy_to(Copy.ABSENT)
            s.captured, s.repair_from = s.local, None
            return None

        self._copy_to(Copy.SOUND)
        s.sealed, s.migrated = finding.fingerprint, finding.migrated
        s.version = s.version or finding.version
        if finding.was_changed:
            text = "its files were changed while it slept; they passed their check and were kept"
            self._notify(Notice(at=self.utc, text=text))
        newest = s.outbox.name if s.outbox else s.status.stored
        if newest or finding.has_files or s.status.holds_data:
            is_captured = newest is not None and finding.saved_as == newest
            is_captured = is_captured and not (s.repair_from or s.status.replica)
        else:
            is_captured = True
        if is_captured and not (s.capture or s.log_tail):
            s.captured = s.local
        elif s.captured == s.local:
            s.local += 1
        return None

    def _record_installation(self, work: m.Work, installed: m.Installed) -> None:
        s, status = self.s, self.s.status
        self._doubt_copy()
        s.local += 1
        s.is_staged = True
        s.finding = s.sealed = s.version = s.written_at = s.damage = None
        if installed.epoch != status.epoch:
            is_unused = status.dropped or installed.notice
            unused = [status.replica.name] if status.replica and is_unused else []
            spared = [*status.spared, *unused][-_REPLICAS_SPARED:]
            self._amend(epoch=installed.epoch, replica=None, drill=None, spared=spared)
        if installed.fetched and not s.outbox:
            self._amend(stored=installed.fetched.name)
        self._amend_contents(installed.contents, dropped=False, log_is_ahead=False)
        if installed.notice:
            self._notify(installed.notice, installed.news)
            s.repair_from = self._next_number()  # the newest snapshot may be what was damaged
        if isinstance(work, m.Install):
            s.next_occasion = Occasion.IMPORTED if work.request.is_import else Occasion.RESTORED
            s.acknowledged = s.local
            self._update(work.request, installed=installed)

    def _record_search(self, found: m.Found) -> None:
        """Count in what a lost box stored before the takeover. Anything later stays cut off."""
        status = self.s.status
        assert status.unsearched is not None
        epoch, lost_at = status.unsearched
        if snapshot := found.snapshot:
            number = snapshot.number
            cutoffs = [
                (ended, number if ended >= epoch else last) for ended, last in status.cutoffs
            ]
            self._amend(stored=snapshot.name, number=number, cutoffs=cutoffs, replica=None)
        elif replica := found.replica:
            self._amend(replica=replica.but(after=status.number, until=lost_at))
        if found.snapshot or found.replica or found.has_log:
            self._amend(dropped=True, holds_data=True, log_is_ahead=found.has_log)
        self._amend(
            unsearched=None,
            log_cutoffs=[*status.log_cutoffs, (epoch, found.last_entry)][-CUTOFFS_KEPT:],
            last_entry=max(status.last_entry, found.last_entry),
        )
        self._doubt_copy()

    def _record_capture(self, work: m.Capture, captured: m.Captured | None) -> None:
        s = self.s
        s.captured, s.job_retry, s.next_occasion = work.position, None, None
        if s.log_tail and s.log_tail < work.moment:
            s.log_tail = None
        snapshot = captured.snapshot if captured else None
        self._note_captured(work, snapshot)
        if captured is None or snapshot is None:
            return
        self._amend_contents(captured.contents)
        if captured.damage and not s.damage and captured.is_new:
            self._notify(Notice(at=self.utc, text=self._how_to_restore(captured.damage)))
        s.damage = captured.damage and f"{captured.damage}; it is saved as it is"
        if snapshot != s.outbox and snapshot.number > s.status.number:
            is_uploading = isinstance(s.transfer, m.Upload) and s.transfer.snapshot == s.outbox
            superseded, s.outbox = s.unsent, snapshot
            if superseded and not is_uploading:
                self._note_superseded(superseded)
            s.unsent_since = s.unsent_since or snapshot.taken_at
            if s.transfer_retry and (work.at_rest or work.tickets):
                s.transfer_retry = replace(s.transfer_retry, at=self.now)

    def _record_failed_capture(self, work: m.Capture, error: CarlosError) -> None:
        s = self.s
        s.last_number = work.number  # it may have reached the outbox
        s.sealed = None if isinstance(error, Damaged) else s.sealed
        self._doubt_copy()
        self._note_retry("job_retry", error, UNSAVED_AT_MOST)
        self._refuse_for_lack_of_a_snapshot(error)
        if s.start and s.start.spec is work.for_start:
            if s.start.is_alone and s.migrations_for(s.start.spec):
                self._fail_start(s.start, error)
            else:
                self._advance(s.start.stage, has_saved=True)

    def _refuse_for_lack_of_a_snapshot(self, error: CarlosError) -> None:
        """A save that only waits for the catalog to name its snapshot is not at stake."""
        for save in self.s.asked(m.Save):
            is_uploaded = save.snapshot and save.snapshot.number <= self.s.status.number
            if save.reads_back or not (save.is_captured and is_uploaded):
                self._refuse(save, error)
        self._refuse_all((m.Replace, m.Leave), error)

    def _record_failed_job(self, work: m.Work, error: CarlosError) -> None:
        s = self.s
        is_fetch, is_hopeless = isinstance(work, m.Fetch), isinstance(error, NoGoodCopy)
        if is_hopeless and s.finding and not s.finding.has_files and s.copy is Copy.DAMAGED:
            self._copy_to(Copy.ABSENT)  # so that it can still move, or be stopped
            s.captured = s.local
        elif not is_hopeless:
            self._doubt_copy()
        if is_hopeless:
            self._amend(log_is_ahead=False)
        may_leave = is_hopeless and s.copy is Copy.ABSENT and not s.status.replica
        self._note_retry("job_retry", error, UNSAVED_AT_MOST)
        for request in s.requests:
            is_replace = isinstance(request, m.Replace)
            if (
                is_fetch
                and is_replace
                and (is_hopeless or s.status.replica or s.status.log_is_ahead)
            ):
                self._update(request, fetch_failed=True)
                self._retry_now()
            elif _is_part_of_leaving(request) and may_leave:
                pass
            elif isinstance(request, _WAITING_ON_DATA) and not request.is_granted:
                self._refuse(request, error)
        if not s.asked(m.Replace):
            self._fail_start_for_data(error)

    def _record_upload(self, snapshot: Snapshot) -> None:
        s, status = self.s, self.s.status
        s.thin_is_due |= snapshot.number // THIN_EVERY > status.number // THIN_EVERY
        if status.replica and snapshot.number > status.replica.after:
            self._amend(replica=None)
            s.thin_is_due = True
        self._amend(
            stored=snapshot.name,
            number=max(snapshot.number, status.number),
            drill_due=status.drill_due or self.utc + DAY,
        )
        if s.repair_from and snapshot.number >= s.repair_from:
            s.repair_from = None
        s.transfer_retry = None
        s.unsent_since = s.unsent.taken_at if s.unsent else None
        self._emit(m.Saved(snapshot))
        if s.append_retry:  # a change that was too large for the log is now in its base
            s.append_retry = replace(s.append_retry, at=self.now)

    def _record_append(self, work: m.Append, appended: m.Appended) -> None:
        s = self.s
        s.append_retry = None
        if appended.has_entry:
            s.log_tail = s.last_entry = work.moment
            s.last_entry_due = s.last_entry_due or self.now + _LAST_ENTRY_RECORDED_AFTER
            self._amend(holds_data=s.status.holds_data or appended.has_files)
        if appended.wants_snapshot and not (s.capture or s.unsent):
            s.save_at = self.now
        if appended.needs_snapshot:
            s.unreadable = work
        else:
            self._count_as_logged(work)

    def _count_as_logged(self, work: m.Append) -> None:
        s = self.s
        s.logged, s.unreadable = work.position, None
        self._rest_after(work)
        s.written_at = work.moment / 1000 if s.written > s.logged else None
        if s.is_lagging and self.now - work.began < _CAUGHT_UP_WITHIN:
            s.is_lagging = False
            self._emit(m.Recovered("its writes reach the store in time again"))

    def _record_doubtful_append(self, work: m.Append) -> None:
        """Record an append whose entry may or may not be in the store.

        Later entries must not build on that chain.
        """
        self.s.log_tail, self.s.needs_chain, self.s.needs_entry = work.moment, True, True
        self._rest_after(work)

    def _rest_after(self, work: m.Append) -> None:
        rest = min(_REST_AFTER_APPEND * (self.now - work.began), _LONGEST_REST)
        self.s.append_at = max(self.s.append_at, self.now + rest)

    def _record_failed_upload(self, work: m.Upload | m.Dequeue, error: CarlosError) -> None:
        s = self.s
        if isinstance(work, m.Upload) and work.snapshot != s.outbox:
            self._note_superseded(work.snapshot)
        if isinstance(error, Damaged):  # it has left the outbox, and is taken again
            is_first = s.repair_from is None
            s.last_number = max(s.last_number, work.snapshot.number)
            s.outbox = None if s.outbox == work.snapshot else s.outbox
            self._distrust_store()
            if is_first:
                for request in self._savers():
                    self._update(request, is_captured=False)
                return
        self._note_retry("transfer_retry", error, _LONGEST_UPLOAD_PAUSE)
        self._refuse_all(m.Leave, error)
        for request in self._savers():
            if not request.is_captured or self._is_in_store(request.snapshot):
                continue
            assert request.snapshot is not None
            if _occasion_of(request) is Occasion.BACKUP and isinstance(error, StoreDown):
                waits = f"snapshot {request.snapshot.number} waits on the box for the store"
                self._refuse(request, StoreDown(error.message, f"{waits}, or for a newer one"))
            else:
                self._refuse(request, error)

    def _record_failed_read_back(self, request: m.Save, error: CarlosError) -> None:
        if not isinstance(error, Damaged) or request.occasion is Occasion.REPAIR:
            for asked in self.s.asked(m.Save):
                if asked.ticket == request.ticket:
                    self._refuse(asked, error)
            return
        self._emit(m.Trouble(f"{error}, so its local copy is being saved afresh"))
        self._distrust_store()
        self.s.next_occasion = Occasion.REPAIR
        self._update(request, occasion=Occasion.REPAIR, is_captured=False)

    # Planning. Each rule is a method, and RULES gives their order.

    def plan(self) -> None:
        s = self.s
        if s.awaits_survey and s.is_down and s.record.hibernate and not (s.requests or s.closed_by):
            return  # the survey's result brings a plan, and a start has thousands of sleepers
        before = None
        while s.__dict__ != before:
            before, self._alarm_at = s.__dict__.copy(), None
            for rule in RULES:
                rule(self)
        if self._alarm_at != s.alarm_at:
            s.alarm_at = self._alarm_at
            self._emit(m.SetAlarm(s.alarm_at))

    def follow_trials(self) -> None:
        """Trials take turns, and each lasts until it is withdrawn."""
        s = self.s
        if not (s.trial or s.requests):
            return
        first = next(iter(s.asked(m.Try)), None)
        if (first and first.ticket) != (s.trial and s.trial.ticket):
            s.trial = first
            self._aim()
            if first:
                self._forgive()

    def forget_replaced_failure(self) -> None:
        if self.s.process is State.FAILED and not self.s.current_failure:
            self._process_to(State.ASLEEP)

    def become_static_site(self) -> None:
        """A static site needs no process, and counts as having answered once it is declared."""
        s = self.s
        if not s.is_static or (s.start and s.start.stage is Stage.RECORDING):
            return
        assert s.spec is not None
        if s.process in (State.WAKING, State.AWAKE):
            self._stop(Ending.COMMAND)
        if not (s.trial or s.spec.has_release(s.last_good.release)):
            self._set_last_good(LastGood(release=s.spec.release))

    def follow_suspension(self) -> None:
        """A suspended process is a cache: whatever it would be in the way of ends it."""
        s = self.s
        if (process := s.suspended) is None or s.draining:
            return
        assert s.spec is not None
        is_wanted = s.spec.app.sleep == "suspend" and s.record.hibernate
        is_in_the_way = s.closed_by or self._replacement() or not process.spec.runs_like(s.spec)
        is_old = s.suspended_at is not None and self._is_due(s.suspended_at + SUSPENDED_AT_MOST)
        if is_in_the_way or is_old or not is_wanted:
            self._end_suspension()
        elif s.suspended_at is None and not s.launch:
            self._freeze(process)

    def answer_entries(self) -> None:
        """Hand the serving process to those who wait for one. All who wait share one wake."""
        s = self.s
        for request in s.requests:
            if request.is_granted or not isinstance(request, _ENTRIES):
                continue
            is_visitor = isinstance(request, m.Enter) and request.door is VISITOR
            failure, has_app = s.current_failure, s.serving or s.suspended
            if s.closed_by and not (is_visitor and s.process in (State.WAKING, State.AWAKE)):
                self._refuse(request, Closed())
            elif isinstance(request, m.Try) and not (s.trial and s.trial.ticket == request.ticket):
                continue
            elif s.is_static and isinstance(request, m.Enter):
                self._refuse(request, NoProcess())
            elif (s.start and s.start.is_bare) or (_is_debugging(request) and not has_app):
                self._answer_without_the_app(request)
            elif s.serving and isinstance(request, m.Enter):
                if is_visitor:
                    self._reply(request, s.serving.id)
                elif not (request.door is TICK and self._holds_back_ticks()):
                    self._grant(request, s.serving.id)
            elif s.is_static or (s.serving and not s.is_outdated):
                if s.is_set_back and s.trouble:
                    self._refuse(request, self._wake_failed(s.trouble))
                elif isinstance(request, m.Try):
                    self._grant(request)
                else:
                    self._reply(request)
            elif failure and not failure.crash and failure.retry_at > self.now:
                self._refuse(request, self._wake_failed(failure))
            elif s.may_wake:
                cause = request.door.wakes_as if isinstance(request, m.Enter) else None
                self._wake(cause or Cause.COMMAND, request.detail)

    def end_debugging(self) -> None:
        s = self.s
        if s.start and s.start.is_bare and not any(map(_is_debugging, s.requests)):
            self._stop(Ending.DEBUGGED)

    def keep_always_on(self) -> None:
        s = self.s
        if s.record.hibernate or not (s.is_down and s.spec) or s.closed_by or s.is_static:
            return
        if (failure := s.current_failure) is None or self._is_due(failure.retry_at):
            self._wake(Cause.ALWAYS_ON, "--no-hibernate")

    def stop_when_closing(self) -> None:
        """Visitors who already wait for a wake still get it, unless that takes too long."""
        s = self.s
        if s.is_down or (ending := s.closed_by) is None:
            if s.cut_at is not None:
                s.cut_at = None
            return
        if s.ownership is Ownership.FENCED and s.cut_at != _CUT:
            s.cut_at = self.now
        elif s.cut_at is None:
            s.cut_at = self.now + s.settings.drain
        assert s.cut_at is not None
        is_late = self._is_due(s.cut_at)
        is_final = s.start and s.start.stage is Stage.RECORDING
        is_awaited = any(not entry.is_granted for entry in s.asked(m.Enter))
        if s.serving or (s.process is State.WAKING and (is_late or not (is_final or is_awaited))):
            self._stop(ending)
        if is_late and s.cut_at != _CUT:
            s.cut_at = _CUT
            self._emit(m.Cut())

    def stop_for_replacement(self) -> None:
        s = self.s
        if s.serving and s.requests and self._replacement() and not s.has_open_tick:
            self._stop(Ending.COMMAND)

    def abandon_outdated_start(self) -> None:
        start, spec = self.s.start, self.s.spec
        if start and spec and start.stage is not Stage.RECORDING and not start.spec.runs_like(spec):
            self._abandon_start()

    def begin_start(self) -> None:
        s = self.s
        if s.start or s.launch or not (s.process is State.WAKING or s.is_outdated):
            return
        assert s.spec is not None
        failure = s.current_failure
        must_wait = failure and (s.serving or not failure.crash)
        if failure and must_wait and not self._is_due(failure.retry_at):
            return
        if s.serving:
            s.start = Start(s.spec, Stage.SAVING, is_alone=False, is_retry=bool(failure))
        elif not (s.ending or isinstance(s.job, m.Open | m.KeepMigration)):
            is_beside = s.suspended or (s.draining and not s.must_run_alone(s.spec))
            s.start = Start(s.spec, Stage.QUEUED, is_alone=not is_beside, is_retry=bool(failure))

    def continue_start(self) -> None:
        s, start = self.s, self.s.start
        if start is None or s.launch:
            return
        spec = start.spec
        match start.stage:
            case Stage.SAVING:
                waits_for_tick = s.has_open_tick and s.must_run_alone(spec)
                if not (self._occasion_for_start() or waits_for_tick):
                    self._advance(Stage.QUEUED)
            case Stage.QUEUED:
                s.launch = self._begin(m.Admit(s.admitted_at is None, needs_slot=not s.suspended))
            case Stage.RESUMING if s.suspended:
                s.launch = self._begin(m.Resume(s.suspended.id))
            case Stage.CLEARING if s.copy is not Copy.IN_USE:
                self._advance(Stage.PREPARING)
            case Stage.PREPARING:
                s.launch = self._begin(m.Prepare(spec))
            case Stage.OPENING if self._may_open(spec):
                self._open(spec)
            case Stage.MIGRATING if self._has_tried_to_record_last_good():
                s.launch = self._begin(m.Migrate(spec, tuple(s.migrations_for(spec))))
            case Stage.LAUNCHING:
                s.launched += 1
                s.launch = self._begin(m.Launch(s.launched, spec, start.is_bare))
                self._advance(Stage.LAUNCHING, process=s.launched)
            case Stage.TRYING if self._is_on_trial(spec):
                for request in s.asked(m.Try)[:1]:
                    if not request.is_granted:
                        self._grant(request)
            case Stage.TRYING:
                self._note_answered(start)
                self._advance(Stage.RECORDING)
            case Stage.RECORDING if self._has_tried_to_record_last_good():
                if not s.is_migrating:
                    self._hand_over(start)
                elif not s.job:
                    s.job = self._begin(m.KeepMigration(spec))

    def close_copy(self) -> None:
        s = self.s
        if s.copy is not Copy.IN_USE or s.job or s.launch or s.has_processes or s.asked(m.Flush):
            return
        if s.process is State.STOPPING or (s.start and s.start.stage is Stage.CLEARING):
            if s.append:
                self._cancel(s.append)
            else:
                s.job = self._begin(m.Close())

    def finish_stop(self) -> None:
        s = self.s
        if s.process is not State.STOPPING or s.launch or s.copy is Copy.IN_USE:
            return
        assert s.stopping is not None
        has_failed = s.stopping[0] in (Ending.FAILED_START, Ending.DEBUGGED)
        self._end_awake_period(State.FAILED if has_failed else State.ASLEEP)

    def cancel_unneeded_work(self) -> None:
        """Nobody waits behind background work on a copy, and a former owner saves nothing."""
        s = self.s
        if not (s.job or s.capture or s.append or s.transfer):
            return
        if s.ownership in (Ownership.FENCED, Ownership.PURGING):
            is_stoppable = isinstance(s.job, m.Search | m.Check | m.Fetch | m.Compare | m.Open)
            self._cancel(s.job if is_stoppable else None, s.capture, s.append, s.transfer)
            return
        if self._is_copy_awaited():
            if isinstance(s.job, m.Compare) or (isinstance(s.job, m.Check) and not s.job.is_urgent):
                self._cancel(s.job)
            capture, replacement = s.capture, self._replacement()
            if capture and capture.at_rest and not capture.for_start:
                is_needed = replacement and replacement.ticket in capture.tickets
                self._cancel(None if is_needed else capture)
        if isinstance(s.job, m.Fetch) and not self._wants_fetch():
            self._cancel(s.job)
        if isinstance(s.transfer, m.Verify) and s.transfer.request not in s.requests:
            self._cancel(s.transfer)

    def make_copy_sound(self) -> None:
        """Find out what the local copy is, and fetch or restore it when that is needed."""
        s = self.s
        if s.job or s.copy is Copy.IN_USE or not s.is_responsible or s.awaits_survey:
            return
        if s.capture and (s.capture.at_rest or s.copy is not Copy.UNCHECKED):
            return
        is_urgent = self._is_copy_awaited()
        work: m.Work
        if s.is_staged:
            if s.status is not s.recorded_status:
                return
            work = m.Unstage()
        elif s.status.unsearched and (is_urgent or self._wants_fetch() or self._wants_snapshots()):
            work = m.Search()
        elif s.recorded_status.unsearched and not s.status.unsearched:
            return  # or a second takeover would search the wrong epoch
        elif s.copy is Copy.UNCHECKED and (is_urgent or not self._is_about_to_open()):
            work = m.Check(is_urgent or bool(s.asked(m.Examine)))
        elif self._wants_fetch():
            work = m.Fetch()
        else:
            return
        if self._may_retry(s.job_retry):
            s.job = self._begin(work)

    def note_positions(self) -> None:
        s = self.s
        if s.stored != s.captured and not s.unsent:
            s.stored = s.captured
        if s.unreadable and s.stored >= s.unreadable.position and s.status is s.recorded_status:
            self._count_as_logged(s.unreadable)
        if s.written_at and s.stored >= s.written:
            s.written_at = None
        if s.captured != s.local:
            if s.save_at is None and not s.awaits_survey:
                s.save_at = self.now + UNSAVED_AT_MOST
        elif s.save_at is not None:
            s.save_at = None
        if (retry := s.job_retry) and s.captured == s.local and self._is_copy_known():
            is_fetch_owed = self._wants_fetch() or isinstance(retry.error, NoGoodCopy)
            if s.copy is Copy.SOUND or (s.copy is Copy.ABSENT and not is_fetch_owed):
                s.job_retry = None
        is_here = s.status.dropped and s.copy in (Copy.SOUND, Copy.IN_USE) and s.is_responsible
        if is_here and not (s.asked(m.Evict) or isinstance(s.job, m.Drop)):
            self._amend(dropped=False)

    def take_snapshot(self) -> None:
        s = self.s
        if s.capture or s.job or s.is_staged or s.is_migrating or not s.is_responsible:
            return
        if isinstance(s.launch, m.Suspend):
            return
        if s.copy is Copy.IN_USE:
            at_rest = None
        elif s.copy is Copy.SOUND and s.sealed and self._is_searched():
            at_rest = s.sealed
        else:
            return
        for_start = self._occasion_for_start()
        served = [] if for_start else self._requests_for_capture(is_at_rest=bool(at_rest))
        occasion = for_start or next((_occasion_of(one) for one in served), None)
        if occasion is None and not self._is_routine_save_due(bool(at_rest)):
            return
        if not (for_start or self._may_capture()):
            return
        if s.append:  # an entry with an earlier moment must not confirm what the snapshot lacks
            self._cancel(s.append if self._is_due(s.append.began + LONGEST_HOLD) else None)
            return
        if occasion is None or occasion in ROUTINE:
            occasion = s.next_occasion or (Occasion.PARK if at_rest else Occasion.ONLINE)
        is_deliberate = occasion not in (*ROUTINE, Occasion.REPAIR)
        capture = m.Capture(
            occasion,
            self._next_number(),
            s.local,
            at_rest,
            is_afresh=bool(s.repair_from or s.status.replica),
            is_urgent=bool(for_start or (served and is_deliberate)),
            tickets=frozenset(
                one.ticket for one in served if _occasion_of(one) in (*ROUTINE, occasion)
            ),
            for_start=s.start.spec if s.start and for_start else None,
            is_forced=s.log_tail is not None,
            moment=self._next_moment(),
            size=s.size if at_rest else None,
        )
        s.capture, s.needs_entry = self._begin(capture), not at_rest
        if not (at_rest or s.process is State.SUSPENDED):
            s.local += 1  # the app goes on writing
            s.save_at = self.now + UNSAVED_AT_MOST

    def append_to_log(self) -> None:
        s = self.s
        if s.append or s.written <= s.logged or not (s.is_logged and s.is_responsible):
            return
        is_awaited = s.confirms and bool(s.asked(m.Flush))
        if (
            s.job
            or s.is_migrating
            or s.unreadable
            or not (is_awaited or s.has_processes or s.launch)
        ):
            return
        if not (is_awaited or self._is_due(s.append_at)):
            return
        if s.append_retry and not self._is_due(s.append_retry.at):
            return
        base = None if s.repair_from else s.stored_snapshot
        follows = max(s.last_entry, s.status.last_entry)
        append = m.Append(
            s.local, self._next_moment(), base, s.needs_chain, s.needs_entry, self.now, follows
        )
        s.append, s.append_at = self._begin(append), self.now + _APPENDS_APART
        s.needs_chain = s.needs_entry = False

    def record_last_entry(self) -> None:
        """Tell the catalog where the log ends, so that a lost end shows. No response waits."""
        s = self.s
        if s.last_entry_due and (s.copy is not Copy.IN_USE or self._is_due(s.last_entry_due)):
            s.last_entry_due = None
            if s.is_responsible:
                self._amend(last_entry=s.last_entry)

    def confirm_writes(self) -> None:
        """Let each response go once the store has what was written before it.

        If responses are not to wait, or cannot, a fleet's catalog hears so before the first goes.
        """
        s = self.s
        may_answer = s.copy is Copy.IN_USE and s.process is not State.SUSPENDED
        wants_to_pass = may_answer and (s.is_lagging or not s.confirms)
        if s.passes and not wants_to_pass:
            s.passes = False
            if s.copy is Copy.IN_USE:
                self._note_write()  # in case one has not been noticed yet
            s.acknowledged = s.local
        if s.settings.is_fleet and s.is_responsible:
            is_confirmed = s.is_confirmed and not wants_to_pass
            self._amend(confirmed_epoch=s.status.epoch if is_confirmed else None)
        is_known = not s.settings.is_fleet or (s.status is s.recorded_status and s.is_responsible)
        if wants_to_pass and is_known and not s.passes:
            s.passes = True
        if s.is_confirmed != (s.unconfirmed_since is None) and not s.awaits_survey:
            s.unconfirmed_since = None if s.is_confirmed else s.written_at or self.utc
        for flush in s.asked(m.Flush) if s.requests else ():
            if s.passes or (s.is_logged and s.logged >= flush.position):
                self._reply(flush)
            elif not s.is_responsible or s.copy is not Copy.IN_USE:
                self._refuse(flush, Closed())
            elif s.append_retry or self._is_due(flush.since + LONGEST_HOLD):
                self._fall_behind("the store is too slow, or its data too large")

    def use_store(self) -> None:
        s = self.s
        if s.transfer or not s.is_responsible or not (s.outbox or s.requests or s.thin_is_due):
            return
        if s.outbox and self._may_retry(s.transfer_retry):
            if s.unsent:
                is_awaited = any(isinstance(one, m.Save | m.Replace) for one in s.requests)
                s.transfer = self._begin(m.Upload(s.outbox, is_awaited))
            elif s.recorded_status.stored == s.outbox.name:
                s.transfer = self._begin(m.Dequeue(s.outbox))
        if s.transfer or s.unsent or s.status is not s.recorded_status:
            return
        for save in s.asked(m.Save):
            if save.reads_back and save.is_captured and save.snapshot and s.copy is not Copy.ABSENT:
                s.transfer = self._begin(m.Verify(save))
                return
        is_read = s.asked(m.Read) or isinstance(s.job, m.Fetch) or s.append
        if s.thin_is_due and not (is_read or s.status.unsearched or s.closed_by):
            s.transfer, s.thin_is_due = self._begin(m.Thin()), False

    def write_catalog(self) -> None:
        s = self.s
        last_good = s.last_good_on_crash or s.last_good
        if s.status is s.recorded_status and last_good is s.recorded_last_good:
            return
        if s.is_responsible and not s.commit and self._may_retry(s.commit_retry):
            s.commit = self._begin(m.Commit(s.status, last_good))

    def answer_requests_for_data(self) -> None:
        s = self.s
        for request in s.requests:
            if request.is_granted or not isinstance(request, _WAITING_ON_DATA):
                continue
            if not s.is_responsible or s.ownership is Ownership.DELETING:
                has_left = s.ownership in (Ownership.RELEASING, Ownership.RELEASED)
                if not (has_left and isinstance(request, m.Leave)):
                    self._refuse(request, Closed())
                continue
            match request:
                case m.Save():
                    self._continue_save(request)
                case m.Replace():
                    self._continue_replacement(request)
                case m.Evict():
                    self._continue_eviction(request)
                case m.Leave():
                    self._continue_leaving(request)
                case m.Amend() if s.status is s.recorded_status:
                    self._reply(request)
                case m.Read() if self._is_searched() and not self._wants_fetch():
                    if not (isinstance(s.transfer, m.Thin) or isinstance(s.job, m.Drop)):
                        self._grant(request)
                case m.Examine() | m.Audit() if s.copy is Copy.IN_USE or self._is_copy_awaited():
                    self._reply(request)
                case m.Examine() if self._is_copy_known():
                    self._reply(request, s.fault)
                case m.Audit() if not (s.job or s.capture or s.is_staged):
                    s.job = self._begin(m.Compare(request))

    def finish_ownership(self) -> None:
        s = self.s
        match s.ownership:
            case Ownership.OWNED:
                pass
            case Ownership.LEAVING if not s.asked(m.Leave):
                self._ownership_to(Ownership.OWNED)
            case Ownership.LEAVING if s.is_idle and s.is_safe:
                self._ownership_to(Ownership.RELEASING)
                s.commit = self._begin(m.Disown())
            case Ownership.RELEASED if not s.job:
                s.job = self._begin(m.Discard())
            case Ownership.DELETING | Ownership.KEPT if s.is_down and not s.commit:
                has_tried = s.job_retry or (self._is_copy_known() and s.copy is Copy.DAMAGED)
                if has_tried or (self._is_copy_known() and s.captured == s.local):
                    self._keep()
                else:
                    s.awaits_survey = s.awaits_survey and not s.requests
            case Ownership.PURGING if s.is_idle and s.asked(m.Delete):
                s.job = self._begin(m.Purge())
            case Ownership.FENCED:
                self._refuse_all(m.Delete, Closed())
                self._refuse_all(m.Leave, Closed())
                if s.is_idle:
                    self._ownership_to(Ownership.GONE)

    # Starting and stopping processes.

    def _aim(self) -> None:
        s = self.s
        if s.declared:
            s.wanted = s.trial.change(s.declared) if s.trial else s.declared
            s.spec = (s.is_set_back and s.fallback) or s.wanted

    def _forgive(self) -> None:
        """Clear the back-off and any failed change, because a person has asked for a start."""
        s = self.s
        # A change that has been withdrawn is forgotten too, but not while another is being made.
        if s.is_set_back or (s.last_good.setback and not (s.start or s.trial)):
            self._set_last_good(s.last_good.but(setback=None))
        if s.current_failure:
            s.failure = None

    def _sleep(self, process: Process, ending: Ending) -> None:
        """Stop a process, or suspend it if `follow_suspension` then finds that it may be."""
        s = self.s
        is_alone = not (s.start or s.draining or s.ending)
        self._stop(ending)
        if (
            is_alone
            and ending is not Ending.LOW_MEMORY
            and s.spec
            and s.spec.app.sleep == "suspend"
        ):
            s.suspended = process

    def _freeze(self, process: Process) -> None:
        """A capture may pause the app, and so thaw it. Only one that was asked for is awaited."""
        s = self.s
        assert s.stopping is not None
        if s.capture is None:
            s.launch = self._begin(m.Suspend(process.id))
        elif not s.capture.tickets:
            self._cancel(s.capture)  # another follows the freeze
        elif self._is_due(s.stopping[1] + _FROZEN_WITHIN):
            self._end_suspension()

    def _end_suspension(self) -> None:
        s = self.s
        if (process := s.suspended) is None:
            return
        s.suspended = s.suspended_at = None
        self._abandon_start()
        self._cancel(s.launch)
        if not s.draining:
            self._terminate(process.id)
        s.local += 1  # it may write as it stops
        if s.process is State.SUSPENDED:
            self._stop(Ending.COMMAND)

    def _end_awake_period(self, state: State) -> None:
        s = self.s
        assert s.stopping is not None
        ending, began = s.stopping
        self._emit(m.Slept(ending, self.now - began))
        s.woken_by = s.admitted_at = s.last_served = s.stopping = None
        self._aim()
        if ending in (Ending.IDLE, *EARLY):
            s.failures_in_a_row = 0
        self._process_to(State.ASLEEP if state is State.FAILED and not s.current_failure else state)

    def _wake(self, cause: Cause, detail: str) -> None:
        self._process_to(State.WAKING)
        self.s.woken_by = cause, detail

    def _answer_without_the_app(self, request: m.Enter | m.Confirm | m.Try) -> None:
        """Open the data for a command alone. A deploy or a restart takes over from that."""
        s, start = self.s, self.s.start
        if not isinstance(request, m.Enter):
            self._abandon_start()
        elif request.door is not DEBUG:
            reason = s.trouble.reason if s.trouble else "a command is running without the app"
            self._refuse(request, WakeFailed(reason, s.trouble.output if s.trouble else "", 1))
        elif s.is_down and s.spec:
            self._wake(Cause.COMMAND, request.detail)
            s.start = Start(s.spec, Stage.QUEUED, is_alone=True, is_retry=True, is_bare=True)
        elif start and start.stage is Stage.DEBUGGING:
            self._grant(request, start.process)

    def _wake_failed(self, failure: Failure) -> WakeFailed:
        return WakeFailed(failure.reason, failure.output, failure.retry_at - self.now)

    def _holds_back_ticks(self) -> bool:
        """Whether new ticks must wait, because a swap, a move or a restore needs the app to stop.

        Otherwise overlapping ticks could keep the instance busy for ever.
        """
        s = self.s
        awaits_swap = s.start is not None and s.must_run_alone(s.start.spec)
        is_leaving = any(not leave.only_if_asleep for leave in s.asked(m.Leave))
        return awaits_swap or is_leaving or self._replacement() is not None

    def _advance(self, stage: Stage, **changes: Any) -> None:
        assert self.s.start is not None
        self.s.start = replace(self.s.start, stage=stage, **changes)

    def _is_about_to_open(self) -> bool:
        start = self.s.start
        return bool(start and start.is_alone and start.stage in (Stage.CLEARING, Stage.PREPARING))

    def _is_opening(self) -> bool:
        start = self.s.start
        return bool(start and start.stage is Stage.OPENING and self.s.copy is not Copy.IN_USE)

    def _may_open(self, spec: RunSpec) -> bool:
        s = self.s
        if s.copy is not Copy.SOUND or not self._is_copy_known() or self._replacement():
            return False
        waits_for_capture = s.capture and (s.capture.at_rest or s.migrations_for(spec))
        return self._is_searched() and not (waits_for_capture or self._occasion_for_start())

    def _open(self, spec: RunSpec) -> None:
        s = self.s
        self._copy_to(Copy.IN_USE)
        s.needs_entry = s.captured < s.local or s.unsent is not None
        stored = s.stored_snapshot  # the clock may have been set back
        s.moment = max(s.moment, s.status.last_entry, stored.taken_at * 1000 if stored else 0)
        self._note_write()
        if s.replicates:
            s.written_at = s.written_at or self.utc
        # The first response will wait for this append, or else it must not slow the start.
        s.append_at = self.now if s.confirms else self.now + _APPENDS_APART
        is_bare = s.start is not None and s.start.is_bare
        s.is_migrating, s.stopped_cleanly = bool(s.migrations_for(spec)) and not is_bare, False
        s.job = self._begin(m.Open(spec))
        if s.is_migrating:
            reason = f"the migration to version {spec.version} was interrupted"
            s.last_good_on_crash = self._set_back_from(spec, reason, "")

    def _has_tried_to_record_last_good(self) -> bool:
        """A catalog that takes no writes, as on a full disk, must not prevent a start."""
        s = self.s
        return bool(s.commit_retry) or s.recorded_last_good is (s.last_good_on_crash or s.last_good)

    def _is_on_trial(self, spec: RunSpec) -> bool:
        """Whether `spec` holds a trial's change that has not been declared yet."""
        s = self.s
        if not (s.trial and s.declared and s.wanted):
            return False
        return s.trial.change(spec).runs_like(spec) and not s.wanted.runs_like(s.declared)

    def _refuses_anew(self, spec: RunSpec) -> bool:
        last_good = self.s.last_good
        is_change = self._is_on_trial(spec) or not spec.has_release(last_good.release)
        return is_change and last_good.healthy_path == spec.app.health

    def _note_answered(self, start: Start) -> None:
        setback, spec = self.s.last_good.setback, start.spec
        self._set_last_good(
            LastGood(
                release=spec.release,
                setback=setback if setback and setback.instead == spec.signature else None,
                healthy_path=None if start.probe == _BAD_REQUEST else spec.app.health,
            )
        )

    def _hand_over(self, start: Start) -> None:
        s = self.s
        assert start.process is not None
        if s.serving:
            self._withdraw_serving(asks_next_due=False)
        self._process_to(State.AWAKE)
        self._emit(m.Serve(start.process, is_first=s.last_served is None))
        s.serving, s.last_served = Process(start.process, start.spec), start.spec
        s.version, s.stopped_cleanly = start.spec.version, False
        s.start = s.failure = None
        self._aim()

    def _fail_start(self, start: Start, error: CarlosError, *, is_change: bool = False) -> None:
        """If a change leaves nothing else to serve, go back to what ran before it."""
        s, spec = self.s, start.spec
        self._abandon_start()
        blames_data = isinstance(error, Unavailable)
        self._note_failure(spec, str(error), error.output, crash=False, blames_data=blames_data)
        if start.is_bare:
            for request in filter(_is_debugging, s.requests):
                self._refuse(request, WakeFailed(str(error), error.output, 1))
            self._stop(Ending.FAILED_START)
            return
        if not start.is_alone:
            s.failed_overlap = spec.signature
            return
        is_change = is_change or s.last_served is not None or bool(s.migrations_for(spec))
        last_good = s.last_good
        if (is_change or s.failed_overlap == spec.signature) and not blames_data:
            last_good = self._set_back_from(spec, str(error), error.output) or last_good
        self._set_last_good(last_good)
        if s.current_failure:
            self._note_failed_start(error)
            self._stop(Ending.FAILED_START)

    def _note_failed_start(self, error: CarlosError) -> None:
        """Store a failure, so that it shows until a start works. A repeat of it writes nothing."""
        last_good = self.s.last_good
        if last_good.failed_start is None or last_good.failed_start.reason != str(error):
            failed = FailedStart(reason=str(error), output=error.output)
            self._set_last_good(last_good.but(failed_start=failed))

    def _fail_start_for_data(self, error: CarlosError) -> None:
        if self.s.start and self._is_opening():
            self._fail_start(self.s.start, error)

    def _note_failure(
        self, spec: RunSpec, reason: str, output: str, *, crash: bool, blames_data: bool = False
    ) -> None:
        s = self.s
        is_same = s.failure is None or s.failure.spec.runs_like(spec)
        s.failures_in_a_row = s.failures_in_a_row + 1 if is_same else 1
        retry_at = self.now + back_off(s.failures_in_a_row)
        s.failure = Failure(spec, reason, output, retry_at, crash, blames_data)
        self._emit(m.Trouble(str(s.failure)))

    def _set_back_from(self, failed: RunSpec, reason: str, output: str) -> LastGood | None:
        """The last good record with `failed` noted as a failed change, or None if no spec is left.

        That record makes the instance go back to the spec that it ran before.
        """
        s = self.s
        assert s.wanted is not None
        # If it is set back already, it is the fallback that failed, perhaps on a new variable.
        fallback = s.last_served if s.is_set_back else s.fallback
        if fallback is None or fallback.runs_like(failed):
            return None
        setback = FailedChange(
            signature=s.wanted.signature, instead=fallback.signature, reason=reason, output=output
        )
        return s.last_good.but(setback=setback)

    def _set_last_good(self, last_good: LastGood) -> None:
        s = self.s
        s.last_good_on_crash = None
        if last_good != s.last_good:
            s.last_good = last_good
            self._aim()

    def _abandon_start(self) -> None:
        s = self.s
        if start := s.start:
            s.start = None
            self._cancel(s.launch, s.job if isinstance(s.job, m.Open) else None)
            if start.process is not None:
                self._terminate(start.process)

    def _stop(self, ending: Ending) -> None:
        s = self.s
        self._process_to(State.STOPPING)
        s.stopping = ending, self.now
        self._abandon_start()
        if s.serving:
            is_fenced = s.ownership is Ownership.FENCED
            self._withdraw_serving(asks_next_due=ending in _ASKED_WHEN_DUE and not is_fenced)

    def _withdraw_serving(self, *, asks_next_due: bool) -> None:
        s = self.s
        assert s.serving is not None
        self._begin(m.Drain(s.serving.id, asks_next_due))
        s.draining |= {s.serving.id}
        s.serving, s.stopped_cleanly = None, True

    def _terminate(self, process: int) -> None:
        self._begin(m.Terminate(process))
        self.s.ending |= {process}

    # The local copy and its snapshots.

    def _doubt_copy(self) -> None:
        if self.s.copy is not Copy.IN_USE:
            self._copy_to(Copy.UNCHECKED)

    def _is_copy_known(self) -> bool:
        s = self.s
        return not (s.copy is Copy.UNCHECKED or s.job or s.is_staged)

    def _is_copy_awaited(self) -> bool:
        """Whether a start, a restore or an import waits for a copy that is at rest."""
        s = self.s
        is_replaced = s.requests and s.copy is not Copy.IN_USE and self._replacement()
        return self._is_opening() or bool(is_replaced)

    def _is_searched(self) -> bool:
        return not (self.s.status.unsearched or self.s.recorded_status.unsearched)

    def _wants_snapshots(self) -> bool:
        return any(isinstance(one, m.Read | m.Save) for one in self.s.requests)

    def _wants_fetch(self) -> bool:
        s = self.s
        if s.copy not in (Copy.ABSENT, Copy.DAMAGED):
            return False
        # Snapshots are what a pull, a backup and an older box read.
        lacks_snapshot = s.copy is Copy.ABSENT and bool(s.status.replica or s.status.log_is_ahead)
        if replacement := self._replacement():
            lacks_files = replacement.keeps_other_files and not s.size
            return not replacement.fetch_failed and (lacks_files or lacks_snapshot)
        if self._is_opening() or (lacks_snapshot and not s.closed_by):
            return True
        if s.copy is Copy.ABSENT or s.finding is None:
            return False
        # A damaged copy is never safe. After a crash, its other files also wait to be saved.
        is_leaving = any(map(_is_part_of_leaving, s.requests))
        return bool(s.finding.unreadable or is_leaving or s.is_shutting_down)

    def _occasion_for_start(self) -> Occasion | None:
        """The snapshot that the start waits for, because a new release will get the data."""
        s, start = self.s, self.s.start
        if start is None or start.has_saved:
            return None
        migrates = bool(s.migrations_for(start.spec))
        is_new = s.version not in (None, start.spec.version)
        # Retries come every minute, and must not push out the deliberate snapshots.
        if start.stage is Stage.SAVING and is_new and not migrates:
            return Occasion.ONLINE if start.is_retry else Occasion.BEFORE_RELEASE
        if not self._is_opening() or self._replacement():
            return None
        if migrates and not start.is_retry and s.version != start.spec.version:
            return Occasion.BEFORE_MIGRATION
        if (migrates or is_new) and s.captured < s.local:
            return Occasion.PARK if migrates or start.is_retry else Occasion.BEFORE_RELEASE
        return None

    def _requests_for_capture(self, *, is_at_rest: bool) -> list[m.Save | m.Replace]:
        """Those that wait for a snapshot to be taken, with the deliberate ones first."""
        s = self.s
        if not s.requests:
            return []
        if is_at_rest and self._is_copy_awaited():
            replacement = self._replacement()
            return [replacement] if replacement and not replacement.is_captured else []
        saves = [save for save in s.asked(m.Save) if save.occasion and not save.is_captured]
        if s.captured == s.local:
            saves = [save for save in saves if save.occasion not in ROUTINE]
        return [*sorted(saves, key=lambda save: save.occasion in ROUTINE)]

    def _note_write(self) -> None:
        self.s.local += 1
        self.s.written = self.s.local

    def _next_moment(self) -> int:
        self.s.moment = max(self.s.moment + 1, int(self.utc * 1000))
        return self.s.moment

    def _fall_behind(self, reason: str) -> None:
        s = self.s
        if s.confirms and not s.is_lagging:
            s.is_lagging = True
            text = f"it is behind, and answers without waiting for the store: {reason}"
            self._emit(m.Trouble(text, BEHIND))

    def _is_routine_save_due(self, is_at_rest: bool) -> bool:
        s = self.s
        if is_at_rest:
            return s.captured < s.local and not (
                self._is_copy_awaited() or self._is_about_to_open()
            )
        if s.unreadable and s.captured < s.unreadable.position:
            return True
        if s.process is State.SUSPENDED:
            return s.captured < s.local and not s.passes  # the end of that counts as a write
        return bool(
            s.serving and s.save_at is not None and (s.next_occasion or self._is_due(s.save_at))
        )

    def _may_capture(self) -> bool:
        """A deliberate snapshot gets its chance to be uploaded before another supersedes it."""
        s = self.s
        is_in_the_way = s.unsent and s.unsent.occasion not in ROUTINE and not s.transfer_retry
        return not is_in_the_way and self._may_retry(s.job_retry)

    def _next_number(self) -> int:
        s = self.s
        replica, newest = s.status.replica, s.capture or s.outbox
        numbers = s.status.number, s.last_number, newest.number if newest else 0
        return max(*numbers, replica.after if replica else 0) + 1

    def _distrust_store(self) -> None:
        """The store has lost or damaged something that the next snapshot would build on."""
        s = self.s
        s.local += 1
        s.repair_from, s.acknowledged = self._next_number(), s.local
        s.save_at = self.now
        if s.is_logged:
            s.written, s.needs_chain, s.needs_entry = s.local, True, True
        if s.sealed is None or s.copy is not Copy.SOUND:
            self._doubt_copy()

    def _note_captured(self, work: m.Capture, snapshot: Snapshot | None) -> None:
        s = self.s
        for request in s.requests:
            if request.ticket in work.tickets:
                self._update(request, is_captured=True, snapshot=snapshot)
        if s.start and s.start.spec is work.for_start:
            self._advance(s.start.stage, has_saved=True)

    def _note_superseded(self, snapshot: Snapshot) -> None:
        """The outbox keeps only its newest snapshot, so this one will never reach the store."""
        if snapshot.occasion in _MISSED_IF_SUPERSEDED:
            text = f"{snapshot} ({snapshot.occasion}) gave way to a newer one"
            self._notify(Notice(at=self.utc, text=f"{text} before the store could take it"))
        for request in self._savers():
            if request.snapshot == snapshot:
                if _occasion_of(request) in (None, *ROUTINE):
                    self._update(request, snapshot=self.s.outbox)
                else:
                    self._update(request, is_captured=False, snapshot=None)

    def _how_to_restore(self, damage: str) -> str:
        s = self.s
        text = f"{damage}; the app left it so, and it is saved as it is"
        newest = s.outbox or s.stored_snapshot
        if s.replicates:
            text += "; `carlos db restore --at TIME` gives any moment before the damage"
        command = f"carlos db restore --host {s.record.host} --snapshot"
        if newest is None or newest.is_damaged:
            return f"{text}; to go back, choose from `carlos db snapshots` and run `{command} N`"
        return f"{text}; to go back, run `{command} {newest.number}`"

    def _savers(self) -> list[m.Save | m.Replace]:
        """The requests that need a snapshot in the store."""
        return [*self.s.asked(m.Save), *self.s.asked(m.Replace)]

    def _is_in_store(self, snapshot: Snapshot | None) -> bool:
        return snapshot is None or self.s.recorded_status.number >= snapshot.number

    # Requests that take several steps.

    def _continue_save(self, save: m.Save) -> None:
        s = self.s
        if save.is_captured:
            is_read_back = save.reads_back and save.snapshot and s.copy is not Copy.ABSENT
            if self._is_in_store(save.snapshot) and not is_read_back:
                self._reply(save, save.snapshot)
        elif not (s.knows_outbox and self._is_searched()):
            pass
        elif save.occasion is None:
            self._update(save, is_captured=True, snapshot=s.outbox or s.stored_snapshot)
        elif s.is_migrating:
            self._refuse(save, Conflict("a migration is under way", "try again when it has ended"))
        elif not self._is_copy_known() or self._wants_fetch():
            pass
        elif s.fault and s.copy is Copy.DAMAGED:
            self._refuse(save, Damaged(s.fault))
        elif s.copy is Copy.ABSENT or (save.occasion in ROUTINE and s.captured == s.local):
            self._update(save, is_captured=True, snapshot=s.outbox or s.stored_snapshot)

    def _replacement(self) -> m.Replace | None:
        """The restore or import whose turn it is."""
        return next((one for one in self.s.asked(m.Replace) if not one.installed), None)

    def _continue_replacement(self, request: m.Replace) -> None:
        s = self.s
        if request.installed:
            if not s.is_staged:
                self._reply(request, (request.snapshot, request.installed.set_aside))
        elif (
            request is not self._replacement()
            or s.copy is Copy.IN_USE
            or s.capture
            or not (self._is_copy_known() and self._is_searched())
            or self._wants_fetch()
        ):
            pass
        elif not request.is_captured:
            if s.copy is not Copy.SOUND:
                snapshot = None if s.finding else s.outbox or s.stored_snapshot
                self._update(request, is_captured=True, snapshot=snapshot)
        elif self._is_in_store(request.snapshot):
            s.job = self._begin(m.Install(request))
            s.local += 1

    def _continue_eviction(self, request: m.Evict) -> None:
        s = self.s
        if isinstance(s.job, m.Drop):
            return
        is_all_verified = s.stored == s.local and s.status.stored == request.verified.name
        if not (s.is_down and s.copy is Copy.SOUND and is_all_verified) or len(s.requests) > 1:
            self._reply(request, 0)
        elif not s.status.dropped:
            self._amend(dropped=True)  # first, so that a missing copy is no surprise after a crash
        elif s.is_idle and s.is_safe:
            s.job = self._begin(m.Drop())

    def _continue_leaving(self, leave: m.Leave) -> None:
        s = self.s
        if s.ownership is Ownership.KEPT:
            self._reply(leave, result=False)
        elif s.ownership is not Ownership.OWNED:
            pass
        elif leave.only_if_asleep and not s.is_down:
            self._reply(leave, result=False)
        elif s.process is not State.WAKING and all(
            one is leave or (isinstance(one, m.Enter | m.Flush) and not one.is_granted)
            for one in s.requests
        ):
            self._ownership_to(Ownership.LEAVING)

    def _keep(self) -> None:
        s = self.s
        if s.ownership is Ownership.DELETING:
            self._ownership_to(Ownership.KEPT)
            s.last_good = s.recorded_last_good = LastGood()
            s.declared = s.wanted = s.spec = s.last_good_on_crash = s.failure = None
        for request in s.asked(m.Delete):
            self._reply(request, result=True)

    # Small steps that the rest share.

    def _ownership_to(self, value: Ownership) -> None:
        self.s.ownership = _changed(self.s.ownership, value, OWNERSHIP_CHANGES)

    def _process_to(self, value: State) -> None:
        self.s.process = _changed(self.s.process, value, PROCESS_CHANGES)

    def _copy_to(self, value: Copy) -> None:
        self.s.copy = _changed(self.s.copy, value, COPY_CHANGES)

    def _amend(self, **changes: Any) -> None:
        """Change the status. It stays the same object if nothing differs, so nothing is written."""
        status = self.s.status
        if any(getattr(status, name) != value for name, value in changes.items()):
            self.s.status = status.but(**changes)

    def _amend_contents(self, contents: Contents, **changes: Any) -> None:
        self._amend(holds_data=contents.has_files, databases=list(contents.databases), **changes)

    def _notify(self, notice: Notice, news: str | None = None) -> None:
        """A line in the log, and a notice that stays until a member dismisses it."""
        if notice not in self.s.status.notices:
            self.s.status = self.s.status.with_notice(notice)
            self._emit(m.Trouble(notice.text, news))

    def _report_if_new(self, problem_before: str | None) -> None:
        if (problem := self.s.problem) and problem != problem_before:
            self._emit(m.Trouble(problem))

    def _note_retry(self, slot: str, error: CarlosError, longest: float) -> None:
        problem, last = self.s.problem, getattr(self.s, slot)
        failures = last.failures + 1 if last else 1
        setattr(
            self.s, slot, Retry(failures, self.now + back_off(failures, longest=longest), error)
        )
        self._report_if_new(problem)

    def _retry_now(self) -> None:
        for slot in ("job_retry", "transfer_retry", "commit_retry"):
            if retry := getattr(self.s, slot):
                setattr(self.s, slot, replace(retry, at=self.now))

    def _may_retry(self, retry: Retry | None) -> bool:
        if retry is None:
            return True
        if self.s.is_shutting_down:
            is_hopeless = isinstance(retry.error, StoreDown | NoGoodCopy)
            return retry.failures < _ATTEMPTS_AT_SHUTDOWN and not is_hopeless
        return self._is_due(retry.at)

    def _is_due(self, at: float) -> bool:
        """Whether that time has come. If it has not, the alarm will ring by then."""
        if at > self.now and (self._alarm_at is None or at < self._alarm_at):
            self._alarm_at = at
        return at <= self.now

    def _emit(self, note: m.Note) -> None:
        self.effects.append(note)

    def _begin(self, work: W) -> W:
        self.effects.append(work)
        return work

    def _cancel(self, *works: m.Work | None) -> None:
        for work in works:
            if work and work not in self.s.cancelled:
                self.s.cancelled |= {work}
                self._emit(m.Cancel(work))

    def _update(self, request: m.Request, **changes: Any) -> None:
        ticket, s = request.ticket, self.s
        s.requests = tuple(replace(r, **changes) if r.ticket == ticket else r for r in s.requests)

    def _grant(self, request: m.Request, result: Any = None) -> None:
        self._update(request, is_granted=True)
        self._emit(m.Reply(request.ticket, result))

    def _reply(self, request: m.Request, result: Any = None) -> None:
        self.record(m.Withdrawn(request.ticket))
        self._emit(m.Reply(request.ticket, result))

    def _reply_if_asked(self, request: m.Request, result: Any) -> None:
        if request in self.s.requests:
            self._reply(request, result)

    def _refuse(self, request: m.Request, error: CarlosError) -> None:
        if isinstance(request, m.Replace) and request.installed:
            message = f"the data has been replaced, but that is not recorded yet: {error.message}"
            error = Unavailable(message, "the box keeps trying, and then serves the new data")
        self.record(m.Withdrawn(request.ticket))
        self._emit(m.Reply(request.ticket, error=error))

    def _refuse_all(self, kinds: type | tuple[type, ...], error: CarlosError) -> None:
        for request in self.s.requests:
            if isinstance(request, kinds) and not request.is_granted:
                self._refuse(request, error)


_CUT = float("-inf")  # as `cut_at`: it has been done

RULES: list[Callable[[Step], None]] = [
    Step.follow_trials,
    Step.forget_replaced_failure,
    Step.become_static_site,
    Step.follow_suspension,
    Step.abandon_outdated_start,
    Step.begin_start,
    Step.answer_entries,
    Step.end_debugging,
    Step.keep_always_on,
    Step.stop_when_closing,
    Step.stop_for_replacement,
    Step.continue_start,
    Step.close_copy,
    Step.finish_stop,
    Step.note_positions,
    Step.record_last_entry,
    Step.cancel_unneeded_work,
    Step.answer_requests_for_data,
    Step.make_copy_sound,
    Step.take_snapshot,
    Step.use_store,
    Step.confirm_writes,
    Step.append_to_log,
    Step.write_catalog,
    Step.finish_ownership,
]

V = TypeVar("V", Ownership, State, Copy)


def _changed(before: V, after: V, allowed: dict[tuple[V, V], str]) -> V:
    if before is not after and (before, after) not in allowed:
        raise AssertionError(f"broken invariant: nothing goes from {before} to {after}")
    return after


def _occasion_of(request: m.Save | m.Replace) -> Occasion | None:
    if isinstance(request, m.Save):
        return request.occasion
    return Occasion.BEFORE_IMPORT if request.is_import else Occasion.BEFORE_RESTORE


def _is_debugging(request: m.Request) -> bool:
    return isinstance(request, m.Enter) and request.door is DEBUG


def _is_part_of_leaving(request: m.Request) -> bool:
    if isinstance(request, m.Save):
        return request.reads_back and request.occasion is not None
    return isinstance(request, m.Leave)
