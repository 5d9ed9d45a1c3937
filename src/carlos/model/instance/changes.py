"""Which run spec an instance runs: trials, failures, and going back to what ran before."""

from carlos.model.errors import CarlosError
from carlos.model.instance import messages as m
from carlos.model.instance.state import Failure, Start
from carlos.model.instance.step import Step
from carlos.model.lifecycle import State
from carlos.model.records import FailedChange, FailedStart, LastGood
from carlos.model.run_spec import RunSpec
from carlos.model.times import back_off

_BAD_REQUEST = 400  # what Django and others answer for a host that they do not allow


def follow_trials(step: Step) -> None:
    """Trials take turns, and each lasts until it is withdrawn."""
    s = step.state
    if not (s.trial or s.requests):
        return
    first = next(iter(s.asked(m.Try)), None)
    if (first and first.ticket) != (s.trial and s.trial.ticket):
        s.trial = first
        aim(step)
        if first:
            forgive(step)


def forget_replaced_failure(step: Step) -> None:
    if step.state.process is State.FAILED and not step.state.current_failure:
        step.process_to(State.ASLEEP)


def aim(step: Step) -> None:
    s = step.state
    if s.declared:
        s.wanted = s.trial.change(s.declared) if s.trial else s.declared
        s.spec = (s.is_set_back and s.fallback) or s.wanted


def forgive(step: Step) -> None:
    """Clear the back-off and any failed change, because a person has asked for a start."""
    s = step.state
    # A change that has been withdrawn is forgotten too, but not while another is being made.
    if s.is_set_back or (s.last_good.setback and not (s.start or s.trial)):
        set_last_good(step, s.last_good.but(setback=None))
    if s.current_failure:
        s.failure = None


def is_on_trial(step: Step, spec: RunSpec) -> bool:
    """Whether `spec` holds a trial's change that has not been declared yet."""
    s = step.state
    if not (s.trial and s.declared and s.wanted):
        return False
    return s.trial.change(spec).runs_like(spec) and not s.wanted.runs_like(s.declared)


def refuses_anew(step: Step, spec: RunSpec, probe: int | None) -> bool:
    """Whether a change answers its probe with 400, where what ran before did not."""
    last_good = step.state.last_good
    is_change = is_on_trial(step, spec) or not spec.has_release(last_good.release)
    return probe == _BAD_REQUEST and is_change and last_good.healthy_path == spec.app.health


def note_answered(step: Step, start: Start) -> None:
    setback, spec = step.state.last_good.setback, start.spec
    set_last_good(
        step,
        LastGood(
            release=spec.release,
            setback=setback if setback and setback.instead == spec.signature else None,
            healthy_path=None if start.probe == _BAD_REQUEST else spec.app.health,
        ),
    )


def note_failure(
    step: Step, spec: RunSpec, reason: str, output: str, *, crash: bool, blames_data: bool = False
) -> None:
    s = step.state
    is_same = s.failure is None or s.failure.spec.runs_like(spec)
    s.failures_in_a_row = s.failures_in_a_row + 1 if is_same else 1
    retry_at = step.now + back_off(s.failures_in_a_row)
    s.failure = Failure(spec, reason, output, retry_at, crash, blames_data)
    step.emit(m.Trouble(str(s.failure)))


def note_failed_start(step: Step, error: CarlosError) -> None:
    """Store a failure, so that it shows until a start works. A repeat of it writes nothing."""
    last_good = step.state.last_good
    if last_good.failed_start is None or last_good.failed_start.reason != str(error):
        failed = FailedStart(reason=str(error), output=error.output)
        set_last_good(step, last_good.but(failed_start=failed))


def set_back_from(step: Step, failed: RunSpec, reason: str, output: str) -> LastGood | None:
    """The last good record with `failed` noted as a failed change, or None if no spec is left.

    That record makes the instance go back to the spec that it ran before.
    """
    s = step.state
    assert s.wanted is not None
    # If it is set back already, it is the fallback that failed, perhaps on a new variable.
    fallback = s.last_served if s.is_set_back else s.fallback
    if fallback is None or fallback.runs_like(failed):
        return None
    setback = FailedChange(
        signature=s.wanted.signature, instead=fallback.signature, reason=reason, output=output
    )
    return s.last_good.but(setback=setback)


def set_last_good(step: Step, last_good: LastGood) -> None:
    s = step.state
    s.last_good_on_crash = None
    if last_good != s.last_good:
        s.last_good = last_good
        aim(step)


def has_tried_to_record_last_good(step: Step) -> bool:
    """A catalog that takes no writes, as on a full disk, must not prevent a start."""
    s = step.state
    return bool(s.commit_retry) or s.recorded_last_good is (s.last_good_on_crash or s.last_good)
