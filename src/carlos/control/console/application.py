"""Builds the console from its pages and forms."""

from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from carlos.control.api.errors import explained
from carlos.control.console import forms, pages, sessions
from carlos.control.console.rendering import page
from carlos.control.context import Context
from carlos.control.sign_in import Passes
from carlos.model.errors import BadInput, CarlosError, NotFound


def create_console(box: Context) -> FastAPI:
    console = FastAPI(openapi_url=None, redirect_slashes=False)
    console.state.box = box
    console.state.sessions = Passes(box.clock, sessions.SESSION_LASTS)
    console.mount("/console/static", StaticFiles(directory=Path(__file__).with_name("static")))
    console.include_router(sessions.router)
    for routes in (pages, forms):
        console.include_router(routes.router, prefix="/console/{session}")
    for kind in (CarlosError, OSError, HTTPException, RequestValidationError, Exception):
        console.add_exception_handler(kind, _failed)
    return console


async def _failed(request: Request, failure: Exception) -> Response:
    error = explained(failure)
    if isinstance(failure, HTTPException):
        error = NotFound("there is no such page")
    elif isinstance(failure, RequestValidationError):
        error = BadInput(f"bad {failure.errors()[0]['loc'][-1]}")
    return page(request, "error", error.http_status, error=error)
