"""Receives a release's bytes and gives them their lasting place."""

import asyncio
import hashlib
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from carlos.core.errors import TooLarge
from carlos.core.names import MAX_RELEASE_BYTES
from carlos.core.records import Release
from carlos.releases.executable import check_startable
from carlos.system import files
from carlos.system.layout import Layout


@dataclass(frozen=True)
class Upload:
    path: Path
    sha256: str
    size: int


class Shelf:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @asynccontextmanager
    async def receive(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[Upload]:
        """A checked upload, which is thrown away unless the block keeps it."""
        path = self._layout.incoming / files.new_id()
        digest, size = hashlib.sha256(), 0
        try:
            with path.open("wb") as file:
                async for chunk in chunks:
                    size += len(chunk)
                    if size > MAX_RELEASE_BYTES:
                        raise TooLarge("the release is too large", "expected at most 1 GiB")
                    digest.update(chunk)
                    await asyncio.to_thread(file.write, chunk)
            check_startable(path)
            yield Upload(path, digest.hexdigest(), size)
        finally:
            path.unlink(missing_ok=True)

    async def keep(self, upload: Upload, release: Release) -> None:
        upload.path.chmod(0o500)
        place = self._layout.executable(release.app_id, release.id)
        await asyncio.to_thread(files.publish, upload.path, place)

    async def discard_all(self, app_id: str) -> None:
        await asyncio.to_thread(files.remove_tree, self._layout.releases(app_id))
