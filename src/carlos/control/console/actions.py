"""Runs what a form asks for: once, with its progress, and whether or not the browser waits."""

import asyncio
import hashlib
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Request
from starlette.responses import RedirectResponse, Response

from carlos.base import progress
from carlos.base.tasks import Tasks
from carlos.control.api.auditing import Audited
from carlos.control.api.errors import explained
from carlos.control.console.addresses import lasting
from carlos.control.console.rendering import page
from carlos.control.console.sessions import Action, Form, Session, Who
from carlos.model.errors import CarlosError

router = APIRouter()

_ANSWERED_WITHIN = 1  # after this the browser is sent to a page that shows the progress
_A_REPEAT_WITHIN = 2  # the same form so soon after it has ended is a second press of its button
_KEPT = 10


class Actor:
    def __init__(self, request: Request, form: dict[str, str]) -> None:
        self._request = request
        self._session: Session = request.state.session
        self._audited: Audited = request.state.audited
        self._back = lasting(form.get("back", ""))
        self._digest = hashlib.sha256(repr((request.scope["path"], form)).encode()).digest()

    async def act(self, title: str, section: str, work: Callable[[], Awaitable[str]]) -> Response:
        """Do the work, and go back to a section of the form's page with the words it returns."""
        actions, now = self._session.actions, self._audited.box.clock.monotonic()
        latest = actions[-1] if actions else None
        if latest and latest.digest == self._digest and now < latest.ended_at + _A_REPEAT_WITHIN:
            self._audited.caller.remarks.append("(a second press, ignored)")
            action = latest
        else:
            action = Action(secrets.token_hex(8), self._digest, title, self._back, section)
            actions[:] = [*actions[-_KEPT:], action]
            self._audited.outlives_its_request = True
            operations: Tasks = self._request.app.state.operations
            operations.spawn(self._run(action, work), "an action of the console")
        with suppress(TimeoutError):
            await asyncio.wait_for(action.has_ended.wait(), _ANSWERED_WITHIN)
        return RedirectResponse(f"{self._request.state.base}/actions/{action.id}", 303)

    async def _run(self, action: Action, work: Callable[[], Awaitable[str]]) -> None:
        box, failure = self._audited.box, None
        progress.listener.set(action.hear)
        try:
            with box.keyring.until_revoked(self._audited.caller.token):
                action.words = await work()
        except BaseException as error:
            action.error = explained(failure := error)
            if not isinstance(error, CarlosError | OSError):
                raise
        finally:
            action.ended_at = box.clock.monotonic()
            action.has_ended.set()
            await self._audited.end(failure)


async def _actor(request: Request, form: Form) -> Actor:
    return Actor(request, form)


Acting = Annotated[Actor, Depends(_actor)]


@router.get("/actions/{id}")
async def follow_action(request: Request, _: Who, id: str) -> Response:
    session: Session = request.state.session
    action = next((one for one in session.actions if one.id == id), None)
    if action is None:
        return RedirectResponse(f"{request.state.base}/", 303)
    if action.error:
        return page(request, "error", action.error.http_status, error=action.error, action=action)
    if not action.has_ended.is_set():
        response = page(request, "action", action=action)
        response.headers["Refresh"] = "1"
        return response
    if words := action.words:
        session.done, action.words = (action.section, words), ""
    return RedirectResponse(f"{request.state.base}/{action.back}#{action.section}", 303)
