"""The operations that only the console needs: a sign-in link, and an overview of instances."""

from dataclasses import dataclass

from pydantic import BaseModel

from carlos.control.context import Caller, Context, here
from carlos.control.operations.bills import BillLine, lines_for
from carlos.control.operations.usage import UsageRow, usage_rows
from carlos.control.remote_calls import at_their_owners
from carlos.engine.instance import Instance
from carlos.model.lifecycle import State
from carlos.model.prices import Month
from carlos.model.schedules import holds_awake
from carlos.model.times import MINUTE

LINK_LASTS = 5 * MINUTE

_Look = tuple[State | None, list[str], str | None]  # as in a Glance


class SignInLink(BaseModel):
    path: str  # on the API's address; it signs one browser in


@dataclass(frozen=True)
class Glance:
    usage: UsageRow
    state: State | None  # None: deleted
    holding_awake: list[str]
    trouble: str | None


def new_link(box: Context, caller: Caller) -> SignInLink:
    return SignInLink(
        path=f"/console/enter?code={box.console_links.issue(caller, caller.account.id)}"
    )


async def at_a_glance(box: Context, caller: Caller) -> tuple[list[Glance], list[BillLine]]:
    """The account's instances, with this month's most awake first, and the month's bill."""
    now = box.clock.utc()
    rows = await usage_rows(box, caller, start := Month.of(now).start, now)
    looks = dict(await _looks(box, [row.id for row in rows]))
    rows.sort(key=lambda row: -row.awake_seconds)
    glances = [Glance(row, *looks.get(row.id, (None, [], None))) for row in rows]
    return glances, await lines_for(box, caller, start, now, rows)


@at_their_owners
async def _looks(box: Context, instance_ids: list[str]) -> list[tuple[str, _Look]]:
    now, window = box.clock.utc(), box.sweeper.window

    def look(instance: Instance) -> _Look:
        schedules, failure = instance.declared.schedules, instance.state.trouble
        tight = [name for name, s in schedules.items() if holds_awake(s.rhythm(""), window, now)]
        problem = failure.reason if failure else instance.state.problem
        if instance.state.is_behind and instance.state.confirms:
            problem = problem or "it is behind, and answers without waiting for the store"
        return instance.state.shown, tight, problem

    return [(instance.record.id, look(instance)) for instance in here(box, instance_ids)]
