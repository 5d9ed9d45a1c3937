"""Whole messages, for the exchanges that are small enough to hold in memory."""

from dataclasses import dataclass, field
from http.client import responses

MAX_BODY = 64 * 1024
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


@dataclass(frozen=True)
class Call:
    method: str
    target: str
    headers: dict[str, str]  # names are in lower case
    body: bytes


@dataclass(frozen=True)
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)  # names are in lower case
    body: bytes = b""

    def encode(self, *, head_only: bool = False) -> bytes:
        """As the last response on a connection. A body is plain text unless a header says not."""
        headers = {"content-type": "text/plain; charset=utf-8"} if self.body else {}
        headers |= self.headers | {"connection": "close"}
        if self.status not in (204, 304):
            headers["content-length"] = str(len(self.body))
        lines = [f"HTTP/1.1 {self.status} {responses.get(self.status, '')}"]
        lines += [f"{name.title()}: {value}" for name, value in headers.items()]
        head = "\r\n".join([*lines, "", ""]).encode("latin-1")
        return head if head_only else head + self.body
