"""An instance's recent past, in a form small enough to replay a month of it in a moment."""

import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from carlos.model import usage
from carlos.model.lifecycle import Cause


class Kind(IntEnum):
    """What a mark records. These numbers are stored, so they never change."""

    VISITS = 1
    COMMAND = 2
    TICK = 3
    ACCEPTED_TICK = 4  # answered with 202
    FAILED_TICK = 5
    WOKE_FOR_VISITOR = 6
    WOKE_FOR_TICK = 7
    WOKE_FOR_NEXT_DUE = 8
    WOKE_FOR_COMMAND = 9
    WOKE_FOR_GOOD = 10
    STARTED = 11  # lasts from the wake until the app has answered
    HELD = 12
    SLEPT = 13  # lasts from the verdict until no process is left
    CUT = 14  # the period ended for another reason than idleness
    HOLD = 15


Mark = tuple[float, float, int]  # when it began, in UTC; its seconds; its Kind
PACKED = struct.Struct("<dfB")

TICKS = frozenset({Kind.TICK, Kind.ACCEPTED_TICK, Kind.FAILED_TICK})
WORK = frozenset({Kind.VISITS, Kind.COMMAND, Kind.HOLD, *TICKS})
WAKES = {
    Cause.VISITOR: Kind.WOKE_FOR_VISITOR,
    Cause.TICK: Kind.WOKE_FOR_TICK,
    Cause.NEXT_DUE: Kind.WOKE_FOR_NEXT_DUE,
    Cause.COMMAND: Kind.WOKE_FOR_COMMAND,
    Cause.ALWAYS_ON: Kind.WOKE_FOR_GOOD,
}
WOKE = frozenset(WAKES.values())
ENDS = frozenset({Kind.SLEPT, Kind.CUT})
_IDLE_CAUSES: dict[int, str] = {
    **{kind: usage.OF_WAKE[cause][1] for cause, kind in WAKES.items()},
    Kind.VISITS: usage.VISIT_WINDOW,
    Kind.HELD: usage.GUARD,
}

Period = tuple[float, float]


class Stretch(NamedTuple):
    began: float
    ended: float
    cause: str


def since_a_wake(marks: Sequence[Mark], start: float, *, is_awake: bool) -> list[Mark]:
    """The marks, with a wake added first if the instance was awake before they begin."""
    first = next((kind for _, _, kind in marks if kind in WOKE or kind in ENDS), None)
    was_awake = is_awake if first is None else first in ENDS
    began = min(start, marks[0][0]) if marks else start
    return [(began, 0, Kind.WOKE_FOR_COMMAND), *marks] if was_awake else list(marks)


def recorded_periods(marks: Sequence[Mark], now: float) -> Iterator[Period]:
    woke = None
    for at, seconds, kind in marks:
        if kind in WOKE:
            woke = at
        elif kind in ENDS and woke is not None:
            yield woke, at + seconds
            woke = None
    if woke is not None:
        yield woke, now


def stretches(marks: Sequence[Mark], now: float, *, always_on: bool) -> Iterator[Stretch]:
    """Divide the awake time by what kept the instance awake while no work was open."""
    since, cause = 0.0, None
    for at, seconds, kind in (*marks, (now, 0, Kind.CUT)):
        if kind in ENDS:
            at, following = at + seconds, None
        elif kind in WOKE or (cause and kind in _IDLE_CAUSES):
            following = usage.ALWAYS_ON if always_on else _IDLE_CAUSES[kind]
        else:
            continue
        if following != cause:
            if cause:
                yield Stretch(since, at, cause)
            since, cause = at, following
