"""The sleep rule. The sweeper acts on this verdict and `why` puts it into words."""

from enum import StrEnum
from typing import NamedTuple

from carlos.model.times import format_duration, roughly


class Reason(StrEnum):
    ALWAYS_ON = "always on"
    IN_FLIGHT = "in flight"
    HOLD = "hold"
    WINDOW = "window"
    GUARD = "guard"
    IDLE = "idle"


class NextTimer(NamedTuple):
    name: str
    due_in: float


class Facts(NamedTuple):
    """All that the sleep rule knows of an awake instance.

    The app's own next-due time is left out on purpose.
    """

    in_flight: int
    idle_for: float
    timer: NextTimer | None
    hibernates: bool = True
    holds: tuple[str, ...] = ()  # the part of `in_flight` that is the app's own holds


def verdict(facts: Facts, window: float) -> Reason:
    """Why the instance stays awake, or IDLE if it sleeps now."""
    if not facts.hibernates:
        return Reason.ALWAYS_ON
    if facts.in_flight:
        return Reason.HOLD if facts.in_flight == len(facts.holds) else Reason.IN_FLIGHT
    if facts.idle_for < window:
        return Reason.WINDOW
    if facts.timer and facts.timer.due_in <= window:
        return Reason.GUARD
    return Reason.IDLE


def in_words(facts: Facts, window: float) -> str:
    """The verdict as `carlos why` explains it."""
    length = format_duration(window)
    timer = facts.timer
    match verdict(facts, window):
        case Reason.ALWAYS_ON:
            return "it was created with --no-hibernate, so it never sleeps"
        case Reason.IN_FLIGHT:
            return (
                f"{facts.in_flight} in flight (requests, streams or ticks); it cannot sleep until "
                f"they end, and a visit starts a new {length} window when it does"
            )
        case Reason.HOLD:
            names = ", ".join(sorted(set(facts.holds))[:5])
            return f"the app has a hold for {names}; it cannot sleep until that ends or runs out"
        case Reason.WINDOW:
            left = window - facts.idle_for
            idle = f"it has been idle for {roughly(facts.idle_for)} of its {length} window"
            if timer and timer.due_in - left <= window:
                return (
                    f"{idle}; it sleeps in {roughly(left)} at the earliest, and not before "
                    f"the tick of {timer.name}, due in {roughly(timer.due_in)}"
                )
            return f"{idle}; it sleeps in {roughly(left)} unless a visitor comes"
        case Reason.GUARD:
            assert timer is not None
            return (
                f"it is idle, but the tick of {timer.name} is due in {roughly(timer.due_in)}, "
                f"within the {length} window; it sleeps once no tick is that near"
            )
        case Reason.IDLE:
            return f"it has been idle for its whole {length} window and is about to sleep"
