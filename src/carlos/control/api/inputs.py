"""The arguments that routes share: the box, the caller, uploads and page sizes."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Path, Query, Request

from carlos.control.api.auditing import audited
from carlos.control.context import Caller, Context, caller_for, find_app
from carlos.control.operations.uploads import Content
from carlos.model.errors import Forbidden
from carlos.model.names import OWN_ACCOUNT

PAGE = 500


async def _box(request: Request) -> Context:
    box: Context = request.app.state.box
    return box


Box = Annotated[Context, Depends(_box)]
Account = Annotated[str, Path(description=f"An account's name, or {OWN_ACCOUNT} for the token's.")]


async def _any_caller(request: Request, box: Box, account: Account) -> AsyncIterator[Caller]:
    caller = await caller_for(box, request.state.token, account)
    async with audited(box, caller, request):
        yield caller


AnyCaller = Annotated[Caller, Depends(_any_caller, scope="function")]


async def _caller(request: Request, box: Box, caller: AnyCaller) -> Caller:
    """The caller of a route. An app's token opens only routes that name its app or a host."""
    if caller.token.app_id and "app" in request.path_params:
        await find_app(box, caller, request.path_params["app"])
    elif "host" not in request.path_params:
        caller.require_whole_account()
    return caller


async def _operator(request: Request, box: Box) -> AsyncIterator[Caller]:
    caller = await caller_for(box, request.state.token, OWN_ACCOUNT)
    async with audited(box, caller, request):
        caller.require_operator()
        yield caller


async def may_read_metrics(request: Request) -> None:
    if request.state.token.scope not in ("operator", "metrics"):
        raise Forbidden("that needs a token from `carlos tokens create --metrics`")


async def _upload(request: Request) -> Content:
    request.state.streams_upload = True
    return Content(request.stream(), int(request.headers.get("content-length", 0)))


Who = Annotated[Caller, Depends(_caller)]
Operator = Annotated[Caller, Depends(_operator, scope="function")]
Upload = Annotated[Content, Depends(_upload)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Lines = Annotated[int, Query(ge=0, le=10_000)]
