"""Answers those who wait for a process, and wakes the instance for them."""

from carlos.model.errors import Closed, NoProcess, WakeFailed
from carlos.model.instance import messages as m
from carlos.model.instance import stopping
from carlos.model.instance.state import Failure, Stage, Start
from carlos.model.instance.step import Step
from carlos.model.lifecycle import DEBUG, TICK, VISITOR, Cause, State

_ENTRIES = (m.Enter, m.Confirm, m.Try)


def answer_entries(step: Step) -> None:
    """Hand the serving process to those who wait for one. All who wait share one wake."""
    s = step.state
    for request in s.requests:
        if not request.is_granted and isinstance(request, _ENTRIES):
            _answer(step, request)


def keep_always_on(step: Step) -> None:
    s = step.state
    if s.record.hibernate or not (s.is_down and s.spec) or s.closed_by or s.is_static:
        return
    if (failure := s.current_failure) is None or step.is_due(failure.retry_at):
        wake(step, Cause.ALWAYS_ON, "--no-hibernate")


def wake(step: Step, cause: Cause, detail: str) -> None:
    step.process_to(State.WAKING)
    step.state.woken_by = cause, detail


def _answer(step: Step, request: m.Enter | m.Confirm | m.Try) -> None:
    s = step.state
    is_visitor = isinstance(request, m.Enter) and request.door is VISITOR
    failure, has_app = s.current_failure, s.serving or s.suspended
    if s.closed_by and not (is_visitor and s.process in (State.WAKING, State.AWAKE)):
        step.refuse(request, Closed())
    elif isinstance(request, m.Try) and not (s.trial and s.trial.ticket == request.ticket):
        pass  # trials take turns
    elif s.is_static and isinstance(request, m.Enter):
        step.refuse(request, NoProcess())
    elif (s.start and s.start.is_bare) or (m.is_debugging(request) and not has_app):
        _answer_without_the_app(step, request)
    elif s.serving and isinstance(request, m.Enter):
        _let_in(step, request, s.serving.id)
    elif s.is_static or (s.serving and not s.is_outdated):
        _tell_how_it_started(step, request)
    elif failure and not failure.crash and failure.retry_at > step.now:
        step.refuse(request, _wake_failed(step, failure))
    elif s.may_wake:
        cause = request.door.wakes_as if isinstance(request, m.Enter) else None
        wake(step, cause or Cause.COMMAND, request.detail)


def _let_in(step: Step, request: m.Enter, process: int) -> None:
    if request.door is VISITOR:
        step.reply(request, process)
    elif not (request.door is TICK and _holds_back_ticks(step)):
        step.grant(request, process)


def _tell_how_it_started(step: Step, request: m.Request) -> None:
    s = step.state
    if s.is_set_back and s.trouble:
        step.refuse(request, _wake_failed(step, s.trouble))
    elif isinstance(request, m.Try):
        step.grant(request)
    else:
        step.reply(request)


def _answer_without_the_app(step: Step, request: m.Enter | m.Confirm | m.Try) -> None:
    """Open the data for a command alone. A deploy or a restart takes over from that."""
    s, start = step.state, step.state.start
    if not isinstance(request, m.Enter):
        stopping.abandon_start(step)
    elif request.door is not DEBUG:
        reason = s.trouble.reason if s.trouble else "a command is running without the app"
        step.refuse(request, WakeFailed(reason, s.trouble.output if s.trouble else "", 1))
    elif s.is_down and s.spec:
        wake(step, Cause.COMMAND, request.detail)
        s.start = Start(s.spec, Stage.QUEUED, is_alone=True, is_retry=True, is_bare=True)
    elif start and start.stage is Stage.DEBUGGING:
        step.grant(request, start.process)


def _wake_failed(step: Step, failure: Failure) -> WakeFailed:
    return WakeFailed(failure.reason, failure.output, failure.retry_at - step.now)


def _holds_back_ticks(step: Step) -> bool:
    """Whether new ticks must wait, because a swap, a move or a restore needs the app to stop.

    Otherwise overlapping ticks could keep the instance busy for ever.
    """
    s = step.state
    awaits_swap = s.start is not None and s.must_run_alone(s.start.spec)
    is_leaving = any(not leave.only_if_asleep for leave in s.asked(m.Leave))
    return awaits_swap or is_leaving or s.replacement is not None
