"""Appends an awake instance's writes to the log, and holds responses until they are there."""

from carlos.model.errors import CarlosError, Closed, TooLarge
from carlos.model.instance import messages as m
from carlos.model.instance.state import Copy
from carlos.model.instance.step import Step
from carlos.model.lifecycle import State

LONGEST_HOLD = 1.8  # seconds that a response waits; a fleet's commit may take it to two
_BEHIND = "behind"  # as the news for a webhook
_CAUGHT_UP_WITHIN = 1  # after an append this quick, responses wait again
_APPENDS_APART = 1  # while no response waits
_REST_AFTER_APPEND = 4  # times as long as it took, so that large files are not read without end
_LONGEST_REST = 10
_WRITE_ENDS_WITHIN = 0.1  # an append in the middle of a transaction would be wasted
_LONGEST_APPEND_PAUSE = 4
_LAST_ENTRY_RECORDED_AFTER = 10


def append_to_log(step: Step) -> None:
    """Append unlogged writes: at once if a response waits for them, or else when that is due."""
    s = step.state
    if s.append or s.written <= s.logged or not (s.is_logged and s.is_responsible):
        return
    is_awaited = s.confirms and bool(s.asked(m.Flush))
    if s.job or s.is_migrating or s.unreadable or not (is_awaited or s.has_processes or s.launch):
        return
    if not (is_awaited or step.is_due(s.append_at)):
        return
    if s.append_retry and not step.is_due(s.append_retry.at):
        return
    base = None if s.repair_from else s.stored_snapshot
    follows = max(s.last_entry, s.status.last_entry)
    append = m.Append(
        s.local, next_moment(step), base, s.needs_chain, s.needs_entry, step.now, follows
    )
    s.append, s.append_at = step.begin(append), step.now + _APPENDS_APART
    s.needs_chain = s.needs_entry = False


def commit_last_entry(step: Step) -> None:
    """Tell the catalog where the log ends, so that a lost end shows. No response waits."""
    s = step.state
    if s.last_entry_due and (s.copy is not Copy.IN_USE or step.is_due(s.last_entry_due)):
        s.last_entry_due = None
        if s.is_responsible:
            step.amend(last_entry=s.last_entry)


def confirm_writes(step: Step) -> None:
    """Let each response go once the store has what was written before it.

    If responses are not to wait, or cannot, a fleet's catalog hears so before the first goes.
    """
    s = step.state
    may_answer = s.copy is Copy.IN_USE and s.process is not State.SUSPENDED
    wants_to_pass = may_answer and (s.is_lagging or not s.confirms)
    if s.passes and not wants_to_pass:
        s.passes = False
        if s.copy is Copy.IN_USE:
            _note_write(step)  # in case one has not been noticed yet
        s.acknowledged = s.local
    if s.settings.is_fleet and s.is_responsible:
        is_confirmed = s.is_confirmed and not wants_to_pass
        step.amend(confirmed_epoch=s.status.epoch if is_confirmed else None)
    is_known = not s.settings.is_fleet or (s.status is s.recorded_status and s.is_responsible)
    if wants_to_pass and is_known and not s.passes:
        s.passes = True
    if s.is_confirmed != (s.unconfirmed_since is None) and not s.awaits_survey:
        s.unconfirmed_since = None if s.is_confirmed else s.written_at or step.utc
    for flush in s.asked(m.Flush) if s.requests else ():
        if s.passes or (s.is_logged and s.logged >= flush.position):
            step.reply(flush)
        elif not s.is_responsible or s.copy is not Copy.IN_USE:
            step.refuse(flush, Closed())
        elif s.append_retry or step.is_due(flush.since + LONGEST_HOLD):
            _fall_behind(step, "the store is too slow, or its data too large")


def record_opening(step: Step) -> None:
    """Begin the log of a copy that a process is about to use."""
    s = step.state
    s.needs_entry = s.captured < s.local or s.unsent is not None
    stored = s.stored_snapshot  # the clock may have been set back
    s.moment = max(s.moment, s.status.last_entry, stored.taken_at * 1000 if stored else 0)
    _note_write(step)
    if s.replicates:
        s.written_at = s.written_at or step.utc
    # The first response will wait for this append, or else it must not slow the start.
    s.append_at = step.now if s.confirms else step.now + _APPENDS_APART


def record_write(step: Step) -> None:
    s = step.state
    if s.written <= s.logged:
        s.append_at = max(s.append_at, step.now + _WRITE_ENDS_WITHIN)
    _note_write(step)
    s.written_at = s.written_at or step.utc


def record_append(step: Step, work: m.Append, appended: m.Appended) -> None:
    s = step.state
    s.append_retry = None
    if appended.has_entry:
        s.log_tail = s.last_entry = work.moment
        s.last_entry_due = s.last_entry_due or step.now + _LAST_ENTRY_RECORDED_AFTER
        step.amend(holds_data=s.status.holds_data or appended.has_files)
    if appended.wants_snapshot and not (s.capture or s.unsent):
        s.save_at = step.now
    if appended.needs_snapshot:
        s.unreadable = work
    else:
        count_as_logged(step, work)


def count_as_logged(step: Step, work: m.Append) -> None:
    s = step.state
    s.logged, s.unreadable = work.position, None
    _rest_after(step, work)
    s.written_at = work.moment / 1000 if s.written > s.logged else None
    if s.is_lagging and step.now - work.began < _CAUGHT_UP_WITHIN:
        s.is_lagging = False
        step.emit(m.Recovered("its writes reach the store in time again"))


def record_failed_append(step: Step, work: m.Append, error: CarlosError) -> None:
    s = step.state
    record_doubtful_append(step, work)
    step.note_retry("append_retry", error, _LONGEST_APPEND_PAUSE)
    if isinstance(error, TooLarge) and not (s.capture or s.unsent):
        s.save_at = step.now
    _fall_behind(step, error.message)


def record_doubtful_append(step: Step, work: m.Append) -> None:
    """Record an append whose entry may or may not be in the store.

    Later entries must not build on that chain.
    """
    step.state.log_tail, step.state.needs_chain, step.state.needs_entry = work.moment, True, True
    _rest_after(step, work)


def _rest_after(step: Step, work: m.Append) -> None:
    rest = min(_REST_AFTER_APPEND * (step.now - work.began), _LONGEST_REST)
    step.state.append_at = max(step.state.append_at, step.now + rest)


def _note_write(step: Step) -> None:
    step.state.local += 1
    step.state.written = step.state.local


def next_moment(step: Step) -> int:
    step.state.moment = max(step.state.moment + 1, int(step.utc * 1000))
    return step.state.moment


def _fall_behind(step: Step, reason: str) -> None:
    s = step.state
    if s.confirms and not s.is_lagging:
        s.is_lagging = True
        text = f"it is behind, and answers without waiting for the store: {reason}"
        step.emit(m.Trouble(text, _BEHIND))
