"""Checks, fetches, replaces and evicts the local copy of an instance's data."""

from carlos.model.errors import CarlosError, NoGoodCopy
from carlos.model.fleet import CUTOFFS_KEPT
from carlos.model.instance import messages as m
from carlos.model.instance import starting, writes
from carlos.model.instance.state import Copy
from carlos.model.instance.step import Step
from carlos.model.records import Notice
from carlos.model.snapshots import Occasion
from carlos.model.times import MINUTE

LONGEST_JOB_PAUSE = 5 * MINUTE
_REPLICAS_SPARED = 3


def make_copy_sound(step: Step) -> None:
    """Find out what the local copy is, and fetch or restore it when that is needed."""
    s = step.state
    if s.job or s.copy is Copy.IN_USE or not s.is_responsible or s.awaits_survey:
        return
    if s.capture and (s.capture.at_rest or s.copy is not Copy.UNCHECKED):
        return
    is_urgent = s.is_copy_awaited
    work: m.Work
    if s.is_staged:
        if s.status is not s.recorded_status:
            return
        work = m.Unstage()
    elif s.status.unsearched and (is_urgent or wants_fetch(step) or _wants_snapshots(step)):
        work = m.Search()
    elif s.recorded_status.unsearched and not s.status.unsearched:
        return  # or a second takeover would search the wrong epoch
    elif s.copy is Copy.UNCHECKED and (is_urgent or not s.is_about_to_open):
        work = m.Check(is_urgent or bool(s.asked(m.Examine)))
    elif wants_fetch(step):
        work = m.Fetch()
    else:
        return
    if step.may_retry(s.job_retry):
        s.job = step.begin(work)


def clear_outdated_notes(step: Step) -> None:
    """Clear a failed job that is no longer needed, and the note that a present copy was dropped."""
    s = step.state
    if (retry := s.job_retry) and s.captured == s.local and s.is_copy_known:
        is_fetch_owed = wants_fetch(step) or isinstance(retry.error, NoGoodCopy)
        if s.copy is Copy.SOUND or (s.copy is Copy.ABSENT and not is_fetch_owed):
            s.job_retry = None
    is_here = s.status.dropped and s.copy in (Copy.SOUND, Copy.IN_USE) and s.is_responsible
    if is_here and not (s.asked(m.Evict) or isinstance(s.job, m.Drop)):
        step.amend(dropped=False)


def wants_fetch(step: Step) -> bool:
    s = step.state
    if s.copy not in (Copy.ABSENT, Copy.DAMAGED):
        return False
    # Snapshots are what a pull, a backup and an older box read.
    lacks_snapshot = s.copy is Copy.ABSENT and bool(s.status.replica or s.status.log_is_ahead)
    if replacement := s.replacement:
        lacks_files = replacement.keeps_other_files and not s.size
        return not replacement.fetch_failed and (lacks_files or lacks_snapshot)
    if s.is_opening or (lacks_snapshot and not s.closed_by):
        return True
    if s.copy is Copy.ABSENT or s.finding is None:
        return False
    # A damaged copy is never safe. After a crash, its other files also wait to be saved.
    is_leaving = any(map(m.is_part_of_leaving, s.requests))
    return bool(s.finding.unreadable or is_leaving or s.is_shutting_down)


def _wants_snapshots(step: Step) -> bool:
    return any(isinstance(one, m.Read | m.Save) for one in step.state.requests)


def continue_replacement(step: Step, request: m.Replace) -> None:
    s = step.state
    if request.installed:
        if not s.is_staged:
            step.reply(request, (request.snapshot, request.installed.set_aside))
    elif (
        request is not s.replacement
        or s.copy is Copy.IN_USE
        or s.capture
        or not (s.is_copy_known and s.is_searched)
        or wants_fetch(step)
    ):
        pass
    elif not request.is_captured:
        if s.copy is not Copy.SOUND:
            snapshot = None if s.finding else s.outbox or s.stored_snapshot
            step.update(request, is_captured=True, snapshot=snapshot)
    elif s.is_in_store(request.snapshot):
        s.job = step.begin(m.Install(request))
        s.local += 1


def continue_eviction(step: Step, request: m.Evict) -> None:
    s = step.state
    if isinstance(s.job, m.Drop):
        return
    is_all_verified = s.stored == s.local and s.status.stored == request.verified.name
    if not (s.is_down and s.copy is Copy.SOUND and is_all_verified) or len(s.requests) > 1:
        step.reply(request, 0)
    elif not s.status.dropped:
        step.amend(dropped=True)  # first, so that a missing copy is no surprise after a crash
    elif s.is_idle and s.is_safe:
        s.job = step.begin(m.Drop())


def record_close(step: Step, sealed: m.Sealed | None) -> None:
    s = step.state
    step.copy_to(Copy.UNCHECKED)
    s.local += 1
    s.is_migrating, s.sealed = False, sealed.fingerprint if sealed else None
    s.is_lagging, s.append_retry, s.unreadable = False, None, None
    if sealed and sealed.contents.has_files:  # so that its loss shows with no snapshot yet
        step.amend_contents(sealed.contents)


def record_finding(step: Step, finding: m.Finding) -> None:
    s = step.state
    if not s.knows_outbox:
        s.knows_outbox, s.outbox = True, finding.outbox
        s.unsent_since = s.unsent.taken_at if s.unsent else None
        if s.replicates and finding.has_files and not finding.saved_as:
            s.log_tail = writes.next_moment(step)  # the last box may have logged
    problem, s.size = s.problem, finding.size
    s.finding = finding if finding.fault else None
    if finding.fault:
        step.copy_to(Copy.DAMAGED)
        return step.report_if_new(problem)
    if finding.is_absent:
        step.copy_to(Copy.ABSENT)
        s.captured, s.repair_from = s.local, None
        return None

    step.copy_to(Copy.SOUND)
    s.sealed, s.migrated = finding.fingerprint, finding.migrated
    s.version = s.version or finding.version
    if finding.was_changed:
        text = "its files were changed while it slept; they passed their check and were kept"
        step.notify(Notice(at=step.utc, text=text))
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


def record_installation(step: Step, work: m.Work, installed: m.Installed) -> None:
    s, status = step.state, step.state.status
    step.doubt_copy()
    s.local += 1
    s.is_staged = True
    s.finding = s.sealed = s.version = s.written_at = s.damage = None
    if installed.epoch != status.epoch:
        is_unused = status.dropped or installed.notice
        unused = [status.replica.name] if status.replica and is_unused else []
        spared = [*status.spared, *unused][-_REPLICAS_SPARED:]
        step.amend(epoch=installed.epoch, replica=None, drill=None, spared=spared)
    if installed.fetched and not s.outbox:
        step.amend(stored=installed.fetched.name)
    step.amend_contents(installed.contents, dropped=False, log_is_ahead=False)
    if installed.notice:
        step.notify(installed.notice, installed.news)
        s.repair_from = s.next_number  # the newest snapshot may be what was damaged
    if isinstance(work, m.Install):
        s.next_occasion = Occasion.IMPORTED if work.request.is_import else Occasion.RESTORED
        s.acknowledged = s.local
        step.update(work.request, installed=installed)


def record_search(step: Step, found: m.Found) -> None:
    """Count in what a lost box stored before the takeover. Anything later stays cut off."""
    status = step.state.status
    assert status.unsearched is not None
    epoch, lost_at = status.unsearched
    if snapshot := found.snapshot:
        number = snapshot.number
        cutoffs = [(ended, number if ended >= epoch else last) for ended, last in status.cutoffs]
        step.amend(stored=snapshot.name, number=number, cutoffs=cutoffs, replica=None)
    elif replica := found.replica:
        step.amend(replica=replica.but(after=status.number, until=lost_at))
    if found.snapshot or found.replica or found.has_log:
        step.amend(dropped=True, holds_data=True, log_is_ahead=found.has_log)
    step.amend(
        unsearched=None,
        log_cutoffs=[*status.log_cutoffs, (epoch, found.last_entry)][-CUTOFFS_KEPT:],
        last_entry=max(status.last_entry, found.last_entry),
    )
    step.doubt_copy()


def record_failed_job(step: Step, work: m.Work, error: CarlosError) -> None:
    s = step.state
    is_fetch, is_hopeless = isinstance(work, m.Fetch), isinstance(error, NoGoodCopy)
    if is_hopeless and s.finding and not s.finding.has_files and s.copy is Copy.DAMAGED:
        step.copy_to(Copy.ABSENT)  # so that it can still move, or be stopped
        s.captured = s.local
    elif not is_hopeless:
        step.doubt_copy()
    if is_hopeless:
        step.amend(log_is_ahead=False)
    may_leave = is_hopeless and s.copy is Copy.ABSENT and not s.status.replica
    step.note_retry("job_retry", error, LONGEST_JOB_PAUSE)
    for request in s.requests:
        is_replace = isinstance(request, m.Replace)
        if is_fetch and is_replace and (is_hopeless or s.status.replica or s.status.log_is_ahead):
            step.update(request, fetch_failed=True)
            step.retry_now()
        elif m.is_part_of_leaving(request) and may_leave:
            pass
        elif isinstance(request, m.WAITING_ON_DATA) and not request.is_granted:
            step.refuse(request, error)
    if not s.asked(m.Replace):
        starting.fail_start_for_data(step, error)
