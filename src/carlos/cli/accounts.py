"""carlos accounts, tokens and audit"""

import re
import sys
from typing import Annotated, Any

import typer

from carlos.cli.client import Client
from carlos.cli.options import Account, Json, Moment
from carlos.cli.output import say, say_rows
from carlos.model import names
from carlos.model.errors import BadInput

accounts = typer.Typer(name="accounts", help="Members' accounts; for the operator.")
tokens = typer.Typer(name="tokens", help="Create, list and revoke tokens.")


@accounts.command("create")
def create_account(name: str) -> None:
    """Create an account."""
    Client().send("POST", "/v1/accounts", json={"name": name})
    say(f"created account {name}; give it a token with `carlos tokens create --account {name}`")


@accounts.command("set")
def set_account(
    name: str,
    max_apps: Annotated[str | None, typer.Option(metavar="N", help="A number, or none.")] = None,
    max_instances: Annotated[
        str | None, typer.Option(metavar="N", help="Likewise, over all its apps.")
    ] = None,
) -> None:
    """Limit how many apps and instances an account may create. Those that it has stay."""
    given = {"max_apps": max_apps, "max_instances": max_instances}
    limits = {key: _number(text) for key, text in given.items() if text is not None}
    if not limits:
        raise BadInput("nothing to set", "see `carlos accounts set --help`")
    row = Client().send("PATCH", f"/v1/accounts/{names.account_name(name)}", json=limits)
    said = (f"{key} {'none' if row[key] is None else row[key]}" for key in limits)
    say(f"recorded for {name}: {', '.join(said)}")


@accounts.command("ls", hidden=True)
@accounts.command("list")
def list_accounts(json: Json = False) -> None:
    """List the accounts."""
    _say(
        Client().items("/v1/accounts"),
        json,
        ACCOUNT="name",
        INSTANCES="instances",
        AWAKE="awake",
        FAILED="failed",
        **{"MAX APPS": "max_apps", "MAX INSTANCES": "max_instances"},
        CREATED="created_at",
    )


@tokens.command("create")
def create_token(
    account: Account = None,
    app: Annotated[str | None, typer.Option("--app", "-a", help="For this app alone.")] = None,
    name: Annotated[str, typer.Option(help="A label, for lists and the audit log.")] = "",
    operator: Annotated[bool, typer.Option("--operator", help="For the whole box.")] = False,
    metrics: Annotated[bool, typer.Option("--metrics", help="For /metrics alone.")] = False,
    expires: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How long it works, like 90d.")
    ] = None,
) -> None:
    """Print a new token, which is never shown again."""
    if operator and metrics:
        raise BadInput("expected one of --operator and --metrics")
    scope = "operator" if operator else "metrics" if metrics else None
    settings = {"name": name, "app": app, "scope": scope}
    settings |= {} if expires is None else {"expires": expires}
    made = Client(account).send("POST", "/tokens", json=settings)
    until = f", until {made['expires_at']}" if made.get("expires_at") else ""
    say(made["token"])
    print(f"its id is {made['id']}; it opens {reach_of(made)}{until}", file=sys.stderr)


@tokens.command("ls", hidden=True)
@tokens.command("list")
def list_tokens(account: Account = None, json: Json = False) -> None:
    """List the tokens, without their secrets."""
    columns = {"ID": "id", "NAME": "name", "ACCOUNT": "account", "SCOPE": "scope", "APP": "app"}
    _say(
        Client(account).items("/tokens"),
        json,
        **columns,
        CREATED="created_at",
        EXPIRES="expires_at",
    )


@tokens.command()
def revoke(id: str, account: Account = None) -> None:
    """Revoke a token at once. Its open streams and console sessions end."""
    Client(account).send("DELETE", f"/tokens/{names.token_id(id)}")
    say(f"revoked {id}")


def audit(
    account: Account = None,
    since: Moment = None,
    count: Annotated[int, typer.Option("-n", min=1, max=10_000, help="How many.")] = 100,
    json: Json = False,
) -> None:
    """List the latest changes and who made them, oldest first."""
    rows = Client(account).send("GET", "/audit", query={"since": since, "limit": count})["items"]
    columns = ("at", "account", "token", "token_name", "client", "action", "detail", "outcome")
    _say(rows, json, **{column.upper(): column for column in columns})


def reach_of(token: dict[str, Any]) -> str:
    reach = {"operator": "the whole box", "app": f"the app {token['app']}", "metrics": "/metrics"}
    return reach.get(token["scope"], f"the account {token['account']}")


def _number(text: str) -> int | None:
    if text != "none" and not re.fullmatch(r"[0-9]{1,9}", text):
        raise BadInput(f"bad limit {text!r}", "expected a number, or none")
    return None if text == "none" else int(text)


def _say(rows: list[dict[str, Any]], json: bool, **columns: str) -> None:
    say_rows(rows, json, list(columns), lambda row: [*map(row.get, columns.values())], "none yet")
