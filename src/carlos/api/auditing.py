"""Every request that changes something, or takes data away, goes to the audit log."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fastapi import Request

from carlos.api.errors import explained
from carlos.journal import Act
from carlos.operations.context import Caller, Context

_READS_THAT_COUNT = {"pull"}
_UNLOGGED = {"account", "session"}
_LONGEST_DETAIL = 1000


@dataclass
class Audited:
    box: Context
    caller: Caller
    act: Act
    number: int | None
    outlives_its_request: bool = False  # so whoever set this calls `end`

    async def end(self, error: BaseException | None) -> None:
        detail = " ".join([self.act.detail, *self.caller.remarks]).strip()[:_LONGEST_DETAIL]
        outcome = explained(error).code if error else "ok"
        await self.box.audit.end(self.number, self.act._replace(detail=detail, outcome=outcome))


@asynccontextmanager
async def audited(box: Context, caller: Caller, request: Request) -> AsyncIterator[None]:
    action = request.scope["route"].name
    if request.method == "GET" and action not in _READS_THAT_COUNT:
        yield
        return
    given = {**request.query_params, **request.path_params}
    detail = " ".join(f"{name}={value}" for name, value in given.items() if name not in _UNLOGGED)
    token, client = caller.token, request.state.client
    who = caller.account.name, token.id, token.name, client
    act = Act(box.clock.utc(), *who, action, detail[:_LONGEST_DETAIL])
    entry = Audited(box, caller, act, await box.audit.begin(caller.account.id, act))
    request.state.audited = entry
    try:
        yield
    except BaseException as error:
        await entry.end(error)
        raise
    if not entry.outlives_its_request:
        await entry.end(None)
