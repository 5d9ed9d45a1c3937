"""Stops and suspends an instance's processes."""

from carlos.model.instance import changes
from carlos.model.instance import messages as m
from carlos.model.instance.state import Copy, Ownership, Process, Stage
from carlos.model.instance.step import Step
from carlos.model.lifecycle import EARLY, Ending, State
from carlos.model.records import LastGood
from carlos.model.times import DAY, MINUTE

_SUSPENDED_AT_MOST = DAY
_FROZEN_WITHIN = 2  # or else it is stopped, because visitors wait meanwhile
_STEADY_AFTER = MINUTE  # a crash after so long is not counted as one in a row
_ASKED_WHEN_DUE = (Ending.IDLE, Ending.SHUTDOWN, Ending.COMMAND, Ending.MOVED, *EARLY)
_CUT = float("-inf")  # as `cut_at`: it has been done


def become_static_site(step: Step) -> None:
    """A static site needs no process, and counts as having answered once it is declared."""
    s = step.state
    if not s.is_static or (s.start and s.start.stage is Stage.RECORDING):
        return
    assert s.spec is not None
    if s.process in (State.WAKING, State.AWAKE):
        stop(step, Ending.COMMAND)
    if not (s.trial or s.spec.has_release(s.last_good.release)):
        changes.set_last_good(step, LastGood(release=s.spec.release))


def follow_suspension(step: Step) -> None:
    """A suspended process is a cache: whatever it would be in the way of ends it."""
    s = step.state
    if (process := s.suspended) is None or s.draining:
        return
    assert s.spec is not None
    is_wanted = s.spec.app.sleep == "suspend" and s.record.hibernate
    is_in_the_way = s.closed_by or s.replacement or not process.spec.runs_like(s.spec)
    is_old = s.suspended_at is not None and step.is_due(s.suspended_at + _SUSPENDED_AT_MOST)
    if is_in_the_way or is_old or not is_wanted:
        end_suspension(step)
    elif s.suspended_at is None and not s.launch:
        _freeze(step, process)


def end_debugging(step: Step) -> None:
    s = step.state
    if s.start and s.start.is_bare and not any(map(m.is_debugging, s.requests)):
        stop(step, Ending.DEBUGGED)


def stop_when_closing(step: Step) -> None:
    """Visitors who already wait for a wake still get it, unless that takes too long."""
    s = step.state
    if s.is_down or (ending := s.closed_by) is None:
        if s.cut_at is not None:
            s.cut_at = None
        return
    if s.ownership is Ownership.FENCED and s.cut_at != _CUT:
        s.cut_at = step.now
    elif s.cut_at is None:
        s.cut_at = step.now + s.settings.drain
    assert s.cut_at is not None
    is_late = step.is_due(s.cut_at)
    is_final = s.start and s.start.stage is Stage.RECORDING
    is_awaited = any(not entry.is_granted for entry in s.asked(m.Enter))
    if s.serving or (s.process is State.WAKING and (is_late or not (is_final or is_awaited))):
        stop(step, ending)
    if is_late and s.cut_at != _CUT:
        s.cut_at = _CUT
        step.emit(m.Cut())


def stop_for_replacement(step: Step) -> None:
    s = step.state
    if s.serving and s.requests and s.replacement and not s.has_open_tick:
        stop(step, Ending.COMMAND)


def close_copy(step: Step) -> None:
    s = step.state
    if s.copy is not Copy.IN_USE or s.job or s.launch or s.has_processes or s.asked(m.Flush):
        return
    if s.process is State.STOPPING or (s.start and s.start.stage is Stage.CLEARING):
        if s.append:
            step.cancel(s.append)
        else:
            s.job = step.begin(m.Close())


def finish_stop(step: Step) -> None:
    s = step.state
    if s.process is not State.STOPPING or s.launch or s.copy is Copy.IN_USE:
        return
    assert s.stopping is not None
    has_failed = s.stopping[0] in (Ending.FAILED_START, Ending.DEBUGGED)
    end_awake_period(step, State.FAILED if has_failed else State.ASLEEP)


def record_crash(step: Step, process: Process, exit: m.Exited) -> None:
    s = step.state
    if s.admitted_at is not None and step.now - s.admitted_at >= _STEADY_AFTER:
        s.failures_in_a_row = 0
    reason = f"version {process.spec.version} crashed: it {exit.how}"
    changes.note_failure(step, process.spec, reason, exit.output, crash=True)
    s.serving = None
    terminate(step, process.id)
    if s.draining:  # a stop would hold all visitors until a replaced process has finished
        abandon_start(step)
        step.process_to(State.WAKING)
    else:
        stop(step, Ending.CRASH)


def record_exit_while_suspended(step: Step, exit: m.Exited) -> None:
    step.emit(m.Trouble(f"its suspended process {exit.how}, so the next wake is a start"))
    end_suspension(step)
    step.state.stopped_cleanly = False


def sleep(step: Step, process: Process, ending: Ending) -> None:
    """Stop a process, or suspend it if `follow_suspension` then finds that it may be."""
    s = step.state
    is_alone = not (s.start or s.draining or s.ending)
    stop(step, ending)
    if is_alone and ending is not Ending.LOW_MEMORY and s.spec and s.spec.app.sleep == "suspend":
        s.suspended = process


def _freeze(step: Step, process: Process) -> None:
    """A capture may pause the app, and so thaw it. Only one that was asked for is awaited."""
    s = step.state
    assert s.stopping is not None
    if s.capture is None:
        s.launch = step.begin(m.Suspend(process.id))
    elif not s.capture.tickets:
        step.cancel(s.capture)  # another follows the freeze
    elif step.is_due(s.stopping[1] + _FROZEN_WITHIN):
        end_suspension(step)


def end_suspension(step: Step) -> None:
    s = step.state
    if (process := s.suspended) is None:
        return
    s.suspended = s.suspended_at = None
    abandon_start(step)
    step.cancel(s.launch)
    if not s.draining:
        terminate(step, process.id)
    s.local += 1  # it may write as it stops
    if s.process is State.SUSPENDED:
        stop(step, Ending.COMMAND)


def end_awake_period(step: Step, state: State) -> None:
    s = step.state
    assert s.stopping is not None
    ending, began = s.stopping
    step.emit(m.Slept(ending, step.now - began, is_suspended=state is State.SUSPENDED))
    s.woken_by = s.admitted_at = s.last_served = s.stopping = None
    changes.aim(step)
    if ending in (Ending.IDLE, *EARLY):
        s.failures_in_a_row = 0
    step.process_to(State.ASLEEP if state is State.FAILED and not s.current_failure else state)


def abandon_start(step: Step) -> None:
    s = step.state
    if start := s.start:
        s.start = None
        step.cancel(s.launch, s.job if isinstance(s.job, m.Open) else None)
        if start.process is not None:
            terminate(step, start.process)


def stop(step: Step, ending: Ending) -> None:
    s = step.state
    step.process_to(State.STOPPING)
    s.stopping = ending, step.now
    abandon_start(step)
    if s.serving:
        is_fenced = s.ownership is Ownership.FENCED
        withdraw_serving(step, asks_next_due=ending in _ASKED_WHEN_DUE and not is_fenced)


def withdraw_serving(step: Step, *, asks_next_due: bool) -> None:
    s = step.state
    assert s.serving is not None
    step.begin(m.Drain(s.serving.id, asks_next_due))
    s.draining |= {s.serving.id}
    s.serving, s.stopped_cleanly = None, True


def terminate(step: Step, process: int) -> None:
    step.begin(m.Terminate(process))
    step.state.ending |= {process}
