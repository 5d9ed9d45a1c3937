"""Turns every failure into the API's error body: {code, message, hint}."""

import asyncio
import errno

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from carlos.model.errors import BadInput, CarlosError, NotFound, TooLarge, Unauthorized, Unavailable


def explained(error: BaseException) -> CarlosError:
    if isinstance(error, CarlosError):
        return error
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return CarlosError("the box's disk is full", "free some space there")
    if isinstance(error, OSError):
        return CarlosError(f"the box could not do that: {error}")
    if isinstance(error, asyncio.CancelledError):
        return Unavailable("the box shut down before this was finished")
    return CarlosError("the box failed unexpectedly", "its log has the details")


def as_body(error: CarlosError) -> dict[str, str]:
    body = {"code": error.code, "message": error.message, "hint": error.hint}
    if error.output:
        body["output"] = error.output
    return body


def respond(error: CarlosError, status: int | None = None) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if isinstance(error, Unauthorized) else None
    return JSONResponse(as_body(error), status or error.http_status, headers)


def install(api: FastAPI) -> None:
    @api.exception_handler(CarlosError)
    @api.exception_handler(OSError)
    @api.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> JSONResponse:
        return respond(explained(error))

    @api.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            return respond(BadInput(f"the body is not JSON at character {first['loc'][-1]}"))
        return respond(BadInput(f"bad {'.'.join(map(str, first['loc']))[:200]!r}", first["msg"]))

    @api.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> JSONResponse:
        kind = {404: NotFound, 413: TooLarge}.get(error.status_code, BadInput)
        return respond(kind(error.detail), error.status_code)

    @api.exception_handler(ClientDisconnect)
    async def abandoned(_: Request, error: ClientDisconnect) -> JSONResponse:
        return respond(BadInput("the upload was cut short"))
