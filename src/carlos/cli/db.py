"""carlos db"""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

import typer

from carlos.base import files
from carlos.cli import querying
from carlos.cli.bars import Bars, bars
from carlos.cli.client import Client, Refused
from carlos.cli.options import App, At, Json, KeptId, OneHost
from carlos.cli.output import one_or_many, relative, say, say_json, say_rows
from carlos.model import names
from carlos.model.errors import BadInput, CarlosError, Damaged, NotFound
from carlos.model.sizes import format_size
from carlos.model.snapshots import DAMAGED

cli = typer.Typer(name="db", help="An instance's data and its snapshots.")
cli.command()(querying.query)

Number = Annotated[int | None, typer.Option(metavar="ID", help="From `carlos db snapshots`.")]
Whole = Annotated[bool, typer.Option("--dir", help="The whole data directory.")]
Place = Annotated[Path | None, typer.Argument(metavar="PATH", help="The same as --out or --file.")]


@cli.command()
def snapshots(host: OneHost = None, app: App = None, json: Json = False) -> None:
    """List an instance's snapshots, newest first."""
    client = Client()
    rows = client.items(f"/hosts/{client.host(host, app)}/snapshots")
    if_empty = (
        "no snapshots yet; one is taken when it sleeps with new data, or by `carlos db backup`"
    )
    say_rows(rows, json, ["ID", "TAKEN", "AGE", "OCCASION", "SIZE", "WHERE"], _cells, if_empty)


@cli.command()
def backup(host: OneHost = None, app: App = None, json: Json = False) -> None:
    """Take a snapshot now, and wait until it is in the store."""
    client = Client()
    host = client.host(host, app)
    with bars() as bar:
        row = client.follow("POST", f"/hosts/{host}/snapshots", bar.hear)
    if json:
        say_json(row)
    else:
        say(f"snapshot {row['id']} of {host} is in the store ({format_size(row['size'])})")
        _warn_if_damaged(row)


@cli.command()
def restore(
    host: OneHost = None,
    app: App = None,
    snapshot: Number = None,
    at: At = None,
) -> None:
    """Put back a moment or a snapshot, the newest by default. The present data is saved first."""
    client = Client()
    host = client.host(host, app)
    chosen = {"snapshot": snapshot} | ({} if at is None else {"at": at})
    with bars() as bar:
        result = client.follow("POST", f"/hosts/{host}/restore", bar.hear, json=chosen)
    if restored := result["restored"]:
        say(f"{host} now has its data of {restored['taken_at']} (snapshot {restored['id']})")
        _warn_if_damaged(restored)
    else:
        say(f"{host} now has its data of {result['used']['moment']}")
        say_passed_over(result["used"]["passed_over"])
    _say_how_to_undo(host, result)


@cli.command()
def pull(
    path: Place = None,
    host: OneHost = None,
    app: App = None,
    out: Annotated[Path | None, typer.Option(help="A new file; with --dir, a directory.")] = None,
    whole: Whole = False,
    snapshot: Number = None,
    at: At = None,
    kept_id: KeptId = None,
) -> None:
    """Download the database as it is now, at a time or in a snapshot. Wakes nothing.

    It also takes the host of a deleted instance whose data is kept.
    """
    out = _one_path(path, out, "--out")
    _require_vacant(out, whole=whole)
    client = Client()
    kind, host = _source_of_pull(client, host, app, kept_id)
    query = {"snapshot": snapshot, "at": at, "dir": whole, "id": kept_id}
    try:
        with bars() as bar:
            size, headers = _download(client, f"/{kind}/{host}/data", query, out, bar)
    except Refused as error:
        if whole or error.hint or error.code != Damaged.code:
            raise
        hint = "choose an earlier --at or --snapshot, or try --dir for the files as they are"
        raise Damaged(error.message, hint) from None
    source = f"{'the deleted ' * (kind == 'kept')}{host}"
    source += "" if at is None else f" as of {headers['carlos-moment']}"
    say(f"pulled {source} to {out} ({format_size(size)})")
    say_passed_over(unquote(headers.get("carlos-passed-over", "")))


@cli.command("import")
def import_data(
    path: Place = None,
    host: OneHost = None,
    app: App = None,
    file: Annotated[
        Path | None, typer.Option(help="A SQLite file; with --dir, a directory or a tar file.")
    ] = None,
    whole: Whole = False,
) -> None:
    """Replace the database, or with --dir all the data. The present data is saved first."""
    file = _one_path(path, file, "--file")
    client = Client()
    host = client.host(host, app)
    with bars() as bar, _packed(file, bar, whole=whole) as upload:
        route, query = f"/hosts/{host}/data", {"dir": whole}
        result = client.follow("PUT", route, bar.hear, query=query, content=bar.sending(upload))
    say(f"imported {file} into {host}")
    _say_how_to_undo(host, result)


@cli.command()
def verify(
    host: OneHost = None,
    app: App = None,
    everything: Annotated[bool, typer.Option("--all", help="Older snapshots too.")] = False,
    json: Json = False,
) -> None:
    """Run the drill now: restore and check the newest snapshot, and hash a sleeper's copy."""
    client = Client()
    host = client.host(host, app)
    with bars() as bar:
        drill = client.follow("POST", f"/hosts/{host}/verify", bar.hear, query={"all": everything})
    if json:
        say_json(drill)
    elif drill["ok"]:
        number = drill["snapshot"]
        say(f"snapshot {number} restores as it was saved" if number else "no snapshot yet")
        say("the local copy is as saved" if drill["checked_copy"] else "no sleeping copy to check")
    if not drill["ok"]:
        raise CarlosError(f"{host}: {'; '.join(drill['problems'])}")


@cli.command()
def dismiss(
    host: Annotated[str | None, typer.Option(help="[default: every instance]")] = None,
    app: App = None,
) -> None:
    """Clear the notices that `instances list` shows."""
    client = Client()
    noticed = [row["host"] for row in client.instances(app) if row["notices"]]
    hosts = noticed if host is None else [client.host(host, app)]
    for name in hosts:
        client.send("DELETE", f"/hosts/{name}/notices")
    say(f"cleared the notices of {one_or_many(hosts)}")


def _source_of_pull(
    client: Client, host: str | None, app: str | None, kept_id: str | None
) -> tuple[str, str]:
    """The host, and whether its route is below /hosts or, once deleted, below /kept."""
    if kept_id is not None:
        if host is None:
            raise BadInput("--id needs --host", "see `carlos instances list --deleted`")
        return "kept", names.host_name(host)
    try:
        return "hosts", client.host(host, app)
    except Refused as error:
        if host and error.code == NotFound.code:
            for row in client.items("/kept"):
                if row["host"] == names.host_name(host) and app in (None, row["app"]):
                    return "kept", row["host"]
        raise


def _one_path(positional: Path | None, named: Path | None, option: str) -> Path:
    """The path from an argument or an option. `--dir PATH` works like `--dir --out PATH`."""
    if (path := named or positional) is None or (named and positional) or str(path) == "-":
        raise BadInput(f"expected one path, as {option} PATH")
    return path


def say_passed_over(reason: str | None) -> None:
    if reason:
        say(f"warning: a later moment may have been passed over, as {reason}")


def _warn_if_damaged(snapshot: dict[str, Any]) -> None:
    if snapshot["occasion"].endswith(DAMAGED):
        say(
            f"warning: snapshot {snapshot['id']} holds a damaged database; "
            "see `carlos db snapshots` for one that is not marked"
        )


def _say_how_to_undo(host: str, result: dict[str, Any]) -> None:
    for warning in result["warnings"]:
        say(f"warning: {warning}")
    if undo := result["undo"]:
        say(f"to undo: carlos db restore --host {host} --snapshot {undo['id']}")
    elif result["set_aside"]:
        say(
            "no sound snapshot holds the old data, so it was set aside; see `carlos instances list`"
        )


def _cells(row: dict[str, Any]) -> list[object]:
    where = "store" if row["uploaded"] else "waiting for upload"
    age = relative(row["taken_at"]).removesuffix(" ago")
    return [row["id"], row["taken_at"], age, row["occasion"], format_size(row["size"]), where]


def _require_vacant(out: Path, *, whole: bool) -> None:
    if not out.parent.is_dir():
        raise BadInput(f"{str(out.parent)!r} is not a directory")
    if whole and out.is_dir() and not any(out.iterdir()):
        return
    # SQLite would replay a stale WAL into the new file.
    for taken in (out, Path(f"{out}-wal"), Path(f"{out}-journal")):
        if os.path.lexists(taken):
            raise BadInput(f"{str(taken)!r} already exists", "remove it, or choose another path")


def _download(
    client: Client, route: str, query: dict[str, Any], out: Path, bar: Bars
) -> tuple[int, Mapping[str, str]]:
    """Download to `out`, which appears whole or not at all. Returns the size and the headers."""
    from carlos.base.trees import unpack

    bar.show("preparing")
    with tempfile.TemporaryDirectory(prefix=".carlos-", dir=out.parent) as work:
        arrived = Path(work, "download")
        arrived.touch(0o600)
        with (
            client.stream("GET", route, query=query) as response,
            arrived.open("wb") as file,
        ):
            if query["at"] is not None and "carlos-moment" not in response.headers:
                raise CarlosError("the box is too old for --at", "upgrade it")
            for piece in response.iter_bytes():
                file.write(piece)
                bar.show("receiving", file.tell(), int(response.headers["content-length"]))
        size = arrived.stat().st_size
        if query["dir"] and out.suffix != ".tar":
            bar.show("unpacking")
            unpack(arrived, arrived := Path(work, "data"))
            files.remove_if_empty(out)  # Windows replaces no directory
        files.publish(arrived, out)
    return size, response.headers


@contextmanager
def _packed(source: Path, bar: Bars, *, whole: bool) -> Iterator[Path]:
    """What to send for `source`, with all that is still in a WAL."""
    from carlos.storage.snapshots.export import export_database, export_directory

    if not source.exists():
        raise BadInput(f"{str(source)!r} does not exist")
    if source.is_dir() and not whole:
        raise BadInput(f"{str(source)!r} is a directory", "add --dir to import all of it")
    if whole and not source.is_dir():
        yield source
        return
    if whole and sys.platform == "win32":
        raise BadInput("on Windows, --dir takes a tar file", f"tar -cf data.tar -C {source} .")
    bar.show("reading")
    with tempfile.TemporaryDirectory(prefix="carlos-") as work:
        try:
            (export_directory if whole else export_database)(source.resolve(), Path(work, "out"))
        except CarlosError as error:
            raise BadInput(error.message, "the instance's data is as it was") from None
        yield Path(work, "out")
