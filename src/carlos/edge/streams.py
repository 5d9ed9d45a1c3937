"""Moving bodies and WebSocket frames, no faster than the far side takes them."""

import asyncio

from carlos.base.http.channel import Channel
from carlos.base.http.messages import Body, ProtocolError, next_chunk
from carlos.base.http.upstream import AppConnection
from carlos.edge.client import Client

_SMALL = 16 * 1024  # anything larger is written at once, so that back-pressure applies at once


async def upload(client: Client, body: Body, link: AppConnection, chunked: bool) -> None:
    """Runs beside the response, which an app may begin or even finish first."""
    try:
        while not body.done and not link.transport.is_closing():
            client.uploading = True
            data = await body.read(client)
            client.uploading = False
            link.write(next_chunk(data, body) if chunked else data)
            await link.drain()
    except ProtocolError as error:
        client.refuse(error.status, str(error))
    finally:
        client.uploading = False


async def download(link: AppConnection, body: Body, client: Client, chunked: bool) -> None:
    while not body.done:
        await client.drain()
        data = await body.read(link)
        client.write(next_chunk(data, body) if chunked else data)


async def tunnel(client: Client, link: AppConnection) -> None:
    """Carry bytes both ways until the app closes."""
    inbound = asyncio.create_task(_copy(client, link))
    try:
        await _copy(link, client)
    finally:
        inbound.cancel()


async def _copy(source: Channel, sink: Channel) -> None:
    while data := await source.read():
        sink.write(data)
        await sink.drain()
    sink.write_eof()
