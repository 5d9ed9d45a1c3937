"""Why an instance is in its state, and what happens next. Asking wakes nothing."""

from pydantic import BaseModel

from carlos.control.context import Caller, Context, find_instance
from carlos.control.remote_calls import at_its_owner
from carlos.db.journal.journal import EventKind
from carlos.engine.instance import Instance
from carlos.model.lifecycle import Ending, State
from carlos.model.sleep import Facts, in_words, verdict
from carlos.model.times import format_time, roughly

_EARLY = {
    Ending.MAX_AWAKE: "the box had reached --max-awake",
    Ending.LOW_MEMORY: "the box was short of memory (see --min-free-memory)",
}


class LastVisit(BaseModel):
    at: str
    path: str
    user_agent: str


class LastWake(BaseModel):
    at: str
    cause: str
    detail: str


class Advice(BaseModel):
    causes: list[str]
    words: str
    commands: list[str]
    saved_share: float  # of all time, awake or not
    saved_hours_per_day: float
    saved_usd_per_month: float


class Explanation(BaseModel):
    host: str
    state: State
    verdict: str | None
    words: str
    in_flight: int
    last_wake: LastWake | None
    last_visit: LastVisit | None
    trouble: str | None
    last_output: str | None
    advice: Advice | None = None


async def why(box: Context, caller: Caller, host: str) -> Explanation:
    _, stored = await find_instance(box, caller, host)
    return await _explain(box, stored.record.id)


@at_its_owner
async def _explain(box: Context, instance_id: str) -> Explanation:
    instance = box.instances.find(instance_id)
    last_wake, last_visit = await _last_wake(box, instance), await _last_visit(box, instance)
    next_due = await box.registry.open_next_due(instance.record.id)
    early = await _if_it_slept_early(box, instance)
    facts = await box.sweeper.facts(instance)
    awake, failure = instance.serving is not None, instance.state.trouble
    trouble = failure.reason if failure else box.instances.builds.failure_of(instance)
    output = failure.output if failure else None
    if not trouble and (failed := instance.state.last_good.failed_start):
        trouble, output = f"its last start failed: {failed.reason}", failed.output
    return Explanation(
        host=instance.record.host,
        state=instance.state.shown,
        verdict=verdict(facts, box.sweeper.window) if awake else None,
        words=early + _words(box, instance, facts, next_due),
        in_flight=facts.in_flight,
        last_wake=last_wake,
        last_visit=last_visit,
        trouble=trouble,
        last_output=output,
    )


def _words(box: Context, instance: Instance, facts: Facts, next_due: float | None) -> str:
    if instance.state.is_static and instance.state.is_down:
        return "it is a static site: the edge serves its files, and nothing wakes it"
    match instance.state.shown:
        case State.AWAKE:
            return in_words(facts, box.sweeper.window)
        case State.WAKING:
            return f"{_while_waking(box, instance)}, with {facts.in_flight} waiting"
        case State.STOPPING:
            return "its processes are being stopped; a request now waits for a new one"
        case State.FAILED:
            failure = instance.state.current_failure
            wait = max(0, failure.retry_at - box.clock.monotonic()) if failure else 0
            when = f"once {roughly(max(wait, 1))} of back-off have passed" if wait else "at once"
            return f"it could not start; a request or tick tries again {when}"
        case State.ASLEEP | State.SUSPENDED:
            wakers = ["a visitor"]
            if facts.timer:
                wakers.append(f"the tick of {facts.timer.name} in {roughly(facts.timer.due_in)}")
            if next_due:
                wakers.append(f"its own next-due time in {roughly(next_due - box.clock.utc())}")
            has = "its process is suspended" if instance.state.suspended else "it has no process"
            return f"{has}; it wakes for {', or '.join(wakers)}"


def _while_waking(box: Context, instance: Instance) -> str:
    if instance.state.start and instance.state.start.is_bare:
        return "a command is running without the app, which could not start"
    if instance in box.instances.admission.waiting_for_room:
        return "the box has reached --max-awake, and it waits for another to sleep"
    is_queued = instance.state.admitted_at is None
    return "it awaits its turn to start" if is_queued else "its process is starting"


async def _if_it_slept_early(box: Context, instance: Instance) -> str:
    for event in await box.journal.latest(instance.record.id, EventKind.SLEPT):
        if (reason := _EARLY.get(event.data["ending"])) and instance.state.is_asleep:
            return f"it was put to sleep before its window ended, as {reason}; "
    return ""


async def _last_wake(box: Context, instance: Instance) -> LastWake | None:
    for event in await box.journal.latest(instance.record.id, EventKind.WOKE):
        return LastWake(at=format_time(event.at), **event.data)
    return None


async def _last_visit(box: Context, instance: Instance) -> LastVisit | None:
    if visit := instance.activity.visits.last:
        return LastVisit(at=format_time(visit.at), path=visit.path, user_agent=visit.user_agent)
    for span in await box.journal.latest(instance.record.id, EventKind.VISITS):
        return LastVisit(at=format_time(span.at + span.data["seconds"]), **span.data)
    return None
