"""Signing in to the console, and refusing what another origin sends.

A cookie goes to every port of a host, and hosted apps listen on this one. So a session has two
secrets: its cookie, and the path to which that cookie is confined. The browser keeps that path in
its local storage, which each port has to itself, and so finds a page of an earlier session again.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from hmac import compare_digest
from math import inf
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Request
from starlette.responses import RedirectResponse, Response

from carlos.base.progress import News
from carlos.control.api.auditing import audited
from carlos.control.api.inputs import Box
from carlos.control.context import Caller
from carlos.control.sign_in import Passes
from carlos.model.errors import CarlosError, Forbidden, TooLarge, Unauthorized
from carlos.model.times import HOUR

router = APIRouter()

SESSION_LASTS = 12 * HOUR
_MOST_FORM_BYTES = 16 * 1024
_WAY_IN = "run `carlos console` for a new link"


@dataclass
class Action:
    """What a form has asked for."""

    id: str
    digest: bytes  # of the form, which may hold a secret
    title: str
    back: str  # the form's page
    section: str
    step: str = ""
    words: str = ""  # of its success, until they have been shown
    error: CarlosError | None = None
    ended_at: float = inf
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)

    def hear(self, news: News) -> None:
        self.step = news.get("step") or news.get("stage") or self.step


@dataclass
class Session:
    name: str  # of its cookie; an app could shadow one that it knew
    cookie: str
    caller: Caller
    actions: list[Action] = field(default_factory=list)  # the latest, oldest first
    done: tuple[str, str] | None = None  # a section, and what the next page is to say there


@router.get("/")
@router.get("/console")
@router.get("/console/")
async def front_door() -> Response:
    raise Unauthorized("this is the console of a carlos box", "run `carlos console` to sign in")


@router.get("/console/enter")
async def enter(request: Request, box: Box, code: str = "") -> Response:
    if (caller := box.console_links.take(code)) is None:
        raise Unauthorized("this link has been used, or has expired", _WAY_IN)
    session = Session(f"carlos-{secrets.token_hex(8)}", secrets.token_urlsafe(32), caller)
    base = f"/console/{_sessions(request).issue(session, caller.account.id)}/"
    response = RedirectResponse(base, 303)
    is_secure = request.headers.get("x-forwarded-proto") == "https"
    response.set_cookie(
        session.name, session.cookie, SESSION_LASTS, path=base, httponly=True, secure=is_secure
    )
    return response


def sign_out(request: Request) -> None:
    _sessions(request).take(request.path_params["session"])


def _sessions(request: Request) -> Passes[Session]:
    sessions: Passes[Session] = request.app.state.sessions
    return sessions


async def _signed_in(request: Request, box: Box, session: str) -> AsyncIterator[Caller]:
    found = _sessions(request).find(session)
    cookie = request.cookies.get(found.name, "") if found else ""
    is_theirs = found and compare_digest(cookie.encode(), found.cookie.encode())
    if not (found and is_theirs) or box.keyring.is_revoked(found.caller.token):
        unchanged = ", so nothing was changed" * (request.method == "POST")
        hint = "run `carlos console`, and its link brings you back to this page"
        raise Unauthorized(f"you are not signed in{unchanged}", hint)
    request.state.base, request.state.session = f"/console/{session}", found
    if request.method == "POST" and not _is_from_here(request):
        raise Forbidden("that form did not come from this console")
    async with audited(box, caller := replace(found.caller, remarks=[], owners=[]), request):
        yield caller


def _is_from_here(request: Request) -> bool:
    if site := request.headers.get("sec-fetch-site"):  # which browsers omit over plain HTTP
        return site == "same-origin"
    origin = request.headers.get("origin", "").partition("://")[2]
    return bool(origin) and origin == request.headers.get("host")


Who = Annotated[Caller, Depends(_signed_in, scope="function")]


async def _form(request: Request, box: Box, who: Who) -> dict[str, str]:
    body = b""
    async for piece in request.stream():
        if len(body := body + piece) > _MOST_FORM_BYTES:
            raise TooLarge("the form is over 16 KiB")
    if box.keyring.is_revoked(who.token):  # while the form was on its way
        raise Unauthorized("you are not signed in", _WAY_IN)
    return dict(parse_qsl(body.decode(errors="replace")))


Form = Annotated[dict[str, str], Depends(_form)]
