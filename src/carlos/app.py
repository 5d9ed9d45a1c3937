"""For Python apps on a carlos box: ticks, one-shot timers and holds, on the standard library alone.

Off the platform no request is a tick, setting a timer raises TimerError, and `busy` does nothing.
`headers` is a request's headers in any case, or a WSGI environ.
"""

from __future__ import annotations

import hmac
import http.client
import json
import os
import re
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime, timedelta, timezone
from typing import Any, Protocol
from urllib.parse import quote

__all__ = ["TimerError", "busy", "cancel_timer", "is_tick", "occurrence", "set_timer"]

_TIMEOUT = 10
_RENEWED_EVERY = 20  # a hold of a minute, so that one whose worker has died soon runs out
UTC = timezone.utc


class Headers(Protocol):
    def items(self) -> Iterable[tuple[str, Any]]: ...


class TimerError(Exception):
    """The box refused, or there is no box."""


class _Conflict(TimerError):
    pass


def is_tick(headers: Headers) -> bool:
    """Whether the box sent this request for a timer. Only the token proves that."""
    token = os.environ.get("CARLOS_ADMIN_TOKEN")
    given = _header(headers, "authorization").encode(errors="replace")
    proven = bool(token) and hmac.compare_digest(given, f"Bearer {token}".encode())
    return proven and _header(headers, "x-carlos-schedule-at").isdecimal()


def occurrence(headers: Headers) -> datetime | None:
    """The instant that a tick is for, which is the same on every retry. None if it is no tick."""
    if not is_tick(headers):
        return None
    return datetime.fromtimestamp(int(_header(headers, "x-carlos-schedule-at")), UTC)


def set_timer(name: str, at: datetime | timedelta, path: str) -> None:
    """Have `path` ticked once, at a time or after a delay. It replaces a timer of that name."""
    when = datetime.now(UTC) + at if isinstance(at, timedelta) else at
    if when.utcoffset() is None:
        raise ValueError("`at` needs a time zone")
    _ask(
        "PUT", "schedule", name, json.dumps({"at": when.astimezone(UTC).isoformat(), "path": path})
    )


def cancel_timer(name: str) -> None:
    """Remove a one-shot timer. It is no error if there is none."""
    _ask("DELETE", "schedule", name, None)


@contextmanager
def busy(name: str) -> Iterator[None]:
    """Keep the instance awake inside this block, however long that takes."""
    if not os.environ.get("CARLOS_CONTROL_SOCKET"):
        yield
        return
    # The name is only a label, so one that the box would refuse must not fail the work.
    name = re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")[:32] or "busy"
    caller = {"X-Carlos-Holder": os.urandom(8).hex()}
    caller["X-Carlos-Socket"] = os.environ.get("CARLOS_SOCKET", "")
    ended = threading.Event()

    def hold() -> None:
        with suppress(_Conflict):  # in a migration or a stop there is no process to hold
            _ask("PUT", "hold", name, '{"for": "1m"}', caller)

    def renew() -> None:
        while not ended.wait(_RENEWED_EVERY):
            with suppress(TimerError):
                hold()

    hold()
    renewing = threading.Thread(target=renew, name=f"carlos hold {name}", daemon=True)
    renewing.start()
    try:
        yield
    finally:
        ended.set()
        renewing.join()
        with suppress(TimerError):
            _ask("DELETE", "hold", name, None, caller)


def _header(headers: Headers, wanted: str) -> str:
    for name, value in headers.items():
        if name.removeprefix("HTTP_").lower().replace("_", "-") == wanted:
            return str(value)
    return ""


def _ask(
    method: str, route: str, name: str, body: str | None, headers: dict[str, str] | None = None
) -> None:
    path, token = os.environ.get("CARLOS_CONTROL_SOCKET"), os.environ.get("CARLOS_ADMIN_TOKEN")
    if not (path and token):
        raise TimerError("this process is not running on a carlos box")
    try:
        with closing(http.client.HTTPConnection("carlos")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(_TIMEOUT)
            connection.sock.connect(path)
            target = f"/{route}/{quote(name, safe='')}"
            connection.request(
                method, target, body, {"Authorization": f"Bearer {token}", **(headers or {})}
            )
            response = connection.getresponse()
            answer = response.read().decode(errors="replace").strip()
    except (OSError, http.client.HTTPException) as error:
        raise TimerError(f"cannot reach the box: {error}") from error
    if response.status >= 300:
        raise (_Conflict if response.status == 409 else TimerError)(answer)
