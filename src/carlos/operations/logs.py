"""One timeline of an app's output and the box's events. Reading it wakes nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

from pydantic import BaseModel

from carlos.core.records import InstanceRecord
from carlos.core.times import format_time
from carlos.journal import Entry, Event, EventKind, matching_lines, read_output
from carlos.operations.context import Caller, Context, Listing, chosen_instances
from carlos.system.helpers import Lane

_MOST_UNREAD = 100  # reads of a pipe; past this a slow follower is told that it missed some
_LINES_AT_ONCE = 200


class LogRow(BaseModel):
    at: str
    host: str
    source: str
    text: str


class TickRow(BaseModel):
    at: str
    host: str
    name: str
    occurrence: str
    attempt: int
    status: str
    code: int | None
    detail: str
    seconds: float
    skipped: int


@dataclass(frozen=True)
class Selection:
    app: str
    host: str | None
    since: float
    grep: str
    limit: int


async def list_logs(box: Context, caller: Caller, selection: Selection) -> Listing[LogRow]:
    """The newest `limit` lines, oldest first."""
    _, records = await chosen_instances(box, caller, selection.app, selection.host)
    return Listing(items=[_row(entry) for entry in await _so_far(box, records, selection)])


async def follow_logs(
    box: Context,
    caller: Caller,
    selection: Selection,
    show: Callable[[list[LogRow]], Awaitable[None]],
) -> NoReturn:
    app, records = await chosen_instances(box, caller, selection.app, selection.host)
    unread: asyncio.Queue[Entry] = asyncio.Queue()

    def hear(instance: InstanceRecord, entry: Entry) -> None:
        if instance.app_id == app.id and (selection.host is None or instance.id == records[0].id):
            if unread.qsize() < _MOST_UNREAD or entry.source == "box":
                unread.put_nowait(entry)
            elif unread.qsize() == _MOST_UNREAD:
                unread.put_nowait(entry._replace(source="box", text="some lines were skipped"))

    box.logbook.followers.add(hear)
    try:
        entries = await _so_far(box, records, selection)
        while True:
            for start in range(0, len(entries), _LINES_AT_ONCE):
                await show([_row(entry) for entry in entries[start : start + _LINES_AT_ONCE]])
                await asyncio.sleep(0.01)  # a flood must not take the loop from visitors
            entries = matching_lines(await unread.get(), selection.grep)
    finally:
        box.logbook.followers.discard(hear)


async def tick_history(
    box: Context, caller: Caller, app_name: str, host: str | None, name: str | None, limit: int
) -> Listing[TickRow]:
    """The newest `limit` deliveries, oldest first."""
    _, records = await chosen_instances(box, caller, app_name, host)
    events = await box.journal.search(
        [record.id for record in records],
        [EventKind.TICK],
        limit,
        lambda event: name in (None, event.data["name"]),
    )
    return Listing(items=[_tick_row(event) for event in reversed(events)])


async def _so_far(box: Context, records: list[InstanceRecord], selection: Selection) -> list[Entry]:
    since, until, grep, limit = selection.since, box.clock.utc(), selection.grep, selection.limit

    def is_wanted(event: Event) -> bool:
        return event.at <= until and bool(matching_lines(event.as_entry(), grep))

    kinds = [kind for kind in EventKind if kind is not EventKind.VISITS]
    ids = [record.id for record in records]
    events = await box.journal.search(ids, kinds, limit, is_wanted, since)
    paths = {record.host: box.logbook.path(record) for record in records}
    output = await box.storage.services.helpers.run(
        Lane.URGENT, read_output, paths, since, until, grep, limit
    )
    entries = [*(event.as_entry() for event in reversed(events)), *reversed(output)]
    return sorted(entries, key=lambda entry: entry.at)[max(0, len(entries) - limit) :]


def _row(entry: Entry) -> LogRow:
    at = format_time(entry.at, milliseconds=True)
    return LogRow(at=at, host=entry.host, source=entry.source, text=entry.text)


def _tick_row(event: Event) -> TickRow:
    data = event.data | {"occurrence": format_time(event.data["occurrence"])}
    return TickRow(at=format_time(event.at), host=event.host, **data)
