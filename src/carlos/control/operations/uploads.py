"""Request bodies that are too large for memory."""

import asyncio
import shutil
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from carlos.base.trees import is_archive
from carlos.control.context import Context
from carlos.model.errors import BadInput, TooLarge
from carlos.model.sizes import format_size
from carlos.runtime.releases.executable import check_startable
from carlos.storage.snapshots.tree import SQLITE_MAGIC

_HEAD = 512  # a shorter upload is whole at once, and gets its full check


class Content(NamedTuple):
    pieces: AsyncIterable[bytes]
    declared_size: int  # 0 if it was not declared


@asynccontextmanager
async def received(
    box: Context, content: Content, check: Callable[[bytes], None], most_bytes: int | None = None
) -> AsyncIterator[Path]:
    """Yield a file that holds the upload, and remove it afterwards unless the block moves it.

    Without `most_bytes` it may fill the disk. `check` sees the first bytes as soon as they have
    come, and raises to refuse the rest.
    """
    limit = most_bytes or shutil.disk_usage(box.layout.incoming).free
    expected = f"{limit / 2**30:g} GiB" if most_bytes else f"the {format_size(limit)} that is free"
    too_large = TooLarge("the upload is too large", f"expected at most {expected}")
    if content.declared_size > limit:
        raise too_large
    with box.services.workspace() as work:
        head = b""
        with (work / "upload").open("xb") as file:
            async for piece in content.pieces:
                if file.tell() + len(piece) > limit:
                    raise too_large
                if len(head) < _HEAD <= len(head := head + piece[:_HEAD]):
                    check(head)
                await asyncio.to_thread(file.write, piece)
        yield work / "upload"


def require_database(head: bytes) -> None:
    if not head.startswith(SQLITE_MAGIC):
        raise BadInput("the file is not a SQLite database", "the instance's data is as it was")


def require_archive(head: bytes) -> None:
    if not is_archive(head):
        raise BadInput("the archive is not a tar file", "the instance's data is as it was")


def require_release(head: bytes) -> None:
    if not is_archive(head):
        check_startable(head)
