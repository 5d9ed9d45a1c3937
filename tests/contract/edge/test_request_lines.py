"""Request lines that nginx and Caddy both pass on, and some that both refuse."""

import pytest

from carlos.model.screen import Screened, screen_for
from tests.contract.edge.rig import a_rig
from tests.contract.http.peers import on_uvloop, until

REST = b" HTTP/1.1\r\nHost: app.test\r\n\r\n"
PASSED = [
    "GET /find?q=café".encode(),
    "GET /日本語/à".encode(),
    b"GET /caf\xe9?\x80\x85\xa0\xff",
    'GET /é"<>\\^`{|}[]?%zz%#a'.encode(),
    b"BAN /",
    "VERSION-CONTROL /é".encode(),
    b"PLAY /",
    b"PRI /",
    b"_X /",
]


@pytest.mark.parametrize("line", PASSED)
@on_uvloop
async def test_a_line_reaches_the_app_as_it_was_sent(line):
    async with a_rig() as rig:
        await rig.send(line + REST)
        await until(lambda: rig.doors.entries)
        app = await rig.app.accept()
        assert await app.reader.readline() == line + b" HTTP/1.1\r\n"


@pytest.mark.parametrize("cut", [2, 6, 8, 20])
@on_uvloop
async def test_such_a_line_may_arrive_in_pieces(cut):
    data = "BAN /é".encode() + REST
    async with a_rig() as rig:
        visitor = await rig.send(data[:cut])
        await until(lambda: any(client.buffer for client in rig.edge._clients))
        visitor.send(data[cut:])
        await until(lambda: rig.doors.entries)
    assert rig.doors.entries[0][2] == "/é".encode()


@pytest.mark.parametrize(
    "line",
    [
        *("GET /é a", "GET /é\t", "GET /é\x7f", "GET /é\n", "GET é", "GÉT /", "CONNECT é:80"),
        *("GET http://é.test/", "BAN /é HTTP/1.1\r\nA : b\r\nB:", "BAN /é HTTP/1.1\r\né:"),
    ],
)
@on_uvloop
async def test_the_rest_of_such_a_request_is_checked_as_any_other(line):
    async with a_rig() as rig:
        visitor = await rig.send(line.encode() + REST)
        assert ((await visitor.head()).status, rig.doors.entries) == (400, [])


@pytest.mark.parametrize("target", ["/café/menu?é".encode(), b"/caf%C3%A9/", b"/caf\xc3%A9/\xff"])
def test_a_path_pattern_matches_however_the_path_is_escaped(target):
    assert screen_for(("/café/*",), ()).judge(b"GET", target) is Screened.BLOCKED
    assert screen_for((), ("/caf?/*",)).judge(b"GET", target) is Screened.PASSIVE
