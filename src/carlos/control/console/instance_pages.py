"""The console's pages for one instance. None of them wakes it."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request
from starlette.responses import Response

from carlos.control.api.inputs import Box
from carlos.control.console.pages import variables_page
from carlos.control.console.rendering import is_refresh, page
from carlos.control.console.sessions import Who
from carlos.control.context import Caller, Context
from carlos.control.operations import (
    advice,
    capacity,
    data,
    deleting,
    forecasts,
    instances,
    logs,
    releases,
    schedules,
    usage,
    why,
)
from carlos.control.operations.instances import InstanceRow
from carlos.model.errors import CarlosError, NotFound
from carlos.model.times import parse_duration

router = APIRouter(prefix="/hosts/{host}")

_LATEST_LINES = 30
_LINES = 200
_MOST_LINES = 10_000
_SNAPSHOTS = 10
_STORE_ANSWERS_WITHIN = 5


async def _row(box: Box, who: Who, host: str) -> InstanceRow:
    try:
        return await instances.show_instance(box, who, host)
    except NotFound:
        if any(kept.host == host for kept in (await deleting.list_kept(box, who)).items):
            hint = f"its data is kept, and `carlos instances undelete --host {host}` brings it back"
            raise NotFound(f"{host} has been deleted", hint) from None
        raise


Row = Annotated[InstanceRow, Depends(_row)]
Lines = Annotated[int, Query(ge=1, le=_MOST_LINES)]


@router.get("")
async def instance(
    request: Request,
    box: Box,
    who: Who,
    row: Row,
    last: Literal["1h", "6h", "1d", "7d", "30d"] = "1d",
) -> Response:
    app, host = row.app, row.host
    explanation, outlook, shipped, snapshots = await why.why(box, who, host), None, [], None
    if not is_refresh(request):  # these take long, or cost a request to the store
        explanation = await advice.with_advice(box, who, explanation)
        outlook = await forecasts.forecast_app(box, who, app, host)
        shipped = (await releases.list_releases(box, who, app)).items
        snapshots = await _snapshots(box, who, row)
    return page(
        request,
        "instance",
        row=row,
        last=last,
        why=explanation,
        timeline=await capacity.timeline_of(box, who, host, parse_duration(last)),
        used=(await usage.list_usage(box, who, app, last, None, host)).items[0],
        timers=await schedules.timers_at(box, who, host),
        lines=(await logs.list_logs(box, who, _selection(row, "", _LATEST_LINES))).items,
        outlook=outlook,
        releases=shipped,
        snapshots=snapshots,
    )


@router.get("/log")
async def log(
    request: Request, box: Box, who: Who, row: Row, q: str = "", lines: Lines = _LINES
) -> Response:
    found = (await logs.list_logs(box, who, _selection(row, q, lines))).items
    return page(request, "log", row=row, q=q, lines=found, **_older(len(found), lines))


@router.get("/requests")
async def requests(
    request: Request, box: Box, who: Who, row: Row, q: str = "", lines: Lines = _LINES
) -> Response:
    found = (await logs.list_requests(box, who, _selection(row, q, lines))).items
    return page(request, "requests", row=row, q=q, requests=found, **_older(len(found), lines))


@router.get("/variables")
async def variables_of_instance(
    request: Request, box: Box, who: Who, row: Row, change: str = ""
) -> Response:
    return await variables_page(request, box, who, row.app, row.host, change)


def _selection(row: InstanceRow, grep: str, limit: int) -> logs.Selection:
    return logs.Selection(row.app, row.host, 0, grep, limit)


def _older(found: int, asked: int) -> dict[str, int]:
    """How many lines a link to older ones asks for, or 0 if there are no more to be had."""
    return {"older": min(5 * asked, _MOST_LINES) if found == asked < _MOST_LINES else 0}


async def _snapshots(box: Context, who: Caller, row: InstanceRow) -> list[data.SnapshotRow] | str:
    """An instance's snapshots, or the error. A store that is down must not hide the whole page."""
    if row.store_error:
        return "they cannot be listed while the store is down"
    try:
        async with asyncio.timeout(_STORE_ANSWERS_WITHIN):
            return (await data.list_snapshots(box, who, row.host)).items[:_SNAPSHOTS]
    except TimeoutError:
        return f"the store did not list them within {_STORE_ANSWERS_WITHIN}s"
    except CarlosError as error:
        return str(error)
