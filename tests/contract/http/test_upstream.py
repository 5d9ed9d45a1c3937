from time import monotonic

from carlos.base.http.upstream import Upstream
from tests.contract.http.peers import an_app, on_uvloop, until


async def pooled(upstream, app, *, answers):
    link = await upstream.connect()
    upstream.release(link)
    for _ in range(answers - 1):
        upstream.release(upstream.reuse(repeatable=True))
    return link, await app.accept()


@on_uvloop
async def test_an_unrepeatable_request_reuses_only_once_the_app_has_kept_a_connection_alive():
    async with an_app() as app:
        upstream = Upstream(app.path, moment=60)
        await pooled(upstream, app, answers=1)
        assert upstream.reuse(repeatable=False) is None
        link, _ = await pooled(upstream, app, answers=2)
        assert upstream.reuse(repeatable=False) is link


@on_uvloop
async def test_a_connection_that_was_passed_over_can_prove_it_too():
    async with an_app() as app:
        upstream = Upstream(app.path, moment=0.5)
        _, peer = await pooled(upstream, app, answers=1)
        assert upstream.reuse(repeatable=False) is None
        await peer.rest()
        link = await upstream.connect()
        upstream.release(link)
        assert upstream.reuse(repeatable=False) is link


@on_uvloop
async def test_an_unrepeatable_request_does_not_get_a_connection_that_has_been_idle():
    async with an_app() as app:
        upstream = Upstream(app.path, moment=0.02, idle_life=600)
        link, peer = await pooled(upstream, app, answers=2)
        await until(lambda: monotonic() - link.idle_since > 0.02)
        assert upstream.reuse(repeatable=False) is None
        assert await peer.rest() == b""


@on_uvloop
async def test_an_app_that_drops_a_connection_in_a_hurry_is_not_depended_on_again():
    async with an_app() as app:
        upstream = Upstream(app.path, moment=60)
        link, peer = await pooled(upstream, app, answers=2)
        peer.close()
        await until(lambda: link.ended)
        assert upstream.reuse(repeatable=True) is None
        await pooled(upstream, app, answers=2)
        assert upstream.reuse(repeatable=False) is None


@on_uvloop
async def test_a_connection_that_speaks_while_idle_is_not_reused():
    async with an_app() as app:
        upstream = Upstream(app.path, idle_life=600)
        link, peer = await pooled(upstream, app, answers=1)
        peer.send(b"HTTP/1.1 408 Request Timeout\r\n\r\n")
        await until(lambda: link.buffer)
        assert upstream.reuse(repeatable=True) is None


@on_uvloop
async def test_idle_connections_expire():
    async with an_app() as app:
        _, peer = await pooled(Upstream(app.path, idle_life=0.02), app, answers=1)
        assert await peer.rest() == b""


@on_uvloop
async def test_close_ends_idle_connections_and_those_that_come_back_later():
    async with an_app() as app:
        upstream = Upstream(app.path, idle_life=600)
        _, idle_peer = await pooled(upstream, app, answers=1)
        busy, busy_peer = await upstream.connect(), await app.accept()
        upstream.close()
        assert await idle_peer.rest() == b""
        busy.write(b"still here")
        assert await busy_peer.reader.readexactly(10) == b"still here"
        upstream.release(busy)
        assert await busy_peer.rest() == b""
