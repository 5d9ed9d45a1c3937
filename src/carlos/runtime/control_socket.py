"""The control socket, on which a running app sets its one-shot timers and takes its holds."""

from functools import partial
from hmac import compare_digest
from pathlib import Path
from typing import NamedTuple, Protocol

from pydantic import BaseModel, Field, ValidationError

from carlos.base.clock import Clock
from carlos.base.http.messages import Call, Reply
from carlos.base.http.server import Listener, serve_unix
from carlos.db.timers.timers import Timers
from carlos.model import names
from carlos.model.errors import BadInput, CarlosError, NotFound, Unauthorized
from carlos.model.records import InstanceRecord
from carlos.model.times import DAY, HOUR, format_time, parse_duration, parse_time

FURTHEST_AHEAD = 400 * DAY
LONGEST_HOLD = HOUR

_TEXT = {"content-type": "text/plain; charset=utf-8"}


class _Setting(BaseModel):
    at: str
    path: str


class _Length(BaseModel):
    length: str = Field(alias="for")


class HoldKey(NamedTuple):
    name: str
    holder: str  # tells apart those who use one name at once
    socket: str  # the caller's $CARLOS_SOCKET, if it has said which process it is of


class Holds(Protocol):
    def take(self, key: HoldKey, seconds: float) -> None:
        """Take a hold, or renew it."""

    def let_go(self, key: HoldKey) -> None: ...


class ControlSockets:
    def __init__(self, timers: Timers, clock: Clock) -> None:
        self._timers = timers
        self._clock = clock
        self._listeners: dict[str, Listener] = {}

    async def open(self, instance: InstanceRecord, socket: Path, token: str, holds: Holds) -> None:
        handler = partial(self._answer, instance, token, holds)
        self._listeners[instance.id] = await serve_unix(str(socket), handler)

    def close(self, instance: InstanceRecord) -> None:
        if listener := self._listeners.pop(instance.id, None):
            listener.close()

    async def _answer(
        self, instance: InstanceRecord, token: str, holds: Holds, call: Call
    ) -> Reply:
        try:
            given = call.headers.get("authorization", "")
            if not compare_digest(given.encode(), f"Bearer {token}".encode()):
                raise Unauthorized("wrong token", "send Authorization: Bearer $CARLOS_ADMIN_TOKEN")
            return await self._route(instance, holds, call)
        except CarlosError as error:
            return Reply(error.http_status, _TEXT, f"{error}\n".encode())

    async def _route(self, instance: InstanceRecord, holds: Holds, call: Call) -> Reply:
        route, _, name = call.target[1:].partition("/")
        if route not in ("schedule", "hold"):
            raise NotFound("no such path", "expected /schedule/NAME or /hold/NAME")
        names.timer_name(name, of=route)
        if call.method not in ("PUT", "DELETE"):
            return Reply(405, {**_TEXT, "allow": "PUT, DELETE"}, b"expected PUT or DELETE\n")
        if route == "hold":
            return _hold(holds, name, call)
        if call.method == "DELETE":
            await self._timers.cancel_once(instance, name)
            return Reply(204)
        at, path = self._parse_setting(call.body)
        if not instance.gets_timers:  # an error would fail the app's own request
            return Reply(200, _TEXT, f"{name} is ignored, as this is a copy\n".encode())
        await self._timers.set_once(instance, name, at, path)
        return Reply(200, _TEXT, f"{name} recorded for {format_time(at)}\n".encode())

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


def _hold(holds: Holds, name: str, call: Call) -> Reply:
    holder, socket = (call.headers.get(f"x-carlos-{one}", "")[:200] for one in ("holder", "socket"))
    if call.method == "DELETE":
        holds.let_go(HoldKey(name, holder, socket))
        return Reply(204)
    try:
        length = _Length.model_validate_json(call.body).length
    except ValidationError:
        raise BadInput("bad body", 'expected JSON like {"for": "10m"}') from None
    if (seconds := parse_duration(length)) > LONGEST_HOLD:
        raise BadInput(f"{length!r} is too long", "expected at most 1h; renew the hold for more")
    holds.take(HoldKey(name, holder, socket), seconds)
    return Reply(200, _TEXT, f"{name} held for {length}\n".encode())
