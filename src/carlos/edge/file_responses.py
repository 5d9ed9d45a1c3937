"""Answers a request with a file, by RFC 9110's rules for codings, conditions and ranges.

There is no Last-Modified. A rollback brings back older files, so only a tag tells them apart.
"""

import re
import time
from email.utils import formatdate
from functools import lru_cache

from carlos.base.http.messages import Request
from carlos.base.tasks import in_thread
from carlos.edge import folders, headers
from carlos.edge.client import Client
from carlos.edge.folders import Content, File
from carlos.model.errors import Unavailable

_ASKED = re.compile(
    rb"\n([AaIiRr](?i:ccept-encoding|f-none-match|f-match|f-range|ange)):[ \t]*+([^\r]*+)"
)
_CODING = re.compile(rb"([\w*-]+)\s*(;\s*q=0(?:\.0*)?(?![\d.]))?[^,]*")
_RANGE = re.compile(rb"(?i)bytes=(?=\d|-\d)(\d{0,20})-(\d{0,20})\s*")
_HEAD = b"HTTP/1.1 %b\r\nDate: %b\r\nCache-Control: no-cache\r\nX-Carlos-Version: %b\r\n%b\r\n"
OK, NOT_FOUND = b"200 OK", b"404 Not Found"


class Vanished(Unavailable):
    """A file has been removed or replaced since it was found."""


class Responder:
    """Writes one response of the edge's own, on a connection that may stay open."""

    __slots__ = ("_client", "_request", "_version", "keep_alive")

    def __init__(self, client: Client, request: Request, version: str) -> None:
        self._client = client
        self._request = request
        self._version = version.encode()
        is_read = not (request.length or request.chunked)
        self.keep_alive = request.keep_alive and is_read and not client.last_request

    def text(self, status: bytes, lines: bytes = b"") -> None:
        body = status[4:].lower() + b"\n"
        lines += b"Content-Type: text/plain; charset=utf-8\r\nContent-Length: %d\r\n" % len(body)
        self._begin(status, lines, body)

    async def file(self, file: File, status: bytes = OK) -> None:
        """Send a file. Conditions and ranges count only if it is the one that was asked for."""
        asked: dict[bytes, bytes] = {}
        for name, value in _ASKED.findall(b"\n" + self._request.lines):
            name = name.lower()
            asked[name] = asked[name] + b"," + value if name in asked else value
        content, lines, coding = file.plain, b"", b""
        if file.compressed:
            lines = b"Vary: Accept-Encoding\r\n"
            accepted = () if b"range" in asked else _accepted(asked.get(b"accept-encoding", b""))
            if best := next((one for one in accepted if one in file.compressed), None):
                content, coding = file.compressed[best], b"Content-Encoding: %b\r\n" % best
        start, end = 0, content.size
        if status is OK:
            lines += b"ETag: %b\r\nAccept-Ranges: bytes\r\n" % content.etag
            if b"if-match" in asked and not _names(asked[b"if-match"], content.etag):
                return self.text(b"412 Precondition Failed")
            if (tags := asked.get(b"if-none-match")) and _names(tags, content.etag, weakly=True):
                return self._begin(b"304 Not Modified", lines, b"")
            if b"range" in asked and (part := self._part(asked, content)):
                start, end = part
                if start >= end:
                    whole = b"Content-Range: bytes */%d\r\n" % content.size
                    return self.text(b"416 Range Not Satisfiable", whole)
                status = b"206 Partial Content"
                lines += b"Content-Range: bytes %d-%d/%d\r\n" % (start, end - 1, content.size)
        lines += b"Content-Type: %b\r\n%bContent-Length: %d\r\n" % (file.type, coding, end - start)
        if content.data is None and self._request.method != b"HEAD":
            return await self._stream(status, lines, content, start, end)
        return self._begin(status, lines, (content.data or b"")[start:end])

    def _part(self, asked: dict[bytes, bytes], content: Content) -> tuple[int, int] | None:
        """The start and end of the one range that is asked for. Several get the whole file."""
        match, size = _RANGE.fullmatch(asked[b"range"]), content.size
        is_current = asked.get(b"if-range", content.etag).rstrip() == content.etag
        if not (match and size and is_current and self._request.method == b"GET"):
            return None
        first, last = match.groups()
        if not first:
            return max(size - int(last), 0), size
        if last and int(last) < int(first):
            return None
        return int(first), min(int(last) + 1, size) if last else size

    async def _stream(
        self, status: bytes, lines: bytes, content: Content, start: int, end: int
    ) -> None:
        client = self._client
        while start < end:
            await client.drain()
            piece = await in_thread(folders.read, content, start, min(folders.PIECE, end - start))
            if not piece:
                raise Vanished("the file is gone")
            if client.responding:
                client.write(piece)
            else:
                self._begin(status, lines, piece)
            start += len(piece)

    def _begin(self, status: bytes, lines: bytes, body: bytes) -> None:
        request = self._request
        if not self.keep_alive:
            lines += headers.CLOSE
        elif not request.http11:
            lines += headers.KEEP_ALIVE
        head = _HEAD % (status, _date(int(time.time())), self._version, lines)
        self._client.respond(head if request.method == b"HEAD" else head + body)


@lru_cache(maxsize=1)
def _date(second: int) -> bytes:
    return formatdate(second, usegmt=True).encode()


@lru_cache(maxsize=32)
def _accepted(header: bytes) -> tuple[bytes, ...]:
    """The codings that a client takes, with the better one first."""
    takes = {name: not refusal for name, refusal in _CODING.findall(header[:1000].lower())}
    return tuple(coding for coding in folders.CODINGS if takes.get(coding, takes.get(b"*")))


def _names(header: bytes, etag: bytes, *, weakly: bool = False) -> bool:
    tags = {tag.strip() for tag in header.split(b",")}
    return b"*" in tags or etag in tags or (weakly and b"W/" + etag in tags)
