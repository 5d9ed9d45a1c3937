"""Middleware that finds who is calling: the client's address, and its token."""

import asyncio
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from itertools import islice

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from carlos.control.api.errors import explained, respond
from carlos.control.context import Context
from carlos.control.sign_in import Throttle
from carlos.model.addresses import Network
from carlos.model.errors import CarlosError, Unauthorized

MAX_JSON_BYTES = 1024 * 1024
MAX_JSON_VALUES = 4000
# The pattern consumes padding too, because searching past 1 MB of it would hold up every visitor.
_JSON_TOKEN = re.compile(
    r"""[\s,:\]}]*+(?:("(?:[^"\\]++|\\.)*+"?|[\[{]|[^\s,:\[\]{}"]++)|\Z)""", re.DOTALL
)
_OPEN_PATHS = {"/healthz"}
_CURLS_TYPE = (b"content-type", b"application/x-www-form-urlencoded")


class Guard:
    """Checks the token before the body is read, so that no route can go unguarded."""

    def __init__(self, app: ASGIApp, box: Context) -> None:
        self._app = app
        self._box = box
        self._throttle = Throttle()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        keyring = self._box.keyring
        kind, _, secret = Headers(scope=scope).get("authorization", "").partition(" ")
        token = scope["state"].get("token")  # another box has checked it
        if token is None and kind.lower() == "bearer":
            try:
                token = await keyring.find(secret.strip())
            except CarlosError as error:
                return await respond(error)(scope, receive, send)
        if token is None:
            client, now = scope["state"]["client"], self._box.clock.monotonic()
            await asyncio.sleep(self._throttle.pause_after_failure(client, now))
            hint = "the box's operator can make one with `carlos tokens create`"
            refusal = Unauthorized("the token is missing, wrong or revoked, or has expired", hint)
            return await respond(refusal)(scope, receive, send)

        scope["state"]["token"] = token
        # `curl -d` labels JSON as a form, and no route takes a real form.
        scope["headers"] = [header for header in scope["headers"] if header != _CURLS_TYPE]
        try:
            with keyring.until_revoked(token):
                return await self._app(scope, _bounded(scope, receive), send)
        except asyncio.CancelledError as error:
            why = keyring.cause_of(error, token)
            with suppress(RuntimeError):  # if the response has begun, it just breaks off
                await respond(explained(why))(scope, receive, send)


def _bounded(scope: Scope, receive: Receive) -> Receive:
    """Refuse a body that is over a limit. A route that streams an upload keeps its own."""
    body = bytearray()

    async def bounded_receive() -> Message:
        message = await receive()
        if message["type"] == "http.request" and not scope["state"].get("streams_upload"):
            body.extend(message.get("body", b""))
            if len(body) > MAX_JSON_BYTES:
                raise HTTPException(413, "the request's body is over 1 MiB")
            if not message.get("more_body"):
                _require_few_values(bytes(body))
        return message

    return bounded_receive


def _require_few_values(body: bytes) -> None:
    """Refuse JSON with too many values.

    They are counted before parsing, because validation spends time and memory on every wrong item.
    """
    tokens = _JSON_TOKEN.finditer(body.decode(json.detect_encoding(body), "replace"))
    if next(islice((token for token in tokens if token[1]), MAX_JSON_VALUES, None), None):
        raise HTTPException(
            413, f"the request's body has over {MAX_JSON_VALUES:,} names and values"
        )


class NamingClients:
    """Notes where a request really comes from, even behind a trusted proxy."""

    def __init__(self, app: ASGIApp, trusted_proxies: Sequence[Network]) -> None:
        self._app = app
        self._trusted = trusted_proxies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        peer = scope["client"][0] if scope["client"] else None  # None: the box's own Caddy
        if peer is None or any(ip_address(peer) in network for network in self._trusted):
            forwarded = Headers(scope=scope).get("x-forwarded-for", "")
            peer = forwarded.rpartition(",")[2].strip()[:64] or peer
        scope.setdefault("state", {})["client"] = peer or "unknown"
        await self._app(scope, receive, send)
