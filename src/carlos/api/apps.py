"""Routes for apps and their releases."""

from fastapi import APIRouter

from carlos.api.inputs import PAGE, Box, Limit, Upload, Who
from carlos.operations import apps, releases
from carlos.operations.context import Listing
from carlos.operations.instances import Deleted

router = APIRouter()


@router.get("/apps")
async def list_apps(
    box: Box, who: Who, after: str = "", limit: Limit = PAGE
) -> Listing[apps.AppRow]:
    return await apps.list_apps(box, who, after, limit)


@router.patch("/apps/{app}")
async def set_app(box: Box, who: Who, app: str, settings: apps.AppSettings) -> apps.AppRow:
    return await apps.set_app(box, who, app, settings)


@router.delete("/apps/{app}")
async def delete_app(box: Box, who: Who, app: str, purge: bool = False) -> Listing[Deleted]:
    return await apps.delete_app(box, who, app, purge=purge)


@router.post("/apps/{app}/releases")
async def ship(
    box: Box, who: Who, app: str, content: Upload, version: str | None = None
) -> releases.ReleaseRow:
    return await releases.ship(box, who, app, content, version)


@router.post("/apps/{app}/releases/{version}/promote")
async def promote(box: Box, who: Who, app: str, version: str) -> releases.ReleaseRow:
    return await releases.promote(box, who, app, version)


@router.post("/apps/{app}/deploy")
async def deploy(
    box: Box,
    who: Who,
    app: str,
    content: Upload,
    version: str | None = None,
    host: str | None = None,
    instance: bool = True,
) -> releases.Deployment:
    return await releases.deploy(
        box, who, app, content, version=version, host=host, create_instance=instance
    )
