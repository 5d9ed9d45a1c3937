import asyncio
import tempfile
from contextlib import asynccontextmanager

import pytest

from carlos.base.http.messages import Call, Reply
from carlos.base.http.server import serve_unix
from tests.contract.http.peers import Peer, on_uvloop


@asynccontextmanager
async def calling(handler, **options):
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/control.sock"
        listener = await serve_unix(path, handler, **options)
        caller = Peer(*await asyncio.open_unix_connection(path))
        try:
            yield caller, listener
        finally:
            caller.close()
            listener.close()


async def echo(call):
    return Reply(200, body=call.body)


@on_uvloop
async def test_a_call_reaches_the_handler_and_its_reply_comes_back():
    calls = []

    async def handler(call):
        calls.append(call)
        return Reply(409, {"x-why": "taken"}, b"no")

    async with calling(handler) as (caller, _):
        caller.send(b"PUT /schedule/a?b HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}")
        head, body = await caller.message()
    assert calls == [Call("PUT", "/schedule/a?b", {"content-length": "2"}, b"{}")]
    assert (head.status, head["x-why"], body) == (409, ["taken"], b"no")


@on_uvloop
async def test_expect_and_chunks():
    async with calling(echo) as (caller, _):
        caller.send(b"PUT / HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n")
        assert (await caller.head()).status == 100
        caller.send(b"2\r\nab\r\n0\r\n\r\n")
        assert (await caller.message())[1] == b"ab"


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (b"Content-Length: 65536\r\n\r\n" + bytes(65536), 200),
        (b"Content-Length: 65537\r\n\r\n" + bytes(65537), 413),
        (b"Transfer-Encoding: chunked\r\n\r\n100000\r\n" + bytes(2**20), 413),
        (b"no colon\r\n\r\n", 400),
    ],
    ids=["at the limit", "past it", "past it in chunks", "malformed"],
)
@on_uvloop
async def test_limits(rest, status):
    async with calling(echo) as (caller, _):
        caller.send(b"PUT / HTTP/1.1\r\n" + rest)
        await caller.writer.drain()
        assert (await caller.head()).status == status


@on_uvloop
async def test_an_unfinished_request_times_out():
    async with calling(echo, timeout=0.05) as (caller, _):
        assert (await caller.head()).status == 408


@on_uvloop
async def test_a_failing_handler_is_a_500(caplog):
    async def handler(call):
        raise RuntimeError("secret")

    async with calling(handler) as (caller, _):
        caller.send(b"GET / HTTP/1.1\r\n\r\n")
        head, body = await caller.message()
    assert (head.status, body) == (500, b"internal error\n")
    assert "secret" in caplog.text


@on_uvloop
async def test_close_ends_connections_and_lets_a_running_handler_finish():
    entered, proceed, finished = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def handler(call):
        entered.set()
        await proceed.wait()
        finished.set()
        return Reply(204)

    async with calling(handler) as (caller, listener):
        caller.send(b"GET / HTTP/1.1\r\n\r\n")
        await entered.wait()
        listener.close()
        assert await caller.rest() == b""
        proceed.set()
        await finished.wait()
