"""Clients that leave, stall or only seem to."""

import asyncio
import socket

import pytest

from carlos.edge.limits import EdgeLimits
from carlos.edge.tcp import detect_vanished_peers
from carlos.edge.watch import Pace
from tests.contract.edge.rig import STREAM, a_rig, flood, post, request, reset
from tests.contract.http.peers import Peer, ok, on_uvloop, until

either_way = pytest.mark.parametrize("leave", [Peer.close, reset])


async def drip(visitor, data):
    """Send a byte at a time for as long as no response comes."""
    response = asyncio.create_task(visitor.head())
    while not response.done():
        visitor.send(data)
        await asyncio.wait([response], timeout=0.02)
    return response.result()


@either_way
@pytest.mark.parametrize("body", [b"", bytes(80_000)], ids=["empty", "past the read-ahead"])
@on_uvloop
async def test_leaving_during_a_wake_does_not_disturb_the_others(leave, body):
    async with a_rig() as rig:
        rig.doors.awake.clear()
        leaver, stayer = await rig.send(post(body=body)), await rig.send(request())
        await until(lambda: rig.doors.held == 2)
        leave(leaver)
        await until(lambda: rig.doors.held == 1)
        rig.doors.awake.set()
        await (await rig.app.accept()).answer()
        assert (await stayer.head()).status == 200


@either_way
@pytest.mark.parametrize("data", [request(), post("Content-Length: 9")], ids=["waiting", "upload"])
@on_uvloop
async def test_leaving_before_the_response(leave, data):
    async with a_rig() as rig:
        visitor, app = await rig.begin(data)
        leave(visitor)
        await rig.nothing_in_flight()
        assert await app.rest() == b""


@either_way
@on_uvloop
async def test_leaving_a_silent_stream(leave):
    async with a_rig(goodbye_timeout=0.05) as rig:
        visitor, app = await rig.begin(request())
        app.send(STREAM)
        await visitor.head()
        leave(visitor)
        await rig.nothing_in_flight()
        assert await app.rest() == b""


@on_uvloop
async def test_a_half_closed_client_gets_its_whole_answer_however_slow():
    async with a_rig(goodbye_timeout=0.01, head_timeout=0.3) as rig:
        visitor, app = await rig.begin(request())
        visitor.writer.write_eof()
        probe = await visitor.reader.readexactly(1)
        app.send(ok(b"slow")[:-2])
        assert probe.decode() + (await visitor.head()).line == "HTTP/1.1 200 OK"
        await (await rig.send(b"")).rest()  # closed by a far longer timeout than the goodbye
        app.send(b"ow")
        assert await visitor.rest() == b"slow"


@on_uvloop
async def test_dripped_headers_are_408():
    async with a_rig(head_timeout=0.3) as rig:
        visitor = await rig.send(b"GET / HTTP/1.1\r\nA: ")
        assert (await drip(visitor, b"x")).status == 408


@on_uvloop
async def test_an_idle_connection_is_closed_without_a_word():
    async with a_rig(idle_timeout=0.05) as rig:
        visitor, app = await rig.begin(request())
        app.send(ok())
        await visitor.message()
        assert await visitor.rest() == b""


@pytest.mark.parametrize("drop", [b"", b"x"], ids=["stalled", "dripped"])
@on_uvloop
async def test_a_lagging_upload_is_408(drop):
    async with a_rig(stall_timeout=0.2) as rig:
        visitor, _ = await rig.begin(post("Content-Length: 1000000"))
        assert (await drip(visitor, drop)).status == 408
        await rig.nothing_in_flight()


@on_uvloop
async def test_a_client_that_stops_reading_is_dropped():
    async with a_rig(stall_timeout=0.1) as rig:
        _, app = await rig.begin(request())
        app.send(b"HTTP/1.1 200 OK\r\n\r\n")
        await flood(app)
        await rig.nothing_in_flight()


@pytest.mark.parametrize(
    ("rate", "waiting", "stalled_at"),
    [(0, True, 60), (250, True, 120), (500, True, None), (0, False, None)],
)
def test_pace(rate, waiting, stalled_at):
    pace = Pace(EdgeLimits(stall_timeout=60, min_rate=500))
    pace.is_stalled(waiting=True, moved=10**9, elapsed=1)  # a burst buys no more than a full minute
    stalls = (
        second
        for second in range(1, 1000)
        if pace.is_stalled(waiting=waiting, moved=10**9 + rate * second, elapsed=1)
    )
    assert next(stalls, None) == stalled_at


def test_accepted_connections_inherit_tcp_keepalive():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        detect_vanished_peers(listener, EdgeLimits(keepalive_idle=7))
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
            assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 7
