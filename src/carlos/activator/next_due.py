"""Asking an app, just before it sleeps, when its own work is next due."""

import asyncio

from pydantic import BaseModel, Field, ValidationError

from carlos.process import Server
from carlos.wire import UpstreamError

_YEAR_9000 = 221_845_392_000


class _Answer(BaseModel, strict=True):
    due: float = Field(ge=0, lt=_YEAR_9000)


async def ask_next_due(server: Server, patience: float) -> float:
    """Unix seconds, or 0 for none."""
    try:
        async with asyncio.timeout(patience):
            reply = await server.call("GET", "/api/next-due", {})
        return _Answer.model_validate_json(reply.body).due if reply.status == 200 else 0
    except (TimeoutError, UpstreamError, ValidationError):
        return 0
