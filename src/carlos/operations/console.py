"""What only the console asks for: a way in, and every instance at a glance."""

from dataclasses import dataclass

from pydantic import BaseModel

from carlos.core.durations import MINUTE
from carlos.core.lifecycle import State
from carlos.core.prices import Month
from carlos.core.schedules import holds_awake
from carlos.operations.bills import BillLine, lines_for
from carlos.operations.context import Caller, Context
from carlos.operations.usage import UsageRow, usage_rows

LINK_LASTS = 5 * MINUTE


class Link(BaseModel):
    path: str  # on the API's address; it signs one browser in


@dataclass(frozen=True)
class Glance:
    usage: UsageRow
    state: State | None  # None: deleted
    holding_awake: list[str]
    trouble: str | None


def new_link(box: Context, caller: Caller) -> Link:
    return Link(path=f"/console/enter?code={box.console_links.issue(caller, caller.account.id)}")


async def at_a_glance(box: Context, caller: Caller) -> tuple[list[Glance], list[BillLine]]:
    """This month's dearest first, and its bill."""
    now = box.clock.utc()

    def glance(usage: UsageRow) -> Glance:
        if (instance := box.activator.instances.get(usage.id)) is None:
            return Glance(usage, None, [], None)
        schedules, failure = instance.declared.app.schedules, instance.trouble
        tight = [
            n for n, s in schedules.items() if holds_awake(s.rhythm(""), box.sweeper.window, now)
        ]
        problem = failure.reason if failure else box.storage.holding(instance.record).problem
        return Glance(usage, instance.state, tight, problem)

    rows = await usage_rows(box, caller, start := Month.of(now).start, now)
    glances = sorted(map(glance, rows), key=lambda each: -each.usage.awake_seconds)
    return glances, await lines_for(box, caller, start, now, rows)
