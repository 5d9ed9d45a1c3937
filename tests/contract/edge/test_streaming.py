import asyncio
import random
import socket

import pytest

from tests.contract.edge.rig import NEVER, STREAM, a_rig, flood, post, request
from tests.contract.http.peers import ok, on_uvloop, until

MIB = 2**20
SOCKET_BUFFERS = 48 * MIB  # generous for the kernel's share, and far below what `flood` offers
EXPECTING = post("Expect: 100-continue", "Content-Length: 2")


@pytest.mark.parametrize("chunked", [False, True])
@on_uvloop
async def test_a_large_post_is_held_through_a_wake_and_arrives_once(chunked):
    content = random.Random(1).randbytes(MIB)
    in_chunks = post("Transfer-Encoding: chunked") + b"%x\r\n%b\r\n0\r\n\r\n" % (MIB, content)
    async with a_rig() as rig:
        rig.doors.awake.clear()
        visitor = await rig.send(in_chunks if chunked else post(body=content))
        await until(lambda: rig.doors.held)
        rig.doors.awake.set()
        app = await rig.app.accept()
        assert (await app.answer(content))[1] == content
        assert (await visitor.message())[1] == content
        assert len(rig.app.peers) == 1


@on_uvloop
async def test_a_hundred_held_requests_all_get_their_own_answer():
    async with a_rig() as rig:
        rig.doors.awake.clear()
        visitors = [await rig.send(post(body=b"%d" % n)) for n in range(100)]
        await until(lambda: rig.doors.held == 100)
        rig.doors.awake.set()
        for _ in visitors:
            app = await rig.app.accept()
            app.send(ok((await app.message())[1]))
        assert [int((await visitor.message())[1]) for visitor in visitors] == list(range(100))


@on_uvloop
async def test_each_event_arrives_as_it_is_sent_and_the_stay_lasts_until_the_end():
    async with a_rig() as rig:
        visitor, app = await rig.begin(request())
        app.send(STREAM)
        await visitor.head()
        for event in (b"one", b"two"):
            app.send(b"3\r\n%b\r\n" % event)
            assert await visitor.chunk() == event
        assert rig.doors.in_flight == 1
        app.send(b"0\r\n\r\n")
        await rig.nothing_in_flight()


@on_uvloop
async def test_both_directions_stream_at_once_with_trailers():
    async with a_rig() as rig:
        visitor, app = await rig.begin(post("Transfer-Encoding: chunked"))
        app.send(STREAM + b"1\r\na\r\n")
        await visitor.head()
        assert await visitor.chunk() == b"a"
        visitor.send(b"1\r\nb\r\n0\r\nSum: 1\r\nX-Forwarded-For: 203.0.113.9\r\n\r\n")
        assert [await app.chunk(), await app.chunk(), app.trailers] == [b"b", b"", b"Sum: 1\r\n"]
        app.send(b"0\r\nSum: 2\r\n\r\n")
        assert [await visitor.chunk(), visitor.trailers] == [b"", b"Sum: 2\r\n"]


@pytest.mark.parametrize("awake", [False, True])
@on_uvloop
async def test_an_upload_that_nobody_reads_is_pushed_back_and_not_blamed_on_the_client(awake):
    async with a_rig(stall_timeout=0.25) as rig:
        if not awake:
            rig.doors.awake.clear()
        visitor = await rig.send(post(f"Content-Length: {2**40}") + bytes(MIB))
        sent = await flood(visitor)
        assert sent < SOCKET_BUFFERS
        rig.doors.awake.set()
        app = await rig.app.accept()
        await app.head()
        await app.reader.readexactly(MIB + sent)


@on_uvloop
async def test_a_download_that_nobody_reads_is_pushed_back():
    async with a_rig() as rig:
        visitor, app = await rig.begin(request())
        app.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % 2**40)
        sent = await flood(app)
        assert sent < SOCKET_BUFFERS
        await visitor.head()
        await visitor.reader.readexactly(sent)


@pytest.mark.parametrize(
    ("response", "arrives"), [(ok(b"whole")[:-2], b"who"), (STREAM + b"1\r\na\r\n", b"1\r\na\r\n")]
)
@on_uvloop
async def test_a_truncated_body_stays_truncated(response, arrives):
    async with a_rig() as rig:
        visitor, app = await rig.begin(request())
        app.send(response)
        app.writer.close()
        await visitor.head()
        assert await visitor.rest() == arrives


@on_uvloop
async def test_truncation_reaches_an_http_10_client_as_a_reset():
    async with a_rig() as rig:
        visitor, app = await rig.begin(request(version="1.0"))
        app.send(STREAM)
        await visitor.head()
        app.close()
        with pytest.raises(ConnectionResetError):
            await visitor.rest()


@on_uvloop
async def test_an_early_answer_gets_through_though_the_app_closed_on_the_upload():
    async with a_rig(listening=False) as rig:
        loop = asyncio.get_running_loop()
        with socket.create_server(rig.app.path, family=socket.AF_UNIX) as listener:
            listener.setblocking(False)
            rig.doors.awake.clear()
            visitor = await rig.send(post(body=bytes(8 * MIB)))
            await until(lambda: rig.doors.held)

            def refuse_at_once():
                with listener.accept()[0] as app:
                    app.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")

            loop.add_reader(listener.fileno(), refuse_at_once)
            rig.doors.awake.set()
            head, body = await visitor.message()
            loop.remove_reader(listener.fileno())
    assert (head.status, head["connection"], body) == (413, ["close"], b"no")


@on_uvloop
async def test_the_apps_interim_responses_are_passed_on():
    async with a_rig(continue_after=NEVER) as rig:
        visitor, app = await rig.begin(EXPECTING)
        app.send(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
        assert (await visitor.head()).status == 100
        assert (await visitor.head())["link"] == ["</a>"]


@on_uvloop
async def test_the_app_can_refuse_a_body_before_it_is_sent():
    async with a_rig(continue_after=NEVER) as rig:
        visitor, app = await rig.begin(EXPECTING)
        app.send(b"HTTP/1.1 401 Unauthorized\r\nContent-Length: 0\r\n\r\n")
        assert (await visitor.head()).status == 401
        assert await visitor.rest() == await app.rest() == b""


@on_uvloop
async def test_expect_is_answered_once_for_an_app_that_is_slow_to():
    async with a_rig(continue_after=0.01) as rig:
        visitor, app = await rig.begin(EXPECTING)
        assert (await visitor.head()).status == 100
        visitor.send(b"hi")
        app.send(b"HTTP/1.1 100 Continue\r\n\r\n" + ok(await app.reader.readexactly(2)))
        assert (await visitor.message())[1] == b"hi"


@on_uvloop
async def test_an_h2c_offer_is_ignored_and_keeps_its_body():
    offer = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA"]
    async with a_rig() as rig:
        head, body = await rig.seen_by_app(post(*offer, body=b"kept"))
    assert (head["upgrade"], head["http2-settings"], body) == ([], [], b"kept")
