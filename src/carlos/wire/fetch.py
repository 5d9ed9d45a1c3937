"""The box's own requests to an app: ticks and probes."""

import re
from collections.abc import Mapping

from carlos.wire.body import Body, response_body
from carlos.wire.errors import ProtocolError, UpstreamError
from carlos.wire.head import read_response
from carlos.wire.link import Link
from carlos.wire.messages import MAX_BODY, Reply
from carlos.wire.upstream import Upstream

_LINGER = 0.5
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


async def fetch(
    upstream: Upstream,
    method: str,
    target: str,
    headers: Mapping[str, str],
    content: bytes = b"",
    *,
    head_only: bool = False,
) -> Reply:
    """Send one request, once, on a new connection. The caller sets the timeout.

    The response is read to its end and its first 64 KiB are kept, unless `head_only` is set.
    """
    request = _encode(method, target, headers, len(content)) + content
    link, linger = await upstream.connect(), False
    try:
        link.write(request)
        response = await read_response(link)
        body = b"" if head_only else await _read(response_body(response, method.encode()), link)
        linger = head_only
    except ProtocolError as error:
        raise UpstreamError(f"no valid answer from the app: {error}") from error
    finally:
        if linger:  # or the app would log a broken pipe for each probe
            link.write_eof()  # a server that takes one connection at a time is waiting for this
            link.closing = True
            link.loop.call_later(_LINGER, link.close)
        else:
            link.close()
    return Reply(response.status, response.text_headers(), body)


def _encode(method: str, target: str, headers: Mapping[str, str], length: int) -> bytes:
    lines = [f"{method} {target} HTTP/1.1"]
    if not any(name.lower() == "host" for name in headers):
        lines.append("Host: localhost")
    lines += [f"{name}: {value}" for name, value in headers.items()]
    if method in ("POST", "PUT", "PATCH"):
        lines.append(f"Content-Length: {length}")
    if any(_CONTROL_CHARACTER.search(line) for line in lines):
        raise UpstreamError(f"the request for {target!r} contains a control character")
    return "\r\n".join([*lines, "Connection: close", "", ""]).encode()


async def _read(body: Body, link: Link) -> bytes:
    kept = b""
    while data := await body.read(link):
        kept += data[: MAX_BODY - len(kept)]
    return kept
