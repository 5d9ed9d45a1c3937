"""Copies bodies and WebSocket frames, no faster than the far side takes them."""

import asyncio

from carlos.base.http.channel import Channel
from carlos.base.http.messages import Body, ProtocolError, next_chunk
from carlos.base.http.upstream import AppConnection
from carlos.edge.client import Client


async def upload(client: Client, body: Body, connection: AppConnection, chunked: bool) -> None:
    """Copy a request's body to the app. This runs beside the response, which may even end first."""
    try:
        while not body.done and not connection.transport.is_closing():
            client.uploading = True
            data = await body.read(client)
            client.uploading = False
            connection.write(next_chunk(data, body) if chunked else data)
            await connection.drain()
    except ProtocolError as error:
        client.refuse(error.status, str(error))
    finally:
        client.uploading = False


async def download(connection: AppConnection, body: Body, client: Client, chunked: bool) -> None:
    while not body.done:
        await client.drain()
        data = await body.read(connection)
        client.write(next_chunk(data, body) if chunked else data)


async def tunnel(client: Client, connection: AppConnection) -> None:
    """Carry bytes both ways until the app closes."""
    inbound = asyncio.create_task(_copy(client, connection))
    try:
        await _copy(connection, client)
    finally:
        inbound.cancel()


async def _copy(source: Channel, sink: Channel) -> None:
    while data := await source.read():
        sink.write(data)
        await sink.drain()
    sink.write_eof()
