"""Routes for an instance's data."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import BinaryIO
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from carlos.control.api.inputs import Box, Upload, Who
from carlos.control.api.routes import Routes
from carlos.control.api.streaming import Narrated
from carlos.control.context import Listing, find_instance
from carlos.control.operations import data
from carlos.control.operations.uploads import received, require_archive, require_database

routes = Routes(prefix="/hosts/{host}")

_PIECE = 1024 * 1024


@routes.get("/snapshots")
async def list_snapshots(box: Box, who: Who, host: str) -> Listing[data.SnapshotRow]:
    return await data.list_snapshots(box, who, host)


@routes.post("/snapshots", response_model=data.SnapshotRow)
async def back_up(box: Box, who: Who, host: str, narrator: Narrated) -> Response:
    return await narrator.tell_of(lambda: data.back_up(box, who, host))


@routes.post("/restore", response_model=data.Replacement)
async def restore(
    box: Box, who: Who, host: str, narrator: Narrated, settings: data.RestoreSettings | None = None
) -> Response:
    chosen = settings or data.RestoreSettings()
    return await narrator.tell_of(lambda: data.restore_snapshot(box, who, host, chosen))


@routes.post("/verify", response_model=data.DrillRow)
async def verify(box: Box, who: Who, host: str, narrator: Narrated, all: bool = False) -> Response:
    return await narrator.tell_of(lambda: data.verify(box, who, host, everything=all))


@routes.put("/data", response_model=data.Replacement)
async def import_data(
    box: Box, who: Who, host: str, content: Upload, narrator: Narrated, dir: bool = False
) -> Response:
    await find_instance(box, who, host)
    check = require_archive if dir else require_database
    upload = await narrator.held.enter_async_context(received(box, content, check))
    return await narrator.tell_of(lambda: data.import_data(box, who, host, upload, is_archive=dir))


@routes.get("/data")
async def pull(
    box: Box,
    who: Who,
    host: str,
    snapshot: int | None = None,
    at: str | None = None,
    dir: bool = False,
) -> Response:
    async with data.pulled(box, who, host, snapshot, as_archive=dir, at=at) as pulled:
        return download(pulled, is_archive=dir)


def download(pulled: data.Pulled, *, is_archive: bool) -> Response:
    file = pulled.path.open("rb")  # it stays readable once its name has gone
    headers = {"Content-Length": str(os.fstat(file.fileno()).st_size)}
    if used := pulled.used:
        headers["Carlos-Moment"] = used.moment
        if used.passed_over:
            headers["Carlos-Passed-Over"] = quote(used.passed_over, safe=" :'")
    return StreamingResponse(
        _pieces(file),
        media_type="application/x-tar" if is_archive else "application/vnd.sqlite3",
        headers=headers,
    )


@routes.delete("/notices", status_code=204)
async def dismiss_notices(box: Box, who: Who, host: str) -> None:
    await data.dismiss_notices(box, who, host)


async def _pieces(file: BinaryIO) -> AsyncIterator[bytes]:
    with file:
        while piece := await asyncio.to_thread(file.read, _PIECE):
            yield piece
