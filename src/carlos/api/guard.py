"""Checks the token before anything is read, so that a new route cannot go unguarded."""

import asyncio
from contextlib import suppress
from hmac import compare_digest

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from carlos.api.errors import explained, respond
from carlos.core.errors import Unauthorized

MAX_JSON_BYTES = 1024 * 1024
_OPEN_PATHS = {"/healthz"}
_CURLS_TYPE = (b"content-type", b"application/x-www-form-urlencoded")


class Guard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._expected = f"Bearer {token}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("authorization", "").encode()
        if scope["path"] not in _OPEN_PATHS and not compare_digest(given, self._expected):
            hint = "the operator's is in box/operator-token"
            return await respond(Unauthorized("the token is missing or wrong", hint))(
                scope, receive, send
            )
        # It is what `curl -d` calls JSON, and no route takes a form.
        scope["headers"] = [header for header in scope["headers"] if header != _CURLS_TYPE]
        try:
            return await self._app(scope, _bounded(scope, receive), send)
        except asyncio.CancelledError as error:
            with suppress(RuntimeError):  # if the response has begun, it just breaks off
                await respond(explained(error))(scope, receive, send)


def _bounded(scope: Scope, receive: Receive) -> Receive:
    """A route that streams an upload lifts this limit and keeps its own."""
    size = 0

    async def bounded_receive() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > MAX_JSON_BYTES and not scope["state"].get("streams_upload"):
            raise HTTPException(413, "the request's body is over 1 MiB")
        return message

    scope.setdefault("state", {})
    return bounded_receive
