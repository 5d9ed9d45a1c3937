"""One pure function, `step`, decides all that happens to an instance.

A step first records what happened. Then the rules look at the state alone, never at the event,
and start whatever is needed next, until none has more to do. So a save that fails or is cancelled
leaves the data unsaved, a rule starts it again, and nothing has to remember that it is owed.
"""

from collections.abc import Callable

from carlos.model.errors import Closed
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
from carlos.model.instance.recording import record
from carlos.model.instance.state import Copy, InstanceState, Ownership, check
from carlos.model.instance.step import Step


def step(state: InstanceState, event: m.Event, now: m.Now) -> tuple[InstanceState, list[m.Effect]]:
    """The state after an event, and the effects to carry out, in order."""
    this = Step(state.clone(), now)
    record(this, event)
    _plan(this)
    check(this.state)
    return this.state, this.effects


def _plan(step: Step) -> None:
    s = step.state
    if s.awaits_survey and s.is_down and s.record.hibernate and not (s.requests or s.closed_by):
        return  # the survey's result brings a plan, and a start has thousands of sleepers
    before = None
    while s.__dict__ != before:
        before, step.alarm_at = s.__dict__.copy(), None
        for rule in RULES:
            rule(step)
    if step.alarm_at != s.alarm_at:
        s.alarm_at = step.alarm_at
        step.emit(m.SetAlarm(s.alarm_at))


def _cancel_unneeded_work(step: Step) -> None:
    """Nobody waits behind background work on a copy, and a former owner saves nothing."""
    s = step.state
    if not (s.job or s.capture or s.append or s.transfer):
        return
    if s.ownership in (Ownership.FENCED, Ownership.PURGING):
        is_stoppable = isinstance(s.job, m.Search | m.Check | m.Fetch | m.Compare | m.Open)
        step.cancel(s.job if is_stoppable else None, s.capture, s.append, s.transfer)
        return
    if s.is_copy_awaited:
        if isinstance(s.job, m.Compare) or (isinstance(s.job, m.Check) and not s.job.is_urgent):
            step.cancel(s.job)
        capture, replacement = s.capture, s.replacement
        if capture and capture.at_rest and not capture.for_start:
            is_needed = replacement and replacement.ticket in capture.tickets
            step.cancel(None if is_needed else capture)
    if isinstance(s.job, m.Fetch) and not local_copy.wants_fetch(step):
        step.cancel(s.job)
    if isinstance(s.transfer, m.Verify) and s.transfer.request not in s.requests:
        step.cancel(s.transfer)


def _write_catalog(step: Step) -> None:
    s = step.state
    last_good = s.last_good_on_crash or s.last_good
    if s.status is s.recorded_status and last_good is s.recorded_last_good:
        return
    if s.is_responsible and not s.commit and step.may_retry(s.commit_retry):
        s.commit = step.begin(m.Commit(s.status, last_good))


def _answer_requests_for_data(step: Step) -> None:
    s = step.state
    for request in s.requests:
        if request.is_granted or not isinstance(request, m.WAITING_ON_DATA):
            continue
        if not s.is_responsible or s.ownership is Ownership.DELETING:
            has_left = s.ownership in (Ownership.RELEASING, Ownership.RELEASED)
            if not (has_left and isinstance(request, m.Leave)):
                step.refuse(request, Closed())
            continue
        match request:
            case m.Save():
                saving.continue_save(step, request)
            case m.Replace():
                local_copy.continue_replacement(step, request)
            case m.Evict():
                local_copy.continue_eviction(step, request)
            case m.Leave():
                ownership.continue_leaving(step, request)
            case m.Amend() if s.status is s.recorded_status:
                step.reply(request)
            case m.Read() if s.is_searched and not local_copy.wants_fetch(step):
                if not (isinstance(s.transfer, m.Thin) or isinstance(s.job, m.Drop)):
                    step.grant(request)
            case m.Examine() | m.Audit() if s.copy is Copy.IN_USE or s.is_copy_awaited:
                step.reply(request)
            case m.Examine() if s.is_copy_known:
                step.reply(request, s.fault)
            case m.Audit() if not (s.job or s.capture or s.is_staged):
                s.job = step.begin(m.Compare(request))


RULES: list[Callable[[Step], None]] = [
    changes.follow_trials,
    changes.forget_replaced_failure,
    stopping.become_static_site,
    stopping.follow_suspension,
    starting.abandon_outdated_start,
    starting.begin_start,
    entries.answer_entries,
    stopping.end_debugging,
    entries.keep_always_on,
    stopping.stop_when_closing,
    stopping.stop_for_replacement,
    starting.continue_start,
    stopping.close_copy,
    stopping.finish_stop,
    saving.note_positions,
    local_copy.clear_outdated_notes,
    writes.commit_last_entry,
    _cancel_unneeded_work,
    _answer_requests_for_data,
    local_copy.make_copy_sound,
    saving.take_snapshot,
    saving.use_store,
    writes.confirm_writes,
    writes.append_to_log,
    _write_catalog,
    ownership.finish_ownership,
]
