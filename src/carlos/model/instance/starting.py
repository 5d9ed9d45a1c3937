"""Takes the start of a process through its stages, until it serves or fails."""

from typing import Any

from carlos.model.errors import CarlosError, Unavailable, WakeFailed
from carlos.model.instance import changes, stopping, writes
from carlos.model.instance import messages as m
from carlos.model.instance.state import Copy, Process, Stage, Start
from carlos.model.instance.step import Step
from carlos.model.lifecycle import Ending, State
from carlos.model.run_spec import RunSpec


def abandon_outdated_start(step: Step) -> None:
    start, spec = step.state.start, step.state.spec
    if start and spec and start.stage is not Stage.RECORDING and not start.spec.runs_like(spec):
        stopping.abandon_start(step)


def begin_start(step: Step) -> None:
    s = step.state
    if s.start or s.launch or not (s.process is State.WAKING or s.is_outdated):
        return
    assert s.spec is not None
    failure = s.current_failure
    must_wait = failure and (s.serving or not failure.crash)
    if failure and must_wait and not step.is_due(failure.retry_at):
        return
    if s.serving:
        s.start = Start(s.spec, Stage.SAVING, is_alone=False, is_retry=bool(failure))
    elif not (s.ending or isinstance(s.job, m.Open | m.KeepMigration)):
        is_beside = s.suspended or (s.draining and not s.must_run_alone(s.spec))
        s.start = Start(s.spec, Stage.QUEUED, is_alone=not is_beside, is_retry=bool(failure))


def continue_start(step: Step) -> None:
    s, start = step.state, step.state.start
    if start is None or s.launch:
        return
    spec = start.spec
    match start.stage:
        case Stage.SAVING:
            waits_for_tick = s.has_open_tick and s.must_run_alone(spec)
            if not (s.occasion_for_start or waits_for_tick):
                step.advance(Stage.QUEUED)
        case Stage.QUEUED:
            s.launch = step.begin(m.Admit(s.admitted_at is None, needs_slot=not s.suspended))
        case Stage.RESUMING if s.suspended:
            s.launch = step.begin(m.Resume(s.suspended.id))
        case Stage.CLEARING if s.copy is not Copy.IN_USE:
            step.advance(Stage.PREPARING)
        case Stage.PREPARING:
            s.launch = step.begin(m.Prepare(spec))
        case Stage.OPENING if _may_open(step, spec):
            _open_copy(step, spec)
        case Stage.MIGRATING if changes.has_tried_to_record_last_good(step):
            s.launch = step.begin(m.Migrate(spec, tuple(s.migrations_for(spec))))
        case Stage.LAUNCHING:
            s.launched += 1
            s.launch = step.begin(m.Launch(s.launched, spec, start.is_bare))
            step.advance(Stage.LAUNCHING, process=s.launched)
        case Stage.TRYING if changes.is_on_trial(step, spec):
            for request in s.asked(m.Try)[:1]:
                if not request.is_granted:
                    step.grant(request)
        case Stage.TRYING:
            changes.note_answered(step, start)
            step.advance(Stage.RECORDING)
        case Stage.RECORDING if changes.has_tried_to_record_last_good(step):
            if not s.is_migrating:
                hand_over(step, start)
            elif not s.job:
                s.job = step.begin(m.KeepMigration(spec))


def record_progress(step: Step, start: Start, work: m.Work, result: Any) -> None:
    s = step.state
    match work, start.stage:
        case m.Admit(), _:
            _record_admission(step, start)
        case m.Prepare(), _ if start.is_alone:
            step.advance(Stage.OPENING)
            step.doubt_copy()
            step.retry_now()
            s.awaits_survey = False
        case m.Open(), Stage.OPENING:
            step.advance(Stage.MIGRATING if s.is_migrating else Stage.LAUNCHING)
        case m.Prepare() | m.Migrate(), _:
            step.advance(Stage.LAUNCHING)
        case m.Launch(), _ if start.is_bare:
            step.advance(Stage.DEBUGGING)
        case m.Launch(), _ if changes.refuses_anew(step, start.spec, result):
            spec = start.spec
            error = CarlosError(
                f"version {spec.version} answered GET {spec.app.health} with 400, "
                "where it did not before",
                f"does it allow the host {spec.instance.host}? If 400 is right for that path, "
                "name another with `carlos apps set --health`",
            )
            fail_start(step, start, error, is_change=True)
        case m.Launch(), _:
            step.advance(Stage.TRYING, probe=result)


def _record_admission(step: Step, start: Start) -> None:
    s = step.state
    if s.admitted_at is None:
        assert s.woken_by is not None
        s.admitted_at = step.now
        step.emit(m.Woke(*s.woken_by))
    if s.suspended:
        step.advance(Stage.RESUMING)
    elif not (s.serving and s.must_run_alone(start.spec)):
        step.advance(Stage.CLEARING if start.is_alone else Stage.PREPARING)
    elif s.has_open_tick:  # a command came while it was queued
        step.advance(Stage.SAVING)
    else:
        step.process_to(State.WAKING)
        stopping.withdraw_serving(step, asks_next_due=False)
        step.advance(Stage.CLEARING, is_alone=True)


def _may_open(step: Step, spec: RunSpec) -> bool:
    s = step.state
    if s.copy is not Copy.SOUND or not s.is_copy_known or s.replacement:
        return False
    waits_for_capture = s.capture and (s.capture.at_rest or s.migrations_for(spec))
    return s.is_searched and not (waits_for_capture or s.occasion_for_start)


def _open_copy(step: Step, spec: RunSpec) -> None:
    s = step.state
    step.copy_to(Copy.IN_USE)
    writes.record_opening(step)
    is_bare = s.start is not None and s.start.is_bare
    s.is_migrating, s.stopped_cleanly = bool(s.migrations_for(spec)) and not is_bare, False
    s.job = step.begin(m.Open(spec))
    if s.is_migrating:
        reason = f"the migration to version {spec.version} was interrupted"
        s.last_good_on_crash = changes.set_back_from(step, spec, reason, "")


def hand_over(step: Step, start: Start) -> None:
    s = step.state
    assert start.process is not None
    if s.serving:
        stopping.withdraw_serving(step, asks_next_due=False)
    step.process_to(State.AWAKE)
    step.emit(m.Serve(start.process, is_first=s.last_served is None))
    s.serving, s.last_served = Process(start.process, start.spec), start.spec
    s.version, s.stopped_cleanly = start.spec.version, False
    s.start = s.failure = None
    changes.aim(step)


def fail_start(step: Step, start: Start, error: CarlosError, *, is_change: bool = False) -> None:
    """If a change leaves nothing else to serve, go back to what ran before it."""
    s, spec = step.state, start.spec
    stopping.abandon_start(step)
    blames_data = isinstance(error, Unavailable)
    changes.note_failure(step, spec, str(error), error.output, crash=False, blames_data=blames_data)
    if start.is_bare:
        for request in filter(m.is_debugging, s.requests):
            step.refuse(request, WakeFailed(str(error), error.output, 1))
        stopping.stop(step, Ending.FAILED_START)
        return
    if not start.is_alone:
        s.failed_overlap = spec.signature
        return
    is_change = is_change or s.last_served is not None or bool(s.migrations_for(spec))
    last_good = s.last_good
    if (is_change or s.failed_overlap == spec.signature) and not blames_data:
        last_good = changes.set_back_from(step, spec, str(error), error.output) or last_good
    changes.set_last_good(step, last_good)
    if s.current_failure:
        changes.note_failed_start(step, error)
        stopping.stop(step, Ending.FAILED_START)


def fail_start_for_data(step: Step, error: CarlosError) -> None:
    if step.state.start and step.state.is_opening:
        fail_start(step, step.state.start, error)
