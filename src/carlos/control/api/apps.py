"""Routes for apps."""

from fastapi import APIRouter

from carlos.control.api.inputs import PAGE, AnyCaller, Box, Limit, Who
from carlos.control.context import Listing
from carlos.control.operations import apps, deleting
from carlos.control.operations.instances import Deleted

router = APIRouter()


@router.get("/apps")
async def list_apps(
    box: Box, who: AnyCaller, after: str = "", limit: Limit = PAGE
) -> Listing[apps.AppRow]:
    return await apps.list_apps(box, who, after, limit)


@router.patch("/apps/{app}")
async def set_app(box: Box, who: Who, app: str, settings: apps.AppSettings) -> apps.AppRow:
    return await apps.set_app(box, who, app, settings)


@router.delete("/apps/{app}")
async def delete_app(box: Box, who: Who, app: str, purge: bool = False) -> Listing[Deleted]:
    return await deleting.delete_app(box, who, app, purge=purge)
