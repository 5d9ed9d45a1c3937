"""Routes for variables and secrets."""

from fastapi import APIRouter

from carlos.control.api.inputs import Box, Who
from carlos.control.context import Listing
from carlos.control.operations import variables
from carlos.control.operations.variables import Changed, Kind, VariableChange, VariableRow

router = APIRouter(prefix="/apps/{app}")


def _add_routes(kind: Kind) -> None:
    @router.get(f"/{kind}", name=f"list_{kind}")
    async def listed(box: Box, who: Who, app: str, host: str | None = None) -> Listing[VariableRow]:
        return await variables.list_variables(box, who, app, kind, host)

    @router.patch(f"/{kind}", name=f"change_{kind}")
    async def changed(
        box: Box, who: Who, app: str, change: VariableChange, host: str | None = None
    ) -> Changed:
        return await variables.change_variables(box, who, app, kind, host, change)


_add_routes("env")
_add_routes("secrets")
