"""Options that several verbs share."""

from typing import Annotated

import typer

App = Annotated[
    str | None, typer.Option("--app", "-a", help="The app; may be left out if there is only one.")
]
AppFilter = Annotated[str | None, typer.Option("--app", "-a", help="Only this app.")]
Host = Annotated[str, typer.Option("--host", help="The instance's host name.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Purge = Annotated[bool, typer.Option("--purge", help="Also destroy the data, for good.")]
OneHost = Annotated[
    str | None, typer.Option("--host", help="The instance; may be left out if there is only one.")
]
OnlyHost = Annotated[str | None, typer.Option("--host", help="Only this instance.")]
