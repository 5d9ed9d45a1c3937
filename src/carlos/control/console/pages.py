"""The console's read-only pages. None of them wakes an instance."""

import asyncio
from collections import Counter
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from starlette.responses import Response

from carlos.control.api.inputs import Box
from carlos.control.console.rendering import page
from carlos.control.console.sessions import Who
from carlos.control.context import Caller, Context
from carlos.control.operations import (
    advice,
    capacity,
    console,
    data,
    forecasts,
    instances,
    logs,
    releases,
    schedules,
    usage,
    why,
)
from carlos.model.errors import BadInput, CarlosError
from carlos.model.times import parse_duration, parse_time

router = APIRouter()

_ROWS = 100
_LOG_LINES = 100
_SNAPSHOTS = 10
_STORE_ANSWERS_WITHIN = 5
_DONE = {
    "saved": "The schedule is recorded.",
    "removed": "The schedule's removal is recorded.",
    "requested": "A run is requested. Its result will show under Schedules.",
    "rolled-back": "That version has answered, and is now the app's.",
}

Start = Annotated[int, Query(ge=0)]


@router.get("/")
async def overview(request: Request, box: Box, who: Who, q: str = "", start: Start = 0) -> Response:
    (everyone, bill), needle = await console.at_a_glance(box, who), q.strip().lower()
    found = [one for one in everyone if needle in one.usage.host or needle in one.usage.app]
    return page(
        request,
        "overview",
        q=q,
        **_paged(found, start),
        states=Counter(one.state for one in everyone if one.state),
        seconds=[one.usage.awake_seconds for one in everyone],
        bill=bill,
        window=box.sweeper.window,
    )


@router.get("/hosts/{host}")
async def instance(
    request: Request,
    box: Box,
    who: Who,
    host: str,
    last: Literal["1h", "6h", "1d", "7d", "30d"] = "1d",
    done: str = "",
) -> Response:
    row = await instances.show_instance(box, who, host)
    used = await usage.list_usage(box, who, row.app, last, None, row.host)
    lines = await logs.list_logs(box, who, logs.Selection(row.app, host, 0, "", _LOG_LINES))
    return page(
        request,
        "instance",
        row=row,
        last=last,
        done=_DONE.get(done),
        why=await advice.with_advice(box, who, await why.why(box, who, host)),
        timeline=await capacity.timeline_of(box, who, host, parse_duration(last)),
        used=used.items[0],
        timers=await schedules.timers_at(box, who, host),
        outlook=await forecasts.forecast_app(box, who, row.app, host),
        releases=(await releases.list_releases(box, who, row.app)).items,
        snapshots=await _snapshots(box, who, host),
        lines=lines.items,
    )


@router.get("/hosts/{host}/verdict")
async def verdict(request: Request, box: Box, who: Who, host: str) -> Response:
    return page(request, "verdict", why=await why.why(box, who, host))


@router.get("/capacity")
async def replay(
    request: Request, box: Box, who: Who, idle: str = "", start: Start = 0
) -> Response:
    try:
        result = await capacity.capacity(box, who, idle.strip() or None, None)
    except BadInput as error:
        return page(request, "capacity", 400, idle=idle, error=error, result=None)
    return page(
        request,
        "capacity",
        idle=idle,
        error=None,
        result=result,
        period=(parse_time(result.since), parse_time(result.until)),
        **_paged(result.instances, start),
    )


def _paged(rows: list[Any], start: int) -> dict[str, Any]:
    return {
        "rows": rows[start : start + _ROWS],
        "earlier": max(0, start - _ROWS) if start else None,
        "later": start + _ROWS if start + _ROWS < len(rows) else None,
    }


async def _snapshots(box: Context, who: Caller, host: str) -> list[data.SnapshotRow] | str:
    """An instance's snapshots, or the error. A store that is down must not hide the whole page."""
    try:
        async with asyncio.timeout(_STORE_ANSWERS_WITHIN):
            return (await data.list_snapshots(box, who, host)).items[:_SNAPSHOTS]
    except TimeoutError:
        return f"the store did not list them within {_STORE_ANSWERS_WITHIN}s"
    except CarlosError as error:
        return str(error)
