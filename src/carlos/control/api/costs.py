"""Routes for what was used, and what it costs."""

from fastapi import APIRouter

from carlos.control.api.inputs import AnyCaller, Box, Who
from carlos.control.context import Listing
from carlos.control.operations import bills, usage

router = APIRouter()


@router.get("/usage")
async def list_all_usage(
    box: Box, who: AnyCaller, since: str | None = None, until: str | None = None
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
