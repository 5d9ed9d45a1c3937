"""Passes one request to its app, and the response back.

Bodies and WebSocket frames are copied no faster than the far side takes them.
"""

import asyncio

from carlos.base.http.channel import Channel
from carlos.base.http.messages import (
    CONTINUE,
    Body,
    ProtocolError,
    Request,
    Response,
    UpstreamError,
    next_chunk,
    request_body,
    response_body,
    take_response,
)
from carlos.base.http.upstream import AppConnection
from carlos.edge import headers
from carlos.edge.client import Client
from carlos.edge.doors import Doors, OpenRequest
from carlos.edge.headers import Origin

_IDEMPOTENT = frozenset({b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE"})


class _Unanswered(UpstreamError):
    """The app closed without answering, and the request is one that can be sent again."""


class Exchange:
    def __init__(self, client: Client, origin: Origin, request: Request, host: str) -> None:
        """Check a request. A bad one raises ProtocolError here, so it wakes nothing."""
        self.keep_alive = False  # whether the client's connection can take another request
        self._upload: asyncio.Task[None] | None = None
        self._continue_timer: asyncio.TimerHandle | None = None
        self._has_sent_continue = False
        self._client = client
        self._request = request
        self._host = host
        self._websocket = b"upgrade" in request.options and headers.wants_websocket(request)
        self._body = body = request_body(request)
        self._opening = headers.request_head(request, origin, self._websocket)
        if not body.done:
            data = body.take(client)
            self._opening += next_chunk(data, body) if request.chunked else data
        self._repeatable = body.done and request.method in _IDEMPOTENT

    async def run(self, doors: Doors, *, retry: bool = True) -> None:
        """Serve the request. Raises what the doors raise, and UpstreamError if the app fails."""
        request = self._request
        if b"x-carlos-sidecar" in request.values:
            opened = doors.sidecar(self._host)
        else:
            user_agent = request.values.get(b"user-agent", b"")
            opened = await doors.visit(self._host, request.target, user_agent, request.method)
        client = self._client
        client.mark = opened.mark
        sent_before = client.written + len(client.unsent)
        try:
            if connection := opened.upstream.reuse(self._repeatable):
                try:
                    return await self._forward(opened, connection)
                except _Unanswered:
                    pass
            connection = None
            try:
                connection = await opened.upstream.connect()
                return await self._forward(opened, connection)
            except UpstreamError as error:
                harmless = connection is None or isinstance(error, _Unanswered)
                if not (retry and harmless and await opened.process_died()):
                    raise
        finally:
            opened.sent = client.written + len(client.unsent) - sent_before
            opened.leave()
        return await self.run(doors, retry=False)  # the door starts the app again

    async def _forward(self, opened: OpenRequest, connection: AppConnection) -> None:  # noqa: C901
        """Every request takes this path, so it is one coroutine."""
        client, received_before, reusable = self._client, connection.received, False
        opened.on_cut = client.cut
        try:
            client.batch.write(connection, self._opening)
            if not self._body.done:
                self._start_upload(connection)
            if not (connection.buffer or connection.ended):
                await connection.more()
            while not (response := take_response(connection)) or response.interim:
                if response:
                    self._pass_interim(response, opened.version)
                else:
                    await connection.more()
            if response.status == 101:
                return await self._switch_protocols(response, opened, connection)
            method = self._request.method
            body = response_body(response, method)
            # Some apps send a body after HEAD, and it would be read as the next response.
            keep_link = response.keep_alive and self._body.done and method != b"HEAD"
            # The data is taken first: what arrives during the wait may follow later writes.
            is_unsized, data = response.length is None and not body.done, body.take(connection)
            if confirmation := opened.confirmation():
                await confirmation
            chunked = self._begin_response(response, opened.version, body, data, is_unsized)
            if not body.done:
                await _copy_response_body(connection, body, client, chunked, opened)
            reusable = keep_link
        except ProtocolError as error:
            harmless = self._repeatable and connection.received == received_before
            kind = _Unanswered if harmless else UpstreamError
            raise kind(f"no valid answer from the app: {error}") from error
        finally:
            opened.on_cut = None
            if self._upload:
                self._stop_upload(self._upload)
            if reusable:
                opened.upstream.release(connection)
            else:
                connection.close()

    def _start_upload(self, connection: AppConnection) -> None:
        client, request = self._client, self._request
        self._upload = asyncio.create_task(
            _copy_request_body(client, self._body, connection, request.chunked)
        )
        if request.expects_continue:
            # The app may refuse the body before it is sent, but many never answer Expect at all.
            self._continue_timer = client.loop.call_later(
                client.limits.continue_after, self._send_continue
            )

    def _stop_upload(self, upload: asyncio.Task[None]) -> None:
        upload.cancel()
        if self._continue_timer:
            self._continue_timer.cancel()

    def _send_continue(self) -> None:
        if (
            self._request.expects_continue
            and not self._has_sent_continue
            and not self._client.responding
        ):
            self._has_sent_continue = True
            self._client.write_head(CONTINUE)

    def _pass_interim(self, response: Response, version: bytes) -> None:
        if response.status == 100:
            self._send_continue()
        elif self._request.http11 and not self._client.congested:  # hints may be dropped
            self._client.write_head(headers.response_head(response, version, b""))

    async def _switch_protocols(
        self, response: Response, opened: OpenRequest, connection: AppConnection
    ) -> None:
        if not self._websocket:
            raise ProtocolError("it switched protocols without being asked")
        if confirmation := opened.confirmation():
            await confirmation
        self._client.respond(headers.response_head(response, opened.version, headers.WEBSOCKET))
        self._client.half_closed = False  # a WebSocket has no use for half a connection
        await _tunnel(self._client, connection, opened)

    def _begin_response(
        self, response: Response, version: bytes, body: Body, data: bytes, unsized: bool
    ) -> bool:
        """Send the head with what has arrived of the body. Returns whether it goes in chunks."""
        client, request = self._client, self._request
        chunked = unsized and request.http11
        unframed = unsized and not chunked

        self.keep_alive = (
            request.keep_alive and self._body.done and not (unframed or client.last_request)
        )
        own_lines = headers.CHUNKED if chunked else b""
        if not self.keep_alive:
            own_lines += headers.CLOSE
        elif not request.http11:
            own_lines += headers.KEEP_ALIVE

        if chunked:
            data = next_chunk(data, body)
        client.unsized, client.unframed = unsized, unframed
        client.respond(headers.response_head(response, version, own_lines) + data)
        return chunked


async def _copy_request_body(
    client: Client, body: Body, connection: AppConnection, chunked: bool
) -> None:
    """Copy a request's body to the app. This runs beside the response, which may even end first."""
    try:
        while not body.done and not connection.transport.is_closing():
            client.uploading = True
            data = await body.read(client)
            client.uploading = False
            connection.write(next_chunk(data, body) if chunked else data)
            await connection.drain()
    except ProtocolError as error:
        client.refuse(error.status, str(error))
    finally:
        client.uploading = False


async def _copy_response_body(
    connection: AppConnection, body: Body, client: Client, chunked: bool, opened: OpenRequest
) -> None:
    while not body.done:
        await client.drain()
        data = await body.read(connection)
        if confirmation := opened.confirmation():
            await confirmation
        client.write(next_chunk(data, body) if chunked else data)


async def _tunnel(client: Client, connection: AppConnection, opened: OpenRequest) -> None:
    """Carry bytes both ways until the app closes."""
    inbound = asyncio.create_task(_copy(client, connection))
    try:
        await _copy(connection, client, opened)
    finally:
        inbound.cancel()


async def _copy(source: Channel, sink: Channel, opened: OpenRequest | None = None) -> None:
    while data := await source.read():
        if opened and (confirmation := opened.confirmation()):
            await confirmation
        sink.write(data)
        await sink.drain()
    sink.write_eof()
