"""Middleware for a fleet: answers remote calls, and forwards requests to an instance's owner."""

import asyncio
import json
import logging
import re
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator
from contextlib import suppress
from hmac import compare_digest
from typing import TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from carlos.base import progress
from carlos.base.tasks import first_of
from carlos.control.api.errors import as_body, explained, respond
from carlos.control.api.streaming import until_gone
from carlos.control.context import Context
from carlos.control.remote_calls import REMOTE_CALLS, find_call
from carlos.engine.fleet.calls import PEER_HEADER
from carlos.engine.fleet.membership import Fleet
from carlos.engine.fleet.router import Router
from carlos.engine.fleet.view import Peer
from carlos.model.errors import CarlosError
from carlos.model.records import InstanceRecord, Token

if TYPE_CHECKING:
    import httpx

log = logging.getLogger(__name__)

_TOKEN_HEADER = "x-carlos-token"
_OF_A_HOST = re.compile(r"/v1/accounts/[^/]+/hosts/([^/]+)/.+")
_PASSED_ON = (
    b"accept",
    b"content-type",
    b"content-length",
    b"carlos-moment",
    b"carlos-passed-over",
)
_MOST_UNSENT = 1000  # past this a slow box misses news, but never the outcome


class FromPeers:
    """Accepts what another box sends: a remote call, or a request whose token it has checked."""

    def __init__(self, app: ASGIApp, box: Context, fleet: Fleet) -> None:
        self._app = app
        self._box = box
        self._password = fleet.link.password.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if compare_digest(headers.get(PEER_HEADER, "").encode(), self._password):
            if _TOKEN_HEADER not in headers:  # so no member's request can be a remote call
                with suppress(ClientDisconnect):
                    await self._run_remote_call(scope, receive, send)
                return
            scope["state"]["token"] = Token.model_validate_json(b64decode(headers[_TOKEN_HEADER]))
        await self._app(scope, receive, send)

    async def _run_remote_call(self, scope: Scope, receive: Receive, send: Send) -> None:
        content = await Request(scope, receive).body()
        unsent: asyncio.Queue[progress.News] = asyncio.Queue()

        def hear(news: progress.News) -> None:
            if unsent.qsize() < _MOST_UNSENT:
                unsent.put_nowait(news)

        async def say(news: progress.News) -> None:
            body = json.dumps(news).encode() + b"\n"
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async def pass_news_on() -> None:
            while True:
                await say(await unsent.get())

        async def work() -> None:
            progress.listener.set(hear)
            try:
                call = find_call(scope["path"].removeprefix(REMOTE_CALLS))
                await say({"result": await call.do(self._box, content)})
            except Exception as failure:
                if not isinstance(failure, CarlosError | OSError):
                    log.exception("a remote call failed")
                error = explained(failure)
                await say({"error": {**as_body(error), "status": error.http_status}})

        await send({"type": "http.response.start", "status": 200, "headers": []})
        with suppress(asyncio.CancelledError):  # the box is shutting down
            await first_of(work(), pass_news_on(), until_gone(receive))
        await send({"type": "http.response.body"})


class ToOwners:
    """Forwards a request about another box's instance to that box.

    This runs after the token has been found. The owner checks what the token may do, and writes the
    audit log.
    """

    def __init__(self, app: ASGIApp, box: Context, fleet: Fleet, router: Router) -> None:
        self._app = app
        self._declared = box.declared
        self._fleet = fleet
        self._router = router

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        match = _OF_A_HOST.fullmatch(scope["path"])
        record = self._declared.hosts.get(match[1].lower().removesuffix(".")) if match else None
        try:
            if (
                record
                and self._may_see(scope["state"]["token"], record)
                and (peer := await self._router.locate(record.id))
            ):
                return await self._forward(peer, Request(scope, receive), send)
        except (CarlosError, ClientDisconnect) as error:
            with suppress(RuntimeError):  # if the response has begun, it just breaks off
                await respond(explained(error))(scope, receive, send)
            return None
        return await self._app(scope, receive, send)

    def _may_see(self, token: Token, record: InstanceRecord) -> bool:
        """Whether a token may know of an instance. If not, this box answers 404 itself."""
        app = self._declared.apps.get(record.app_id)
        is_theirs = app and token.account_id == app.account_id and token.app_id in (None, app.id)
        return token.scope == "operator" or bool(is_theirs)

    async def _forward(self, peer: Peer, request: Request, send: Send) -> None:
        request.state.streams_upload, body_read = True, asyncio.Event()
        headers = [(name, value) for name, value in request.headers.raw if name in _PASSED_ON]
        token = b64encode(request.state.token.model_dump_json().encode())
        headers += [
            (_TOKEN_HEADER.encode(), token),
            (b"x-forwarded-for", request.state.client.encode("latin-1")),
        ]
        target = b"%b?%b" % (request.scope["raw_path"], request.scope["query_string"])

        async def body() -> AsyncIterator[bytes]:
            async for piece in request.stream():
                yield piece
            body_read.set()

        async def relay(answer: "httpx.Response") -> None:
            kept = [pair for pair in answer.headers.raw if pair[0].lower() in _PASSED_ON]
            await send(
                {"type": "http.response.start", "status": answer.status_code, "headers": kept}
            )
            async for piece in answer.aiter_raw():
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})

        async def until_client_leaves() -> None:
            await body_read.wait()
            await until_gone(request.receive)

        call = self._fleet.calls.call(peer, request.method, target, headers, body(), relay)
        await first_of(call, until_client_leaves())
