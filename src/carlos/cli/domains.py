"""carlos domains"""

from operator import itemgetter

import typer

from carlos.cli.client import Client, Refused
from carlos.cli.options import App, AppFilter, Json, OneHost
from carlos.cli.output import say, say_rows
from carlos.model import names
from carlos.model.errors import NotFound

cli = typer.Typer(name="domains", help="Give an instance other names.")


@cli.command()
def attach(domain: str, host: OneHost = None, app: App = None) -> None:
    """Serve an instance at this name too. Point the name's DNS at the box yourself."""
    client, domain = Client(), names.host_name(domain)
    row = client.send("PUT", f"/hosts/{client.host(host, app)}/domains/{domain}")
    say(f"{row['url']} now leads to {row['host']}")


@cli.command()
def detach(domain: str, host: OneHost = None, app: App = None) -> None:
    """Stop serving this name. No other account can take it until the operator frees it."""
    client, domain = Client(), names.host_name(domain)
    try:
        owner = client.host(host or domain, app)
    except Refused as error:
        if host or "instances list" not in error.hint:  # the operator is told whose it is
            raise
        raise NotFound(
            f"no instance has the domain {domain!r}", "see `carlos domains list`"
        ) from None
    client.send("DELETE", f"/hosts/{owner}/domains/{domain}")
    say(f"detached {domain}")


@cli.command()
def held(json: Json = False) -> None:
    """List the names that accounts have given up and still hold; for the operator."""
    rows, cells = Client().items("/v1/held-domains"), itemgetter("domain", "account", "since")
    say_rows(rows, json, ["DOMAIN", "ACCOUNT", "SINCE"], cells, "no name is held")


@cli.command()
def free(domain: str) -> None:
    """Let any account take a name that is held; for the operator."""
    Client().send("DELETE", f"/v1/held-domains/{(domain := names.host_name(domain))}")
    say(f"freed {domain}")


@cli.command("ls", hidden=True)
@cli.command("list")
def list_domains(app: AppFilter = None, json: Json = False) -> None:
    """List the attached names."""
    client = Client()
    rows = [row for name in client.apps(app) for row in client.items(f"/apps/{name}/domains")]
    if_empty = "no domains; add one with `carlos domains attach NAME`"
    say_rows(rows, json, ["DOMAIN", "HOST", "APP"], itemgetter("domain", "host", "app"), if_empty)
