"""Every wait that the box imposes on an app, in seconds."""

from dataclasses import dataclass

from carlos.model.times import MINUTE


@dataclass(frozen=True)
class Timeouts:
    ready: float = 30
    resume: float = 5
    stop: float = 20
    drain: float = 30
    next_due: float = 2
    build: float = 30 * MINUTE
    migrate: float = 10 * MINUTE
    tick: float = 30 * MINUTE
    # How long a shutdown waits for snapshots and uploads that make no progress.
    save: float = MINUTE
    # How long one start may keep others queued, so that a hung app cannot block the box.
    start_slot: float = 3
    # The longest that a loop trusts its plan, in case the wall clock has stepped.
    look_again: float = 15
