"""The trial before a reload, as the installed version runs it.

It checks the box's own options and formats, and then starts and stops a box with no apps in an
empty directory. That box must keep apps apart wherever the real one must.
"""

import os
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from carlos.base import home
from carlos.base.files import require_known_format
from carlos.base.layout import Layout
from carlos.server.confinement import serves_others
from carlos.server.options import Options

TRIAL_VARIABLE = "CARLOS_TRIAL_DATA"
MEMBERS_VARIABLE = "CARLOS_TRIAL_HAS_MEMBERS"


def trial_options(options: Options) -> Options | None:
    """The options of the trial's box, if this process is a trial."""
    if not (directory := os.environ.get(TRIAL_VARIABLE)):
        return None
    with_members = "this box has members" if os.environ.get(MEMBERS_VARIABLE) else None
    return replace(
        options,
        layout=Layout(Path(directory)),
        listen=options.listen._replace(port=0),
        console_listen=options.console_listen._replace(port=0),
        store=None,
        recover=False,
        key=None,
        tls=None,
        fleet=None,
        needs_isolation=serves_others("--tls") if options.tls else with_members,
    )


def require_sound_routes() -> None:
    """Have FastAPI examine the routes, which a box leaves to the API's first request."""
    from fastapi import FastAPI  # a real start loads these later, beside the jobs' parent

    from carlos.control.api.application import add_routes

    add_routes(FastAPI())


def require_known_formats(real: Layout, tried: Layout) -> None:
    """Refuse a directory that a later version has written, by the formats that the trial made."""
    home.check_format(real)
    for made in tried.box.glob("*.db"):
        if (database := real.box / made.name).exists():
            require_known_format(database, _format_of(database), _format_of(made))


def _format_of(database: Path) -> int:
    with closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True)) as db:
        return int(db.execute("PRAGMA user_version").fetchone()[0])
