"""Routes for releases and rollouts."""

from fastapi import APIRouter
from starlette.responses import Response

from carlos.control.api.inputs import Box, Upload, Who
from carlos.control.api.news import Narrated
from carlos.control.context import Listing
from carlos.control.operations import releases, rollouts
from carlos.control.operations.instances import InstanceRow
from carlos.control.operations.uploads import received, require_release
from carlos.model.names import MAX_RELEASE_BYTES

router = APIRouter(prefix="/apps/{app}")


@router.get("/releases")
async def list_releases(box: Box, who: Who, app: str) -> Listing[releases.ReleaseRow]:
    return await releases.list_releases(box, who, app)


@router.post("/releases", response_model=releases.ReleaseRow)
async def ship(
    box: Box, who: Who, app: str, content: Upload, narrator: Narrated, version: str | None = None
) -> Response:
    path = await narrator.held.enter_async_context(
        received(box, content, require_release, MAX_RELEASE_BYTES)
    )
    return await narrator.tell_of(lambda: releases.ship(box, who, app, path, version))


@router.post("/releases/{version}/promote")
async def promote(box: Box, who: Who, app: str, version: str) -> releases.ReleaseRow:
    return await releases.promote(box, who, app, version)


@router.post("/deploy", response_model=rollouts.Deployment)
async def deploy(
    box: Box,
    who: Who,
    app: str,
    content: Upload,
    narrator: Narrated,
    version: str | None = None,
    host: str | None = None,
    instance: bool = True,
) -> Response:
    path = await narrator.held.enter_async_context(
        received(box, content, require_release, MAX_RELEASE_BYTES)
    )
    return await narrator.tell_of(
        lambda: rollouts.deploy(
            box, who, app, path, version=version, host=host, create_instance=instance
        )
    )


@router.post("/rollback", response_model=rollouts.Deployment)
async def roll_back(
    box: Box, who: Who, app: str, narrator: Narrated, version: str | None = None
) -> Response:
    return await narrator.tell_of(lambda: rollouts.roll_back(box, who, app, version))


@router.post("/restart")
async def restart(box: Box, who: Who, app: str, host: str | None = None) -> Listing[InstanceRow]:
    return await rollouts.restart(box, who, app, host)
