import pytest

from carlos.model.errors import Unavailable
from tests.contract.edge.rig import a_rig, post, request
from tests.contract.http.peers import on_uvloop

CHUNKED = "Transfer-Encoding: chunked"
BAD_REQUESTS = {
    "length and chunks": (400, post("Content-Length: 1", CHUNKED)),
    "two lengths": (400, post("Content-Length: 1", "Content-Length: 2")),
    "signed length": (400, post("Content-Length: +1")),
    "empty length": (400, post("Content-Length:")),
    "huge length": (400, post("Content-Length: " + "9" * 5000)),
    "empty coding": (400, post("Transfer-Encoding:", "Content-Length: 1")),
    "other coding": (400, post("Transfer-Encoding: gzip, chunked")),
    "chunked twice": (400, post(CHUNKED, CHUNKED)),
    "chunks in 1.0": (400, post(CHUNKED, version="1.0")),
    "bad chunk": (400, post(CHUNKED) + b"zz\r\n"),
    "space before colon": (400, post("Content-Length : 1")),
    "space before colon of coding": (400, post("Transfer-Encoding : chunked")),
    "folded line": (400, request("A: b", " c")),
    "bare line feeds": (400, b"GET / HTTP/1.1\nHost: app.test\n\n"),
    "line feed in a value": (400, request("A: b\nContent-Length: 1")),
    "carriage return in a value": (400, request("A: b\rX-Carlos-Schedule: x")),
    "line feed after the start": (400, b"GET / HTTP/1.1\nHost: app.test\r\n\r\n"),
    "no host": (400, b"GET / HTTP/1.1\r\n\r\n"),
    "two hosts": (400, request("Host: app.test")),
    "user in host": (400, request(host="me@app.test")),
    "bad port": (400, request(host="app.test:x")),
    "target for another host": (400, request(target="http://other.test/")),
    "connect": (400, request(method="CONNECT", target="app.test:80")),
    "tls": (400, b"\x16\x03\x01\x02\x00\x01"),
    "http 2": (505, request(version="2.0")),
    "long headers": (431, request("A: " + "x" * 65536)),
    "endless headers": (431, request()[:-2] + b"A: b\r\n" * 20_000),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
@on_uvloop
async def test_a_bad_request_is_refused_and_wakes_nothing(case):
    status, data = BAD_REQUESTS[case]
    async with a_rig() as rig:
        visitor = await rig.send(data)
        head, _ = await visitor.message()
        assert (head.status, await visitor.rest()) == (status, b"")
        assert rig.doors.entries == []


@on_uvloop
async def test_headers_of_exactly_the_limit_pass():
    padding = "x" * (65536 - len(request("A: ")))
    async with a_rig() as rig:
        head, _ = await rig.seen_by_app(request(f"A: {padding}"))
    assert head["a"] == [padding]


@on_uvloop
async def test_an_unknown_host_is_404_and_head_gets_no_body():
    async with a_rig() as rig:
        visitor = await rig.send(request(method="HEAD", host="other.test"))
        assert ((await visitor.head()).status, await visitor.rest()) == (404, b"")


@on_uvloop
async def test_a_failed_wake_is_503_and_keeps_its_reason_from_the_visitor():
    async with a_rig() as rig:
        rig.doors.failure = Unavailable("secret traceback", retry_after=7)
        head, body = await (await rig.send(request())).message()
    assert (head.status, head["retry-after"]) == (503, ["7"])
    assert b"secret" not in body


@on_uvloop
async def test_a_bug_behind_the_door_is_500(caplog):
    async with a_rig() as rig:
        rig.doors.failure = KeyError("oops")
        assert (await (await rig.send(request())).head()).status == 500
    assert "oops" in caplog.text


@on_uvloop
async def test_a_refusal_survives_a_client_that_uploads_before_it_reads():
    async with a_rig() as rig:
        visitor = await rig.send(post(host="other.test", body=bytes(20_000_000)))
        await visitor.writer.drain()
        assert (await visitor.head()).status == 404


@on_uvloop
async def test_a_bad_chunk_later_on_never_looks_complete_to_the_app():
    async with a_rig() as rig:
        visitor, app = await rig.begin(post(CHUNKED) + b"1\r\na\r\n")
        visitor.send(b"zz\r\n")
        assert (await visitor.head()).status == 400
        assert await app.rest() == b"1\r\na\r\n"


@pytest.mark.parametrize(
    "response",
    [
        b"",
        b"hello\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
    ],
)
@on_uvloop
async def test_a_bad_answer_is_502(response):
    async with a_rig() as rig:
        visitor, app = await rig.begin(request())
        app.send(response)
        app.writer.close()
        assert (await visitor.head()).status == 502
