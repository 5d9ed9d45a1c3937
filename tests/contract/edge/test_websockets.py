from time import monotonic

from websockets.asyncio.client import connect
from websockets.asyncio.server import unix_serve

from tests.contract.edge.rig import a_rig, flood, request
from tests.contract.http.peers import ok, on_uvloop

UPGRADE = request("Connection: keep-alive, Upgrade", "Upgrade: WebSocket")
SWITCH = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"


async def echo(websocket):
    async for message in websocket:
        await websocket.send(message)


@on_uvloop
async def test_a_websocket_outlives_every_http_timeout_and_is_in_flight_until_it_closes():
    short = dict.fromkeys(["head_timeout", "idle_timeout", "stall_timeout", "goodbye_timeout"], 0.5)
    async with a_rig(listening=False, **short) as rig, unix_serve(echo, rig.app.path):
        host, port = rig.address
        async with connect("ws://app.test/", host=host, port=port, proxy=None) as websocket:
            assert websocket.response.headers["X-Carlos-Version"] == "v1"
            opened = monotonic()
            while monotonic() - opened < 1:
                await (await rig.send(b"")).rest()  # closed by a timeout, while we stay silent
                await websocket.send(bytes(300_000))
                assert await websocket.recv() == bytes(300_000)
            assert rig.doors.in_flight == 1
        await rig.nothing_in_flight()


@on_uvloop
async def test_frames_sent_along_with_the_handshake_are_not_lost():
    async with a_rig() as rig:
        visitor, app = await rig.begin(UPGRADE + b"ping")
        app.send(SWITCH + b"pong")
        assert (await visitor.head()).status == 101
        assert await visitor.reader.readexactly(4) == b"pong"
        assert await app.reader.readexactly(4) == b"ping"


@on_uvloop
async def test_a_declined_upgrade_opens_no_tunnel():
    async with a_rig() as rig:
        visitor, app = await rig.begin(UPGRADE + request("X-Carlos-Schedule: forged"))
        app.send(ok())
        await visitor.message()
        assert (await app.head())["x-carlos-schedule"] == []


@on_uvloop
async def test_it_ends_when_the_client_leaves_even_if_the_app_takes_no_notice():
    async with a_rig(goodbye_timeout=0.05) as rig:
        visitor, app = await rig.begin(UPGRADE)
        app.send(SWITCH)
        await visitor.head()
        visitor.close()
        await rig.nothing_in_flight()


@on_uvloop
async def test_it_ends_when_the_client_stops_reading():
    async with a_rig(stall_timeout=0.1) as rig:
        _, app = await rig.begin(UPGRADE)
        app.send(SWITCH)
        await flood(app)
        await rig.nothing_in_flight()
