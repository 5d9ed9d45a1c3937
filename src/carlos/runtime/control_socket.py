"""The control socket, on which a running app sets and cancels its one-shot timers."""

from functools import partial
from hmac import compare_digest
from pathlib import Path

from pydantic import BaseModel, ValidationError

from carlos.base.clock import Clock
from carlos.base.http.messages import Call, Reply
from carlos.base.http.server import Listener, serve_unix
from carlos.db.timers.timers import Timers
from carlos.model import names
from carlos.model.errors import BadInput, CarlosError, NotFound, Unauthorized
from carlos.model.records import InstanceRecord
from carlos.model.times import DAY, format_time, parse_time

FURTHEST_AHEAD = 400 * DAY

_ROUTE = "/schedule/"
_TEXT = {"content-type": "text/plain; charset=utf-8"}


class _Setting(BaseModel):
    at: str
    path: str


class ControlSockets:
    def __init__(self, timers: Timers, clock: Clock) -> None:
        self._timers = timers
        self._clock = clock
        self._listeners: dict[str, Listener] = {}

    async def open(self, instance: InstanceRecord, socket: Path, token: str) -> None:
        handler = partial(self._answer, instance, token)
        self._listeners[instance.id] = await serve_unix(str(socket), handler)

    def close(self, instance: InstanceRecord) -> None:
        if listener := self._listeners.pop(instance.id, None):
            listener.close()

    async def _answer(self, instance: InstanceRecord, token: str, call: Call) -> Reply:
        try:
            given = call.headers.get("authorization", "")
            if not compare_digest(given.encode(), f"Bearer {token}".encode()):
                raise Unauthorized("wrong token", "send Authorization: Bearer $CARLOS_ADMIN_TOKEN")
            return await self._route(instance, call)
        except CarlosError as error:
            return Reply(error.http_status, _TEXT, f"{error}\n".encode())

    async def _route(self, instance: InstanceRecord, call: Call) -> Reply:
        if not call.target.startswith(_ROUTE):
            raise NotFound("no such path", f"expected {_ROUTE}NAME")
        name = names.timer_name(call.target.removeprefix(_ROUTE))
        if call.method == "PUT":
            at, path = self._parse_setting(call.body)
            if not instance.gets_timers:  # an error would fail the app's own request
                return Reply(200, _TEXT, f"{name} is ignored, as this is a copy\n".encode())
            await self._timers.set_once(instance, name, at, path)
            return Reply(200, _TEXT, f"{name} recorded for {format_time(at)}\n".encode())
        if call.method == "DELETE":
            await self._timers.cancel_once(instance, name)
            return Reply(204)
        return Reply(405, {**_TEXT, "allow": "PUT, DELETE"}, b"expected PUT or DELETE\n")

    def _parse_setting(self, body: bytes) -> tuple[float, str]:
        try:
            setting = _Setting.model_validate_json(body)
        except ValidationError:
            raise BadInput(
                "bad body", 'expected JSON like {"at": "2030-01-31T09:00:00Z", "path": "/remind"}'
            ) from None
        at = parse_time(setting.at)
        if at > self._clock.utc() + FURTHEST_AHEAD:
            raise BadInput(f"{setting.at!r} is too far ahead", "expected at most 400 days")
        return at, names.request_path(setting.path)
