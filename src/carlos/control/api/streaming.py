"""Responses that stream JSON lines: the progress of long work, and then its outcome."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from typing import Annotated, Any

from fastapi import Depends, Request
from pydantic import BaseModel
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from carlos.base import progress
from carlos.base.progress import News
from carlos.base.tasks import Tasks, cancel
from carlos.control.api.auditing import Audited
from carlos.control.api.errors import as_body, explained
from carlos.control.api.inputs import Who
from carlos.model.errors import CarlosError, Unauthorized

NDJSON = "application/x-ndjson"
_MOST_UNREAD = 10_000  # past this a slow reader misses news, but never the outcome
log = logging.getLogger(__name__)
Say = Callable[[list[News]], Awaitable[None]]  # returns once the client has room for more


class Narrator:
    """Runs a long operation, and streams its progress.

    The work outlives a client that leaves, and so does whatever is put in `held`.
    """

    def __init__(self, request: Request) -> None:
        self._streams = NDJSON in request.headers.get("accept", "")
        self._tasks: Tasks = request.app.state.operations
        self._lines: asyncio.Queue[progress.News] = asyncio.Queue()
        self._audited: Audited = request.state.audited
        self.held = AsyncExitStack()

    async def tell_of(self, work: Callable[[], Coroutine[Any, Any, BaseModel]]) -> Response:
        if not self._streams:
            async with self.held:
                return JSONResponse((await work()).model_dump(mode="json"))
        self._audited.outlives_its_request = True
        self._tasks.spawn(self._run(work), "an operation")
        return StreamingResponse(self._stream(), media_type=NDJSON)

    async def _run(self, work: Callable[[], Coroutine[Any, Any, BaseModel]]) -> None:
        progress.listener.set(self._hear)
        keyring, token = self._audited.box.keyring, self._audited.caller.token
        try:
            async with self.held:
                with keyring.until_revoked(token):
                    result = await work()
                await self._audited.end(None)
                self._lines.put_nowait({"result": result.model_dump(mode="json")})
        except BaseException as raised:
            error = keyring.cause_of(raised, token)
            await self._audited.end(error)
            self._lines.put_nowait({"error": as_body(explained(error))})
            if not isinstance(error, CarlosError | OSError):
                raise

    def _hear(self, news: progress.News) -> None:
        if self._lines.qsize() < _MOST_UNREAD:
            self._lines.put_nowait(news)

    async def _stream(self) -> AsyncIterator[str]:
        while True:
            news = await self._lines.get()
            yield json.dumps(news) + "\n"
            if "result" in news or "error" in news:
                return


async def _narrator(request: Request, _: Who) -> Narrator:
    return Narrator(request)


Narrated = Annotated[Narrator, Depends(_narrator)]


class Live(Response):
    """Streams what its work says. Unlike a Narrator's, the work ends when the client leaves."""

    def __init__(self, work: Callable[[Say], Awaitable[BaseModel]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def say(lines: list[News]) -> None:
            body = "".join(json.dumps(line) + "\n" for line in lines).encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        headers = [(b"content-type", NDJSON.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        tasks = [asyncio.create_task(self._run(say)), asyncio.create_task(until_gone(receive))]
        try:
            await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
        except asyncio.CancelledError:
            if scope["app"].state.box.keyring.is_revoked(scope["state"]["token"]):
                await say([{"error": as_body(Unauthorized("the token was revoked"))}])
            raise
        finally:
            for task in tasks:
                await cancel(task)
        await send({"type": "http.response.body"})

    async def _run(self, say: Say) -> None:
        try:
            await say([{"result": (await self._work(say)).model_dump(mode="json")}])
        except Exception as error:
            if not isinstance(error, CarlosError | OSError):
                log.exception("a live operation failed")
            await say([{"error": as_body(explained(error))}])


async def until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
