"""The local end of `db pull` and `db import`."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from carlos.base import files
from carlos.cli.bars import Bars
from carlos.cli.client import Client
from carlos.model.errors import BadInput, CarlosError


def require_vacant(out: Path, *, whole: bool) -> None:
    if not out.parent.is_dir():
        raise BadInput(f"{str(out.parent)!r} is not a directory")
    if whole and out.is_dir() and not any(out.iterdir()):
        return
    # SQLite would replay a stale WAL into the new file.
    for taken in (out, Path(f"{out}-wal"), Path(f"{out}-journal")):
        if os.path.lexists(taken):
            raise BadInput(f"{str(taken)!r} already exists", "remove it, or choose another path")


def download(client: Client, route: str, query: dict[str, Any], out: Path, bar: Bars) -> int:
    """Download to `out`, which appears whole or not at all. Returns the bytes received."""
    from carlos.base.trees import unpack

    bar.show("preparing")
    with tempfile.TemporaryDirectory(prefix=".carlos-", dir=out.parent) as work:
        arrived = Path(work, "download")
        arrived.touch(0o600)
        with (
            client.stream("GET", route, query=query) as response,
            arrived.open("wb") as file,
        ):
            for piece in response.iter_bytes():
                file.write(piece)
                bar.show("receiving", file.tell(), int(response.headers["content-length"]))
        size = arrived.stat().st_size
        if query["dir"] and out.suffix != ".tar":
            bar.show("unpacking")
            unpack(arrived, arrived := Path(work, "data"))
        files.publish(arrived, out)
    return size


@contextmanager
def packed(source: Path, bar: Bars, *, whole: bool) -> Iterator[Path]:
    """What to send for `source`, with all that is still in a WAL."""
    from carlos.storage.snapshots.exchange import export_database, export_directory

    if not source.exists():
        raise BadInput(f"{str(source)!r} does not exist")
    if source.is_dir() and not whole:
        raise BadInput(f"{str(source)!r} is a directory", "add --dir to import all of it")
    if whole and not source.is_dir():
        yield source
        return
    bar.show("reading")
    with tempfile.TemporaryDirectory(prefix="carlos-") as work:
        try:
            (export_directory if whole else export_database)(source.resolve(), Path(work, "out"))
        except CarlosError as error:
            raise BadInput(error.message, "the instance's data is as it was") from None
        yield Path(work, "out")
