"""Writes to the audit log every request that changes something or downloads data."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fastapi import Request

from carlos.control.api.errors import explained
from carlos.control.context import Caller, Context
from carlos.db.journal.audit import Act
from carlos.model.names import printable

_READS_THAT_COUNT = {"pull", "pull_kept"}
_PART_OF_A_RUN = "type_into_terminal"
_UNLOGGED = {"account", "session"}
_LONGEST_PART = 300
_LONGEST_DETAIL = 4000


@dataclass
class Audited:
    box: Context
    caller: Caller
    act: Act
    number: int | None
    outlives_its_request: bool = False  # if set, the background work calls `end`

    async def end(self, error: BaseException | None) -> None:
        detail = _joined(self.caller.remarks, after=self.act.detail)
        outcome = explained(error).code if error else "ok"
        account = next(iter(self.caller.owners), self.caller.account)
        act = self.act._replace(account=account.name, detail=detail, outcome=outcome)
        await self.box.audit.end(self.number, account.id, act)


@asynccontextmanager
async def audited(box: Context, caller: Caller, request: Request) -> AsyncIterator[None]:
    action = (route := request.scope["route"]).name
    if action == _PART_OF_A_RUN or (request.method == "GET" and action not in _READS_THAT_COUNT):
        yield
        return
    known = {parameter.name for parameter in route.dependant.query_params}
    given = {name: value for name, value in request.query_params.items() if name in known}
    given |= request.path_params
    detail = _joined(f"{name}={value}" for name, value in given.items() if name not in _UNLOGGED)
    token, client = caller.token, request.state.client
    who = caller.account.name, token.id, token.name, client
    act = Act(box.clock.utc(), *who, action, detail)
    entry = Audited(box, caller, act, await box.audit.begin(caller.account.id, act))
    request.state.audited = entry
    try:
        yield
    except BaseException as error:
        await entry.end(error)
        raise
    if not entry.outlives_its_request:
        await entry.end(None)


def _joined(parts: Iterable[str], after: str = "") -> str:
    """Join the parts of an act's detail.

    Each is cut short, so that a long one cannot push the others out.
    """
    cut = (printable(part[:_LONGEST_PART])[:_LONGEST_PART] for part in parts)
    return " ".join([after, *cut]).strip()[:_LONGEST_DETAIL]
