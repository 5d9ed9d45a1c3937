"""What every route needs from its request."""

from collections.abc import AsyncIterable
from typing import Annotated

from fastapi import Depends, Query, Request

from carlos.operations.context import Caller, Context, find_account

PAGE = 500


async def _box(request: Request) -> Context:
    box: Context = request.app.state.box
    return box


Box = Annotated[Context, Depends(_box)]


async def _caller(box: Box, account: str) -> Caller:
    return Caller(await find_account(box, account))


async def _upload(request: Request) -> AsyncIterable[bytes]:
    request.state.streams_upload = True
    return request.stream()


Who = Annotated[Caller, Depends(_caller)]
Upload = Annotated[AsyncIterable[bytes], Depends(_upload)]
Limit = Annotated[int, Query(ge=1, le=1000)]
