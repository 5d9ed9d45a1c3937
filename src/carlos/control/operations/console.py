"""The operations that only the console needs: a sign-in link, an overview, and acts on any box."""

from dataclasses import dataclass

from pydantic import BaseModel

from carlos.control.context import Caller, Context, find_instance, here
from carlos.control.operations import data
from carlos.control.operations.bills import BillLine, lines_for
from carlos.control.operations.usage import UsageRow, usage_rows
from carlos.control.remote_calls import at_its_owner, at_their_owners
from carlos.engine.instance import Instance
from carlos.model.instance.messages import Confirm
from carlos.model.lifecycle import State
from carlos.model.prices import Month
from carlos.model.schedules import holds_awake
from carlos.model.timers import Timer
from carlos.model.times import MINUTE

LINK_LASTS = 5 * MINUTE

_Look = tuple[State | None, list[str], str | None]  # as in a Glance


class SignInLink(BaseModel):
    path: str  # on the API's address; it signs one browser in


@dataclass(frozen=True)
class Glance:
    usage: UsageRow
    domains: list[str]
    state: State | None  # None: deleted, or on a box that has stopped
    holding_awake: list[str]
    trouble: str | None


def new_link(box: Context, caller: Caller) -> SignInLink:
    return SignInLink(
        path=f"/console/enter?code={box.console_links.issue(caller, caller.account.id)}"
    )


async def at_a_glance(box: Context, caller: Caller) -> tuple[list[Glance], list[BillLine]]:
    """The account's instances, those in trouble first and then the most awake, and the bill."""
    now = box.clock.utc()
    rows = await usage_rows(box, caller, start := Month.of(now).start, now)
    looks = dict(await _looks(box, [row.id for row in rows]))

    def glance(row: UsageRow) -> Glance:
        record = box.declared.instances.get(row.id)
        stopped = box.fleet.view.waits_for(row.id) if box.fleet and record else None
        unseen = f"its data is on box {stopped.name}, which has stopped" if stopped else None
        return Glance(row, record.domains if record else [], *looks.get(row.id, (None, [], unseen)))

    glances = sorted(map(glance, rows), key=lambda one: (not one.trouble, -one.usage.awake_seconds))
    return glances, await lines_for(box, caller, start, now, rows)


@at_their_owners
async def _looks(box: Context, instance_ids: list[str]) -> list[tuple[str, _Look]]:
    now, window = box.clock.utc(), box.sweeper.window
    failing = {timer.instance_id: timer for timer in await box.registry.failing(instance_ids)}

    def look(instance: Instance) -> _Look:
        schedules = instance.declared.schedules
        tight = [name for name, s in schedules.items() if holds_awake(s.rhythm(""), window, now)]
        return instance.state.shown, tight, _trouble(box, instance, failing.get(instance.record.id))

    return [(instance.record.id, look(instance)) for instance in here(box, instance_ids)]


def _trouble(box: Context, instance: Instance, failing: Timer | None) -> str | None:
    """The worst that is wrong with an instance."""
    state = instance.state
    failed, drill = state.last_good.failed_start, state.status.drill
    is_behind = state.is_behind and state.confirms
    found = [
        state.trouble.reason if state.trouble else box.instances.builds.failure_of(instance),
        failed and f"its last start failed: {failed.reason}",
        state.problem,
        "it is behind, and answers without waiting for the store" * is_behind,
        *(f"the last drill found that {problem}" for problem in (drill.problems if drill else ())),
        failing
        and f"the last tick of {failing.name}: {failing.last_status} ({failing.last_detail})",
        *(notice.text for notice in reversed(state.status.notices)),
    ]
    return next((text for text in found if isinstance(text, str) and text), None)


# The API passes a request about an instance to its owner. The console makes these calls instead.


async def start(box: Context, caller: Caller, host: str) -> None:
    """Start an instance as it is declared, whatever has failed before."""
    await _start(box, await _id_of(box, caller, host))


async def restore(
    box: Context, caller: Caller, host: str, settings: data.RestoreSettings
) -> data.Replacement:
    return await _restore(box, await _id_of(box, caller, host), caller, host, settings)


async def dismiss_notices(box: Context, caller: Caller, host: str) -> None:
    await _dismiss_notices(box, await _id_of(box, caller, host), caller, host)


async def _id_of(box: Context, caller: Caller, host: str) -> str:
    return (await find_instance(box, caller, host))[1].record.id


@at_its_owner
async def _start(box: Context, instance_id: str) -> None:
    await box.instances.find(instance_id).ask(Confirm("the console"))


@at_its_owner
async def _restore(
    box: Context, _: str, caller: Caller, host: str, settings: data.RestoreSettings
) -> data.Replacement:
    return await data.restore_snapshot(box, caller, host, settings)


@at_its_owner
async def _dismiss_notices(box: Context, _: str, caller: Caller, host: str) -> None:
    await data.dismiss_notices(box, caller, host)
