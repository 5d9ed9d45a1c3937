"""carlos fleet"""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from carlos.cli.client import Client
from carlos.cli.options import Json, Yes, confirm
from carlos.cli.output import say, say_json, say_table
from carlos.model import names
from carlos.model.times import format_duration

cli = typer.Typer(name="fleet", help="Several boxes, on etcd and an object store.")


@cli.command("ls", hidden=True)
@cli.command("list")
def list_boxes(json: Json = False) -> None:
    """List the boxes."""
    rows = Client().items("/v1/fleet/boxes")
    if json:
        return say_json(rows)
    say_table(
        ["BOX", "STATE", "INSTANCES", "AWAKE", "CAPACITY", "WINDOW", "VERSION", "ADDRESS"],
        map(_cells, rows),
    )
    for warning in (line for row in rows for line in row["warnings"]):
        say(f"warning: {warning}")
    for row in rows:
        if row["store_error"]:
            say(f"warning: {row['name']}: {row['store_error']}")
    return None


@cli.command()
def drain(box: str) -> None:
    """Move a box's instances to the others, with nothing lost. It takes none until it restarts."""
    done = Client().follow("POST", f"/v1/fleet/boxes/{names.box_name(box)}/drain", _say_step)
    say(f"{box} is drained and can be stopped; instances moved: {done['moved']}")


@cli.command()
def remove(
    box: str,
    discard: Annotated[
        bool, typer.Option("--discard", help="Give up data that only it has.")
    ] = False,
    yes: Yes = False,
) -> None:
    """Forget a box that is down for good."""
    if discard:
        confirm(f"Give up the writes that only box {box} has", yes=yes)
    Client().send("DELETE", f"/v1/fleet/boxes/{names.box_name(box)}", query={"discard": discard})
    say(f"removed {box}")


@cli.command("import")
def import_box(
    directory: Annotated[
        Path, typer.Argument(help="Its --data, on the machine of the box that you ask.")
    ],
) -> None:
    """Move a stopped single box's accounts, apps and data into the fleet."""
    may_be_here = sys.platform == "linux"
    query = {"directory": (directory.absolute() if may_be_here else directory).as_posix()}
    done = Client().follow("POST", "/v1/fleet/import", _say_step, query=query)
    say(f"now in the fleet: apps: {len(done['apps'])}; instances: {len(done['hosts'])}")
    for host in done["left_behind"]:
        say(f"the kept data of {host}, which was deleted, stays in {directory}")


def _say_step(news: dict[str, Any]) -> None:
    if "step" in news:
        say(news["step"])


def _cells(row: dict[str, Any]) -> list[object]:
    state = "! lost" if row["state"] == "lost" else row["state"]
    counts = row["instances"], row["awake"], row["capacity"]
    return [
        row["name"],
        state,
        *counts,
        format_duration(row["window_seconds"]),
        row["version"],
        row["address"],
    ]
