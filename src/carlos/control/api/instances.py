"""Routes for instances. A host is unique, so those that need no app lie under /hosts."""

from typing import Annotated, Literal

from fastapi import APIRouter, Header
from starlette.responses import Response

from carlos.control.api.data import download
from carlos.control.api.inputs import PAGE, AnyCaller, Box, Limit, Who
from carlos.control.context import Listing
from carlos.control.operations import deleting, instances, why
from carlos.control.operations.instances import Deleted, InstanceRow, InstanceSettings

router = APIRouter()


@router.get("/apps/{app}/instances")
async def list_instances(
    box: Box, who: Who, app: str, after: str = "", limit: Limit = PAGE
) -> Listing[InstanceRow]:
    return await instances.list_instances(box, who, app, after, limit)


@router.put("/apps/{app}/instances/{host}")
async def create_instance(
    box: Box,
    who: Who,
    app: str,
    host: str,
    settings: InstanceSettings | None = None,
    if_none_match: Annotated[Literal["*"] | None, Header()] = None,
) -> instances.CreatedInstance:
    return await instances.create_instance(
        box, who, app, host, settings or InstanceSettings(), only_if_new=bool(if_none_match)
    )


@router.delete("/apps/{app}/instances/{host}")
async def delete_instance(box: Box, who: Who, app: str, host: str, purge: bool = False) -> Deleted:
    return await deleting.delete_instance(box, who, app, host, purge=purge)


@router.get("/kept")
async def list_kept(box: Box, who: AnyCaller) -> Listing[deleting.KeptRow]:
    return await deleting.list_kept(box, who)


@router.delete("/kept/{host}")
async def purge_kept(box: Box, who: Who, host: str, app: str | None = None) -> Deleted:
    return await deleting.purge_kept(box, who, host, app)


@router.post("/kept/{host}/undelete")
async def undelete(
    box: Box, who: Who, host: str, app: str | None = None, id: str | None = None
) -> InstanceRow:
    return await deleting.undelete(box, who, host, app, id)


@router.get("/kept/{host}/data")
async def pull_kept(
    box: Box,
    who: Who,
    host: str,
    id: str | None = None,
    snapshot: int | None = None,
    dir: bool = False,
) -> Response:
    async with deleting.pulled(box, who, host, id, snapshot, as_archive=dir) as path:
        return download(path, is_archive=dir)


@router.get("/hosts/{host}")
async def show_instance(box: Box, who: Who, host: str) -> InstanceRow:
    return await instances.show_instance(box, who, host)


@router.get("/hosts/{host}/why")
async def explain(box: Box, who: Who, host: str) -> why.Explanation:
    return await why.why(box, who, host)
