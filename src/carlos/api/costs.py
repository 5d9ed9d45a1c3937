"""Routes for what was used, what it costs, and what another window would change."""

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import Response

from carlos.api.inputs import Box, Who
from carlos.operations import bills, capacity, console, usage
from carlos.operations.context import Listing

router = APIRouter()
of_the_box = APIRouter()


@router.get("/usage")
async def list_all_usage(
    box: Box, who: Who, since: str | None = None, until: str | None = None
) -> Listing[usage.UsageRow]:
    return await usage.list_usage(box, who, None, since, until)


@router.get("/apps/{app}/usage")
async def list_usage(
    box: Box, who: Who, app: str, since: str | None = None, until: str | None = None
) -> Listing[usage.UsageRow]:
    return await usage.list_usage(box, who, app, since, until)


@router.get("/bill")
async def bill(
    box: Box, who: Who, since: str | None = None, until: str | None = None
) -> bills.Bill:
    return await bills.bill(box, who, since, until)


@router.get("/capacity")
async def replay(
    box: Box, who: Who, idle: str | None = None, since: str | None = None
) -> capacity.Capacity:
    return await capacity.capacity(box, who, idle, since)


@of_the_box.get("/metrics", response_class=Response)
async def metrics(box: Box) -> Response:
    return Response(await box.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.post("/console-link")
async def console_link(box: Box, who: Who) -> console.Link:
    return console.new_link(box, who)
