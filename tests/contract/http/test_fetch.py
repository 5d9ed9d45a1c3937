import asyncio
import socket

import pytest

from carlos.base.http.messages import UpstreamError
from carlos.base.http.upstream import Upstream, fetch
from tests.contract.http.peers import an_app, ok, on_uvloop


async def start_fetch(app, method="GET", **options):
    call = fetch(Upstream(app.path), method, "/tick", {"Host": "a.test"}, **options)
    return asyncio.create_task(call), await app.accept()


@pytest.mark.parametrize(
    "response",
    [
        b"HTTP/1.1 201 Created\r\nX-A: b\r\nContent-Length: 4\r\n\r\ndone",
        b"HTTP/1.1 201 \r\nX-A: b\r\nTransfer-Encoding: chunked\r\n\r\n4\r\ndone\r\n0\r\n\r\n",
        b"HTTP/1.0 201 Created\r\nX-A: b\r\n\r\ndone",
        b"HTTP/1.1 103 Early Hints\r\nX-A: c\r\n\r\nHTTP/1.1 201 Created\r\nX-A: b\r\n\r\ndone",
    ],
)
@on_uvloop
async def test_a_post_returns_the_final_response(response):
    async with an_app() as app:
        fetching, peer = await start_fetch(app, "POST")
        head = await peer.head()
        peer.send(response)
        peer.writer.close()
        reply = await fetching
    assert head.line == "POST /tick HTTP/1.1"
    assert (head["host"], head["content-length"]) == (["a.test"], ["0"])
    assert (reply.status, reply.headers["x-a"], reply.body) == (201, "b", b"done")


@on_uvloop
async def test_a_long_body_is_read_to_its_end_and_kept_in_part():
    async with an_app() as app:
        fetching, peer = await start_fetch(app)
        await peer.answer(b"x" * 3_000_000)
        await peer.writer.drain()
        assert (await fetching).body == b"x" * 65536


@on_uvloop
async def test_head_only_does_not_wait_for_an_endless_body():
    async with an_app() as app:
        fetching, peer = await start_fetch(app, head_only=True)
        peer.send(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        assert (await fetching).status == 200


@pytest.mark.parametrize("response", [b"", b"SSH-2.0\r\n", ok(b"whole")[:-1]])
@on_uvloop
async def test_a_broken_answer_is_an_error_and_is_not_asked_for_again(response):
    async with an_app() as app:
        fetching, peer = await start_fetch(app)
        await peer.head()
        peer.send(response)
        peer.writer.close()
        with pytest.raises(UpstreamError):
            await fetching
        assert len(app.peers) == 1


@on_uvloop
async def test_cancelling_closes_the_connection():
    async with an_app() as app:
        fetching, peer = await start_fetch(app)
        await peer.head()
        fetching.cancel()
        assert await peer.rest() == b""


@on_uvloop
async def test_nobody_listening_is_an_error():
    async with an_app(listening=False) as app:
        with pytest.raises(UpstreamError, match="cannot connect"):
            await fetch(Upstream(app.path), "GET", "/", {})


@on_uvloop
async def test_a_line_break_cannot_add_a_header():
    async with an_app() as app:
        with pytest.raises(UpstreamError, match="control character"):
            await fetch(Upstream(app.path), "GET", "/", {"A": "b\r\nC: d"})


@on_uvloop
async def test_a_full_backlog_is_waited_out_but_not_for_ever():
    async with an_app(listening=False) as app:
        with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as first:
            listener.bind(app.path)
            listener.listen(0)
            first.connect(app.path)
            patient = asyncio.create_task(Upstream(app.path).connect())
            with pytest.raises(UpstreamError, match="backlog"):
                await Upstream(app.path, backlog_wait=0.05).connect()
            assert not patient.done()
            listener.accept()[0].close()
            (await patient).close()
