"""The advice of `why`: what has cost the most awake time, and the commands that would stop it."""

import shlex
from collections import defaultdict

from carlos.base.jobs import Priority
from carlos.control.context import Caller, Context, find_instance
from carlos.control.operations.usage import price_history
from carlos.control.operations.why import Advice, Explanation
from carlos.control.remote_calls import at_its_owner
from carlos.control.reports.advice import Day, Finding, Suspect, find_costliest
from carlos.control.reports.metering import mark_of
from carlos.db.journal.journal import KEPT, EventKind
from carlos.engine.instance import Instance
from carlos.model.forecast import HOURS_A_MONTH
from carlos.model.history import Mark
from carlos.model.names import printable
from carlos.model.prices import usd_for
from carlos.model.records import App
from carlos.model.times import DAY, roughly

_SPARE_PATH = "/healthz"  # for a monitor that polls a page of people's
_LISTS = {"monitor": "passive", "scanner": "block"}


async def with_advice(box: Context, caller: Caller, explanation: Explanation) -> Explanation:
    record = (await find_instance(box, caller, explanation.host))[1].record
    if box.instances.is_own(record.id) or not box.instances.effects.has_older_box:
        explanation.advice = await _advice(box, record.id)
    return explanation


@at_its_owner
async def _advice(box: Context, instance_id: str) -> Advice | None:
    instance = box.instances.find(instance_id)
    if not instance.record.hibernate or instance.state.is_static:
        return None
    day = await _day(box, instance)
    if not (day.ticks or day.requests.exists()):
        return None
    finding = await box.services.jobs.run(Priority.URGENT, find_costliest, day)
    return await _in_words(box, instance.declared.app, finding) if finding else None


async def _day(box: Context, instance: Instance) -> Day:
    record, spec, now = instance.record, instance.declared, box.clock.utc()
    box.instances.flush_request_logs([instance])
    ticks: dict[str, list[Mark]] = defaultdict(list)
    for event in await box.journal.search([record.id], [EventKind.TICK], KEPT, bool, now - DAY):
        name = event.data["name"] if event.data["timer_kind"] == "schedule" else ""
        if (not name or name in spec.schedules) and (mark := mark_of(event)):
            ticks[name].append(mark)
    timers = await box.registry.timers_of(record.id)
    return Day(
        id=record.id,
        meter=box.meter.path,
        requests=box.layout.instance(record.app_id, record.id).requests,
        ticks=dict(ticks),
        block=spec.app.block,
        passive=spec.app.passive,
        window=box.sweeper.window,
        start=now - DAY,
        end=now,
        next_tick={timer.name: timer.due_at for timer in timers if timer.due_at},
    )


async def _in_words(box: Context, app: App, finding: Finding) -> Advice:
    share, suspects = finding.saved / finding.seconds, finding.suspects
    price = (await price_history(box)).current["instance_hours"].price
    usd = float(usd_for(share * HOURS_A_MONTH, price))
    *others, last = map(_named, suspects)
    causes = f"{', '.join(others)}, and {last} together" if others else last
    words = (
        f"in the last {roughly(finding.seconds)}, {causes} cost {roughly(finding.saved)} of its "
        f"{roughly(finding.awake)} awake. Stopping that would save {share * 24:.1f} hours a day, "
        f"or ${usd:,.2f} a month"
    )
    words += ", if the rest of the day is alike" * (finding.seconds < DAY / 2)
    if any(suspect.is_path_shared for suspect in suspects):
        words += f". People need that path too, so have the app answer {_SPARE_PATH}"
        words += ", and point the monitor there"
    if any(suspect.cause == "schedule" for suspect in suspects):
        words += ". If a schedule's work is needed, run it less often in place of removing it"
    if keys := _keys_in_file(app, suspects):
        words += f". Change {' and '.join(keys)} in carlos.toml too, or the next deploy undoes this"
    return Advice(
        causes=[suspect.cause for suspect in suspects],
        words=words,
        commands=_commands(app, suspects),
        saved_share=round(share, 4),
        saved_hours_per_day=round(share * 24, 2),
        saved_usd_per_month=usd,
    )


def _keys_in_file(app: App, suspects: list[Suspect]) -> list[str]:
    """The keys of carlos.toml that name something which the advice changes."""
    file, causes = app.project_settings, {one.cause for one in suspects}
    lists = [key for cause, key in _LISTS.items() if cause in causes and key in file.values]
    names = [one.names[0] for one in suspects if one.cause == "schedule"]
    return [*lists, *(f"schedules.{name}" for name in names if name in file.schedules)]


def _named(suspect: Suspect) -> str:
    client, first = printable(suspect.client[:60]) or "no user agent", printable(suspect.names[0])
    if suspect.cause == "schedule":
        return f"the schedule {first}"
    if suspect.cause == "monitor":
        return f"what looks like a monitor ({client}) polling {first} {len(suspect.marks):,} times"
    return f"{len(suspect.marks):,} requests of scanners ({client}) for paths like {first}"


def _commands(app: App, suspects: list[Suspect]) -> list[str]:
    """`apps set` replaces a list, so its command repeats the patterns that the app has."""
    monitors = [one for one in suspects if one.cause == "monitor"]
    polled = [_SPARE_PATH if one.is_path_shared else one.names[0] for one in monitors]
    scanned = [glob for one in suspects if one.cause == "scanner" for glob in one.names]
    options = [
        word
        for option, old, new in (
            ("--passive", app.passive, polled),
            ("--block", app.block, scanned),
        )
        for glob in (dict.fromkeys([*old, *new]) if new else ())
        for word in (option, glob)
    ]
    commands = [["apps", "set", "--app", app.name, *options]] if options else []
    names = [one.names[0] for one in suspects if one.cause == "schedule"]
    commands += [["schedule", "rm", "--app", app.name, "--name", name] for name in names]
    return [shlex.join(["carlos", *command]) for command in commands]
