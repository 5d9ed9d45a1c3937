"""Waiting for a new process to answer. Accepting a connection is not enough."""

import asyncio
from typing import Any

from carlos.core.durations import format_duration
from carlos.process.interface import Server, StartFailed
from carlos.system.tasks import cancel
from carlos.wire import UpstreamError


async def until_ready(server: Server, path: str, patience: float) -> None:
    exited = server.process.exited
    probing = asyncio.create_task(_probe_until_healthy(server, path))
    endings: list[asyncio.Future[Any]] = [probing, exited]
    try:
        await asyncio.wait(endings, timeout=patience, return_when="FIRST_COMPLETED")
        if exited.done():
            raise StartFailed(f"{server.process.ending()} before it was ready")
        if probing.done():
            return probing.result()
    finally:
        await cancel(probing)
    status = server.last_probe
    seen = f"answered GET {path} with {status}" if status else await _silence(server)
    raise StartFailed(f"was not ready within {format_duration(patience)}: it {seen}")


async def _silence(server: Server) -> str:
    addresses = ", ".join(listener.address for listener in await server.process.listeners())
    where = f"on {addresses}" if addresses else "nowhere"
    return f"never answered on {server.place}, and listens {where}"


async def _probe_until_healthy(server: Server, path: str) -> None:
    waited = 0.0
    while True:
        try:
            status = await server.probe(path)
        except UpstreamError:
            pause = 0.001 + waited / 100  # adds at most about 1% to any start
        else:
            if status < 500:
                return
            pause = 0.05 + waited / 10  # each of these costs the app a request
        await asyncio.sleep(pause)
        waited += pause
