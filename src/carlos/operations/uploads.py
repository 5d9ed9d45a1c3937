"""Request bodies that are too large for memory."""

import asyncio
import shutil
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from carlos.core.errors import TooLarge
from carlos.core.sizes import format_size
from carlos.operations.context import Context


class Content(NamedTuple):
    pieces: AsyncIterable[bytes]
    declared_size: int  # 0 if it was not declared


@asynccontextmanager
async def received(
    box: Context, content: Content, most_bytes: int | None = None
) -> AsyncIterator[Path]:
    """A file that is thrown away unless the block moves it. By default it may fill the disk."""
    limit = most_bytes or shutil.disk_usage(box.layout.incoming).free
    expected = f"{limit / 2**30:g} GiB" if most_bytes else f"the {format_size(limit)} that is free"
    too_large = TooLarge("the upload is too large", f"expected at most {expected}")
    if content.declared_size > limit:
        raise too_large
    with box.storage.services.workspace() as work:
        with (work / "upload").open("xb") as file:
            async for piece in content.pieces:
                if file.tell() + len(piece) > limit:
                    raise too_large
                await asyncio.to_thread(file.write, piece)
        yield work / "upload"
