"""Failures that a person can act on. Anything else that is raised is a bug."""

import math
from collections.abc import Mapping
from typing import Any


class CarlosError(Exception):
    """A failure with a `message` that names the bad value, and a `hint` at the next step."""

    code = "failed"
    http_status = 500

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.output = ""  # an app's last output, where that explains the failure

    def __str__(self) -> str:
        return f"{self.message}; {self.hint}" if self.hint else self.message

    @staticmethod
    def rebuilt(body: Mapping[str, Any]) -> "CarlosError":
        """Rebuild an error that another box has sent as JSON."""
        error = CarlosError(body["message"], body["hint"])
        error.code, error.http_status = body["code"], body["status"]
        error.output = body.get("output", "")
        return error


class BadInput(CarlosError):
    code = "bad_input"
    http_status = 400


class Unauthorized(CarlosError):
    code = "unauthorized"
    http_status = 401


class Forbidden(CarlosError):
    code = "forbidden"
    http_status = 403


class NotFound(CarlosError):
    code = "not_found"
    http_status = 404


class Conflict(CarlosError):
    code = "conflict"
    http_status = 409


class AlreadyExists(CarlosError):
    code = "already_exists"
    http_status = 412


class TooLarge(CarlosError):
    code = "too_large"
    http_status = 413


class TooMany(CarlosError):
    code = "too_many"
    http_status = 429


class Unavailable(CarlosError):
    """The work cannot be done now. The message is for members and the log, never for visitors."""

    code = "unavailable"
    http_status = 503

    def __init__(self, message: str, hint: str = "", *, retry_after: int = 1) -> None:
        super().__init__(message, hint)
        self.retry_after = retry_after


class StoreDown(Unavailable):
    code = "store_down"


class StoreRefused(StoreDown):
    """The store's keys or bucket are wrong, so waiting will not help."""


class NoGoodCopy(Unavailable):
    """An instance's local copy cannot be used, and no snapshot verifies."""

    code = "no_good_copy"


class Closed(Unavailable):
    def __init__(self) -> None:
        super().__init__("the instance is being deleted or moved, or the box is shutting down")


class WakeFailed(Unavailable):
    code = "start_failed"

    def __init__(self, reason: str, output: str, retry_in: float) -> None:
        super().__init__(reason, retry_after=max(1, math.ceil(retry_in)))
        self.output = output


class NoProcess(WakeFailed):
    code = "static_site"

    def __init__(self) -> None:
        super().__init__("it is a static site, which has no process", "", 0)


class Damaged(CarlosError):
    """A file, or a piece of a snapshot, is missing or has failed its check."""

    code = "damaged"
    http_status = 409


class Unreadable(Damaged):
    """A database is so damaged that SQLite cannot read all of it."""

    paths: tuple[str, ...] = ()  # set if the rest of the directory is sound
