"""carlos doctor"""

import os
from dataclasses import asdict

import typer

from carlos.cli import login
from carlos.cli.client import Client
from carlos.cli.options import Json
from carlos.cli.output import say, say_json, say_table


def doctor(json: Json = False) -> None:
    """Try isolation and a snapshot, and check the disk, clock, store and versions of programs."""
    try:
        checks, note = Client().items("/v1/doctor"), None
    except login.NoBox:
        from carlos.server.doctor import examine

        found = examine(login.local_layout(), os.environ.get("CARLOS_STORE"))
        checks = [asdict(check) for check in found]
        note = "no box is running, so this is for one started from this shell"
    if json:
        say_json(checks)
    else:
        marks = {"failed": "! failed"}
        rows = ([c["name"], marks.get(c["status"], c["status"]), c["detail"]] for c in checks)
        say_table(["CHECK", "STATUS", "DETAIL"], rows)
        if note:
            say(note)
    if any(check["status"] == "failed" for check in checks):
        raise typer.Exit(1)
