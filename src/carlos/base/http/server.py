"""A small server on a unix socket: one buffered request for each connection."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from carlos.base.http.channel import Channel
from carlos.base.http.messages import (
    CONTINUE,
    MAX_BODY,
    Call,
    ProtocolError,
    Reply,
    request_body,
    take_request,
)

log = logging.getLogger(__name__)

Handler = Callable[[Call], Awaitable[Reply]]

MAX_CALLERS = 128  # an app that leaks connections must not use up the box's descriptors


class Listener:
    def __init__(self, server: asyncio.AbstractServer, callers: set["_Caller"]) -> None:
        self._server = server
        self._callers = callers

    def close(self) -> None:
        """Stop listening and end every connection.

        A handler that has begun runs to its end, so that it is never left half done.
        """
        self._server.close()
        for caller in list(self._callers):
            caller.transport.abort()


async def serve_unix(path: str, handler: Handler, *, timeout: float = 30.0) -> Listener:
    """Serve `handler` at `path`. A caller has `timeout` seconds to send its whole request."""
    callers: set[_Caller] = set()
    server = await asyncio.get_running_loop().create_unix_server(
        lambda: _Caller(handler, callers, timeout), path
    )
    return Listener(server, callers)


class _Caller(Channel):
    def __init__(self, handler: Handler, callers: set["_Caller"], timeout: float) -> None:
        super().__init__()
        self._handler = handler
        self._callers = callers
        self._timeout = timeout

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if len(self._callers) >= MAX_CALLERS:
            self.transport.abort()
            return
        self._callers.add(self)
        self._task = self.loop.create_task(self._serve())

    async def _serve(self) -> None:
        try:
            self.write(await self._answer())
            self.write_eof()
            # A caller that is still sending would get a broken pipe instead of the answer.
            with suppress(TimeoutError):
                async with asyncio.timeout(self._timeout):
                    while await self.read():
                        pass
        finally:
            self._callers.discard(self)
            self.transport.close()

    async def _answer(self) -> bytes:
        try:
            async with asyncio.timeout(self._timeout):
                call = await self._read_call()
        except TimeoutError:
            return Reply(408, body=b"the request took too long to arrive\n").encode()
        except ProtocolError as error:
            return Reply(error.status, body=f"{error}\n".encode()).encode()
        try:
            return (await self._handler(call)).encode(head_only=call.method == "HEAD")
        except Exception:
            log.exception("failed to answer %s %s", call.method, call.target)
            return Reply(500, body=b"internal error\n").encode()

    async def _read_call(self) -> Call:
        while (request := take_request(self)) is None:
            if self.ended:
                raise ProtocolError("the connection closed in the middle of the headers")
            await self.more()
        _check_size(request.length or 0)
        if request.expects_continue:
            self.write(CONTINUE)
        body, content = request_body(request), b""
        while data := await body.read(self):
            content += data
            _check_size(len(content))
        method, target = request.method.decode(), request.target.decode("latin-1")
        return Call(method, target, request.text_headers(), content)


def _check_size(size: int) -> None:
    if size > MAX_BODY:
        raise ProtocolError(f"the body is longer than {MAX_BODY} bytes", 413)
