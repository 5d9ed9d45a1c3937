"""The console's pages for an account, an app and the box. None of them wakes an instance."""

import re
from collections import Counter
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from starlette.responses import Response

from carlos.control.api.inputs import Box
from carlos.control.console.rendering import page
from carlos.control.console.sessions import Who
from carlos.control.context import Caller, Context, find_app
from carlos.control.operations import capacity, console, instances, releases, usage, variables
from carlos.control.operations.instances import InstanceRow
from carlos.model.errors import BadInput
from carlos.model.prices import Month
from carlos.model.times import DAY, parse_time

router = APIRouter()

_ROWS = 100
_LISTED_AT_ONCE = 1000
_MOST_KEPT_CURRENT = 1000  # instances; refreshing a page of more would hold up visitors

Start = Annotated[int, Query(ge=0)]


@router.get("/")
async def overview(
    request: Request, box: Box, who: Who, q: str = "", show: str = "", start: Start = 0
) -> Response:
    (everyone, bill), needle = await console.at_a_glance(box, who), _host_in(q)
    found = [
        one
        for one in everyone
        if any(needle in name for name in (one.usage.host, one.usage.app, *one.domains))
        and (one.trouble or show != "trouble")
    ]
    apps = sorted(await usage.living_apps(box, who), key=lambda app: app.name)
    return page(
        request,
        "overview",
        q=q,
        show=show,
        **_paged(found, start),
        is_still=len(everyone) > _MOST_KEPT_CURRENT,
        troubled=sum(bool(one.trouble) for one in everyone),
        apps=[app for app in apps if needle in app.name],
        declared=box.declared,
        states=Counter(one.state for one in everyone if not one.usage.deleted),
        seconds=[one.usage.awake_seconds for one in everyone],
        bill=bill,
        month=Month.of(box.clock.utc()),
        window=box.sweeper.window,
    )


@router.get("/apps/{app}")
async def show_app(
    request: Request,
    box: Box,
    who: Who,
    app: str,
    version: str = "",
    show: str = "",
    start: Start = 0,
) -> Response:
    everyone = sorted(await _instances_of(box, who, app), key=lambda row: row.host)
    everyone.sort(
        key=lambda row: not (row.reason or row.failed_start or row.durability == "behind")
    )
    found = [
        row for row in everyone if version in ("", row.version) and show in ("", row.durability)
    ]
    return page(
        request,
        "app",
        app=app,
        query={"version": version, "show": show},
        **_paged(found, start),
        releases=(await releases.list_releases(box, who, app)).items,
        is_still=len(everyone) > _MOST_KEPT_CURRENT,
        total=len(everyone),
        durabilities=Counter(row.durability for row in everyone),
        outage=next(filter(None, (row.store_error for row in everyone)), None),
    )


@router.get("/apps/{app}/variables")
async def variables_of_app(
    request: Request, box: Box, who: Who, app: str, change: str = ""
) -> Response:
    return await variables_page(request, box, who, app, None, change)


async def variables_page(
    request: Request, box: Context, who: Caller, app: str, host: str | None, change: str
) -> Response:
    env = await variables.list_variables(box, who, app, "env", host)
    secrets = await variables.list_variables(box, who, app, "secrets", host)
    rows = sorted([*env.items, *secrets.items], key=lambda row: row.name)
    return page(
        request,
        "variables",
        app=app,
        host=host,
        rows=rows,
        from_file=(await find_app(box, who, app)).record.project_settings.env,
        chosen=next((row for row in rows if row.name == change), None),
    )


@router.get("/capacity")
async def replay(
    request: Request, box: Box, who: Who, idle: str = "", start: Start = 0
) -> Response:
    try:
        result = await capacity.capacity(box, who, idle.strip() or None, None)
    except BadInput as error:
        return page(request, "capacity", 400, idle=idle, error=error, result=None)
    since, until = parse_time(result.since), parse_time(result.until)
    return page(
        request,
        "capacity",
        idle=idle,
        error=None,
        result=result,
        period=(since, until),
        is_rough=until - since < DAY,
        **_paged(sorted(result.instances, key=lambda row: -row.present.hours_per_day), start),
    )


def _host_in(text: str) -> str:
    """What to search for, if somebody has typed a name or pasted a URL."""
    return re.split("[:/?#]", text.strip().lower().split("://", 1)[-1])[0].removesuffix(".")


async def _instances_of(box: Context, who: Caller, app: str) -> list[InstanceRow]:
    listing = await instances.list_instances(box, who, app, "", _LISTED_AT_ONCE)
    rows = listing.items
    while listing.next:
        listing = await instances.list_instances(box, who, app, listing.next, _LISTED_AT_ONCE)
        rows += listing.items
    return rows


def _paged(rows: list[Any], start: int) -> dict[str, Any]:
    return {"rows": rows[start : start + _ROWS], "start": start, "count": len(rows), "step": _ROWS}
