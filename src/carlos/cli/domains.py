"""carlos domains"""

import typer

from carlos.cli.client import Client
from carlos.cli.options import App, AppFilter, Json, OneHost
from carlos.cli.output import say, say_json, say_table
from carlos.core import names

cli = typer.Typer(name="domains", help="Give an instance other names.")


@cli.command()
def attach(domain: str, host: OneHost = None, app: App = None) -> None:
    """Serve an instance at this name too. Point the name's DNS at the box yourself."""
    client, domain = Client(), names.host_name(domain)
    row = client.send("PUT", f"/hosts/{client.host(host, app)}/domains/{domain}")
    say(f"{row['url']} now leads to {row['host']}")


@cli.command()
def detach(domain: str, host: OneHost = None, app: App = None) -> None:
    """Stop serving this name, and free it."""
    client, domain = Client(), names.host_name(domain)
    client.send("DELETE", f"/hosts/{client.host(host or domain, app)}/domains/{domain}")
    say(f"detached {domain}")


@cli.command("ls", hidden=True)
@cli.command("list")
def list_domains(app: AppFilter = None, json: Json = False) -> None:
    """List the attached names."""
    client = Client()
    rows = [row for name in client.apps(app) for row in client.items(f"/apps/{name}/domains")]
    if json:
        say_json(rows)
    elif rows:
        say_table(["DOMAIN", "HOST", "APP"], ([r["domain"], r["host"], r["app"]] for r in rows))
    else:
        say("no domains; add one with `carlos domains attach NAME`")
