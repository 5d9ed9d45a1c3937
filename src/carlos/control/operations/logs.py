"""One timeline of an app's output and the box's events. Reading it wakes nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from heapq import merge
from typing import NamedTuple, NoReturn

from pydantic import BaseModel

from carlos.base import progress
from carlos.base.jobs import Priority
from carlos.base.tasks import forever
from carlos.control.context import Caller, Context, Listing, chosen_instances, here
from carlos.control.remote_calls import kept_up_on_every_box, on_every_box
from carlos.db.journal.app_log import Entry, matching_lines, mentions, read_output
from carlos.db.journal.journal import Event, EventKind
from carlos.db.journal.request_log import LoggedRequest, read_requests
from carlos.model.errors import CarlosError, Conflict, NotFound
from carlos.model.lifecycle import WOKE
from carlos.model.records import InstanceRecord
from carlos.model.times import format_time

_MOST_UNREAD = 100  # reads of a pipe; past this a slow follower is told that it missed some
_SKIPPED = "some lines were skipped"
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
    output: str | None = None  # the end of a command's
    seconds: float
    skipped: int


class RequestRow(BaseModel):
    at: str
    host: str
    method: str
    path: str
    status: int
    seconds: float
    user_agent: str
    woke: bool


@dataclass(frozen=True)
class Selection:
    app: str
    host: str | None
    since: float
    grep: str
    limit: int


class _Whose(NamedTuple):
    app_id: str
    instance_id: str | None  # None: all the app's

    def includes(self, record: InstanceRecord) -> bool:
        return record.app_id == self.app_id and self.instance_id in (None, record.id)

    def records(self, box: Context) -> list[InstanceRecord]:
        return list(filter(self.includes, box.declared.living(self.app_id)))


async def list_logs(box: Context, caller: Caller, selection: Selection) -> Listing[LogRow]:
    """The newest `limit` lines, oldest first."""
    whose = await _whose(box, caller, selection.app, selection.host)
    return Listing(items=[_row(entry) for entry in await _so_far(box, whose, selection, {})])


async def follow_logs(
    box: Context,
    caller: Caller,
    selection: Selection,
    show: Callable[[list[LogRow]], Awaitable[None]],
) -> NoReturn:
    whose = await _whose(box, caller, selection.app, selection.host)
    unread: asyncio.Queue[Entry] = asyncio.Queue()

    def hear(news: progress.News) -> None:
        entry = Entry(*news["entry"])
        if not mentions(entry, selection.grep):
            return
        if unread.qsize() < _MOST_UNREAD or entry.source == "box":
            unread.put_nowait(entry)
        elif unread.qsize() == _MOST_UNREAD:
            unread.put_nowait(entry._replace(source="box", text=_SKIPPED))

    # Each box's past ends just where it began to listen, so no line is lost or shown twice.
    async with _tell_new_entries(box, hear, whose) as beginnings:
        ends = {news["box"]: news["listens_since"] for news in beginnings}
        entries = await _so_far(box, whose, selection, ends)
        # But a tick is dated to its start, so one that has ended meanwhile is in both.
        past_events = {entry for entry in entries if entry.source == "box"}
        while True:
            for start in range(0, len(entries), _LINES_AT_ONCE):
                await show([_row(entry) for entry in entries[start : start + _LINES_AT_ONCE]])
                await asyncio.sleep(0.01)  # a flood must not take the loop from visitors
            while (entry := await unread.get()) in past_events:
                pass
            entries = [entry] if entry.text == _SKIPPED else matching_lines(entry, selection.grep)


async def list_requests(box: Context, caller: Caller, selection: Selection) -> Listing[RequestRow]:
    """The newest `limit` requests, in the order in which they ended. `next` is the last end."""
    whose = await _whose(box, caller, selection.app, selection.host)
    try:
        of_each_box = await _requests(box, whose, selection)
    except CarlosError as error:
        if error.code != NotFound.code:  # which is how a box refuses a call that it does not know
            raise
        raise Conflict(
            "an older box of the fleet keeps no log of requests",
            "finish upgrading the boxes; see `carlos fleet list`",
        ) from None
    newest = list(merge(*of_each_box, key=lambda one: -one.ended))[: selection.limit]
    last = newest[0].ended if newest else selection.since if selection.limit else box.clock.utc()
    return Listing(items=[_request_row(one) for one in reversed(newest)], next=repr(last))


async def tick_history(
    box: Context, caller: Caller, app_name: str, host: str | None, name: str | None, limit: int
) -> Listing[TickRow]:
    """The newest `limit` deliveries, oldest first."""
    of_each_box = await _ticks(box, await _whose(box, caller, app_name, host), name, limit)
    events = list(merge(*of_each_box, key=lambda event: -event.at))[:limit]
    return Listing(items=[_tick_row(event) for event in reversed(events)])


async def _whose(box: Context, caller: Caller, app_name: str, host: str | None) -> _Whose:
    app, records = await chosen_instances(box, caller, app_name, host)
    return _Whose(app.id, records[0].id if host is not None else None)


async def _so_far(
    box: Context, whose: _Whose, selection: Selection, ends: dict[str, float]
) -> list[Entry]:
    """The log's entries so far, from every box.

    An instance leaves lines on each box that has had it.
    """
    entries = [entry for some in await _entries(box, whose, selection, ends) for entry in some]
    return sorted(entries, key=lambda entry: entry.at)[max(0, len(entries) - selection.limit) :]


@on_every_box
async def _entries(
    box: Context, whose: _Whose, selection: Selection, ends: dict[str, float]
) -> list[Entry]:
    """This box's entries up to now, or up to its time in `ends`."""
    since, grep, limit = selection.since, selection.grep, selection.limit
    until = ends.get(_name_of(box), box.clock.utc())

    def is_wanted(event: Event) -> bool:
        return event.at <= until and bool(matching_lines(event.as_entry(), grep))

    kinds = [kind for kind in EventKind if kind is not EventKind.VISITS]
    records = whose.records(box)
    events = await box.journal.search([r.id for r in records], kinds, limit, is_wanted, since)
    paths = {record.host: box.app_log.path(record) for record in records}
    output = await box.services.jobs.run(
        Priority.URGENT, read_output, paths, since, until, grep, limit
    )
    return [*(event.as_entry() for event in reversed(events)), *reversed(output)]


@kept_up_on_every_box
async def _tell_new_entries(box: Context, whose: _Whose) -> None:
    tell = progress.listener.get()

    def hear(instance: InstanceRecord, entry: Entry) -> None:
        if tell and whose.includes(instance):
            tell({"entry": entry})

    box.app_log.followers.add(hear)
    try:
        progress.tell({"box": _name_of(box), "listens_since": box.clock.utc()})
        await forever()
    finally:
        box.app_log.followers.discard(hear)


@on_every_box
async def _ticks(box: Context, whose: _Whose, name: str | None, limit: int) -> list[Event]:
    ids = [record.id for record in whose.records(box)]
    return await box.journal.search(
        ids, [EventKind.TICK], limit, lambda event: name in (None, event.data["name"])
    )


@on_every_box
async def _requests(box: Context, whose: _Whose, selection: Selection) -> list[LoggedRequest]:
    records = whose.records(box)
    box.instances.flush_request_logs(here(box, [record.id for record in records]))
    paths = {one.host: box.layout.instance(one.app_id, one.id).requests for one in records}
    return await box.services.jobs.run(
        Priority.URGENT, read_requests, paths, selection.since, selection.grep, selection.limit
    )


def _request_row(request: LoggedRequest) -> RequestRow:
    at = format_time(request.ended - request.seconds, milliseconds=True)
    return RequestRow(at=at, woke=request.mark == WOKE.decode(), **request._asdict())


def _name_of(box: Context) -> str:
    return box.fleet.me.name if box.fleet else ""


def _row(entry: Entry) -> LogRow:
    at = format_time(entry.at, milliseconds=True)
    return LogRow(at=at, host=entry.host, source=entry.source, text=entry.text)


def _tick_row(event: Event) -> TickRow:
    data = event.data | {"occurrence": format_time(event.data["occurrence"])}
    return TickRow(at=format_time(event.at), host=event.host, **data)
