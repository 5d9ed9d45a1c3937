"""The routes with which the operator has the box replace its own process."""

from typing import Protocol

from fastapi import Request
from pydantic import BaseModel

from carlos import __version__
from carlos.control.api.inputs import Operator
from carlos.control.api.routes import Routes

routes = Routes()


class Reloads(Protocol):
    started: float

    async def ask(self) -> None:
        """Return once the installed version is known to start. Raises CarlosError if not."""


class BoxProcess(BaseModel):
    version: str
    started: float
    box: str | None  # its name, in a fleet


@routes.get("/v1/process")
async def box_process(request: Request, who: Operator) -> BoxProcess:
    started, fleet = request.app.state.reloads.started, request.app.state.box.fleet
    return BoxProcess(version=__version__, started=started, box=fleet.me.name if fleet else None)


@routes.post("/v1/reload", status_code=202)
async def reload(request: Request, who: Operator) -> BoxProcess:
    await request.app.state.reloads.ask()
    return await box_process(request, who)
