"""Moving bodies and WebSocket frames, no faster than the far side takes them."""

import asyncio

from carlos.edge.client import Client
from carlos.edge.headers import app_lines, client_lines
from carlos.wire.body import Body, chunk, last_chunk
from carlos.wire.channel import Channel
from carlos.wire.errors import ProtocolError
from carlos.wire.link import Link


def chunk_for_app(data: bytes, body: Body) -> bytes:
    return chunk(data) + last_chunk(client_lines(body.trailers)) if body.done else chunk(data)


def chunk_for_client(data: bytes, body: Body) -> bytes:
    return chunk(data) + last_chunk(app_lines(body.trailers)) if body.done else chunk(data)


async def upload(client: Client, body: Body, link: Link, chunked: bool) -> None:
    """Runs beside the response, which an app may begin or even finish first."""
    try:
        while not body.done and not link.transport.is_closing():
            client.uploading = True
            data = await body.read(client)
            client.uploading = False
            link.write(chunk_for_app(data, body) if chunked else data)
            await link.drain()
    except ProtocolError as error:
        client.refuse(error.status, str(error))
    finally:
        client.uploading = False


async def download(link: Link, body: Body, client: Client, chunked: bool) -> None:
    while not body.done:
        await client.drain()
        data = await body.read(link)
        client.write(chunk_for_client(data, body) if chunked else data)


async def tunnel(client: Client, link: Link) -> None:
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
