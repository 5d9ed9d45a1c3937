"""One step in the making, with the small changes that all the rules share."""

from dataclasses import replace
from typing import Any, TypeVar

from carlos.model.errors import CarlosError, NoGoodCopy, StoreDown, Unavailable
from carlos.model.instance import messages as m
from carlos.model.instance.state import (
    COPY_CHANGES,
    OWNERSHIP_CHANGES,
    PROCESS_CHANGES,
    Copy,
    InstanceState,
    Ownership,
    Retry,
    Stage,
)
from carlos.model.lifecycle import State
from carlos.model.records import Notice
from carlos.model.snapshots import Contents
from carlos.model.times import back_off

W = TypeVar("W", bound=m.Work)
V = TypeVar("V", Ownership, State, Copy)

_ATTEMPTS_AT_SHUTDOWN = 3


class Step:
    """A fresh copy of the state, and the effects so far."""

    def __init__(self, state: InstanceState, now: m.Now) -> None:
        self.state = state
        self.now, self.utc = now
        self.effects: list[m.Effect] = []
        self.alarm_at: float | None = None  # the earliest time for which a rule waits

    def emit(self, note: m.Note) -> None:
        self.effects.append(note)

    def begin(self, work: W) -> W:
        self.effects.append(work)
        return work

    def cancel(self, *works: m.Work | None) -> None:
        for work in works:
            if work and work not in self.state.cancelled:
                self.state.cancelled |= {work}
                self.emit(m.Cancel(work))

    def is_due(self, at: float) -> bool:
        """Whether that time has come. If it has not, the alarm will ring by then."""
        if at > self.now and (self.alarm_at is None or at < self.alarm_at):
            self.alarm_at = at
        return at <= self.now

    def update(self, request: m.Request, **changes: Any) -> None:
        ticket, s = request.ticket, self.state
        s.requests = tuple(replace(r, **changes) if r.ticket == ticket else r for r in s.requests)

    def withdraw(self, ticket: int) -> None:
        self.state.requests = tuple(one for one in self.state.requests if one.ticket != ticket)

    def grant(self, request: m.Request, result: Any = None) -> None:
        self.update(request, is_granted=True)
        self.emit(m.Reply(request.ticket, result))

    def reply(self, request: m.Request, result: Any = None) -> None:
        self.withdraw(request.ticket)
        self.emit(m.Reply(request.ticket, result))

    def reply_if_asked(self, request: m.Request, result: Any) -> None:
        if request in self.state.requests:
            self.reply(request, result)

    def refuse(self, request: m.Request, error: CarlosError) -> None:
        if isinstance(request, m.Replace) and request.installed:
            message = f"the data has been replaced, but that is not recorded yet: {error.message}"
            error = Unavailable(message, "the box keeps trying, and then serves the new data")
        self.withdraw(request.ticket)
        self.emit(m.Reply(request.ticket, error=error))

    def refuse_all(self, kinds: type | tuple[type, ...], error: CarlosError) -> None:
        for request in self.state.requests:
            if isinstance(request, kinds) and not request.is_granted:
                self.refuse(request, error)

    def ownership_to(self, value: Ownership) -> None:
        self.state.ownership = _changed(self.state.ownership, value, OWNERSHIP_CHANGES)

    def process_to(self, value: State) -> None:
        self.state.process = _changed(self.state.process, value, PROCESS_CHANGES)

    def copy_to(self, value: Copy) -> None:
        self.state.copy = _changed(self.state.copy, value, COPY_CHANGES)

    def doubt_copy(self) -> None:
        if self.state.copy is not Copy.IN_USE:
            self.copy_to(Copy.UNCHECKED)

    def advance(self, stage: Stage, **changes: Any) -> None:
        assert self.state.start is not None
        self.state.start = replace(self.state.start, stage=stage, **changes)

    def amend(self, **changes: Any) -> None:
        """Change the status. It stays the same object if nothing differs, so nothing is written."""
        status = self.state.status
        if any(getattr(status, name) != value for name, value in changes.items()):
            self.state.status = status.but(**changes)

    def amend_contents(self, contents: Contents, **changes: Any) -> None:
        self.amend(holds_data=contents.has_files, databases=list(contents.databases), **changes)

    def notify(self, notice: Notice, news: str | None = None) -> None:
        """A line in the log, and a notice that stays until a member dismisses it."""
        if notice not in self.state.status.notices:
            self.state.status = self.state.status.with_notice(notice)
            self.emit(m.Trouble(notice.text, news))

    def report_if_new(self, problem_before: str | None) -> None:
        if (problem := self.state.problem) and problem != problem_before:
            self.emit(m.Trouble(problem))

    def note_retry(self, slot: str, error: CarlosError, longest: float) -> None:
        problem, last = self.state.problem, getattr(self.state, slot)
        failures = last.failures + 1 if last else 1
        setattr(
            self.state, slot, Retry(failures, self.now + back_off(failures, longest=longest), error)
        )
        self.report_if_new(problem)

    def retry_now(self) -> None:
        for slot in ("job_retry", "transfer_retry", "commit_retry"):
            if retry := getattr(self.state, slot):
                setattr(self.state, slot, replace(retry, at=self.now))

    def may_retry(self, retry: Retry | None) -> bool:
        if retry is None:
            return True
        if self.state.is_shutting_down:
            is_hopeless = isinstance(retry.error, StoreDown | NoGoodCopy)
            return retry.failures < _ATTEMPTS_AT_SHUTDOWN and not is_hopeless
        return self.is_due(retry.at)


def _changed(before: V, after: V, allowed: dict[tuple[V, V], str]) -> V:
    if before is not after and (before, after) not in allowed:
        raise AssertionError(f"broken invariant: nothing goes from {before} to {after}")
    return after
