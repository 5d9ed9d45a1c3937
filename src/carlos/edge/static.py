"""Decides which of a release's static files answers a request, and keeps small ones in memory."""

import asyncio
import logging
import os
import re
from collections import OrderedDict
from collections.abc import Mapping
from urllib.parse import quote, unquote_to_bytes

from carlos.base.http.messages import Request
from carlos.base.tasks import in_thread
from carlos.edge import folders
from carlos.edge.client import Client
from carlos.edge.doors import Files
from carlos.edge.file_responses import NOT_FOUND, Responder, Vanished
from carlos.edge.folders import File
from carlos.model.errors import Unavailable

log = logging.getLogger(__name__)

_HELD_BYTES = 32 * 2**20
_ENTRY_BYTES = 1024  # roughly what an entry takes besides its path and its content
_ASKS_FOR_HTML = re.compile(rb"(?im)^accept:.*text/html")


class Static:
    """A release's files never change, so what was found for a path holds for good."""

    def __init__(self) -> None:
        self._found: OrderedDict[tuple[str, bytes], File | None] = OrderedDict()
        self._held = 0

    async def serve(self, client: Client, request: Request, files: Files) -> Responder | None:
        """Answer a request. Returns None, with nothing sent, if it is for the app."""
        release = files.release
        is_plain = request.method in (b"GET", b"HEAD")
        if (not is_plain or b"upgrade" in request.options) and not release.is_static:
            return None
        if files.blocks(request.target):
            return None  # the visitor's door refuses it
        path = request.target.partition(b"?")[0]
        responder = Responder(client, request, release.version)
        sent_before = client.written + len(client.unsent)
        try:
            if not is_plain:
                responder.text(b"405 Method Not Allowed", b"Allow: GET, HEAD\r\n")
            elif file := await self._find(files, path):
                await responder.file(file)
            elif not await self._serve_another(responder, request, files, path):
                return None
        except Vanished:
            self._found.clear()
            self._held = 0
            raise
        except OSError as error:
            log.warning("a static file of version %s cannot be read: %s", release.version, error)
            raise Unavailable(str(error)) from None
        finally:
            if client.responding:
                files.count(client.written + len(client.unsent) - sent_before)
        if client.buffer:
            await asyncio.sleep(0)  # or a pipeline's answers would pile up before any is sent
        return responder

    async def _serve_another(
        self, responder: Responder, request: Request, files: Files, path: bytes
    ) -> bool:
        """Answer for a path that names no file, unless that is left to the app."""
        release, is_bare = files.release, not path.endswith(b"/")
        if is_bare and await self._find(files, path + b"/"):
            place = quote(os.fsencode(_decoded(path)).rstrip(b"/")).encode()
            query = request.target[len(path) :]
            responder.text(b"301 Moved Permanently", b"Location: %b/%b\r\n" % (place, query))
            return True
        if not release.is_static:
            return False
        page = path + b".html"
        file = await self._find(files, page) if is_bare and not files.blocks(page) else None
        if file is None and release.single_page:
            file = await self._single_page(request, files, path)
        if file:
            await responder.file(file)
        elif file := await self._find(files, b"/404.html"):
            await responder.file(file, NOT_FOUND)
        else:
            responder.text(NOT_FOUND)
        return True

    async def _single_page(self, request: Request, files: Files, path: bytes) -> File | None:
        """The index page that stands for a route. A missing script or image must still fail."""
        decoded = _decoded(path)
        is_page = b"." not in path.rpartition(b"/")[2] or _ASKS_FOR_HTML.search(request.lines)
        if is_page and "/." not in decoded:
            for prefix, _, _ in _places(files.release.static, decoded):
                if file := await self._find(files, quote(prefix.rstrip("/")).encode() + b"/"):
                    return file
        return None

    async def _find(self, files: Files, path: bytes) -> File | None:
        key = files.release.id, path
        if key in self._found:
            self._found.move_to_end(key)
            return self._found[key]
        decoded = _decoded(path)
        decoded += "index.html" * decoded.endswith("/")
        if "\0" in decoded or not (places := _places(files.release.static, decoded)):
            return None
        file = await in_thread(_first_found, await files.root(), places)
        if key not in self._found:
            self._found[key] = file
            self._held += _size(path, file)
        while self._held > _HELD_BYTES:
            (_, oldest), dropped = self._found.popitem(last=False)
            self._held -= _size(oldest, dropped)
        return file


def _decoded(path: bytes) -> str:
    return re.sub("//+", "/", os.fsdecode(unquote_to_bytes(path)))


def _places(static: Mapping[str, str], path: str) -> list[tuple[str, str, str]]:
    """The prefix, folder and name in it of each place that a path may mean, the nearest first."""
    return [
        (prefix, static[prefix], path[len(start) :])
        for prefix in sorted(static, key=len, reverse=True)
        if path.startswith(start := prefix.rstrip("/") + "/")
    ]


def _first_found(root: str, places: list[tuple[str, str, str]]) -> File | None:
    return next(filter(None, (folders.find(root, *place[1:]) for place in places)), None)


def _size(path: bytes, file: File | None) -> int:
    return _ENTRY_BYTES + len(path) + (file.bytes_held if file else 0)
