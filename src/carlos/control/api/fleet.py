"""The operator's routes for a fleet."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from carlos.control.api.inputs import Box, Operator
from carlos.control.api.news import Narrator
from carlos.control.context import Listing
from carlos.control.operations import fleet
from carlos.engine.fleet.importing import Imported

router = APIRouter(prefix="/v1/fleet")


@router.get("/boxes")
async def list_boxes(box: Box, who: Operator) -> Listing[fleet.BoxRow]:
    return await fleet.list_boxes(box, who)


@router.post("/boxes/{name}/drain", response_model=fleet.Drained)
async def drain(request: Request, box: Box, who: Operator, name: str) -> Response:
    return await Narrator(request).tell_of(lambda: fleet.drain(box, who, name))


@router.delete("/boxes/{name}", status_code=204)
async def remove_box(box: Box, who: Operator, name: str, discard: bool = False) -> None:
    await fleet.remove(box, who, name, discard=discard)


@router.post("/import", response_model=Imported)
async def import_box(request: Request, box: Box, who: Operator, directory: str = "") -> Response:
    return await Narrator(request).tell_of(lambda: fleet.import_from(box, who, directory))
