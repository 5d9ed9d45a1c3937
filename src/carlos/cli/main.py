"""The entry point: the list of commands, and how a failure becomes one line and an exit status."""

import io
import os
import sys
from typing import Annotated

import typer

from carlos import __version__
from carlos.cli import (
    accounts,
    apps,
    auth,
    costs,
    db,
    domains,
    fleet,
    init,
    instances,
    operating,
    releases,
    schedule,
    serve,
    variables,
)
from carlos.cli.options import Account
from carlos.cli.output import complain, say
from carlos.model.errors import BadInput, CarlosError

cli = typer.Typer(
    help="A self-hosted, scale-to-zero host for small web apps.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    serve.serve,
    init.init,
    releases.deploy,
    releases.ship,
    releases.promote,
    releases.rollback,
    releases.releases,
    releases.restart,
    operating.logs,
    instances.why,
    costs.forecast,
    costs.usage,
    costs.bill,
    costs.capacity,
    auth.console,
    accounts.audit,
    serve.reload,
    serve.doctor,
):
    cli.command()(command)
cli.command(context_settings={"allow_interspersed_args": False})(operating.run)
for group in (
    apps.cli,
    instances.cli,
    schedule.cli,
    variables.env,
    variables.secrets,
    db.cli,
    domains.cli,
    fleet.cli,
    auth.cli,
    accounts.accounts,
    accounts.tokens,
):
    cli.add_typer(group, no_args_is_help=True)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"carlos {__version__}")
        raise typer.Exit


@cli.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
    account: Account = None,
) -> None:
    if account:
        os.environ["CARLOS_ACCOUNT"] = account


def _keep_only(name: str) -> None:
    """Drop every command but this one, if it exists. Building them all is a tenth of a run."""
    commands = [
        one for one in cli.registered_commands if one.callback and one.callback.__name__ == name
    ]
    groups = [
        one
        for one in cli.registered_groups
        if one.typer_instance and one.typer_instance.info.name == name
    ]
    if commands or groups:
        cli.registered_commands, cli.registered_groups = commands, groups


def main() -> None:
    sys.modules["httpx._main"] = None  # type: ignore[assignment]  # its own CLI takes 60 ms to load
    if isinstance(sys.stdout, io.TextIOWrapper):
        # For an app's text in any locale, and for CSV, to which Windows would add a second CR.
        sys.stdout.reconfigure(errors="backslashreplace", newline="\n")
    if len(sys.argv) > 1:
        _keep_only(sys.argv[1])
    try:
        cli(prog_name="carlos", windows_expand_args=False)  # a * or a $NAME is meant for the box
    except CarlosError as error:
        complain(str(error), error.output)
        sys.exit(2 if error.code == BadInput.code else 1)
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(1)
