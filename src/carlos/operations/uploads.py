"""Request bodies that are too large for memory."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from math import inf
from pathlib import Path

from carlos.core.errors import TooLarge
from carlos.operations.context import Context


@asynccontextmanager
async def received(
    box: Context, content: AsyncIterable[bytes], most_bytes: float = inf
) -> AsyncIterator[Path]:
    """A file that is thrown away unless the block moves it."""
    with box.storage.services.workspace() as work:
        with (work / "upload").open("xb") as file:
            async for piece in content:
                if file.tell() + len(piece) > most_bytes:
                    raise TooLarge(
                        "the upload is too large", f"expected at most {most_bytes / 2**30:g} GiB"
                    )
                await asyncio.to_thread(file.write, piece)
        yield work / "upload"
