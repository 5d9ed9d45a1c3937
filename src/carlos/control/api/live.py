"""A stream of JSON lines that lasts as long as both its work and its client do."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable

from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from carlos.base.progress import News
from carlos.base.tasks import cancel
from carlos.control.api.errors import as_body, explained
from carlos.control.api.news import NDJSON
from carlos.model.errors import CarlosError, Unauthorized

log = logging.getLogger(__name__)

Say = Callable[[list[News]], Awaitable[None]]  # returns once the client has room for more


class Live(Response):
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
