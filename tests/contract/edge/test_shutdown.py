import asyncio
import socket

import pytest

from carlos.base.http.upstream import Tls, Upstream
from carlos.base.vault import Vault
from carlos.engine.fleet.link import LinkKeys, link_name
from tests.contract.edge.rig import NEVER, STREAM, a_rig, request
from tests.contract.http.peers import ok, on_uvloop, until


@on_uvloop
async def test_stop_accepting_closes_idle_connections_and_lets_busy_ones_finish():
    async with a_rig() as rig:
        busy, busy_app = await rig.begin(request())
        idle, idle_app = await rig.begin(request())
        idle_app.send(ok())
        await idle.message()

        rig.edge.stop_accepting()
        assert await idle.rest() == b""
        with pytest.raises(ConnectionRefusedError):
            await rig.send(request())
        busy_app.send(ok())
        assert (await busy.head())["connection"] == ["close"]
        assert await busy.rest() == b"ok"


@on_uvloop
async def test_a_cut_stream_looks_unfinished():
    async with a_rig() as rig:
        visitor, app = await rig.begin(request())
        app.send(STREAM)
        await visitor.head()
        rig.doors.stays[0].on_cut()
        assert await visitor.rest() == await app.rest() == b""
        assert not rig.doors.in_flight


@on_uvloop
async def test_a_cut_before_the_response_is_503():
    async with a_rig() as rig:
        visitor, _ = await rig.begin(request())
        rig.doors.stays[0].on_cut()
        assert (await visitor.head()).status == 503


@on_uvloop
async def test_close_waits_for_a_response_that_is_on_its_way_and_no_longer():
    content = bytes(20_000_000)
    async with a_rig(flush_timeout=NEVER, linger_timeout=NEVER) as rig:
        visitor, app = await rig.begin(request())
        app.send(ok(content))
        head = await visitor.head()
        closing = asyncio.create_task(rig.edge.close())
        assert await visitor.body(head) == content
        await closing


@on_uvloop
async def test_close_ends_whatever_is_left():
    async with a_rig() as rig:
        waiting, _ = await rig.begin(request())
        rig.doors.awake.clear()
        held = await rig.send(request())
        await until(lambda: rig.doors.held)
        await rig.edge.close()
        assert rig.doors.in_flight == rig.doors.held == 0
        assert (await waiting.head()).status == (await held.head()).status == 503


@on_uvloop
async def test_a_pause_warns_another_box_off_its_idle_connections(tmp_path):
    keys = LinkKeys(Vault.open(tmp_path / "key", create=True), tmp_path / "link.pem", "disk")
    async with a_rig(crossing_time=NEVER) as rig:
        listener = socket.create_server(("127.0.0.1", 0))
        tls = Tls(keys.client, link_name("disk"))
        other_box = Upstream(listener.getsockname(), tls=tls, keeps_alive=True, moment=NEVER)
        await rig.edge.start(listener, keys.server)
        connection = await other_box.connect()
        connection.write(request())
        await (app := await rig.app.accept()).answer()
        await until(lambda: connection.buffer.endswith(b"ok"))
        connection.buffer = b""

        rig.edge.pause()
        await until(lambda: connection.buffer)  # so the other box would not use it again
        assert rig.edge.busy()
        connection.write(request())  # which crossed that warning
        await app.answer()
        await until(lambda: connection.ended)
        assert connection.buffer.startswith(b"HTTP/1.1 100 ")
        assert connection.buffer.endswith(b"ok")
        connection.close()
