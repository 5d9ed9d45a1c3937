"""Builds the console from its pages and forms."""

from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from carlos.control.api.errors import explained
from carlos.control.console import actions, forms, instance_pages, pages, sessions
from carlos.control.console.rendering import page
from carlos.control.context import Context
from carlos.control.sign_in import Passes
from carlos.model.errors import BadInput, CarlosError, NotFound, Unauthorized


def create_console(box: Context) -> ASGIApp:
    console = FastAPI(openapi_url=None, redirect_slashes=False)
    console.state.box = box
    console.state.sessions = Passes(box.clock, sessions.SESSION_LASTS)
    console.mount("/console/static", StaticFiles(directory=Path(__file__).with_name("static")))
    console.include_router(sessions.router)
    for routes in (pages, instance_pages, forms, actions):
        console.include_router(routes.router, prefix="/console/{session}")
    for kind in (CarlosError, OSError, HTTPException, RequestValidationError, Exception):
        console.add_exception_handler(kind, _failed)
    for route in console.routes:  # FastAPI would leave this to each router's first request
        route.matches({"type": "http", "method": "GET", "path": ""})

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        # Its actions join the API's operations, for which a stop of the box waits.
        console.state.operations = scope["app"].state.operations
        await console(scope, receive, send)

    return serve


async def _failed(request: Request, failure: Exception) -> Response:
    error = explained(failure)
    if isinstance(failure, HTTPException):
        error = NotFound("there is no such page")
    elif isinstance(failure, RequestValidationError):
        error = BadInput(f"bad {failure.errors()[0]['loc'][-1]}")
    # A link that has expired may be for another account than the browser's session.
    is_lost = isinstance(error, Unauthorized) and request.scope["path"] != "/console/enter"
    signed_out = request.method if is_lost else None
    return page(request, "error", error.http_status, error=error, signed_out=signed_out)
