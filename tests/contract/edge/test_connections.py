"""Keep-alive on both sides, and when a request is sent again."""

import pytest

from tests.contract.edge.rig import STREAM, a_rig, post, request
from tests.contract.http.peers import ok, on_uvloop, until


async def warmed_up(rig):
    """A visitor and an app whose connections have each carried two exchanges."""
    visitor = await rig.send(request() * 2)
    app = await rig.app.accept()
    for _ in range(2):
        await app.answer()
        await visitor.message()
    return visitor, app


@on_uvloop
async def test_pipelined_requests_are_answered_in_order_on_one_connection():
    chunked = post("Transfer-Encoding: chunked", target="/3") + b"1\r\nc\r\n0\r\n\r\n"
    async with a_rig() as rig:
        visitor, app = await warmed_up(rig)
        visitor.send(post(target="/1", body=b"a") + b"\r\n" + request(target="/2") + chunked)
        visitor.send(request("Connection: close", target="/4"))
        for expected in (b"/1a", b"/2", b"/3c", b"/4"):
            head, body = await app.message()
            app.send(ok(head.line.split()[1].encode() + body))
            assert (await visitor.message())[1] == expected
        assert await visitor.rest() == b""


@pytest.mark.parametrize(
    ("method", "response", "length"),
    [
        ("HEAD", b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n", ["5"]),
        ("HEAD", ok(b"wrong"), ["5"]),
        ("HEAD", STREAM, []),
        ("GET", b"HTTP/1.1 204 No Content\r\n\r\n", []),
        ("GET", b"HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n\r\n", ["5"]),
    ],
)
@on_uvloop
async def test_responses_without_a_body_end_at_their_headers(method, response, length):
    async with a_rig() as rig:
        visitor, app = await rig.begin(request(method=method) + request(host="other.test"))
        app.send(response)
        assert (await visitor.head())["content-length"] == length
        assert (await visitor.head()).line == "HTTP/1.1 404 Not Found"


@on_uvloop
async def test_an_app_that_ends_a_body_by_closing_does_not_cost_the_visitor_its_connection():
    async with a_rig() as rig:
        visitor, app = await rig.begin(request() * 2)
        app.send(b"HTTP/1.0 200 OK\r\n\r\nold school")
        app.writer.close()
        assert (await visitor.message())[1] == b"old school"
        await (await rig.app.accept()).answer(b"next")
        assert (await visitor.message())[1] == b"next"


@on_uvloop
async def test_an_http_10_client_gets_keep_alive_on_request_and_never_chunks_or_hints():
    async with a_rig() as rig:
        visitor, app = await rig.begin(request("Connection: Keep-Alive", version="1.0") * 2)
        app.send(b"HTTP/1.1 103 Early Hints\r\n\r\n" + ok())
        assert (await visitor.message())[0]["connection"] == ["keep-alive"]
        await app.head()
        app.send(STREAM + b"2\r\nab\r\n0\r\n\r\n")
        assert (await visitor.head())["connection"] == ["close"]
        assert await visitor.rest() == b"ab"


@pytest.mark.parametrize(("method", "body"), [("GET", b""), ("PUT", b"whole")])
@on_uvloop
async def test_an_idempotent_request_is_sent_again_when_a_reused_connection_dies(method, body):
    async with a_rig() as rig:
        visitor, app = await warmed_up(rig)
        visitor.send(request(method=method, body=body))
        await app.message()
        app.close()
        assert (await (await rig.app.accept()).answer())[1] == body
        assert (await visitor.head()).status == 200


@pytest.mark.parametrize(
    ("data", "last_words"),
    [
        (post(body=b"pay"), b""),
        (request(), b"HTTP/1.1 2"),
        (request("Content-Length: 9", method="PUT") + b"part", b""),
    ],
    ids=["not idempotent", "answer begun", "body streamed"],
)
@on_uvloop
async def test_any_other_request_is_not(data, last_words):
    async with a_rig() as rig:
        visitor, app = await warmed_up(rig)
        visitor.send(data)
        await app.head()
        app.send(last_words)
        app.writer.close()
        assert (await visitor.head()).status == 502
        assert len(rig.app.peers) == 1


@on_uvloop
async def test_posts_reach_an_app_that_closes_after_each_reply_without_saying_so():
    async with a_rig() as rig:
        visitor = await rig.send(post(body=b"x") * 20)
        for _ in range(20):
            app = await rig.app.accept()
            await app.answer()
            assert (await visitor.message())[0].status == 200
            app.close()


@on_uvloop
async def test_a_request_that_races_a_crash_goes_through_the_door_again():
    async with a_rig(listening=False) as rig:

        async def died_and_will_restart():
            await rig.app.listen()
            return True

        rig.doors.process_died = died_and_will_restart
        _, body = await rig.seen_by_app(post(body=b"once"))
        assert body == b"once"
        await until(lambda: [stay.leaves for stay in rig.doors.stays] == [1, 1])


@pytest.mark.parametrize(("dead", "tries"), [(False, 1), (True, 2)])
@on_uvloop
async def test_an_app_that_cannot_be_reached_is_502(dead, tries):
    async def process_died():
        return dead

    async with a_rig(listening=False) as rig:
        rig.doors.process_died = process_died
        assert (await (await rig.send(request())).head()).status == 502
        assert len(rig.doors.stays) == tries


@pytest.mark.parametrize(("data", "status"), [(request(), 200), (post(body=b"pay"), 502)])
@on_uvloop
async def test_only_a_repeatable_request_outlives_a_process_that_took_it_and_died(data, status):
    async def process_died():
        return True

    async with a_rig() as rig:
        rig.doors.process_died = process_died
        visitor, app = await rig.begin(data)
        app.close()
        if status == 200:
            await (await rig.app.accept()).answer()
        assert (await visitor.head()).status == status


@pytest.mark.parametrize("line", [b"A: b\nContent-Length: 9", b"A: b\r\n c", b"Connection : x"])
@on_uvloop
async def test_an_app_cannot_hide_a_header_from_the_edge(line):
    async with a_rig() as rig:
        visitor, app = await rig.begin(request())
        app.send(b"HTTP/1.1 200 OK\r\n%b\r\nContent-Length: 0\r\n\r\n" % line)
        assert (await visitor.head()).status == 502
