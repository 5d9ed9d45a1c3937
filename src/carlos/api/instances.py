"""Routes for instances. A host is unique, so those that need no app lie under /hosts."""

from typing import Annotated, Literal

from fastapi import APIRouter, Header

from carlos.api.inputs import PAGE, Box, Limit, Who
from carlos.operations import instances, why
from carlos.operations.context import Listing
from carlos.operations.instances import Deleted, InstanceRow, InstanceSettings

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
    return await instances.delete_instance(box, who, app, host, purge=purge)


@router.delete("/kept/{host}")
async def purge_kept(box: Box, who: Who, host: str) -> Deleted:
    return await instances.purge_kept(box, who, host)


@router.get("/hosts/{host}")
async def show_instance(box: Box, who: Who, host: str) -> InstanceRow:
    return await instances.show_instance(box, who, host)


@router.get("/hosts/{host}/why")
async def explain(box: Box, who: Who, host: str) -> why.Explanation:
    return await why.why(box, who, host)
